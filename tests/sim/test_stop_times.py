"""A provider that stops a pod at a time that the daemon sets, up to 90 seconds late."""

import math

import anyio
import pytest

from tests.sim.cloud import PRICE, STOP_LAG
from tests.sim.runs import ran_once


@pytest.fixture(autouse=True)
def like_runpod(h):
    h.cloud.like_runpod = True


def acts_after(h, lag):
    h.cloud.on_create = lambda pod: setattr(pod, "stop_lag", lag)


@pytest.mark.parametrize("bills", [True, False])
@pytest.mark.parametrize("budget", [0.3, 5])
def test_a_pod_that_never_starts_stays_within_the_budget_with_the_daemon_away(h, budget, bills):
    def never_starts(pod):
        pod.up_at, pod.stop_lag = math.inf, STOP_LAG

    async def script():
        await h.until(lambda: h.cloud.ours)
        h.cloud.stock = 0
        h.kill(3 * 3600)
        await h.until(lambda: not h.cloud.live)
        for run in h.manager.runs.values():
            h.manager.cancel(run.id)

    h.grid([10], budget=budget, max_pods=1)
    h.cloud.on_create, h.cloud.bills, h.cloud.storage_rate = never_starts, bills, PRICE / 1000
    h.play(script)
    (pod,) = h.cloud.ours
    assert pod.stopped_by_provider and 0.7 * budget < h.ledger <= budget
    assert 0.99 * h.ledger <= h.spend <= budget


def test_a_pod_whose_own_key_cannot_stop_it_is_stopped_and_then_fetched(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        await anyio.sleep(30)
        h.cloud.ours[0].watchdog = False
        h.kill(3 * 3600)

    h.grid([100], budget=2, max_pods=1)
    acts_after(h, 0)
    h.play(script)
    assert ran_once(h) and h.cloud.ours[0].stopped_by_provider
    assert h.ledger - h.cloud.ours[0].storage <= 2


@pytest.mark.slow
def test_it_is_pushed_back_as_the_share_grows(h):
    h.grid([3000, 50, 50], budget=4.5, canary=None)
    acts_after(h, 0)
    h.play()
    longest = next(pod for cell, pod, _ in h.cloud.runs if cell == "c0")
    assert ran_once(h) and longest.order.stop_at < longest.ran_until < longest.stop_at
    assert h.cloud.calls["stop time"] <= 8


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seconds", [120, 300, 1000])
def test_it_cuts_no_work_short_that_the_budget_pays_for(h, seconds):
    h.grid([10] * 200, budget=seconds * PRICE / 3600, max_pods=1, canary=None)
    acts_after(h, 0)
    h.play()
    assert h.state == "over_budget" and h.count("done") >= (0.85 * seconds - 70) // 10
    assert not any(pod.stopped_by_provider for pod in h.cloud.ours)


def test_it_is_pushed_back_before_a_resume(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.nap(8 * 3600)

    h.grid([100], budget=3, max_pods=1)
    acts_after(h, 0)
    h.play(script)
    (pod,) = h.cloud.ours
    assert ran_once(h) and len(pod.start_calls) == 1 and not pod.stopped_by_provider


def test_a_refusal_is_said_once_even_across_a_restart(h):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3)
        h.kill()

    h.grid([200] * 6, canary=None)
    h.cloud.takes_stop_times = False
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 3
    assert h.events.count("stopAt") == 1


@pytest.mark.slow
def test_work_is_planned_around_a_stop_time_that_cannot_be_moved(h):
    h.grid([300] * 12, budget=4.5, max_pods=3, canary=None)
    h.cloud.moves_stop_times, h.cloud.stock = False, 2
    acts_after(h, 0)
    h.play()
    assert ran_once(h) and h.events.count("stopAt") == 1
    assert not any(pod.stopped_by_provider for pod in h.cloud.ours) and h.cloud.ours[-1].stop_at is None
