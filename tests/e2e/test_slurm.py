"""The `slurm` provider, against a real Slurm."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import slurm
from tests.conftest import lacking
from tests.user import SCORE
from tests.waiting import wait_for

pytestmark = pytest.mark.mostly_waits

ROOT = Path(__file__).parents[2]
COUNTED = f'echo "$n $SLURM_JOB_ID" >>~/starts; {SCORE}'
GATED = f'echo "$n $SLURM_JOB_ID" >>~/starts; until [ "$n" = 1 -o -e ~/gate ]; do sleep 0.1; done; {SCORE}'
HOG = "sbatch --parsable --gres=gpu:2 -o /dev/null --wrap 'sleep 600'"


def grid(user, cells, run, pods=None, **keys):
    user.grid(cells, run, pods={"provider": "hpc", "max": 1} | (pods or {}), **{"retries": 0} | keys)


def starts(cluster):
    file = cluster.path("/home/me/starts")
    return [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []


def open_gate(cluster):
    cluster.path("/home/me/gate").touch()


def assert_clean(cluster):
    assert (cluster.queue(), cluster.folders()) == ([], [])
    # The daemon goes on listing for a while, so a second look could catch its squeue.
    try:
        wait_for(lambda: not cluster.users_commands(), 20)
    except AssertionError:
        pytest.fail(f"still running: {cluster.users_commands()}")


@pytest.mark.slow
def test_the_demo_gives_the_same_table_as_on_local(user, cluster):
    shutil.copytree(ROOT / "configs/demo", user.project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("results"))
    tables = []
    for provider in ("local", "hpc"):
        user.submit("--provider", provider, "--rerun")
        tables.append([(row["params"], row["state"], row["metrics"]) for row in user.results()])
    assert tables[0] == tables[1] and all(metrics for _, _, metrics in tables[0])
    assert user.status()["provider"] == "hpc"
    assert_clean(cluster)


@pytest.mark.slow
def test_a_queue_a_scancel_and_a_killed_daemon_lose_nothing(user, cluster):
    hog = cluster.run(HOG).strip()
    grid(user, 3, f'[ "$FROM_THE_PROFILE" ]; {GATED}', setup="module load cuda; setsid sleep 1000 &", estimate="4 - n")
    user.submit("--detach")
    assert "queue" in user.until(lambda status: status["state"] == "waiting")["reason"]
    assert cluster.queue("%T %P %b %l") == ["PENDING gpu gres:gpu:a40:1 2:00:00"]
    cluster.run(f"scancel {hog}")
    user.until(lambda status: status["cells"]["done"] == 1 and len(starts(cluster)) == 2)
    cluster.run("scancel -u me")
    wait_for(lambda: len(starts(cluster)) == 3)
    user.kill_daemon()
    open_gate(cluster)
    user("wait")
    assert user.scores() == [2, 4, 6]
    assert [n for n, _ in starts(cluster)] == ["1", "2", "2", "3"] and len({job for _, job in starts(cluster)}) == 2
    assert_clean(cluster)


@pytest.mark.slow
def test_the_queue_is_no_boot_timeout_and_a_job_that_is_not_needed_is_cancelled(user, cluster):
    hog = cluster.run(HOG).strip()
    grid(user, 3, COUNTED, {"max": 3, "boot_timeout": "8s"})
    user.submit("--detach")
    jobs = wait_for(lambda: len(found := cluster.queue("%j")) == 3 and found)
    user.until(lambda status: status["_seconds"] > 20)
    assert cluster.queue("%j") == jobs
    cluster.run(f"scancel {hog}")
    user("wait")
    assert user.scores() == [2, 4, 6] and "did not answer" not in user.home.log.read_text()
    assert_clean(cluster)


@pytest.mark.slow
def test_a_job_waits_while_its_partition_has_no_node_for_it_or_takes_no_jobs(user, cluster):
    cluster.run("scontrol update PartitionName=gpu MinNodes=2 State=DRAIN")
    grid(user, 1, COUNTED)
    user.submit("--detach")
    user.until(lambda status: "partition not available" in (status["reason"] or ""))
    cluster.run("scontrol update PartitionName=gpu State=UP")
    user.until(lambda status: "queue (PartitionNodeLimit)" in (status["reason"] or ""))
    (job,) = cluster.queue("%i")
    cluster.run("scontrol update PartitionName=gpu MinNodes=1")
    user("wait")
    assert (user.scores(), starts(cluster)) == ([2], [("1", job)])
    assert_clean(cluster)


@pytest.mark.slow
def test_a_job_in_the_queue_does_not_hold_up_another_provider(user, cluster, cloud):
    cluster.run(HOG)
    grid(user, 3, SCORE, {"provider": ["hpc", "runpod"], "gpu": "A40", "max": 2}, limits={"budget": 5})
    user.submit()
    assert user.scores() == [2, 4, 6] and cloud.ours and not cloud.live
    assert user.home.log.read_text().count("A40 on gpu") == 1
    assert_clean(cluster)


@pytest.mark.slow
def test_each_pod_has_its_own_card_and_a_large_file_arrives_whole(user, cluster):
    run = 'echo "$CUDA_VISIBLE_DEVICES" >>~/cards; until [ "$(wc -l <~/cards)" = 2 ]; do sleep 0.1; done'
    grid(user, 2, f'{run}; head -c 30000000 /dev/urandom >"$FLEETD_OUT/big"; {SCORE}', {"max": 2, "gpu": "A40"})
    user.submit()
    assert sorted(cluster.path("/home/me/cards").read_text().split()) == ["0", "1"]
    assert [Path(row["dir"], "big").stat().st_size for row in user.results()] == [30_000_000] * 2


@pytest.mark.slow
def test_a_preempted_cell_goes_on_from_its_checkpoint(user, cluster):
    grid(user, 1, f'cd "$FLEETD_CHECKPOINT"; [ ! -e n ] || {{ {SCORE}; exit; }}; echo >x; mv x n; sleep 600')
    user.submit("--detach")
    wait_for(lambda: list(user.project.glob("results/g/checkpoints/*/n")))
    cluster.run("srun -p urgent --exclusive --gres=gpu:2 true")
    user("wait")
    assert user.scores() == [2] and "it was lost: its job" in user.home.log.read_text()
    assert_clean(cluster)


@pytest.mark.slow
def test_with_the_daemon_away_an_idle_job_ends_and_its_results_are_fetched_from_the_login_node(user, cluster):
    grid(user, 1, GATED.replace('"$n" = 1 -o', ""), limits={"lease": "3s"})
    user.submit("--detach")
    wait_for(lambda: starts(cluster))
    assert user("ssh", cluster.queue("%j")[0], "echo $SLURM_JOB_ID").stdout == f"{starts(cluster)[0][1]}\n"
    user.kill_daemon()
    open_gate(cluster)
    wait_for(lambda: not cluster.queue())
    user("wait")
    assert (user.scores(), len(starts(cluster))) == ([2], 1)
    assert_clean(cluster)


@pytest.mark.slow
def test_a_cell_that_would_not_fit_goes_to_a_fresh_job_and_one_that_fits_none_fails(user, cluster):
    user.configure(hpc=cluster.config | {"time": "1m"})
    run = f'echo "$n $SLURM_JOB_ID" >>~/starts; sleep $((n == 1 ? 600 : 30)); {SCORE}'
    grid(user, 3, run, {"max": 2}, estimate="30s")
    assert "may take longer" not in user.submit(code=1).stderr
    assert user.scores() == [None, 4, 6] and "time limit" in user.results()[0]["error"]
    assert len({job for _, job in starts(cluster)}) == len(starts(cluster)) == 3
    assert_clean(cluster)


@pytest.mark.slow
def test_a_controller_that_is_down_costs_nothing(user, cluster):
    grid(user, 2, GATED, estimate="3 - n")
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] == 1 and len(starts(cluster)) == 2)
    cluster.run("scontrol shutdown slurmctld")
    open_gate(cluster)
    user.until(lambda status: "Unable to contact" in (status["reason"] or ""))
    wait_for(lambda: "link lost" in user.home.log.read_text())
    cluster.run("slurmctld")
    user("wait")
    assert (user.scores(), len(starts(cluster))) == ([2, 4], 2)


@pytest.mark.slow
def test_what_the_cluster_would_refuse_is_said(user, cluster):
    for settings, pods, said in [
        ({"partition": "gup"}, {}, 'did you mean "gpu"'),
        ({"time": "1-00:00:00"}, {}, "allows a job 2h"),
        ({}, {"gpu": "H100"}, "it has A40"),
        ({}, {"gpus": 4}, "a cell runs on one machine"),
    ]:
        user.configure(hpc=cluster.config | settings)
        grid(user, 1, SCORE, pods)
        assert said in user.submit(code=2).stderr
    user.configure(hpc=cluster.config | {"options": "--constraint=none"})
    grid(user, 1, SCORE)
    assert "Invalid feature" in user.submit(code=1).stderr
    # As a cluster with accounting would answer.
    said = "QOSMaxWallDurationPerJobLimit\\nJob violates accounting/QOS policy (job submit limit, user's size...)"
    (sbatch := cluster.path("/usr/local/bin/sbatch")).write_text(f'#!/bin/sh\nprintf "{said}" >&2; exit 1')
    sbatch.chmod(0o755)
    grid(user, 1, SCORE, estimate="6h")
    refused = user.submit(code=1).stderr
    assert "may take longer than the 1h58m" in refused and "QOSMaxWall" in refused
    assert_clean(cluster)


@pytest.mark.slow
def test_on_the_login_node_itself_cells_get_the_submitting_shell(tmp_path, boxes):
    lacking(slurm.why_unavailable())
    cluster = slurm.Cluster(tmp_path / "slurm", volume=(ROOT, ROOT))
    grid = {
        "matrix": {"n": [1]},
        "setup": "mine",
        "run": """echo "{\\"said\\": \\"$MINE ${VAST_API_KEY-}\\"}" >"$FLEETD_OUT/m.json" """,
    }
    script = f"""set -e
        export FLEETD_HOME=~/state MINE=hello VAST_API_KEY=not-for-the-pods; mkdir -p ~/state ~/g; cd ~/g
        mine() {{ :; }}; export -f mine
        echo '{{listen: "127.0.0.1:0", providers: {{slurm: }}}}' >~/state/config.yaml
        echo '{json.dumps(grid)}' >grid.yaml
        {sys.executable} -m fleetd submit grid.yaml --provider slurm >&2
        {sys.executable} -m fleetd results --format json
    """
    try:
        done = subprocess.run([*cluster.ssh("root"), "bash"], input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)[0]["metrics"] == {"said": "hello "}
        assert cluster.run("squeue -h") == ""
    finally:
        cluster.stop()
