"""Creates and terminates that go wrong, stock, prices and the budget."""

import math

import anyio
import pytest

from fleetd.daemon.state.credentials import CredentialStore
from fleetd.shared.errors import Unclear
from fleetd.shared.spec import Credentials
from tests.sim.cloud import PRICE
from tests.sim.runs import ran_once


def test_a_create_whose_reply_is_lost_after_cancel(h):
    def on_create(_):
        h.manager.cancel(*h.manager.runs)
        h.cloud.faults.lost_reply = 1

    async def script():
        await h.until(lambda: h.query("select 1 from event where text like '%may or may not%'"))
        h.cloud.faults.lost_reply = 0

    h.grid([20])
    h.cloud.on_create = on_create
    h.play(script)
    assert h.state == "cancelled" and h.ledger * 3600 / PRICE < 120


def test_a_pod_that_is_first_seen_after_cancel_had_its_listed_price_from_the_start(h):
    async def script():
        await h.until(lambda: "may or may not" in h.events, step=0.1)
        h.faults.lost_reply, h.cloud.down_until = 0, h.now() + 60
        h.manager.cancel(*h.manager.runs)

    h.grid([20])
    h.faults.markup, h.cloud.bills = 1, False
    h.cloud.on_create = lambda _: setattr(h.faults, "lost_reply", 1)
    h.play(script)
    (pod,) = h.cloud.ours
    assert h.state == "cancelled" and pod.rate == pytest.approx(1.2 * PRICE)
    assert h.spend == pytest.approx(pod.cost, rel=0.05)


def test_a_create_that_returns_after_cancel(h):
    h.grid([20])
    h.cloud.on_create = lambda _: h.manager.cancel(*h.manager.runs)
    h.play()
    assert (h.state, len(h.cloud.ours), h.cloud.runs) == ("cancelled", 1, [])


@pytest.mark.parametrize("hidden", [100, 600])
def test_a_pod_that_turns_up_long_after_an_unclear_create(h, hidden):
    def hide(pod):
        if not h.late:
            h.late.add(pod.name)
            h.faults.lost_reply, pod.listed_at, pod.up_at = 1, pod.created + hidden, math.inf

    async def script():
        await h.until(lambda: "may or may not" in h.events, step=0.1)
        h.faults.lost_reply = 0

    h.grid([200], max_pods=1)
    h.cloud.on_create, h.idle_allowance = hide, hidden
    h.play(script)
    assert ran_once(h)
    assert h.cloud.ours[0].cost < (hidden + 30) * PRICE / 3600
    assert h.spend == pytest.approx(h.ledger, rel=0.05)


def test_the_watch_for_a_late_pod_outlives_its_run_and_a_restart_and_keeps_only_the_key(h, monkeypatch):
    def hide_the_first(pod):
        if not h.late:
            h.late.add(pod.name)
            pod.listed_at, pod.up_at = pod.created + 3000, math.inf
            raise Unclear("the cloud did not answer")

    def stored():
        return CredentialStore(h.home).load(h.run_id())

    async def script():
        await h.until(lambda: h.cloud.runs)
        assert stored() == with_secret
        await h.until(lambda: h.state == "done")
        h.kill()
        await anyio.sleep(60)
        (late,) = h.cloud.live
        assert h.crashes == 1 and h.now() < late.listed_at - 2000
        assert stored() == Credentials(key="key")
        await h.until(lambda: not h.cloud.live)
        assert h.now() < late.listed_at + 30
        await anyio.sleep(late.created + 3800 - h.now())
        assert CredentialStore(h.home).run_ids() == []

    h.grid([30], max_pods=1)
    with_secret = Credentials(key="key", secrets={"HF_TOKEN": "hf_secret"})
    submission = h.submission().model_copy(update={"credentials": with_secret})
    monkeypatch.setattr(h, "submission", lambda _: submission)
    h.cloud.on_create = hide_the_first
    h.idle_allowance = 3000  # nothing can end a pod that has no watchdog yet and is in no listing
    h.play(script)
    assert ran_once(h)


def test_the_budget_holds_back_for_a_pod_that_ended_before_any_listing_had_it(h):
    def lose_the_first(pod):
        if len(h.cloud.ours) == 1:
            pod.listed_at, pod.dies_at = math.inf, pod.created + 40
            raise Unclear("the cloud did not answer")

    h.grid([10] * 60, max_pods=1, budget=0.5)
    h.cloud.on_create = lose_the_first
    h.play()
    unseen, second = h.cloud.ours
    assert "it was never created" in h.events and unseen.cost == pytest.approx(40 * PRICE / 3600)
    ((share,),) = h.query("select share from lease where pod = ?", second.name)
    assert h.state == "over_budget" and 0.4 < share <= 0.5 - unseen.cost


def test_an_unclear_create_just_before_a_long_sleep_does_not_use_up_the_budget(h):
    async def script():
        await h.until(lambda: "may or may not" in h.events, step=0.1)
        h.cloud.creates_fail = False
        h.nap(8 * 3600)
        # It wakes offline, and gives the pod up before a listing can show that there is none.
        h.cloud.down_until = h.now() + 60
        await h.until(lambda: h.query("select 1 from pod where state = 'terminating' and provider_id is null"))

    h.grid([100] * 3, max_pods=1, budget=1)
    h.cloud.creates_fail, h.cloud.bills = True, False
    h.play(script)
    assert ran_once(h) and "it was never created" in h.events
    # Nobody saw that there was no pod, so it is charged until its lease would have ended it.
    assert 0 < h.spend - h.ledger < 400 * PRICE / 3600


def test_a_terminate_is_retried_with_back_off(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.down_until, calls = h.now() + 3600, h.cloud.calls.total()
        await anyio.sleep(3500)
        assert h.state == "running" and 100 < h.cloud.calls.total() - calls < 300

    h.grid([10], lease=7200)
    h.play(script)
    assert ran_once(h) and "keeps trying" in h.events


def test_waiting_for_stock_is_gentle_on_the_api(h):
    async def script():
        await anyio.sleep(3600)
        assert (h.status()["state"], h.status()["reason"]) == ("waiting", "waiting for stock: sim has no A40")
        assert h.cloud.calls.total() < 400
        h.cloud.stock = 1

    h.grid([10])
    h.cloud.stock = 0
    h.play(script)
    assert ran_once(h)


def test_the_pods_own_price_sets_the_burn_rate(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        assert h.status()["burn_rate"] == pytest.approx(1.2 * PRICE)

    h.grid([100])
    h.faults.markup = 1
    h.play(script)
    assert h.spend == pytest.approx(h.ledger, rel=0.03)


@pytest.mark.slow
def test_the_budget_stops_renting_then_starting_and_is_not_left_unused(h):
    h.grid([100] * 100, budget=3)
    h.play()
    assert h.state == "over_budget" and 2.5 < h.ledger <= 3
    assert len(h.cloud.runs) - h.count("done") <= 1


@pytest.mark.slow
def test_an_hour_of_failing_creates_does_not_use_up_the_budget(h):
    async def script():
        await anyio.sleep(3600)
        assert "500" in h.status()["reason"]
        h.cloud.creates_fail = False

    h.grid([100] * 3, budget=2)
    h.cloud.creates_fail = True
    h.play(script)
    assert ran_once(h)


def test_a_lost_pod_that_turns_up_again_counts_as_one_failure(h):
    async def script():
        await h.until(lambda: h.cloud.ours and h.cloud.calls["pods"] > 2)
        pod = h.cloud.ours[0]
        h.late.add(pod.name)
        pod.up_at, pod.listed_at = math.inf, h.now() + 100
        await h.until(lambda: "turned up" in h.events and h.events.count("gone, after") == 2)
        (run,) = h.manager.runs.values()
        assert len(run.pools[0].past) == 1

    h.grid([600], max_pods=1)
    h.play(script)
    assert ran_once(h)
