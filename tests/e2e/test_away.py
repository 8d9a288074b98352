"""With real processes and real OpenSSH: the daemon dies, and pods look after their own bills."""

import json
import random
import time

import pytest

from tests.e2e.paid import COUNTED, gated, leave_mid_cell, open_gates, paid_grid, starts
from tests.waiting import wait_for


@pytest.mark.slow
def test_eight_kills_in_one_run(user, cloud):
    paid_grid(user, 24, f"sleep 0.$((n % 7 + 3)); {COUNTED}; {gated('true', after=23)}", {"max": 3}, estimate="n * 100")
    submit = user.start("submit", "grid.yaml", "--yes")
    moments = [
        lambda _: cloud.ours,
        lambda status: any(pod["state"] in ("preparing", "working") for pod in status["pods"]["each"]),
        lambda status: status["cells"]["done"],
        lambda _: len(cloud.ours) > 1,
        *[lambda status, done=done: status["cells"]["done"] >= done for done in sorted(random.sample(range(2, 20), 4))],
    ]
    killed = set()
    for moment in moments:
        user.until(moment)
        killed.add(user.daemon_pid())
        user.kill_daemon()
    open_gates(cloud)
    user.finish(submit)
    assert len(killed) == 8
    assert starts(cloud) == list(range(1, 25))
    assert user.scores() == [2 * n for n in range(1, 25)]
    assert not cloud.live


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "way"),
    [("stock", "rest"), pytest.param("dash", "graphql", marks=pytest.mark.slow), ("busybox", "graphql")],
)
def test_a_pod_with_results_parks_and_nothing_runs_again(user, cloud, image, way):
    cloud.pod_key_may_use = {way}
    pod = leave_mid_cell(user, cloud, pods={"image": image})
    wait_for(lambda: pod.status == "EXITED")
    assert pod.ended_by == "itself"
    pod.cards = []
    user("wait")
    assert (user.scores(), starts(cloud), cloud.ours, cloud.live) == ([2], [1], [pod], [])


@pytest.mark.slow
def test_a_parked_pod_that_wont_start_is_shown_and_waited_for(user, cloud):
    cloud.can_start = False
    pod = leave_mid_cell(user, cloud)
    cloud.sell_out()
    wait_for(lambda: pod.status == "EXITED")
    (shown,) = json.loads(user("pods", "--json").stdout)
    assert (shown["state"], shown["rate"]) == ("parked", pytest.approx(pod.rate, rel=0.001))
    user("status")
    user.until(lambda status: "won't start" in (status["reason"] or "") and 0 < status["burn_rate"] < 0.02)
    assert "parked" in user("status").stdout
    cloud.can_start = True
    user("wait")
    assert (user.scores(), starts(cloud), cloud.live) == ([2], [1], [])


@pytest.mark.slow
def test_a_parked_pod_that_never_gets_its_gpu_back_is_replaced(user, cloud):
    cloud.can_start = False
    parked = leave_mid_cell(user, cloud)
    wait_for(lambda: parked.status == "EXITED")
    said = user("wait").stderr
    assert "zero GPUs" in said and '"bucket"' in said
    assert (user.scores(), starts(cloud), len(cloud.ours), cloud.live) == ([2], [1, 1], 2, [])
    (result,) = user.project.glob("results/g/cells/*/manifest.json")
    assert result.stat().st_mtime < parked.ended


@pytest.mark.slow
def test_a_pod_with_nothing_to_fetch_terminates_itself(user, cloud):
    paid_grid(user, 1, setup="until [ -e /fleetd/data/gate ]; do sleep 0.1; done", limits={"lease": "3s"})
    user.submit("--detach")
    wait_for(lambda: list(cloud.folder.glob("*/volume/markers/setup")))
    user.kill_daemon()
    open_gates(cloud)
    wait_for(lambda: not cloud.live)
    assert cloud.ours[0].ended_by == "itself"
    user("wait")
    assert (user.scores(), starts(cloud), cloud.live) == ([2], [1], [])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.slow
def test_a_busy_pod_stops_at_the_end_of_its_share(user, cloud, restarts):
    # With no mount, a restart wipes the timers, and only the deadline in its env is left.
    cloud.gpus[0].price, cloud.takes_mounts = 180, not restarts
    paid_grid(user, 1, gated(), limits={"budget": 1.25})
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    user.kill_daemon()
    if restarts:
        with cloud.lock:
            cloud.ours[0].restart()
    wait_for(lambda: not cloud.live)
    assert cloud.ours[0].ended_by == "itself"
    assert cloud.ledger <= 1.25


@pytest.mark.slow
def test_a_pod_that_cant_park_holds_its_results_past_its_lease(user, cloud):
    cloud.takes_mounts = False
    pod = leave_mid_cell(user, cloud)
    lease_ends = int(pod.box.path("/fleetd/timers").read_text().split()[0])
    pod.box.path("/fleetd/data/gate").touch()
    wait_for(lambda: time.time() > lease_ends + 6)
    user("wait")
    assert (user.scores(), cloud.ours, pod.ended_by) == ([2], [pod], "account")


@pytest.mark.slow
def test_a_busy_pod_parks_sooner_only_once_it_has_results(user, cloud):
    paid_grid(
        user, 2, f'until [ -e "/fleetd/data/gate$n" ]; do sleep 0.1; done; {COUNTED}', canary=False, estimate="9 - n"
    )
    user.submit("--detach")
    wait_for(lambda: len(list(cloud.folder.glob("*/volume/spool/*"))) == 2)
    user.kill_daemon()
    (pod,) = cloud.ours
    timers, began = pod.box.path("/fleetd/timers"), time.time()
    ends, parks = timers.read_text().splitlines()
    assert int(ends.split()[0]) < int(parks) < int(ends.split()[1])
    timers.write_text(f"{ends}\n0\n")
    wait_for(lambda: time.time() > began + 3)
    assert pod.status == "RUNNING"
    (pod.folder / "volume/gate1").touch()
    wait_for(lambda: pod.status == "EXITED")


@pytest.mark.slow
def test_a_look_at_the_pods_with_no_daemon_does_not_fix_a_guessed_cost(user, cloud):
    cloud.gpus[0].price = 360
    pod = leave_mid_cell(user, cloud, limits={"lease": "3s", "budget": 100})
    wait_for(lambda: pod.status == "EXITED")
    parked = time.time()
    wait_for(lambda: time.time() > parked + 15)
    user("pods")
    user("wait")
    assert user.status()["spend"] < cloud.ledger + 0.8


@pytest.mark.slow
def test_a_new_key_takes_over_from_one_that_expired(user, cloud):
    paid_grid(user, 1, gated())
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    cloud.keys = {"rpa_THE_NEW_KEY_12345"}
    open_gates(cloud)
    status = user.until(lambda status: status["cells"]["done"] and "401" in (status["reason"] or ""))
    assert (status["state"], status["pods"]["live"]) == ("running", 1)
    user.env["RUNPOD_API_KEY"] = "rpa_THE_NEW_KEY_12345"
    user("pods", code=None)
    user("wait")
    assert not cloud.live


@pytest.mark.slow
@pytest.mark.parametrize(("program", "option"), [("caffeinate", "-i"), ("systemd-inhibit", "--what=idle")])
def test_idle_sleep_is_held_off_while_a_paid_pod_runs(user, cloud, tmp_path, program, option):
    (tmp_path / "bin").mkdir()
    holder = tmp_path / "bin" / program
    holder.write_text(f'#!/bin/sh\necho "$1" >{tmp_path}/held; for last; do :; done; "$last"; rm {tmp_path}/held\n')
    holder.chmod(0o755)
    user.env["PATH"] = f"{tmp_path / 'bin'}:{user.env['PATH']}"
    paid_grid(user, 1, gated())
    user.submit("--detach")
    wait_for(lambda: (tmp_path / "held").exists() and (tmp_path / "held").read_text() == f"{option}\n")
    open_gates(cloud)
    user("wait")
    wait_for(lambda: not (tmp_path / "held").exists())


@pytest.mark.slow
def test_two_pods_finish_the_grid_with_the_daemon_dead(user, cloud):
    paid_grid(user, 12, gated(), {"max": 2}, canary=False)
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"] == 2)
    wait_for(lambda: len(list(cloud.folder.glob("*/volume/spool/*"))) >= 12)
    user.kill_daemon()
    open_gates(cloud)
    wait_for(lambda: len(starts(cloud)) == 12)
    assert not user.daemon_pid()
    user("wait")
    assert (user.scores(), starts(cloud)) == ([2 * n for n in range(1, 13)], list(range(1, 13)))
