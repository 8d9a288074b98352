"""Kept pods and their adoption, with real pods."""

import json
import time

import httpx
import pytest

from tests.e2e.anywhere import grid_on
from tests.e2e.paid import paid_grid
from tests.user import SCORE
from tests.waiting import wait_for

# Each command leaves a line outside the working folder.
COUNTING = {
    "setup": "echo setup >>~/ran",
    "service": {"run": "echo service >>~/ran; touch ~/up; sleep 1000", "ready": "test -e ~/up"},
}
SHOW = f'cat ~/ran version >"$FLEETD_OUT/saw"; {SCORE}'


def manifests(user):
    return [json.loads(path.read_text()) for path in user.project.glob("results/g/cells/*/manifest.json")]


def saw(user):
    return [(user.project / row["dir"] / "saw").read_text().split() for row in user.results()]


def edit_and_submit_twice(user, write_grid):
    """The second run has an edited file, and keeps no pod."""
    (user.project / "version").write_text("one")
    write_grid(run=SHOW, files=["version"], **COUNTING)
    first = user.submit("--keep", "10m")
    (pod,) = user.status()["pods"]["each"]
    (user.project / "version").write_text("two")
    second = user.submit()
    assert f"Adopts pod {pod['name'][-8:]}" in second.stderr
    assert "unchanged, and not run again: setup, service" in second.stderr
    assert saw(user) == [["setup", "service", "two"]]
    assert user.status()["pods"]["live"] == 0
    return first.stderr


@pytest.mark.slow
def test_a_local_pod_is_adopted(own_network, user):
    said = edit_and_submit_twice(user, lambda **keys: user.grid(1, pods={"max": 1}, **keys))
    assert "can't stop itself, so the daemon ends it" in said
    first_run = json.loads(user("runs", "--json").stdout)[1]["run"]
    assert {manifest["reused_pod_of"] for manifest in manifests(user)} == {None, first_run}


@pytest.mark.slow
def test_a_local_pod_is_kept_after_a_failed_setup(user):
    user.grid(2, pods={"max": 1}, setup="exit 1")
    assert user.submit("--keep", "10m", code=1).stderr.count("booting") == 1
    user.grid(2, pods={"max": 1}, setup="true")
    assert "booting" not in user.submit().stderr


@pytest.mark.slow
def test_a_setup_that_meets_an_outage_runs_again_on_the_first_pod(user):
    rate_limited_twice = "echo try >>~/tries; [ $(wc -l <~/tries) -gt 2 ] || { echo 'HTTP Error 429' >&2; exit 1; }"
    user.grid(2, pods={"max": 1}, setup=rate_limited_twice)
    said = user.submit("--keep", "10m").stderr
    assert said.count("booting") == 1 and "passing outage" in said
    assert user.scores() == [2, 4]
    assert (user.folder / "user/tries").read_text().split() == ["try"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "gpu"), [("vast", "A40"), ("lambda", None), ("modal", "L4"), ("skypilot", "L4")])
def test_a_pod_is_adopted_on_each_cloud(user, clouds, kind, gpu):
    cloud = clouds(kind)
    said = edit_and_submit_twice(user, lambda **keys: grid_on(user, 1, provider=kind, gpu=gpu, **keys))
    assert (len(cloud.ours), cloud.live) == (1, [])
    assert ("it bills on" in said.partition("Run ")[0]) == (kind == "lambda")


@pytest.mark.slow
def test_a_slurm_job_is_adopted(user, cluster):
    edit_and_submit_twice(user, lambda **keys: user.grid(1, pods={"provider": "hpc", "max": 1}, **keys))
    assert cluster.queue() == []


@pytest.mark.slow
def test_a_typo_a_missing_package_and_a_wrong_path_cost_one_pod(user, cloud):
    install = "mkdir -p ~/lib; echo 'score=7' >~/lib/scorer.sh"
    good = """. ~/lib/scorer.sh; printf '{"score": %s}' "$score" >"$FLEETD_OUT/metrics.json" """
    steps = [
        (f"ehco hello; {good.replace('metrics', 'mertics')}", "true", "ehco"),
        (good.replace("metrics", "mertics"), "true", "scorer.sh"),
        (good.replace("metrics", "mertics"), install, "metrics.json"),
    ]
    for run, setup, error in steps:
        paid_grid(user, 6, run, pods={"max": 3}, setup=setup, outputs=["metrics.json"])
        said = user.submit("--keep", "10m", code=1).stderr
        assert error in said and "is kept until" in said
    paid_grid(user, 2, good, setup=install, outputs=["metrics.json"])
    user.submit()
    assert (user.scores(), len(cloud.ours), cloud.live) == ([7, 7], 1, [])
    spends = [run["spend"] for run in json.loads(user("runs", "--json").stdout)]
    assert sum(spends) == pytest.approx(cloud.ledger, rel=0.15)


@pytest.mark.slow
def test_a_kept_pod_is_shown_and_reaped(user, cloud):
    paid_grid(user, 1, "exit 3", retries=0)
    assert "--keep 15m" in user.submit(code=1).stderr
    paid_grid(user, 1, "exit 3", retries=0, limits={"keep": "1h"})
    said = user.submit(code=1).stderr
    (pod,), status = cloud.live, user.status()
    until = status["pods"]["each"][0]["kept_until"]
    assert (status["state"], status["pods"]["kept"], until) == ("failed", 1, pytest.approx(time.time() + 3600, abs=120))
    assert "nothing is billing" not in said and f"${pod.rate:.2f}/h" in said
    assert json.loads(user("pods", "--json").stdout)[0]["kept_until"] == until
    assert "kept until" in user("pods").stdout and "kept until" in user("status").stdout
    assert "fleetd_kept_until_timestamp_seconds{" in httpx.get(f"{user.page()}metrics").text
    assert user("ssh", "n=1", "echo $n").stdout == "Welcome to the pod\n1\n"  # The greeting is from its .bashrc.
    user("stop", "--yes", code=1)
    user("reap", "--yes")
    assert (cloud.live, user.status()["pods"]["live"]) == ([], 0)


@pytest.mark.slow
def test_a_kept_pod_ends_itself_with_the_daemon_dead(user, cloud):
    paid_grid(user, 1)
    user.submit("--keep", "15s")
    until = user.until(bool)["pods"]["each"][0]["kept_until"]
    user.kill_daemon()
    (pod,) = cloud.ours
    wait_for(lambda: pod.status == "TERMINATED")
    assert pod.ended_by == "itself" and pod.ended > until - 3
    user("status")
    assert user.until(lambda status: not status["pods"]["live"])["state"] == "done"


@pytest.mark.slow
def test_the_next_run_sees_no_secret_or_file_of_the_first(user, cloud):
    user.env["TOKEN"] = "the-first-runs-token"
    (user.project / "old.txt").write_text("old")
    paid_grid(user, 1, secrets=["TOKEN"], files=["old.txt"], **COUNTING)
    user.submit("--keep", "10m")
    look = 'cat /proc/[0-9]*/environ >"$FLEETD_OUT/seen" || true'
    paid_grid(user, 1, f"test ! -e old.txt; {look}; {SCORE}", **COUNTING)
    user.submit()
    seen = (user.project / user.results()[0]["dir"] / "seen").read_bytes()
    assert b"FLEETD_POD" in seen and b"runs-token" not in seen
    assert len(cloud.ours) == 1 and b"runs-token" not in cloud.ours[0].remains
