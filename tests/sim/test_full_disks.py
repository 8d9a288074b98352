"""Pods whose disks fill up, and results that are too large for this machine."""

import anyio
import pytest

from tests.sim.runs import runs_of


def error_of(h, cell):
    return h.query("select error from cell where id = ?", f"id-{cell}")[0][0]


@pytest.mark.slow
def test_cells_that_each_fit_a_fresh_pod_are_all_done_at_no_charge(h):
    h.grid([60] * 30, max_pods=2, retries=0)
    h.cloud.downloads_per_disk = 2
    h.play()
    assert h.state == "done" and len(h.cloud.ours) >= 15
    assert "its disk is full after earlier cells" in h.events


def test_a_cell_that_fills_a_fresh_pod_fails_and_the_rest_go_on(h):
    h.grid([60] * 5 + [(50, "fills the disk")] + [40] * 20, max_pods=3)
    h.play()
    assert (h.count("done"), h.count("failed")) == (25, 1)
    assert runs_of(h).count("c5") == 2 and len(h.cloud.ours) <= 5
    assert "disk was full" in error_of(h, "c5") and '"pods.disk"' in error_of(h, "c5")


def test_a_grid_that_fits_no_pod_stops_after_four(h):
    h.grid([(60, "fills the disk")] * 30)
    h.play()
    assert (h.state, len(h.cloud.ours), len(h.cloud.runs)) == ("failed", 4, 4)
    assert "disks are too small" in h.status()["reason"]


def test_a_cell_that_fills_the_results_disk_fails_though_it_exits_with_0(h):
    h.grid([(60, "fills the results disk"), 30, 30], max_pods=1)
    h.play()
    assert (h.count("done"), len(h.cloud.ours)) == (2, 1)
    assert "until that disk was full" in error_of(h, "c0")


def test_an_oversized_result_is_named_with_its_size_and_the_rest_go_on(h):
    h.grid([(100, "oversized"), *[30] * 6], max_pods=1)
    h.play()
    (pod,) = h.cloud.ours
    assert (h.count("done"), runs_of(h).count("c0")) == (6, 1)
    assert "its result of 1,024.0 TiB was given up" in error_of(h, "c0")
    assert "paused" not in h.events and pod.ran_until - pod.up_at < 100 + 6 * 30 + 40


def test_an_idle_pod_keeps_an_oversized_result_for_a_lease_at_most(h):
    h.grid([(3000, "oversized")], lease=200)
    h.play()
    (pod,) = h.cloud.ours
    assert h.state == "failed" and 3200 < pod.ran_until - pod.up_at < 3260


def test_a_cancel_does_not_wait_for_an_oversized_result(h):
    async def script():
        await h.until(lambda: "Make room" in h.events)
        h.cancel()
        await anyio.sleep(20)
        assert h.state == "cancelled" and not h.cloud.live

    h.grid([(3000, "oversized")], lease=600)
    h.play(script)


@pytest.mark.slow
@pytest.mark.parametrize(("pods", "canary"), [(1, 300), (4, None)])
def test_large_cells_that_come_first_do_not_end_the_run_before_the_small_ones(h, pods, canary):
    h.grid([(200, "fills the disk")] * 5 + [60] * 6, max_pods=pods, canary=canary)
    h.play()
    assert h.count("done") == 6


@pytest.mark.slow
def test_many_oversized_results_in_a_row_hold_up_no_other_cell(h):
    h.grid([(100, "oversized")] * 8 + [60] * 10, max_pods=1, canary=None)
    h.play()
    assert (h.count("done"), h.count("failed")) == (10, 8)


@pytest.mark.slow
def test_when_no_result_fits_the_run_pauses_before_it_has_paid_for_many(h):
    async def script():
        await h.until(lambda: "fetching is paused" in h.events)
        await anyio.sleep(1000)
        assert not any(pod.status == "running" for pod in h.cloud.ours) and len(h.cloud.runs) < 10

    # The parked disk ends it, by using up the budget.
    h.grid([(100, "oversized")] * 30, max_pods=1, canary=None, budget=1.2)
    h.play(script)


def test_a_cell_that_was_overtaken_while_its_checkpoint_was_sent_is_not_blamed_for_the_full_disk(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.ours[0].dies_at = h.now() + 100

    h.grid([300, 20], max_pods=1, canary=None, retries=0)
    h.cloud.cells_save, h.cloud.downloads_per_disk = True, 1
    h.play(script)
    assert [cell for cell, _, _ in h.cloud.runs] == ["c0", "c1", "c0", "c0"] and h.state == "done"
