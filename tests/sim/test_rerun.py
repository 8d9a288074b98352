"""A parked pod that won't start: its cells go to other pods, and only then is it terminated."""

import anyio
import pytest

from tests.sim.runs import ran_once, runs_of

LEASE = 120


async def park_for_good(h, started=1, hours=1):
    """The first pod finishes its slice with the daemon asleep, parks, and then refuses every start."""
    await h.until(lambda: len(h.cloud.runs) == started)
    h.faults.wont_start = 1
    h.nap(hours * 3600)
    return h.cloud.ours[0]


@pytest.mark.parametrize("like_runpod", [False, True])
def test_its_cells_run_elsewhere_after_a_lease_and_it_goes_last(h, like_runpod):
    async def script():
        parked = await park_for_good(h)
        await h.until(lambda: len(h.cloud.ours) == 2)
        assert LEASE <= h.cloud.ours[1].created - parked.start_calls[0] < LEASE + 30
        await h.until(lambda: parked.status == "gone")
        assert h.count("done") == 1

    h.grid([100], max_pods=1, budget=10, retries=0)
    h.cloud.like_runpod = like_runpod
    h.play(script)
    assert (h.state, runs_of(h)) == ("done", ["c0", "c0"])
    assert '"bucket"' in h.events and "its cells have run on other pods" in h.events


def test_it_is_still_fetched_if_it_starts_before_another_pod_can_be_had(h):
    async def script():
        h.cloud.stock = 1
        await park_for_good(h)
        await h.until(lambda: "other pods will run" in h.events)
        await anyio.sleep(1000)
        h.faults.wont_start = 0

    h.grid([100] * 3, max_pods=1, canary=None, budget=10)
    h.play(script)
    assert ran_once(h)


def test_it_is_waited_for_if_the_budget_cannot_pay_for_its_cells_again(h):
    async def script():
        await park_for_good(h)
        await anyio.sleep(10 * LEASE)
        assert len(h.cloud.ours) == 1
        h.faults.wont_start = 0

    h.grid([2000], max_pods=1, budget=3.6)
    h.play(script)
    assert ran_once(h)


def test_its_results_count_if_it_starts_while_another_pod_has_its_cells(h):
    async def script():
        await h.until(lambda: h.cloud.ours and len(h.cloud.ours[0].spool) > 2)
        parked = await park_for_good(h)
        await h.until(lambda: h.cloud.runs[-1][1] is not parked)
        # As from the provider's console.
        results = len(parked.results)
        parked.resume(5)
        await h.until(lambda: parked.status == "gone")
        assert h.count("done") == results > 2

    h.grid([300] * 8, max_pods=1, canary=None, budget=30)
    h.play(script)
    # Only the cell that the other pod had begun ran twice.
    assert (h.state, len(h.cloud.runs)) == ("done", 9)


@pytest.mark.parametrize("starts", [True, False])
def test_a_failure_on_the_other_pod_leaves_it_one_more_lease_to_start(h, starts):
    async def script():
        await park_for_good(h)
        h.cloud.on_create = lambda pod: setattr(pod, "breaks_cells", True)
        await h.until(lambda: h.count("failed"))
        h.faults.wont_start = not starts

    h.grid([100], max_pods=1, budget=10, retries=0)
    h.play(script)
    assert (h.state, "given up, because it still won't start" in h.events) == (
        "done" if starts else "failed",
        not starts,
    )


@pytest.mark.parametrize("gone", [0, 1])
def test_both_pods_park_and_one_of_them_is_ended_by_hand(h, gone):
    async def script():
        await park_for_good(h)
        await h.until(lambda: len(h.cloud.runs) == 2)
        h.nap(3600)
        await h.until(lambda: h.events.count("found stopped") == 2)
        h.cloud.ours[gone].end()
        h.faults.wont_start = h.cloud.stock = 0

    h.grid([100], max_pods=1, budget=10)
    h.play(script)
    assert (h.state, len(h.cloud.runs)) == ("done", 2)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(16))
def test_the_promises_hold_when_both_pods_come_back_in_any_order(h, seed):
    async def script():
        parked = await park_for_good(h, hours=0.25)
        await h.until(lambda: h.cloud.runs[-1][1] is not parked)
        await anyio.sleep(h.random.uniform(0, 100))
        h.faults.wont_start, h.faults.crash = h.random.choice([0, 0.5]), h.random.choice([0, 0.01])
        h.nap(h.random.choice([0, 600, 8 * 3600]))

    h.random.seed(seed)
    h.cloud.like_runpod = seed % 2
    h.grid([h.random.choice([60, 200]) for _ in range(h.random.randint(1, 5))], max_pods=1, canary=None, budget=20)
    h.play(script)
    assert h.state == "done"


def test_its_result_is_kept_when_the_other_pod_is_lost(h):
    async def script():
        await park_for_good(h)
        await h.until(lambda: len(h.cloud.runs) == 2)
        await anyio.sleep(20)
        h.cloud.stock, h.faults.wont_start = 0, 0
        h.cloud.ours[1].end()

    h.grid([100], max_pods=1, budget=10)
    h.play(script)
    assert (h.state, len(h.cloud.runs)) == ("done", 2) and "started again" in h.events


@pytest.mark.parametrize("moment", ["queued", "running", "done"])
def test_the_daemon_is_killed_in_the_middle(h, moment):
    async def script():
        await park_for_good(h)
        reached = {
            "queued": lambda: "other pods will run" in h.events,
            "running": lambda: len(h.cloud.runs) == 2,
            "done": lambda: h.count("done"),
        }
        await h.until(reached[moment], step=0.05)
        h.kill()

    h.grid([100], max_pods=1, budget=10, retries=0)
    h.play(script)
    assert (h.state, runs_of(h), h.crashes) == ("done", ["c0", "c0"], 1)
