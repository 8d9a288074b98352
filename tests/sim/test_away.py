"""The daemon is killed, asleep or offline, and comes back."""

import math

import anyio
import pytest

from fleetd.daemon.api.commands import CommandHandler
from fleetd.protocol.pods import Access, ListPods
from fleetd.shared.errors import Unavailable
from tests.sim.cloud import PRICE, SimProvider
from tests.sim.runs import ran_once


def lose_the_terminates_reply(h, monkeypatch):
    async def release(_provider, _pod_id):
        h.cloud.ours[0].end()
        raise Unavailable("the cloud did not answer")

    monkeypatch.setattr(SimProvider, "release", release)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("second", range(0, 70, 3))
def test_killed_at_any_point_of_a_boot(h, second):
    async def script():
        await anyio.sleep(second / 8 if second < 12 else second)
        h.kill()

    h.grid([20, 20], max_pods=1)
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1


def test_killed_while_a_large_grid_is_taken_in(h):
    async def script():
        await h.until(lambda: h.count("queued"), step=0.001)
        assert not h.manager.store.runs()
        h.kill()
        await h.until(lambda: h.crashes and h.manager and h.manager.runs)
        assert (h.count("queued"), h.query("select count(*) from run")) == (9000, [(1,)])
        h.manager.cancel(*h.manager.runs)

    h.grid([1] * 9000)
    h.play(script)


def test_reap_sees_a_grid_that_is_still_being_taken_in(h):
    async def script():
        await h.until(lambda: h.count("queued"), step=0.001)
        survey = await CommandHandler(h.manager).call(ListPods(Access()))
        h.manager.cancel(survey["live"][0])

    h.grid([1] * 3000)
    assert h.play(script).state == "cancelled"


@pytest.mark.slow
def test_offline_for_hours_fails_no_cell_and_rents_nothing(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.down_until = h.cloud.ours[0].cut_until = h.now() + 7200
        await anyio.sleep(7000)
        status = h.status()
        assert (status["pods"]["live"], status["burn_rate"], status["cells"]["failed"]) == (1, PRICE, 0)
        assert "503" in status["reason"]

    h.grid([10_000], retries=0)
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1


@pytest.mark.slow
@pytest.mark.parametrize("away", ["nap", "kill"])
def test_after_eight_hours_away_it_polls_first_and_counts_the_cost(h, away):
    async def script():
        await h.until(lambda: h.cloud.runs)
        getattr(h, away)(8 * 3600)
        await anyio.sleep(20)
        assert h.status()["spend"] == pytest.approx(8 * PRICE, rel=0.01)

    h.grid([9 * 3600], retries=0)
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1


def test_a_pod_whose_key_cannot_stop_it_is_fetched_and_ended_on_the_return(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.kill(3600)

    h.grid([100] * 30, max_pods=1, budget=1)
    h.cloud.on_create = lambda pod: setattr(pod, "watchdog", False)
    h.play(script)
    assert h.state == "over_budget" and h.count("done") == len(h.cloud.runs)
    assert h.spend == pytest.approx(h.ledger, rel=0.01) and h.ledger < 3700 * PRICE / 3600


@pytest.mark.parametrize("ended_by", ["a call whose reply is lost", "someone else"])
def test_a_pod_that_parks_while_its_terminate_fails_has_its_disk_in_the_ledger(h, monkeypatch, ended_by):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.live
        h.cloud.down_until = h.now() + 60
        await h.until(lambda: "can't be terminated yet" in h.events)
        h.kill(8 * 3600)
        await h.until(lambda: h.crashes, step=0.001)
        assert pod.status == "stopped"
        if ended_by == "someone else":
            pod.end()
        else:
            lose_the_terminates_reply(h, monkeypatch)

    h.cloud.bills = False
    h.grid([20])
    h.play(script)
    assert ran_once(h) and h.ledger > 8 * h.cloud.storage_rate
    # `play` has checked that the high figure covers the disk. It counts as spend only where it is likely.
    assert (h.spend >= h.ledger) == (ended_by != "someone else")


def test_the_budget_holds_after_a_pod_that_never_started_has_gone_unseen(h):
    def first_never_starts(pod):
        pod.up_at, pod.dies_at = math.inf, pod.created + 900
        h.cloud.on_create = lambda _pod: None

    async def script():
        await h.until(lambda: h.query("select 1 from pod where state = 'booting'"))
        h.kill(1500)

    h.cloud.on_create, h.cloud.bills = first_never_starts, False
    h.grid([100] * 25, budget=2, max_pods=1, canary=None)
    h.play(script)
    assert h.count("done") and h.spend < h.ledger - 0.3 and h.ledger <= 2


def test_a_pod_that_cannot_park_and_outlasts_a_failed_terminate_is_charged_in_full(h, monkeypatch):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.ours[0].can_park, h.cloud.down_until = False, h.now() + 60
        await h.until(lambda: "can't be terminated yet" in h.events)
        lose_the_terminates_reply(h, monkeypatch)
        h.kill(3600)

    h.cloud.bills = False
    h.grid([20])
    h.play(script)
    assert ran_once(h) and h.spend >= h.ledger > PRICE
