"""Grids with a `download`."""

from collections import Counter

import pytest

from tests.sim.downloads import Model, add_downloads


def states_by_model(h):
    return set(h.query("select json_extract(params, '$.model'), state from cell"))


def test_only_the_first_download_makes_the_gpu_wait(h):
    h.grid([30] * 15, max_pods=1, canary=None)
    add_downloads(h, [60] * 5)
    h.play()
    assert h.state == "done" and len(h.cloud.fetched_models) == 5
    assert [round(seconds) for (seconds,) in h.query("select prepared_in from attempt where prepared_in")] == [60]
    ((pools,),) = h.query("select pools from run")
    assert pools.count("60.0") == 5


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("kind", "broken", "pods"), [("missing", 0, 3), ("missing", 2, 1), ("hangs", 0, 1)])
def test_a_broken_download_costs_only_its_own_cells(h, kind, broken, pods):
    h.grid([20] * 32, max_pods=pods, setup_timeout=90)
    add_downloads(h, [Model(30, kind if number == broken else "good") for number in range(4)])
    h.play()
    assert states_by_model(h) == {(f"sim-m{n}", "failed" if n == broken else "done") for n in range(4)}
    assert all(error.startswith("download ") for (error,) in h.query("select error from cell where state = 'failed'"))
    assert Counter(model for _, model in h.cloud.fetched_models)[f"sim-m{broken}"] < 16


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("pods", [1, 2])
def test_an_outage_of_the_download_site_costs_no_cell(h, pods):
    async def script():
        await h.until(lambda: h.count("done") >= 1)
        h.cloud.site_down_until = h.now() + 250

    h.grid([20] * 18, max_pods=pods, canary=None, retries=0)
    add_downloads(h, [10] * 6)
    # Only the downloads need the site.
    run_cell = h.cloud.run_cell

    def run_cell_offline(*arguments):
        down_until, h.cloud.site_down_until = h.cloud.site_down_until, 0
        outcome, h.cloud.site_down_until = run_cell(*arguments), down_until
        return outcome

    h.cloud.run_cell = run_cell_offline
    h.play(script)
    assert h.state == "done" and "a failed download" in h.cloud.met


def test_a_disk_with_no_room_to_fetch_ahead_is_reported_once(h):
    h.grid([30] * 9, max_pods=1, canary=None)
    add_downloads(h, [Model(20, "too large to fetch ahead")] * 3)
    h.play()
    assert h.state == "done" and h.events.count("no room to download ahead") == 1
