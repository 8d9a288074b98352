"""The ETA that the real daemon shows, against when the run then ends."""

import math
import random
from statistics import median

import anyio
import pytest

from tests.sim.cloud import PRICE
from tests.sim.runs import ran_once


def uneven(count, seed=0):
    draw = random.Random(seed)
    return [round(10 * 40 ** draw.random()) for _ in range(count)]


def errors(h, every):
    """Plays the run, and gives the ETA's relative errors from 20% to 80% of it."""
    seen = []

    async def script():
        await h.until(lambda: h.states)
        while h.state == "running":
            seen.append((h.now(), h.status()["eta_seconds"]))
            await anyio.sleep(every)

    h.play(script)
    assert ran_once(h)
    ((start, end),) = h.query("select created_at, ended_at from run")
    return [abs(eta / (end - at) - 1) for at, eta in seen if 0.2 <= (at - start) / (end - start) <= 0.8]


@pytest.mark.slow
@pytest.mark.parametrize(("pods", "factor"), [(3, 10), (3, 0.1), (2, 10), (1, 10)])
def test_an_estimate_that_is_ten_times_off_is_corrected_by_a_fifth_of_the_run(h, pods, factor):
    h.grid([300 * pods] * pods + uneven(6 * pods), max_pods=pods, canary=None)
    h.estimate_factor = factor
    found = errors(h, every=60)
    assert median(found) <= 0.1
    assert max(found) <= 0.5


def test_the_eta_knows_of_overlap(h):
    h.grid([100] * 48, estimated=False, parallel=4, max_pods=2, canary=None)
    # Without, it would be four times too high. It does run high, until it has learned that these cells don't vary.
    assert median(errors(h, every=60)) <= 0.3


def test_the_overlap_of_each_result_is_stored(h):
    h.grid([100] * 5, parallel=4, max_pods=1, canary=None)
    h.play()
    assert sorted(overlap for (overlap,) in h.query("select overlap from cell")) == pytest.approx(
        [1, 4, 4, 4, 4], rel=0.05
    )


def test_cells_that_fit_in_one_pods_slots_get_one_pod(h):
    h.grid([600] * 8, parallel=8, max_pods=4, canary=None)
    h.play()
    assert len(h.cloud.ours) == 1
    assert h.ledger * 3600 / PRICE < 800


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "estimated"),
    # With no estimate, nothing tells which cells are long, so none may take much of the time.
    [([1500, 1200, *uneven(18)], True), (uneven(30), False)],
    ids=["estimated", "not estimated"],
)
def test_finish_within_rents_few_pods_for_an_uneven_grid(h, cells, estimated):
    h.grid(cells, estimated=estimated, max_pods=16, finish_within=2400)
    h.play()
    assert h.query("select ended_at - created_at from run")[0][0] < 2400
    fewest = math.ceil(sum(cells) / 2400)
    assert 1 < fewest <= len(h.cloud.ours) <= (fewest + 1 if estimated else 2 * fewest)
