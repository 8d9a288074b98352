"""An unexpected error stays inside its run: it is shown there and retried, and the other runs go on."""

import math

import pytest

from fleetd.daemon.transfer import results_table
from tests.sim.cloud import OTHER, SimProvider
from tests.sim.history import BOTH
from tests.sim.injection import PLACES
from tests.sim.runs import runs_of

OTHER_PLACES = ("table", "listing")  # a background task, and an account


@pytest.fixture
def two_runs(h, monkeypatch):
    """The errors go into the run `sim`. It has a provider to itself, so that its listing can fail alone."""
    write_table, list_pods = results_table.write_table, SimProvider.pods

    async def faulty_write_table(run, pace):
        h.raise_bug("table", run.spec.name)
        await write_table(run, pace)

    async def faulty_listing(provider, expected):
        if provider._name == OTHER:
            h.raise_bug("listing", "sim")
        return await list_pods(provider, expected)

    monkeypatch.setattr(results_table, "write_table", faulty_write_table)
    monkeypatch.setattr(SimProvider, "pods", faulty_listing)
    h.grid([30] * 4, max_pods=1, verify="check")
    h.another_grid("b", [100] * 2, max_pods=1, verify="check")
    h.spec = h.spec.model_copy(update={"provider": BOTH["other_providers"][0]})


def pods_of(h, grid):
    return [pod for pod in h.cloud.ours if pod.grid == grid]


def was_tried_again(h):
    # A create call that may have been sent is never repeated. Its pod is found in a listing instead.
    return h.bug.raised >= (1 if h.bug.place == "create" else 2)


def log_of(h, grid):
    return "\n".join(text for (text,) in h.query("select text from event where run_id = ?", h.run_id(grid)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("place", [*PLACES, *OTHER_PLACES])
def test_an_error_is_shown_in_its_own_run_and_the_work_is_tried_again(h, two_runs, place):
    async def script():
        h.inject(place, math.inf)
        await h.until(lambda: was_tried_again(h), step=0.1)
        assert f'is trying again: "Injected: a bug in the {place}"' in h.status()["reason"]
        assert h.status("b")["reason"] is None
        h.bug.until = h.now()

    h.play(script)
    assert h.states == {"sim": "done", "b": "done"} and runs_of(h) == sorted(h.cells)
    assert h.crashes == 0 and "Injected" not in log_of(h, "b")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("place", [*PLACES, *OTHER_PLACES])
def test_another_run_finishes_while_the_error_goes_on(h, two_runs, place):
    async def script():
        h.inject(place, math.inf)
        await h.until(lambda: h.states.get("b") == "done")
        assert was_tried_again(h)
        (pod,) = pods_of(h, "b")
        assert pod.status == "gone" and pod.ran_until - pod.up_at < 230  # its setup and cells take 210 s
        h.bug.until = h.now()

    h.play(script)
    if place in ("link", "folder"):
        # Errors that keep coming from the work with a pod get the pod replaced, and in the end stop the run.
        assert h.state == "failed" and f"a bug in the {place}" in h.status()["reason"]
    else:
        assert h.state == "done"


def test_cancel_works_while_the_planner_keeps_failing(h):
    async def script():
        await h.until(lambda: h.count("done") and h.count("running"))
        h.inject("planner", math.inf)
        await h.until(lambda: h.bug.raised >= 3)
        assert h.cloud.live
        cancelled_at = h.now()
        h.cancel()
        await h.until(lambda: h.state != "running")
        assert h.now() - cancelled_at < 120

    h.grid([100] * 5, max_pods=1, lease=3600)
    h.play(script)
    assert (h.state, h.count("done"), h.count("cancelled"), h.cloud.live) == ("cancelled", 1, 4, [])
