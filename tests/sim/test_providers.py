"""Runs across two providers, on spot pods, and on pods that can't stop themselves."""

import math

import pytest

from fleetd.shared.spec import Needs, ProviderSettings
from tests.sim.cloud import OTHER
from tests.sim.history import BOTH


def rented(h):
    return [pod.provider for pod in h.cloud.ours]


@pytest.mark.slow
def test_the_cheaper_provider_is_used_as_far_as_its_stock_goes(h):
    h.cloud.other_stock = 2
    h.grid([600] * 9, **BOTH)
    assert (h.play().state, rented(h)) == ("done", [OTHER, OTHER, "sim"])


@pytest.mark.slow
def test_one_providers_outage_stops_no_other(h):
    async def script():
        await h.until(lambda: h.count("running") == 2)
        h.cloud.other_down_until = h.now() + 20_000
        await h.until(lambda: h.count("done") == 12)
        assert h.now() < h.cloud.other_down_until
        h.cloud.other_down_until = 0

    h.cloud.other_stock = 1
    h.grid([300] * 12, max_pods=2, canary=None, **BOTH)
    assert (h.play(script).state, rented(h)) == ("done", [OTHER, "sim"])


def test_an_outage_at_the_canarys_provider_stops_no_other(h):
    async def script():
        await h.until(lambda: h.count("done") == 3)
        assert h.now() < h.cloud.other_down_until
        h.cloud.other_down_until = 0

    h.cloud.on_create = lambda pod: pod.provider == OTHER and setattr(h.cloud, "other_down_until", h.now() + 20_000)
    h.grid([300] * 3, max_pods=2, **BOTH)
    assert (h.play(script).state, rented(h)[:2]) == ("done", [OTHER, "sim"])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("fault", "tries"), [("up_at", 1), ("dies_at", 3)])
def test_a_provider_whose_pods_keep_failing_is_passed_over(h, fault, tries):
    def spoil(pod):
        if pod.provider == OTHER:
            setattr(pod, fault, math.inf if fault == "up_at" else pod.up_at + 9)

    h.cloud.on_create = spoil
    h.grid([300] * 3, max_pods=1, **BOTH)
    assert (h.play().state, rented(h)) == ("done", [*[OTHER] * tries, "sim"])


@pytest.mark.slow
def test_the_last_of_the_budget_goes_to_an_offer_that_it_can_pay_for(h):
    h.cloud.on_create = lambda pod: pod.order.offer.spot and setattr(pod, "outbid_at", h.now() + 200)
    h.grid([300] * 22, max_pods=1, budget=1.3, needs=Needs(spot=True), **BOTH)
    assert h.play().state == "over_budget"


@pytest.mark.slow
@pytest.mark.parametrize(("life", "kinds"), [(200, [True, True, False]), (3000, [True] * 3)])
def test_spot_is_left_only_when_lost_work_outweighs_its_discount(h, life, kinds):
    h.cloud.on_create = lambda pod: pod.order.offer.spot and setattr(pod, "outbid_at", h.now() + life)
    h.grid([300] * 22, max_pods=1, retries=0, needs=Needs(spot=True), **BOTH)
    assert (h.play().state, [pod.order.offer.spot for pod in h.cloud.ours]) == ("done", kinds)


@pytest.mark.slow
def test_cells_that_take_spot_pods_down_move_to_on_demand_ones_and_fail_there(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        # The hours in which nobody saw the first pod must not pass for useful work on spot.
        h.nap(8 * 3600)

    h.cloud.spot_life = 1e9
    h.grid([(100, "poison")] * 2, max_pods=1, needs=Needs(spot=True), **BOTH)
    h.play(script)
    assert [pod.order.offer.spot for pod in h.cloud.ours] == [True] * 3 + [False] * 6
    assert (h.state, h.events.count("given up after 3 attempts")) == ("failed", 2)


@pytest.mark.slow
def test_with_no_watchdog_the_daemon_holds_the_budget(h):
    h.grid([100] * 40, budget=2, other_providers=(ProviderSettings(name=OTHER, kind="lambda"),))
    assert (h.play().state, set(rented(h))) == ("over_budget", {OTHER}) and 1.5 < h.ledger <= 2


def test_an_outbid_pods_disk_is_counted_while_the_daemon_is_away(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.live
        pod.outbid_at, h.cloud.other_stock = h.now() + 10, 0
        h.nap(8 * 3600)

    h.grid([100], max_pods=1, needs=Needs(spot=True), **BOTH)
    h.cloud.spot_life = 1e9
    h.play(script)
    outbid = h.cloud.ours[0]
    assert "it was outbid" in h.events and outbid.storage > 7.9 * h.cloud.storage_rate
    assert h.ledger_of(outbid.name).spend(h.now()) == pytest.approx(outbid.cost, rel=0.05)


def test_a_halted_pod_that_is_found_outbid_is_not_taken_to_have_ended_with_its_lease(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        (pod,) = h.cloud.live
        pod.outbid_at = h.now() + 900
        h.cloud.down_until = h.now() + 30
        h.cancel()
        await h.until(lambda: h.query("select 1 from pod where state = 'terminating'"), step=0.001)
        h.kill(3600)

    h.grid([3000], max_pods=1, needs=Needs(spot=True), **BOTH)
    h.cloud.spot_life, h.cloud.bills = 1e9, False
    h.play(script)
    assert h.cloud.ours[0].outbid and h.spend >= h.ledger > 900 * h.cloud.ours[0].rate / 3600
