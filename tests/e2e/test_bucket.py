"""`bucket`, on a real S3 server."""

import itertools

import pytest

from tests.conftest import lacking
from tests.e2e.halting import SAVES_ON_TERM, wait_until_it_waits
from tests.e2e.paid import gated, open_gates, paid_grid, starts
from tests.e2e.test_inputs import KEYS, MIB, READ, write_checkpoint
from tests.s3 import S3, SECRET, WEED
from tests.waiting import wait_for

NAMES = (f"bucket{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lacking(None if WEED else "SeaweedFS is not installed")
    yield (server := S3(tmp_path_factory.mktemp("s3") / "weed"))
    server.stop()


@pytest.fixture
def s3(server, user, cloud):
    server.name = next(NAMES)
    server.make_bucket(server.name)
    user.env |= server.env
    cloud.internet.append(server.port)
    return server


@pytest.mark.slow
def test_with_the_daemon_killed_pods_finish_and_go_and_every_result_is_recovered(user, cloud, s3):
    pods, limits = {"max": 2, "image": "dash"}, {"lease": "3s"}
    paid_grid(user, 4, gated(), pods, limits, bucket=f"s3://{s3.name}/evals", canary=False, verify="true")
    user.submit("--detach")
    wait_for(lambda: len(list(cloud.folder.glob("*/volume/spool/*"))) == 4)
    user.kill_daemon()
    open_gates(cloud)
    wait_for(lambda: not cloud.live)
    assert [pod.ended_by for pod in cloud.ours] == ["itself"] * 2
    assert not any(SECRET.encode() in pod.remains for pod in cloud.ours)
    archives = [key for key in s3.keys(s3.name) if key.endswith(".tar")]
    assert len(archives) == 4 and archives[0].startswith("evals/g/runs/")
    for key in archives:
        s3.spoil(s3.name, key, b'"score": 8', b'"score": 9')
    user("wait")
    assert (user.scores(), starts(cloud)) == ([2, 4, 6, 8], [1, 2, 3, 4, 4])
    assert s3.keys(s3.name) == [] and SECRET.encode() not in user.every_byte()


@pytest.mark.slow
def test_shards_that_finished_with_the_daemon_killed_are_recovered_and_merged(user, cloud, s3):
    sample = """echo "{\\"id\\": $n, \\"score\\": $n}" >"$FLEETD_OUT/s.jsonl" """
    run = f'n=$((FLEETD_SHARD + 1)); {gated()}; rm "$FLEETD_OUT"/*; {sample}'
    keys = {"bucket": f"s3://{s3.name}", "canary": False, "shards": 2, "samples": "s.jsonl"}
    paid_grid(user, 1, run, {"max": 2, "image": "dash"}, {"lease": "3s"}, **keys)
    user.submit("--detach")
    wait_for(lambda: len(list(cloud.folder.glob("*/volume/spool/*"))) == 2)
    user.kill_daemon()
    open_gates(cloud)
    wait_for(lambda: not cloud.live)
    assert "came from the bucket" in user("wait").stderr
    assert (user.scores(), starts(cloud), s3.keys(s3.name)) == ([1.5], [1, 2], [])


@pytest.mark.slow
@pytest.mark.parametrize("routed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_checkpoint_comes_here_only_for_a_pod_that_cant_reach_the_bucket(user, cloud, s3, routed):
    run = """cd "$FLEETD_CHECKPOINT"
    case $FLEETD_ATTEMPT in
    1) mkdir a; head -c 3000000 /dev/urandom >a/w; sha256sum a/w >sum; sleep 600 ;;
    2) sha256sum -c sum; echo 7 >more; exit 1 ;;
    3) sha256sum -c sum; echo "{\\"score\\": $(cat more)}" >"$FLEETD_OUT/m.json" ;;
    esac"""
    paid_grid(user, 1, run, bucket=f"s3://{s3.name}")
    user.submit("--detach")
    wait_for(lambda: any(key.endswith("/index") for key in s3.keys(s3.name)))
    with cloud.lock:
        cloud.internet = cloud.internet * routed
        cloud.ours[0].halt("TERMINATED")
    user("wait")
    assert user.scores() == [7] and s3.keys(s3.name) == []
    assert (user.project / "results/g/checkpoints").exists() != routed


@pytest.mark.slow
def test_keys_that_dont_work_are_found_before_anything_is_rented(user, cloud, s3):
    paid_grid(user, bucket=f"s3://{s3.name}")
    user.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
    assert "SignatureDoesNotMatch" in user.submit(code=2).stderr and not cloud.ours


@pytest.mark.slow
def test_a_cancelled_cells_last_checkpoint_goes_to_the_bucket(user, cloud, s3):
    paid_grid(user, 1, SAVES_ON_TERM, bucket=f"s3://{s3.name}")
    user.submit("--detach")
    wait_until_it_waits(user)
    user("cancel", "--yes")
    assert not (user.project / "results/g/checkpoints").exists()
    user.submit()
    assert user.scores() == [42]


@pytest.mark.slow
def test_inputs_go_to_the_bucket_once_and_a_pod_fetches_them_with_the_daemon_killed(user, cloud, s3):
    for number, name in enumerate("abc", 1):
        write_checkpoint(user, name, number, 70 * MIB if name == "a" else 2 * MIB)
    keys = KEYS | {"bucket": f"s3://{s3.name}", "canary": False, "env": {"n": "1"}, "estimate": "1s"}
    paid_grid(user, run=gated(READ), limits={"lease": "3s"}, **keys)
    assert "Uploading 3 inputs to the bucket" in user.submit("--detach").stderr
    wait_for(lambda: len(list(cloud.folder.glob("*/volume/spool/*"))) == 3)
    assert cloud.ours[0].box.received < MIB
    user.kill_daemon()
    open_gates(cloud)
    wait_for(lambda: not cloud.live)
    user("wait")
    assert user.scores() == [1, 2, 3] and len(cloud.ours) == 1

    for key in s3.keys(s3.name):
        s3.spoil(s3.name, key, b"2" + bytes(511), b"9" + bytes(511))
    said = user.submit("--rerun", "--where", "ckpt=ck/b").stderr
    assert "Uploading" not in said and "could not get ck/b from the bucket" in said
    assert user.scores() == [2]
