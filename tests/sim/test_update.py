"""Changing a run while it goes on."""

import json
import math
from pathlib import Path

import anyio
import pytest

from fleetd.daemon.state import cell_edits
from fleetd.results.folder import ResultsFolder
from fleetd.shared.revision import Change
from fleetd.shared.spec import Credentials, Needs, Variant
from tests.sim.runs import ran_once, runs_of
from tests.sim.updates import cancel_some, update


def running(h):
    return [pod.spool[step]["cell"] for pod in h.cloud.live for step in pod.running if step.isdigit()]


def table(h):
    rows = ResultsFolder(Path(h.spec.results)).stored_rows()
    return {row["params"]["cell"]: row["state"] for row in rows}


def test_new_cells_and_their_files_reach_the_pod_that_is_at_work(h):
    async def script():
        await h.until(lambda: running(h))
        link = next(iter(h.manager.runs[h.run_id()].pods.values())).link
        assert await update(h, add=[50, 50])
        await anyio.sleep(5)
        assert next(iter(h.manager.runs[h.run_id()].pods.values())).link is link

    h.grid([300, 300], max_pods=1, canary=None)
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1 and len(table(h)) == 4


def test_cells_that_are_gone_are_stopped_and_the_run_is_done_without_them(h):
    async def script():
        await h.until(lambda: h.count("done") and running(h))
        finished, stopped = (cell for cell, _, _ in h.cloud.runs)
        queued, kept = (name for name in h.cells if name not in (finished, stopped))
        await update(h, drop=[finished, stopped, queued])
        await anyio.sleep(10)
        assert running(h) == [kept]
        expected.update({finished: "done", kept: "done"})

    expected = {}
    h.grid([500] * 4, max_pods=1, canary=None)
    h.play(script)
    assert (h.state, table(h), len(h.cloud.runs), len(h.cloud.ours)) == ("done", expected, 3, 1)


@pytest.mark.slow
def test_more_pods_are_rented_although_the_first_held_the_whole_budget(h):
    async def script():
        await h.until(lambda: running(h))
        assert h.query("select share from lease")[0][0] == pytest.approx(20, rel=0.1)
        await update(h, max_pods=3)
        await h.until(lambda: len(running(h)) == 3)

    h.grid([600] * 6, max_pods=1, canary=None, budget=20)
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 3


@pytest.mark.slow
@pytest.mark.parametrize("crashes", [False, True])
def test_extra_pods_finish_their_cell_and_go(h, crashes):
    async def script():
        await h.until(lambda: len(running(h)) == 3)
        await update(h, max_pods=1)
        if crashes:
            h.kill()
        await anyio.sleep(400)
        assert len(h.cloud.live) == 1 and h.count("done") == 3

    h.grid([300] * 12, max_pods=3, canary=None)
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 3


@pytest.mark.slow
@pytest.mark.parametrize("is_away", [False, True])
def test_a_lower_budget_holds_once_the_pods_have_heard(h, is_away):
    async def script():
        await h.until(lambda: len(running(h)) == 2)
        assert not await update(h, budget=0.01)
        assert await update(h, budget=4)
        await anyio.sleep(5)
        if is_away:
            h.nap(4 * 3600)

    h.grid([600] * 40, max_pods=2, canary=None, budget=100)
    h.play(script)
    assert h.state == "over_budget" and h.count("done") and h.ledger <= 4


def test_new_code_runs_only_on_new_pods_and_a_late_result_keeps_its_own_recipe(h):
    async def script():
        await h.until(lambda: running(h))
        h.cloud.ours[0].cut_until = h.now() + 150
        await anyio.sleep(120)
        await update(h, new_code=True)

    h.grid([100, 100], max_pods=1, canary=None)
    h.play(script)
    assert (h.state, table(h), len(h.cloud.ours)) == ("done", {"c0v1": "done", "c1v1": "done"}, 2)
    manifests = [json.loads(path.read_text()) for path in Path(h.spec.results).glob("cells/*/manifest.json")]
    recipes = {each["params"]["cell"]: each["recipe"]["run"] for each in manifests}
    assert recipes.pop("c0v1") == recipes.pop("c1v1") == "run 1" and set(recipes.values()) == {"run"}


@pytest.mark.slow
def test_an_override_brings_a_new_pool_and_taking_it_out_lets_its_pod_finish(h):
    def variant(**needs):
        settings = {"timeout": None, "retries": 1, "boot_timeout": 120, "setup_timeout": 1800}
        return Variant(needs=Needs(**needs), env={}, **settings)

    async def script():
        await h.until(lambda: running(h))
        await update(h, variants=(variant(), variant(disk=10)), max_pods=2)
        await h.until(lambda: len(running(h)) == 2)
        assert h.cloud.ours[1].order.needs.disk == 10
        await update(h, variants=())
        h.kill()
        await h.until(lambda: h.cloud.ours[1].status == "gone")
        await update(h, retries=2)
        h.kill()

    h.grid([400] * 8, max_pods=1, canary=None)
    h.play(script)
    assert ran_once(h) and [pod for _, pod, _ in h.cloud.runs].count(h.cloud.ours[1]) == 1


def test_an_update_is_turned_down_when_another_came_first_or_the_run_is_ending(h):
    async def script():
        await h.until(lambda: running(h))
        first = h.submission()
        await update(h, add=[10])
        assert not await h.manager.update(h.run_id(), first, Change(version=0))
        h.cancel()
        assert not await h.manager.update(h.run_id(), first, Change(version=1))

    h.grid([300], max_pods=1)
    h.play(script)
    assert table(h) == {"c0": "cancelled", "u0-0": "cancelled"}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("steps", range(1, 15))
def test_a_crash_at_any_step_of_an_update_leaves_one_version_whole(h, steps, monkeypatch):
    monkeypatch.setattr(cell_edits, "CELLS_AT_ONCE", 1)

    async def script():
        await h.until(lambda: running(h))
        countdown, hit = iter(range(steps - 1, -10_000, -1)), h.cloud.hit
        h.cloud.hit = lambda fault: next(countdown) == 0 if fault == "crash" else hit(fault)
        assert await update(h, add=[20, 20], drop=[name for name in h.cells if name not in running(h)])

    h.grid([300, 300], max_pods=1, canary=None, lease=3000)
    h.play(script)
    assert (h.state, h.crashes, len(table(h))) == ("done", 1, 3) and "u0-0" in runs_of(h)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [None, "crash", "partition"])
def test_cancelled_cells_stop_and_the_others_on_their_pod_go_on(h, trouble):
    async def script():
        await h.until(lambda: running(h) and len(h.cloud.ours[0].spool) > 2)
        pod = h.cloud.ours[0]
        cancelled.extend([*running(h), pod.spool[max(pod.spool)]["cell"]])
        if trouble == "partition":
            pod.cut_until = h.now() + 60
        await cancel_some(h, *cancelled)
        if trouble == "crash":
            h.kill()
        await anyio.sleep(100)
        assert running(h) and running(h)[0] not in cancelled

    cancelled = []
    h.grid([500] * 8, max_pods=1, canary=None, retries=0)
    h.play(script)
    assert table(h) == {name: "cancelled" if name in cancelled else "done" for name in h.cells}
    assert (h.state, len(h.cloud.runs), len(h.cloud.ours)) == ("cancelled", 7, 1)
    assert h.query("select reason from run") == [("2 cells cancelled",)]


@pytest.mark.parametrize("pause", [0, 30])
def test_retry_brings_cancelled_cells_back(h, pause):
    async def script():
        await h.until(lambda: running(h))
        await cancel_some(h, *running(h), *[name for name in h.cells if name not in running(h)][:1])
        await anyio.sleep(pause)
        assert await h.manager.retry(h.manager.store.run(h.run_id()), Credentials(key="key"), None, {}) == 2

    h.grid([200] * 4, max_pods=1, canary=None, retries=0)
    h.play(script)
    assert h.state == "done" and len(h.cloud.runs) <= 5


@pytest.mark.parametrize("starts", [True, False])
def test_a_parked_pod_keeps_its_finished_result_or_is_given_up(h, starts):
    async def script():
        await h.until(lambda: running(h))
        h.faults.wont_start = 1
        h.nap(3600)
        await h.until(lambda: "won't start" in h.events)
        await cancel_some(h, "c0")
        h.faults.wont_start = not starts

    h.grid([100], max_pods=1, budget=10)
    h.play(script)
    assert (h.state, runs_of(h), len(h.cloud.ours)) == ("done" if starts else "cancelled", ["c0"], 1)
    assert h.ledger < 1


def test_a_pod_that_turns_up_after_updates_have_forgotten_its_pool_is_terminated(h):
    async def script():
        await h.until(lambda: running(h))
        first = h.cloud.ours[0]
        await update(h, new_code=True)
        await h.until(lambda: h.query("select 1 from pod where name = ? and state = 'gone'", first.name))
        await update(h, timeout=1e5)
        h.late.add(first.name)
        first.status, first.unlisted_at = "running", math.inf
        await h.until(lambda: first.status == "gone")

    h.grid([300], max_pods=1)
    h.play(script)
    assert h.state == "done" and "it turned up in a later listing" in h.events


def test_a_cell_that_failed_by_itself_before_its_pod_heard_of_the_cancel_is_not_recorded_as_lost(h):
    async def script():
        await h.until(lambda: running(h))
        h.cloud.ours[0].cut_until = h.now() + 40
        await cancel_some(h, "c0")

    h.grid([(20, "writes nothing"), 10], max_pods=1, canary=None)
    h.play(script)
    assert table(h) == {"c0": "cancelled", "c1": "done"}
    assert h.query("select state from attempt order by id") == [("failed",), ("done",)]
