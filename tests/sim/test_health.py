"""Telling a bad host from a bad cell from a bad grid."""

import math

import anyio
import pytest

from fleetd.shared.spec import Needs
from tests.sim.cloud import PRICE
from tests.sim.pod import Outcome
from tests.sim.runs import ran_once, runs_of


def test_a_launch_that_does_nothing_is_noticed_in_seconds(h):
    h.grid([10], retries=0)
    h.cloud.on_create = lambda pod: len(h.cloud.pods) == 3 and setattr(pod, "take_next", lambda: None)
    h.play()
    assert ran_once(h) and "did not start" in h.events
    assert h.cloud.ours[0].cost * 3600 / PRICE < h.cloud.ours[0].up_at - h.cloud.ours[0].created + 120


def test_a_host_that_fails_every_cell_is_replaced_and_its_attempts_refunded(h):
    h.grid([60] * 20, retries=0, canary=None)
    h.cloud.on_create = lambda pod: setattr(pod, "breaks_cells", len(h.cloud.pods) == 4)
    h.play()
    assert h.state == "done" and "in a row failed" in h.events


@pytest.mark.parametrize("flaw", ["has a typo", "writes nothing", "fills the results disk"])
def test_a_command_that_would_fail_on_any_pod_costs_one(h, flaw):
    h.grid([(30, flaw)] * 40, max_pods=8)
    h.play()
    assert (h.state, len(h.cloud.ours), len(h.cloud.runs)) == ("failed", 1, 5)
    assert "your command failed in 5 cells in a row" in h.status()["reason"]


def test_a_setup_that_would_fail_on_any_pod_costs_one(h):
    h.grid([30] * 40, max_pods=8)
    h.cloud.setup = Outcome(5, code=1, log=b"ERROR: No matching distribution found for trnasformers\n")
    h.play()
    assert (h.state, len(h.cloud.ours)) == ("failed", 1)
    assert "trnasformers" in h.status()["reason"]


def test_a_small_grid_with_a_typo_is_retried_on_its_one_pod(h):
    h.grid([(30, "has a typo")] * 2)
    h.play()
    assert (h.count("failed"), len(h.cloud.ours), len(h.cloud.runs)) == (2, 1, 4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("flaw", ["setup", "fails", "kills its service"])
def test_a_grid_that_cannot_work_costs_two_pods(h, flaw):
    h.grid([(30, flaw)] * 40, max_pods=8)
    h.cloud.setup = Outcome(5, code=int(flaw == "setup"))
    h.play()
    assert (h.state, len(h.cloud.ours), h.count("done")) == ("failed", 2, 0)
    assert len(h.cloud.runs) < 2 * len(h.cells)


def test_bad_cells_fail_and_the_rest_go_on(h):
    h.grid([*[(200, "fails")] * 3, (20, "flaky"), *[30] * 10])
    h.play()
    assert (h.count("done"), h.count("failed")) == (11, 3)


def test_a_poison_cell_is_given_up_after_three_pods(h):
    h.grid([(100, "poison"), 50, 50, 10], retries=5)
    h.play()
    assert (h.count("done"), h.count("failed"), runs_of(h).count("c0")) == (3, 1, 3)


def test_a_lost_pod_keeps_what_was_fetched_and_names_the_cause(h):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3 and h.count("done") == 2)
        h.cloud.ours[0].end()

    h.grid([30] * 4, max_pods=1, retries=0)
    h.play(script)
    assert (h.state, len(h.cloud.runs)) == ("done", 5)
    assert "no longer lists it" in h.events


def test_a_cell_resumes_from_its_checkpoint_after_its_pod_is_lost(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.ours[0].dies_at = h.now() + 700

    h.grid([1000], retries=0)
    h.cloud.cells_save = True
    h.play(script)
    ((_, saved_seconds),), (_, second) = h.cloud.resumed, h.cloud.ours
    assert h.state == "done" and 600 <= saved_seconds <= 700
    assert second.ran_until - second.up_at < 1000 - saved_seconds + 30


def test_one_pods_trouble_does_not_hold_up_the_others(h):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3)
        stuck = h.cloud.ours[0]
        stuck.cut_since, stuck.cut_until = h.now(), math.inf
        await anyio.sleep(200)
        assert h.cloud.live == [stuck]

    h.grid([100] * 3, canary=None, lease=3600)
    h.play(script)
    assert h.state == "done" and "1 unfetched" not in h.events and "no answer on SSH" in h.events


def test_a_group_of_cells_that_fail_at_once_does_not_end_the_run(h):
    h.grid([*[(100, "fails at once")] * 20, *[10] * 20], max_pods=1)
    h.play()
    assert h.count("done") == 20


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ({"free_gb": 0.1}, "its disk is full"),
        ({"broken": True, "up_at": math.inf}, "failed to start"),
        ({"rate": 2 * PRICE}, "over max_price"),
    ],
)
def test_a_flawed_pod_is_replaced_before_it_gets_a_cell(h, flaw, said):
    h.grid([30], needs=Needs(max_price=PRICE))
    h.cloud.on_create = lambda pod: len(h.cloud.pods) == 3 and vars(pod).update(flaw)
    h.play()
    assert ran_once(h) and said in h.events and h.cloud.runs[0][1] is h.cloud.ours[1]


@pytest.mark.slow
def test_the_fleet_grows_again_once_a_result_clears_its_strikes(h):
    def on_create(pod):
        pod.gpus = 0 if 2 <= len(h.cloud.ours) <= 4 else 1

    h.grid([900] * 12, max_pods=4)
    h.cloud.on_create = on_create
    h.play()
    assert h.state == "done" and len({pod for _, pod, _ in h.cloud.runs}) == 4
