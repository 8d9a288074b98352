"""A site that the cells need is down for a while."""

import math

import anyio
import pytest

from fleetd.planner.outage import LIMIT_SECONDS, SHORT_LIMIT_SECONDS
from tests.sim.pod import Outcome
from tests.sim.runs import runs_of


def outage(h, seconds, after=3):
    async def script():
        await h.until(lambda: h.count("done") >= after, step=0.1)
        h.outage_began, h.cloud.site_down_until = h.now(), h.now() + seconds

    return script


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("error", [b"429 Too Many Requests\n", b"the licence server said no\n"])
@pytest.mark.parametrize(("seconds", "pods"), [(15, 1), (15, 3), (300, 1), (300, 3)])
def test_an_outage_costs_no_cell_no_retry_and_no_pod(h, seconds, pods, error):
    h.grid([10] * 40, max_pods=pods, canary=None, retries=0)
    h.cloud.site_error = error
    h.play(outage(h, seconds, after=9))
    assert (h.state, len(h.cloud.ours)) == ("done", pods)
    assert "an outage" in h.cloud.met and h.events.count("may be a passing outage") == 1
    assert len(h.cloud.runs) < 40 + 14 * pods


@pytest.mark.slow
def test_the_status_says_why_the_pods_wait(h):
    async def script():
        await outage(h, 300)()
        await anyio.sleep(100)
        assert h.status()["reason"] == "waiting up to 6m for an outage to pass; no retry is used up"

    h.grid([10] * 20, max_pods=2)
    h.play(script)
    assert h.state == "done"


@pytest.mark.slow
def test_a_quota_that_runs_out_again_and_again_is_waited_for_each_time(h):
    async def script():
        for done in range(3, 18, 3):
            await outage(h, 300, after=done)()
            await anyio.sleep(300)

    h.grid([10] * 20, max_pods=1, retries=0)
    h.play(script)
    assert (h.state, len(h.cloud.ours)) == ("done", 1)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_an_outage_that_never_ends_bills_for_the_limit_and_then_stops_the_run(h, restarts):
    async def script():
        await outage(h, math.inf, after=6)()
        while restarts and h.state == "running":
            await anyio.sleep(100)
            h.kill()

    h.grid([10] * 60, max_pods=3, canary=None)
    h.play(script)
    waited = max(pod.ran_until for pod in h.cloud.ours) - h.outage_began
    assert h.state == "failed" and LIMIT_SECONDS < waited < LIMIT_SECONDS + 150
    assert "still fail after a wait of 6m" in h.events


def test_a_grid_that_never_passes_is_not_waited_for_long(h):
    h.grid([(10, "meets a 503")] * 40, max_pods=8)
    h.play()
    assert (h.state, len(h.cloud.ours)) == ("failed", 2)
    assert sum(pod.ran_until - pod.up_at for pod in h.cloud.ours) < SHORT_LIMIT_SECONDS + 80


def test_one_cell_that_always_meets_a_503_fails_and_holds_up_no_other(h):
    h.grid([(20, "meets a 503"), *[10] * 30], max_pods=1)
    h.play()
    (pod,) = h.cloud.ours
    assert (h.count("done"), h.count("failed")) == (30, 1)
    assert pod.ran_until - pod.up_at < 30 * 10 + 60


def test_an_outage_during_the_first_setup_costs_no_run(h):
    def on_create(pod):
        if len(h.cloud.ours) == 1:
            h.cloud.site_down_until = pod.up_at + 30

    h.grid([10] * 6, max_pods=4, canary=None)
    h.cloud.on_create = lambda pod: (setattr(pod, "up_at", pod.created + 3), on_create(pod))
    h.play()
    assert h.state == "done" and h.events.count("its setup exited") > 2


@pytest.mark.parametrize(("outage_seconds", "state"), [(30, "done"), (math.inf, "failed")])
def test_with_keep_the_first_pod_tries_its_setup_again_and_no_second_is_rented(h, outage_seconds, state):
    def on_create(pod):
        h.cloud.site_down_until = pod.up_at + outage_seconds

    h.grid([10] * 2, max_pods=1, keep=60)
    h.cloud.on_create = on_create
    h.play()
    assert h.state == state and len(h.cloud.ours) == 1
    assert "passing outage" in h.events and "its time is up" in h.events
    assert 2 < h.cloud.setups < 10


@pytest.mark.slow
def test_with_keep_a_slow_setup_that_meets_an_outage_is_tried_twice_and_its_pod_is_kept(h):
    h.grid([10] * 2, max_pods=1, keep=60, setup_timeout=1600, silence_timeout=60)
    h.cloud.setup = Outcome(1595, code=1, log=h.cloud.site_error)
    h.play()
    assert (h.state, len(h.cloud.ours), h.cloud.setups) == ("failed", 1, 2)
    assert "its time is up" in h.events


def test_cells_that_fail_among_passes_use_up_their_retries_as_usual(h):
    h.grid([(40 - n, "fails" if n % 2 else "good") for n in range(20)], max_pods=1)
    h.play()
    assert h.count("failed") == 10 and "outage" not in h.events
    assert runs_of(h).count("c1") == 2


@pytest.mark.slow
def test_a_host_whose_own_network_is_broken_is_replaced(h):
    def run_cell(pod, variables, resumed_from):
        h.cloud.site_down_until = math.inf if pod is h.cloud.pods[2] else 0
        try:
            return original(pod, variables, resumed_from)
        finally:
            h.cloud.site_down_until = 0

    original, h.cloud.run_cell = h.cloud.run_cell, run_cell
    h.grid([20] * 80, max_pods=2, canary=None, retries=0)
    h.play()
    assert h.state == "done" and "keep failing while other pods' pass" in h.events
    assert h.cloud.pods[2].ran_until - h.cloud.pods[2].up_at < LIMIT_SECONDS + 100


@pytest.mark.slow
def test_a_canary_that_passed_by_time_earns_the_whole_wait_and_the_fleet_stays_whole(h):
    async def script():
        await h.until(lambda: "the canary passed" in h.events)
        h.cloud.site_down_until = h.now() + 200

    h.grid([900] * 12, max_pods=4)
    h.play(script)
    assert h.state == "done" and "an outage" in h.cloud.met
    assert len({pod for _, pod, _ in h.cloud.runs[-8:]}) == 4


def test_a_restart_in_an_outage_that_names_no_server_fails_no_cell(h):
    async def script():
        await outage(h, 200, after=6)()
        await anyio.sleep(60)
        h.kill()

    h.grid([10] * 30, max_pods=2, canary=None, retries=0)
    h.cloud.site_error = b"the licence server said no\n"
    h.play(script)
    assert (h.state, h.crashes) == ("done", 1)


def test_the_last_cell_gets_the_whole_wait(h):
    h.grid([10] * 4, max_pods=1, retries=0)
    h.play(outage(h, 300, after=2))
    assert h.state == "done" and "an outage" in h.cloud.met
