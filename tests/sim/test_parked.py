"""What a pod that stopped itself is charged, and when its results may be given up."""

from dataclasses import replace

import anyio
import pytest

from fleetd.shared.offers import Status
from tests.sim.cloud import PRICE, SimProvider
from tests.sim.runs import ran_once

HOUR = 3600


@pytest.mark.parametrize(("seconds", "can_park"), [(1200, False), (2800, True)])
def test_a_pod_with_nothing_to_park_keeps_back_no_night(h, seconds, can_park):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.nap(3100)

    h.grid([seconds], budget=3.6, max_pods=1)
    h.faults.no_mount = not can_park
    h.play(script)
    assert (h.state, len(h.cloud.runs)) == ("done", 1)


@pytest.mark.parametrize("bills", [False, True])
def test_a_guessed_cost_is_put_right_after_a_restart(h, bills):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3)
        h.nap(8 * HOUR)
        await h.until(lambda: "found stopped" in h.events, step=0.01)
        h.kill()

    h.grid([300] * 24, canary=None, budget=20)
    h.cloud.bills = bills
    h.play(script)
    assert (h.state, h.spend) == ("done", pytest.approx(h.ledger, rel=0.05))


def refuses_to_start(h, cells, hours):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == cells)
        h.faults.wont_start = 1
        h.nap(20 * HOUR)
        await anyio.sleep(hours * HOUR)
        h.faults.wont_start = 0

    return script


@pytest.mark.slow
def test_a_pod_that_wont_start_is_not_given_up_on_a_guess(h):
    h.grid([100], budget=20, max_pods=1)
    h.cloud.bills = False
    h.play(refuses_to_start(h, 1, 2))
    assert (h.state, len(h.cloud.runs)) == ("done", 1)


@pytest.mark.slow
def test_a_pod_that_is_short_waits_for_what_another_parked_pod_holds(h):
    h.grid([100] * 40, canary=None, budget=20, max_pods=2)
    h.cloud.on_create = lambda pod: len(h.cloud.pods) == 3 and setattr(pod, "slowness", 30)
    h.play(refuses_to_start(h, 2, 5.5))
    assert "ran out before" not in h.events


@pytest.mark.parametrize("bills", [True, False])
def test_a_night_parked_is_not_counted_as_a_night_running(h, bills):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3)
        h.nap(8 * 3600)

    h.grid([300] * 12, canary=None, budget=10)
    h.cloud.bills = bills
    h.play(script)
    assert ran_once(h)
    assert h.events.count("found stopped") == 3
    assert h.spend == pytest.approx(h.ledger, rel=0.03)


def test_a_pod_that_cannot_park_holds_its_results(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.nap(3600)

    h.grid([60])
    h.faults.no_mount = 1
    h.play(script)
    assert ran_once(h)


@pytest.mark.parametrize(("hours", "holds"), [(14, True), (200, False)])
def test_pods_parked_by_their_share_kept_enough_for_a_night_and_are_fetched_after_any_time(h, hours, holds):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3)
        h.kill(hours * 3600)

    h.grid([1000] * 100, canary=None, budget=24)
    h.play(script)
    assert h.state == "over_budget" and h.events.count("found stopped") == 3
    assert h.count("done") == len(h.cloud.runs) - 3 >= 15
    assert (h.ledger <= 24) == holds


@pytest.mark.parametrize("away", ["nap", "kill", "offline"])
@pytest.mark.parametrize("hours", [0.9, 1.85, 4])
@pytest.mark.slow
def test_parked_results_survive_a_return_with_no_network(h, away, hours):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 3)
        h.cloud.down_until = h.now() + hours * 3600 + 20
        for pod in h.cloud.ours:
            pod.cut_until = h.cloud.down_until
        if away != "offline":
            getattr(h, away)(hours * 3600)

    h.grid([300] * 12, canary=None, budget=20)
    h.play(script)
    assert ran_once(h)
    assert h.spend == pytest.approx(h.ledger, rel=0.05)


def test_a_parked_pod_that_wont_start_is_waited_for(h):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 2)
        h.faults.wont_start = 1
        h.nap(8 * 3600)
        await anyio.sleep(2000)
        h.kill()
        await anyio.sleep(2000)
        assert h.status()["spend"] < h.ledger * 1.2
        h.faults.wont_start = 0

    h.grid([300] * 40, max_pods=1, budget=1.5)
    h.play(script)
    assert h.count("done") == len(h.cloud.runs) - 1 > 2


@pytest.mark.slow
@pytest.mark.timeout(480)  # it plays many hours, on a core that other tests share
def test_a_parked_pod_that_never_starts_is_given_up_only_by_the_budget(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.faults.wont_start = 1
        h.nap(600)

    h.grid([100], budget=0.5)
    h.play(script)
    assert "given up, because the budget ran out before it was drained: cell=c0" in h.events
    assert h.ledger > 0.45


@pytest.mark.slow
def test_starts_that_come_to_nothing_are_named_and_not_charged(h):
    async def script():
        await h.until(lambda: len(h.cloud.runs) == 2)
        h.cloud.ignores_starts, h.cloud.stock = True, 0
        h.nap(3600)
        await anyio.sleep(3600)
        before = h.status()["spend"]
        await anyio.sleep(3600)
        assert "still lists it as stopped" in h.status()["reason"]
        assert h.status()["spend"] - before < 0.06 * PRICE
        h.cloud.ignores_starts, h.cloud.stock = False, 1

    h.grid([100] * 30, max_pods=1, budget=8)
    h.play(script)
    assert ran_once(h)


def test_a_pod_that_parks_again_and_again_unseen_is_not_given_up_on_a_guess(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.ours
        for _ in range(4):
            h.kill(HOUR)
            await h.until(lambda: pod.status == "stopped", step=0.1)
            await h.until(lambda: pod.status == "running", step=0.1)
        assert h.count("done") == 0 and h.spend > 1 > h.ledger

    h.grid([60], budget=1)
    h.cloud.bills = False
    h.play(script)
    assert ran_once(h) and h.crashes == 4


def test_a_start_is_charged_while_a_stale_listing_still_shows_the_pod_stopped(h, monkeypatch):
    in_full, stale_listings = SimProvider._in_full, []

    def lagging(provider, pod):
        listed = in_full(provider, pod)
        if pod.restarting and h.now() < pod.ran_from + 40:
            stale_listings.append(h.now())
            return replace(listed, status=Status.STOPPED, rate=h.cloud.storage_rate, address=None)
        return listed

    async def script():
        await h.until(lambda: h.cloud.runs)
        h.nap(HOUR)
        await h.until(lambda: len(stale_listings) >= 5)
        assert h.status()["burn_rate"] == pytest.approx(PRICE)

    monkeypatch.setattr(SimProvider, "_in_full", lagging)
    h.grid([60])
    h.cloud.bills = False
    h.play(script)
    assert ran_once(h) and len(stale_listings) > 5 and len(h.cloud.ours[0].start_calls) == 1
    assert h.ledger <= h.spend < h.ledger + 15 * PRICE / HOUR


def test_a_container_that_restarts_as_its_timer_ends_is_charged_until_it_is_back(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.ours
        _, share_ends, _ = pod.timers
        pod.restarts_at = share_ends - 1
        h.nap(HOUR)
        assert pod.status == "gone" and pod.ran_until > share_ends + 25

    h.grid([1000], estimated=False, budget=0.3)
    h.cloud.bills = False
    h.play(script)
    (pod,) = h.cloud.ours
    assert h.state == "over_budget" and pod.cost <= h.spend < pod.cost + 60 * PRICE / HOUR


def test_a_link_that_outlives_a_sleep_renews_no_timer(h):
    def told_to_stop_at():
        return h.query("select stops_at from pod")[0][0]

    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.ours
        timers = pod.timers
        await h.until(lambda: pod.timers != timers, step=0.05)
        # The next renewal falls due just after the sleep, before the daemon has noticed that it slept.
        await anyio.sleep(h.spec.lease / 4 - 0.2)
        before = told_to_stop_at()
        h.nap(2 * HOUR)
        await h.until(lambda: "found stopped" in h.events, step=0.05)
        assert told_to_stop_at() == before and h.spend < 1.3

    h.grid([100], budget=1)
    h.cloud.bills = False
    h.play(script)
    assert ran_once(h)


def test_a_pod_that_was_dearer_than_offered_keeps_its_reserve_while_it_is_parked(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.ours
        # Its first deadline was worked out from the offer's price, and the timer that replaced it from the real one.
        assert pod.timers[1] < pod.deadline - 60
        h.faults.wont_start = 1
        h.nap(HOUR)
        await h.until(lambda: len(pod.start_calls) >= 20)
        assert pod.status == "stopped"
        h.faults.wont_start = 0

    h.grid([400], budget=1)
    h.faults.markup, h.cloud.bills = 1, False
    h.play(script)
    (pod,) = h.cloud.ours
    assert ran_once(h) and len(pod.start_calls) > 20


def test_a_reserve_that_a_draining_pod_has_spent_is_not_spent_again(h):
    def die_once_it_may_use_its_last_seconds(pod, timers):
        check_timers(pod, timers)
        if h.now() + timers.stop_in > pod.created + 139 and not pod.parked_at:
            h.kill(HOUR)

    check_timers, h.check_timers = h.check_timers, die_once_it_may_use_its_last_seconds
    h.grid([2000], budget=141 * PRICE / HOUR)
    h.cloud.bills = False
    h.play()
    (pod,) = h.cloud.ours
    assert pod.parked_at and not pod.start_calls and pod.cost - pod.storage <= h.spec.budget


def test_starts_that_the_daemon_could_not_watch_do_not_use_up_the_reserve(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.ours
        h.nap(200)
        for _ in range(3):
            await h.until(lambda: pod.advance(h.now()) or pod.status == "running", step=0.01)
            h.cloud.down_until = h.now() + 30
            await h.until(lambda: pod.advance(h.now()) or pod.status != "running", step=0.01)
        assert pod.status == "stopped"

    h.grid([60], budget=0.24, lease=40, estimated=False)
    h.cloud.bills, h.cloud.like_runpod = False, True
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours[0].start_calls) > 3
