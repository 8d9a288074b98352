"""Several cells at once on a pod: their costs, their memory, and who is blamed when they fail together."""

import json
from pathlib import Path

import pytest

from fleetd.cli.display import status_text
from fleetd.cli.hints import parallel_advice
from fleetd.daemon.state.tally import Tally
from fleetd.daemon.views.report import run_overview
from fleetd.daemon.views.spending import spend_by_phase
from tests.sim import updates
from tests.sim.cloud import PRICE
from tests.sim.runs import ran_once, runs_of

ONE_POD = {"max_pods": 1, "canary": None}


def running(h):
    return [pod.spool[step]["cell"] for pod in h.cloud.live for step in pod.running if step.isdigit()]


def column(h, name):
    return dict(h.query(f"select json_extract(params, '$.cell'), {name} from cell"))


def slots_of(h, cell):
    query = "select parallel from attempt join cell on key = cell_key where cell.id = ? and started_at order by 1 desc"
    return [parallel for (parallel,) in h.query(query, f"id-{cell}")]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("away", [None, 1, 70])
def test_the_cells_costs_sum_to_what_the_pod_cost_while_it_ran_them(h, away):
    h.grid([20 + 7 * n for n in range(16)], parallel=4, **ONE_POD)
    found = {}

    async def script():
        await h.until(lambda: h.count("done") >= 2)
        if away:
            h.kill(away)
        await h.until(lambda: h.state == "done" and h.manager)
        store = h.manager.store
        pods = store.pods(h.run_id())
        found.update(spend_by_phase(pods, {pod.name: Tally.of(store.begun_attempts(pod)) for pod in pods}, h.now()))

    h.play(script)
    (pod,), cost = h.cloud.ours, sum(column(h, "cost").values())
    assert ran_once(h)
    assert cost == pytest.approx(pod.cost_of_cells, rel=0.005)
    assert found["work"] == pytest.approx(cost, rel=0.001)
    assert sum(column(h, "seconds").values()) * PRICE / 3600 > 2 * cost
    manifests = [json.loads(path.read_text()) for path in Path(h.spec.results).glob("cells/*/manifest.json")]
    assert {manifest["parallel"] for manifest in manifests} == {4}
    assert sum(manifest["cost"] for manifest in manifests) == pytest.approx(cost)


def test_status_and_the_page_show_every_running_cell(h):
    h.grid([100] * 12, parallel=3, **ONE_POD)

    async def script():
        await h.until(lambda: h.count("running") == 3)
        status = h.status()
        assert sorted(each["params"]["cell"] for each in status["pods"]["each"][0]["running"]) == sorted(running(h))
        assert "and 2 more" in status_text(status | {"_others_keeping": []})
        await h.until(lambda: h.count("done") >= 6)
        overview = await run_overview(h.manager, h.manager.store.run(h.run_id()))
        (lane,) = overview["lanes"]
        assert lane["slots"] == 3
        assert overview["phases"]["work"] == pytest.approx(h.cloud.ours[0].cost_of_cells, rel=0.01)

    h.play(script)


@pytest.mark.parametrize("kind", ["needs the whole GPU", "needs all the RAM"])
def test_a_cell_that_runs_out_of_memory_beside_others_is_retried_alone_for_free(h, kind):
    h.grid([90, (80, kind), *[60] * 10], parallel=4, retries=0, **ONE_POD)

    async def script():
        await h.until(lambda: "so it now runs alone" in h.events, step=0.1)
        h.kill()

    h.play(script)
    assert (h.state, h.crashes, slots_of(h, "c1")) == ("done", 1, [4, 1])
    assert not any(column(h, "failures + losses").values())


def test_a_cell_that_runs_out_of_memory_alone_says_what_to_add(h):
    h.grid([90, (80, "needs a larger GPU"), *[60] * 10], parallel=4, retries=0, **ONE_POD)
    h.play()
    assert (h.count("done"), slots_of(h, "c1")) == (11, [4, 1])
    assert "`overrides: [{when: {cell: c1}, pods: {min_vram: 80GB}}]`" in column(h, "error")["c1"]


def test_a_cell_with_free_slots_beside_it_counts_as_alone(h):
    h.grid([(80, "needs a larger GPU")], parallel=4, retries=0, **ONE_POD)
    h.play()
    assert runs_of(h) == ["c0"] and "min_vram" in column(h, "error")["c0"]


@pytest.mark.parametrize("kind", ["poison", "kills its service"])
def test_a_cell_that_takes_its_neighbours_down_fails_and_they_do_not(h, kind):
    h.grid([(50, kind), *[60] * 7], parallel=8, retries=0, **ONE_POD)
    h.play()
    assert [cell for cell, state in column(h, "state").items() if state != "done"] == ["c0"]
    assert slots_of(h, "c0") == [8, 8, 1]
    assert max(len(slots_of(h, f"c{n}")) for n in range(1, 8)) == 3


def test_one_lost_pod_leaves_its_cells_running_side_by_side(h):
    h.grid([100] * 16, parallel=4, retries=0, **ONE_POD)

    async def script():
        await h.until(lambda: h.count("running") == 4)
        h.cloud.live[0].end()

    h.play(script)
    assert (h.state, len(h.cloud.ours)) == ("done", 2)
    assert sorted(column(h, "losses").values()) == [0] * 12 + [1] * 4
    assert not any(column(h, "runs_alone").values())


@pytest.mark.parametrize("canary", [None, 300])
def test_eight_bad_cells_that_fail_at_once_do_not_condemn_the_pod_or_the_grid(h, canary):
    h.grid([*[(200, "fails")] * 8, *[50] * 40], parallel=8, retries=0, max_pods=1, canary=canary)
    h.play()
    assert (h.count("failed"), h.count("done"), len(h.cloud.ours)) == (8, 40, 1)


def test_a_host_that_fails_eight_cells_at_once_is_replaced_and_they_are_refunded(h):
    h.grid([60] * 40, parallel=8, retries=0, **ONE_POD)
    h.cloud.on_create = lambda pod: setattr(pod, "breaks_cells", len(h.cloud.pods) == 3)
    h.play()
    assert (h.state, len(h.cloud.ours)) == ("done", 2)


def test_a_typo_costs_one_pod(h):
    h.grid([(30, "has a typo")] * 80, parallel=8, max_pods=8)
    h.play()
    assert (h.state, len(h.cloud.ours)) == ("failed", 1)
    assert len(h.cloud.runs) <= 8 + 5


def test_cells_that_together_fill_a_fresh_disk_are_not_given_up(h):
    h.grid([60] * 4, parallel=4, retries=0, **ONE_POD)
    h.cloud.downloads_per_disk = 2
    h.play()
    assert h.state == "done" and "its disk is full" in h.events


def test_cancelling_one_cell_leaves_its_neighbours(h):
    h.grid([100] * 12, parallel=3, **ONE_POD)

    async def script():
        await h.until(lambda: h.count("running") == 3)
        await updates.cancel_some(h, running(h)[1])

    h.play(script)
    assert (h.count("done"), h.count("cancelled"), runs_of(h)) == (11, 1, sorted(h.cells))


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_an_update_changes_parallel_on_the_same_pod_and_stops_no_cell(h, before, after):
    h.grid([100] * 16, parallel=before, **ONE_POD)
    begun = []

    async def script():
        await h.until(lambda: h.count("running") == before)
        begun.extend(running(h))
        await updates.update(h, parallel=after)
        await h.until(lambda: h.count("done") >= before and len(running(h)) == after)

    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1
    assert all(slots_of(h, cell) == [before if cell in begun else after] for cell in h.cells)


def test_a_kept_pod_is_adopted_by_a_grid_with_another_parallel(h):
    h.grid([20], keep=300, **ONE_POD)
    h.next_grid("e", [50] * 16, pause=10, parallel=4, **ONE_POD)
    h.play()
    (pod,) = h.cloud.ours
    assert h.states["e"] == "done" and pod.cost_of_cells < (20 + 16 * 50 / 2) * PRICE / 3600


@pytest.mark.parametrize(("use", "advice"), [(0.04, "`parallel: 8`"), (0.3, "`parallel: 3`"), (0.9, None)])
def test_the_summary_suggests_parallel_after_a_mostly_idle_gpu(h, use, advice):
    h.grid([30] * 10, **ONE_POD)
    h.cloud.on_create = lambda pod: setattr(pod, "gpu_use", use)
    lines = []

    async def script():
        await h.until(lambda: h.state == "done")
        lines.extend(parallel_advice(h.status(), h.spec.model_dump()))

    h.play(script)
    assert (advice in lines[0]) if advice else not lines
