"""How large the fleet gets, and who stays in it, under virtual time."""

import anyio
import pytest

from fleetd.shared.errors import Refused
from fleetd.shared.spec import Needs, Variant
from tests.sim.cloud import PRICE, SimProvider
from tests.sim.runs import ran_once


@pytest.mark.slow
@pytest.mark.parametrize(("cells", "replaced"), [(60, True), (14, False)])
def test_a_slow_pod_is_replaced_when_that_pays(h, cells, replaced):
    h.grid([30] * cells, canary=None)
    h.cloud.on_create = lambda pod: setattr(pod, "slowness", 3 if len(h.cloud.pods) == 4 else 1)
    h.play()
    assert ("far slower" in h.events, h.state, len(h.cloud.runs)) == (replaced, "done", cells)


@pytest.mark.parametrize("estimated", [True, False])
@pytest.mark.slow
def test_finish_within_is_met_by_a_fleet_well_under_the_most(h, estimated):
    h.grid([100] * 40, estimated=estimated, max_pods=16, finish_within=1800)
    h.play()
    assert h.query("select ended_at - created_at from run")[0][0] < 1800
    assert 3 <= len(h.cloud.ours) <= 4


def test_a_short_grid_gets_no_pod_that_cannot_repay_its_boot(h):
    h.grid([2] * 10, max_pods=8)
    h.play()
    assert len(h.cloud.ours) == 1


def test_a_pool_that_cannot_be_rented_does_not_starve_the_other(h, monkeypatch):
    async def rent(provider, order, real=SimProvider.rent):
        if order.needs.image:
            raise Refused("no such image")
        return await real(provider, order)

    monkeypatch.setattr(SimProvider, "rent", rent)
    alike = {"env": {}, "timeout": None, "retries": 1, "boot_timeout": 120, "setup_timeout": 120}
    h.grid(
        [500, 10, 500, 10], max_pods=1, variants=[Variant(needs=Needs(image=image), **alike) for image in ("x", None)]
    )
    h.play()
    assert (h.state, h.count("done")) == ("failed", 2)


def test_pods_follow_the_canary_and_each_goes_when_it_has_nothing_left(h):
    h.grid([400, 100, 100, 100, 100, 10])
    h.play()
    first, *others = h.cloud.ours
    assert h.cloud.runs[0][0] == "c5"
    assert len(others) == 2 and all(pod.created > first.up_at + 20 for pod in others)
    assert ran_once(h)
    assert h.ledger * 3600 / PRICE < 810 + sum(pod.up_at - pod.created + 20 for pod in h.cloud.ours)


def test_a_long_canary_passes_once_it_is_healthy(h):
    h.grid([1000] * 3, canary=60)
    h.play()
    assert h.cloud.ours[1].created - h.cloud.ours[0].created < 150


def test_a_pod_that_comes_late_takes_cells_back(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.stock = 3

    h.grid([900, *[100] * 12], estimated=False, canary=None)
    h.cloud.stock = 1
    h.play(script)
    assert ran_once(h)
    assert h.query("select 1 from attempt where state = 'returned'")


def test_money_is_kept_for_a_kind_of_pod_whose_offers_come_late(h, monkeypatch):
    offers = SimProvider.offers

    async def slow_for_one(provider, needs):
        await anyio.sleep(4 if needs.min_ram else 0)
        return await offers(provider, needs)

    monkeypatch.setattr(SimProvider, "offers", slow_for_one)
    alike = {"env": {}, "timeout": None, "retries": 1, "boot_timeout": 120, "setup_timeout": 120}
    variants = (Variant(needs=Needs(), **alike), Variant(needs=Needs(min_ram=64), **alike))
    h.grid([600, 600], max_pods=2, canary=None, budget=10, variants=variants)
    h.play()
    first, second = h.cloud.ours
    assert second.created < first.created + 30


def test_a_retry_of_a_live_run_rents_again_for_a_pool_that_was_given_up(h):
    def break_host(pod):
        pod.gpus = 0 if pod.order.needs.min_ram else 1

    async def script():
        await h.until(lambda: "will not run" in h.events)
        h.cloud.on_create = lambda pod: None
        (run,) = h.manager.runs.values()
        await h.manager.retry(run.row, run.credentials, 2000, {})
        h.kill()

    alike = {"env": {}, "timeout": None, "retries": 1, "boot_timeout": 120, "setup_timeout": 120}
    variants = (Variant(needs=Needs(), **alike), Variant(needs=Needs(min_ram=64), **alike))
    h.grid([1000, 10], max_pods=2, canary=None, variants=variants)
    h.cloud.on_create = break_host
    h.play(script)
    assert ran_once(h)
