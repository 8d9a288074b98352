"""The slices that pods really receive, from the daemon's own scheduler."""

from collections import Counter

import anyio
import pytest

from fleetd.daemon.controllers import connection
from fleetd.shared.spec import Needs, Variant
from tests.sim.closed_laptop import close_the_laptop
from tests.sim.cloud import PRICE, SimLink
from tests.sim.downloads import add_downloads
from tests.sim.runs import ran_once


@pytest.fixture
def slices(monkeypatch):
    """The cells of each slice that is sent to a pod, in the order of sending."""
    sent, send = [], SimLink.send

    async def record(link, orders):
        if orders.stage:
            sent.append([step.variables["cell"] for step in orders.stage.values()])
        return await send(link, orders)

    monkeypatch.setattr(SimLink, "send", record)
    return sent


def play_with_pods_that_boot_together(h, cells, pods):
    h.grid(cells, max_pods=pods, canary=None)
    h.cloud.on_create = lambda pod: setattr(pod, "up_at", pod.created + 20)
    h.play()
    assert ran_once(h)
    assert len({pod for _, pod, _ in h.cloud.runs}) == pods


def test_each_pod_gets_its_whole_part_at_once(h, slices):
    play_with_pods_that_boot_together(h, [20] * 52, pods=3)
    assert sorted(len(cells) for cells in slices) == [17, 17, 18]


def test_slices_are_sized_by_duration_and_the_long_cells_go_first(h, slices):
    play_with_pods_that_boot_together(h, [10] * 42 + [300] * 2, pods=3)
    assert {"c42", "c43"} < {cell for cell, _, _ in h.cloud.runs[:3]}
    seconds = [sum(h.cells[cell][0] for cell in cells) for cells in slices[:3]]
    assert sum(seconds) == 1020 and max(seconds) < 1.1 * 1020 / 3


@pytest.mark.parametrize(
    ("keys", "stock"),
    [({}, 4), ({"estimated": False}, 4), ({"estimated": False}, 2), ({"affinity": ("cell",)}, 4), ({}, 1)],
    ids=["estimate", "no estimate", "half in stock", "affinity", "one in stock"],
)
def test_a_closed_laptop_finishes_the_grid_on_twice_its_cost(h, keys, stock):
    cells = [100 + 20 * n for n in range(24)]
    h.cloud.stock = stock
    h.grid(cells, max_pods=4, budget=2 * sum(cells) * PRICE / 3600, canary=None, **keys)
    assert close_the_laptop(h, stock) == set(h.cells)
    assert ran_once(h) and h.state == "done"


def test_a_cell_that_costs_more_than_an_equal_share_ends_with_the_laptop_closed(h):
    h.grid([8000, 500, 500, 500], max_pods=4, budget=24_000 * PRICE / 3600, canary=None)
    assert close_the_laptop(h, 4) == set(h.cells)


@pytest.mark.slow
def test_no_cells_are_kept_for_a_pod_that_is_long_overdue(h):
    def on_create(pod):
        pod.up_at = pod.created + (20 if len(h.cloud.ours) <= 2 else 3000)

    async def script():
        await h.until(lambda: h.cloud.runs)
        await anyio.sleep(70)
        assert h.query("select count(*) from attempt where state in ('waiting', 'running')") == [(30,)]
        assert h.query("select count(*) from pod where state = 'booting'") != [(0,)]

    h.grid([200] * 30, max_pods=4, canary=None, boot_timeout=600)
    h.cloud.on_create = on_create
    h.play(script)


@pytest.mark.slow
def test_pods_that_come_into_stock_later_get_their_part_of_the_cells_and_the_budget(h):
    budget = 2 * 40 * 200 * PRICE / 3600

    async def script():
        await h.until(lambda: h.cloud.runs)
        await anyio.sleep(30)
        assert h.query("select share from lease where share > ?", 0.8 * budget)
        h.cloud.stock = 4

    h.cloud.stock = 1
    h.grid([200] * 40, estimated=False, max_pods=4, budget=budget, canary=None)
    h.play(script)
    cells_by_pod = Counter(pod for _, pod, _ in h.cloud.runs)
    assert ran_once(h) and len(cells_by_pod) == 4 and min(cells_by_pod.values()) >= 8


def two_pools():
    alike = {"env": {}, "timeout": None, "retries": 1, "boot_timeout": 120, "setup_timeout": 120}
    return Variant(needs=Needs(), **alike), Variant(needs=Needs(min_ram=64), **alike)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["plain", "pools", "models"])
def test_a_closed_laptop_finishes_the_grid_after_the_canary_with_no_estimate(h, kind):
    cells = [(50 + 3 * n) * (3 if n % 2 else 1) for n in range(18)]
    variants = two_pools() if kind == "pools" else ()
    h.grid(cells, estimated=False, max_pods=4, budget=3 * sum(cells) * PRICE / 3600, variants=variants)
    if kind == "models":
        add_downloads(h, [20] * 6)
    assert close_the_laptop(h, 4) == set(h.cells)
    assert ran_once(h) and h.state == "done"


def test_a_full_fleet_holds_no_money_back_for_a_pool_in_its_canary(h):
    cells = [100, 400] * 9
    budget = 2 * sum(cells) * PRICE / 3600
    h.grid(cells, max_pods=4, budget=budget, variants=two_pools())
    ended = close_the_laptop(h, 4)
    long_cells = {f"c{n}" for n in range(1, 18, 2)}
    assert long_cells <= ended and len(ended - long_cells) == 1, "the other pool had only its canary cell"
    assert h.state == "done" and h.spend <= budget


@pytest.mark.parametrize("crashes", [False, True])
def test_a_cancel_gives_a_large_slice_back_in_parts(h, monkeypatch, crashes):
    monkeypatch.setattr(connection, "_GIVEN_BACK_AT_ONCE", 5)

    def waiting():
        return h.query("select count(*) from attempt where state = 'waiting'")[0][0]

    async def script():
        await h.until(lambda: h.count("done") and waiting() > 20)
        before = waiting()
        h.cancel()
        await h.until(lambda: waiting() < before - 1, step=0.0005)
        assert waiting() > 5
        if crashes:
            h.kill()

    h.grid([100] * 40, max_pods=1, canary=None)
    h.play(script)
    assert (h.state, h.count("done"), h.count("cancelled"), h.cloud.live) == ("cancelled", 1, 39, [])
