"""Whole runs on Vast and Lambda, and across providers."""

import json
import math
import time

import pytest

from tests.e2e.anywhere import GATED, grid_on, open_gate
from tests.standins.cloud import Fault
from tests.user import SCORE
from tests.waiting import wait_for


def grid(user, cells, run, provider, pods=None, **keys):
    grid_on(user, cells, run, pods, provider=provider, **keys)


def providers(user):
    return [json.loads(path.read_text())["provider"] for path in user.project.glob("results/g/cells/*/manifest.json")]


@pytest.mark.slow
def test_a_grid_finishes_across_providers_while_one_sells_out_and_another_is_down(user, clouds):
    vast, runpod, down = clouds("vast"), clouds("runpod"), clouds("lambda")
    down.faults.append(Fault(".*", 503, times=math.inf))
    vast.on_create = lambda _: len(vast.ours) == 2 and vast.sell_out()
    theirs = vast.add_pod("someone-elses")
    grid(user, 6, GATED, ["lambda", "runpod", "vast"], {"gpu": "A40", "max": 3})
    assert "lambda answered 503" in user.submit("--detach").stderr
    status = user.until(lambda status: status["cells"]["running"] == 3)
    assert [pod["provider"] for pod in status["pods"]["each"]] == ["vast", "vast", "runpod"]
    assert status["burn_rate"] == pytest.approx(sum(pod.rate for pod in vast.live + runpod.live), rel=1e-3)
    assert len(json.loads(user("pods", "--json", code=1).stdout)) == 3
    user.kill_daemon()
    for pod in vast.live + runpod.live:
        open_gate(pod)
    user("wait")
    assert user.scores() == [2, 4, 6, 8, 10, 12] and set(providers(user)) == {"vast", "runpod"}
    assert not vast.live and not runpod.live and theirs.status == "RUNNING"
    assert user.status()["spend"] == pytest.approx(vast.ledger + runpod.ledger, rel=0.15)
    remains = b"".join(pod.remains for pod in vast.ours + runpod.ours) + user.every_byte()
    assert not any(cloud.key.encode() in remains for cloud in (vast, runpod, down))


@pytest.mark.slow
def test_free_slots_come_first(user, cloud):
    user.grid(4, "sleep 600", pods={"provider": ["runpod", "local"]}, limits={"budget": 5}, canary=False)
    user.command = ["taskset", "-c", "0", *user.command]
    plan = json.loads(user("plan", "grid.yaml", "--json").stdout)
    assert [offer["provider"] for offer in plan["offers"]][:2] == ["local", "runpod"]
    user.submit("--detach", "--max-pods", "2")
    status = user.until(lambda status: status["cells"]["running"] == 2)
    assert [pod["provider"] for pod in status["pods"]["each"]] == ["local", "runpod"]
    assert "Reaped 2 of 2" in user("reap", "--all", "--yes").stderr and not cloud.live


@pytest.mark.slow
def test_a_setup_that_fails_on_free_slots_alone_does_not_end_the_run(user, cloud):
    grid(user, 1, SCORE, ["local", "runpod"], setup='[ "$FROM_THE_IMAGE" ]')
    user.submit()
    assert providers(user) == ["runpod"]


@pytest.mark.slow
def test_a_vast_pod_parks_and_another_destroys_itself_with_its_own_key(user, clouds):
    vast = clouds("vast")
    grid(
        user,
        1,
        f'[ "$FROM_THE_IMAGE" ] && [ -z "${{CONTAINER_API_KEY-}}" ]; {GATED}',
        "vast",
        limits={"budget": 5, "lease": "3s"},
    )
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    user.kill_daemon()
    open_gate(pod := vast.ours[0])
    wait_for(lambda: (pod.status, pod.ended_by) == ("EXITED", "itself"))
    user("wait")
    assert (user.scores(), len(vast.ours), vast.live) == ([2], 1, [])

    grid(
        user, 1, SCORE, "vast", setup="until [ -e /tmp/gate ]; do sleep 0.1; done", limits={"budget": 5, "lease": "3s"}
    )
    user.submit("--detach")
    wait_for(lambda: vast.live and vast.live[0].box and any("setup" in each for each in vast.live[0].box.commands()))
    user.kill_daemon()
    open_gate(pod := vast.live[0])
    wait_for(lambda: (pod.status, pod.ended_by) == ("TERMINATED", "itself"))


@pytest.mark.slow
def test_an_outbid_pod_is_cleaned_up_and_its_cell_resumes_at_last_on_demand(user, clouds):
    vast = clouds("vast")
    vast.asks = vast.asks[:3]
    run = f'cd "$FLEETD_CHECKPOINT"; [ ! -e n ] || {{ {SCORE}; exit; }}; echo >x; mv x n; sleep 600'
    grid(user, 1, run, "vast", {"spot": True, "gpu": "A40"}, retries=0)
    for ask in vast.asks:
        ask.min_bid = 0.25
    # The first bid fails, and leaves a contract.
    vast.faults.append(Fault("PUT .*/asks/.*", 200, {"success": False, "new_contract": 7000}, after=True))
    user.submit("--detach")
    wait_for(lambda: list(user.project.glob("results/g/checkpoints/*/n")))
    with vast.lock:
        vast.live[0].halt("EXITED")
    user("wait")
    assert user.home.log.read_text().count("it was outbid") == 2
    assert [pod.body.get("price") for pod in vast.ours] == [0.275, 0.275, None]
    assert (user.scores(), vast.live) == ([2], [])


@pytest.mark.slow
def test_lambda_runs_the_image_through_its_docker_and_warns_that_it_cant_stop_itself(user, clouds):
    cloud = clouds("lambda")
    run = """until [ -e /tmp/gate ]; do sleep 0.1; done
    echo "{\\"score\\": \\"$FROM_THE_IMAGE $PWD\\"}" >"$FLEETD_OUT/m.json" """
    grid(user, 1, run, "lambda", {"gpu": "RTX A6000", "image": "ghcr.io/me/evals:3"})
    assert "a lambda pod can't stop itself" in user.submit("--detach").stderr
    user.until(lambda status: status["cells"]["running"])
    user.kill_daemon()
    assert user("ssh", cloud.ours[0].name, "echo $FROM_THE_IMAGE").stdout == "ghcr.io/me/evals:3\n"
    open_gate(cloud.ours[0])
    user("wait")
    assert (user.scores(), cloud.live) == (["ghcr.io/me/evals:3 /fleetd/work"], [])
    assert not list(user.home.folder("host_keys").iterdir())


@pytest.mark.slow
def test_gpus_and_doctor_cover_every_provider_that_has_a_key(user, clouds):
    for kind in ("vast", "lambda"):
        clouds(kind)
    del user.config["providers"]["runpod"]
    user.configure()
    offers = json.loads(user("gpus", "--min-vram", "80GB", "--count", "1", "--json").stdout)
    assert [(offer["provider"], offer["gpu"]) for offer in offers] == [
        ("vast", "A100 SXM"),
        ("vast", "H100 SXM"),
        ("lambda", "H100 SXM"),
    ]
    said = user("doctor").stdout
    assert "vast balance: $100" in said and "lambda key: accepted" in said and "runpod" not in said


@pytest.mark.slow
def test_a_vast_image_with_a_user_of_its_own_runs_though_its_create_seemed_to_fail(user, clouds):
    vast = clouds("vast")
    vast.image_users["me/unprivileged"] = "nobody"
    vast.faults.append(Fault("PUT .*/asks/.*", 200, {"success": False}, after=True))
    grid(user, 1, SCORE, "vast", {"gpu": "A40", "image": "me/unprivileged", "max": 1})
    user.submit("--detach")
    wait_for(lambda: vast.ours and vast.ours[0].ended)
    user("wait")
    assert (user.scores(), len(vast.ours), vast.live) == ([2], 1, [])


@pytest.mark.slow
def test_a_vast_pod_is_emptied_before_its_offer_ends_and_another_does_the_rest(user, clouds):
    vast = clouds("vast")
    grid(user, 2, f"{SCORE}; [ ! -e /tmp/one ] || sleep 600; touch /tmp/one", "vast", {"max": 1})
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] == 1 and status["cells"]["running"])
    vast.ours[0].end_date = time.time() + 115
    wait_for(lambda: vast.ours[0].ended)
    user("wait")
    assert (user.scores(), len(vast.ours), vast.live) == ([2, 4], 2, [])
    assert vast.ours[0].ended_by == "account"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vast", "lambda"])
def test_reap_ends_a_large_fleet_within_the_providers_rates(user, clouds, kind):
    cloud = clouds(kind)
    del user.config["providers"]["runpod"]
    user.configure()
    pods = [cloud.add_pod(f"fleetd-00000000-{n:08x}") for n in range(70)]
    assert "Reaped 70 of 70" in user("reap", *(pod.name for pod in pods), "--any-home", "--force", "--yes").stderr
    assert {pod.status for pod in pods} == {"TERMINATED"}


@pytest.mark.slow
def test_a_lambda_pod_that_is_pulling_its_image_outlives_the_boot_timeout(user, clouds):
    cloud = clouds("lambda")
    grid_on(user, 1, SCORE, {"image": "large/image", "boot_timeout": "15s"}, provider="lambda")
    user.submit("--detach")
    user.until(lambda status: any("Pull complete" in (pod["note"] or "") for pod in status["pods"]["each"]))
    user("wait")
    assert (user.scores(), len(cloud.ours)) == ([2], 1)


@pytest.mark.slow
def test_a_vast_pod_is_kept_while_it_pulls_and_ended_once_it_cannot_start(user, clouds):
    cloud = clouds("vast")
    cloud.on_create = lambda pod: setattr(pod, "boots", len(cloud.ours) > 1)
    grid_on(user, 1, SCORE, {"boot_timeout": "15s"}, provider="vast")
    submit = user.start("submit", "grid.yaml", "--yes")
    (first,) = wait_for(lambda: cloud.ours)

    def pulls_for_a_while():
        first.status_msg = f"{int(time.time()):012x}: Download complete"
        return time.time() > first.created + 25

    wait_for(pulls_for_a_while)
    assert cloud.live == [first]
    first.status_msg = "Error response from daemon: failed to create task for container: OCI runtime create failed"
    assert "reports that it failed to start: Error response" in user.finish(submit).stderr
    assert (user.scores(), len(cloud.ours), cloud.live) == ([2], 2, [])
