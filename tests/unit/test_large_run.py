"""A run of several pages gives the same results as if its cells were read one at a time."""

import csv
import io
import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import anyio
import pytest

from fleetd.daemon.runtime import real_runtime
from fleetd.daemon.state.fleet import Fleet
from fleetd.daemon.transfer import results_table
from fleetd.daemon.transfer.results_table import find_deleted, results_json, write_table
from fleetd.results.folder import MANIFEST
from fleetd.results.locked_folder import LockedFolder
from fleetd.shared.home import Home
from fleetd.shared.spec import CellSpec, Credentials, ProviderSettings, Recipe, Result, RunSpec, Submission
from fleetd.shared.states import CellState
from fleetd.store.connection import StoreError
from fleetd.store.database import Store

# Each value, with its text in results.csv.
TEXTS = {"plain": "plain", ",": ",", '"}, {"': '"}, {"', "é\\": "é\\", " =A1": "' =A1", "-3": "-3", "\x1b[1mb": "b"}
METRICS = [(-1e-07, "-1e-07"), (2, "2"), (True, "true"), (None, ""), ("@x", "'@x"), (0.1 + 0.2, "0.30000000000000004")]


def result(number, **metrics):
    return Result(folder=f"cells/{number}", seconds=number / 3, cost=0.5, attempts=1, metrics=metrics, gpu="A40")


def queued(count):
    return [CellSpec(id=f"id{number}", params={"n": str(number), "text": "plain"}) for number in range(count)]


@pytest.fixture
def fleet(tmp_path):
    with closing(Store(tmp_path / "db")) as store:
        yield Fleet(real_runtime(Home(tmp_path, tmp_path / "config.yaml")), store, passive=True)


def load(fleet, cells):
    path, provider = fleet.runtime.home.path / "results", ProviderSettings(name="local", kind="local")
    spec = RunSpec(name="g", results=str(path), recipe=Recipe(run="run"), provider=provider, max_pods=1)
    submission = Submission(spec=spec, cells=cells, credentials=Credentials(), digest="d", planned_at=0, bundle="")
    row, _ = anyio.run(fleet.take_in, submission)
    folder = LockedFolder(path)
    folder.create()
    folder.unlock()
    return anyio.run(fleet.load, row, folder, Credentials(), {})


def test_the_tables_keep_awkward_values_and_a_metric_that_only_the_last_cell_has(fleet):
    cells, texts = queued(2000), {}
    for number, (value, text) in enumerate(TEXTS.items()):
        cells[number * 260].params["text"], texts[number * 260] = value, text
    for number, (value, _) in enumerate(METRICS):
        cells[number * 260] = replace(cells[number * 260], result=result(number, score=value))
    run = load(fleet, cells)
    with fleet.store.transaction():
        fleet.store.take_as_done({run.keys[-1]: result(1999)})
    anyio.run(write_table, run)
    # The second table has a new column, and the third has one changed row.
    with fleet.store.transaction():
        fleet.store.take_as_done({run.keys[-1]: result(1999, late=1.5)})
    anyio.run(write_table, run)
    with fleet.store.transaction():
        fleet.store.fail_cells([run.keys[1]], 'no "luck"\nat all')
    anyio.run(write_table, run)
    run.folder.unlock()

    rows = [
        {
            "id": cell.id,
            "params": cell.params,
            "state": cell.state,
            "metrics": cell.metrics,
            "dir": cell.folder and f"{cell.folder}/out",
            "seconds": cell.seconds,
            "cost": cell.cost,
            "attempts": cell.attempts,
            "error": cell.error,
            "gpu": cell.gpu or None,
            "notes": cell.notes,
        }
        for cell in fleet.store.cells(run.id)
    ]
    stored = (run.folder.path / "results.json").read_text().splitlines()[1:-1]
    assert [line.removesuffix(",") for line in stored] == [json.dumps(row) for row in rows]
    replied = json.loads(anyio.run(results_json, fleet.store, run.row))
    assert replied == [row | {"dir": row["dir"] and f"{run.folder.path}/{row['dir']}"} for row in rows]

    table = list(csv.DictReader(io.StringIO((run.folder.path / "results.csv").read_text(encoding="utf-8"))))
    assert [line["text"] for line in table] == [texts.get(number, "plain") for number in range(2000)]
    assert [table[number * 260]["score"] for number in range(len(METRICS))] == [text for _, text in METRICS]
    assert (table[0]["late"], table[-1]["late"], table[1]["error"]) == ("", "1.5", 'no "luck"')


@pytest.mark.parametrize(("metric", "heading"), [("score", "notes"), ("notes", "cell.notes")])
def test_the_table_gains_a_column_when_a_row_has_notes(fleet, metric, heading):
    run = load(fleet, [replace(cell, result=result(1, **{metric: 1})) for cell in queued(600)])

    def table():
        anyio.run(write_table, run)
        return list(csv.DictReader(io.StringIO((run.folder.path / "results.csv").read_text(encoding="utf-8"))))

    assert list(table()[0])[-1] == "gpu"
    notes = ["partial: 10 of 20 samples", 'kept: "é" changed']
    with fleet.store.transaction():
        fleet.store.take_as_done({run.keys[-1]: result(1).model_copy(update={"notes": tuple(notes)})})
    assert [line[heading] for line in table()] == [""] * 599 + ["; ".join(notes)]
    assert run.folder.stored_rows()[-1]["notes"] == notes
    assert json.loads(anyio.run(results_json, fleet.store, run.row))[-1]["notes"] == notes
    run.folder.unlock()


def written_states(run):
    """By the cell's id, from results.json and results.csv, which must agree."""
    anyio.run(write_table, run)
    rows = [(row["id"], row["state"]) for row in run.folder.stored_rows()]
    lines = csv.DictReader(io.StringIO((run.folder.path / "results.csv").read_text(encoding="utf-8")))
    assert [(line["id"], line["state"]) for line in lines] == rows
    return rows


def test_a_row_leaves_the_table_with_its_cell_and_comes_back_in_its_place(fleet):
    run, store = load(fleet, [replace(cell, result=result(1)) for cell in queued(600)]), fleet.store
    with store.transaction():
        store.set_cells([run.keys[0]], state=CellState.REMOVED)
        store.take_as_done({run.keys[300]: result(1, rare=1).model_copy(update={"notes": ("partial: 1 of 2",)})})
    everything = [(f"id{number}", "done") for number in range(600)]
    assert written_states(run) == everything[1:]
    with store.transaction():
        store.set_cells([run.keys[0]], state=CellState.DONE)
    assert written_states(run) == everything
    with store.transaction():
        store.set_cells([run.keys[5]], state=CellState.REMOVED)
    assert written_states(run) == everything[:5] + everything[6:]
    with store.transaction():
        store.set_cells([run.keys[300]], state=CellState.REMOVED)
    assert len(written_states(run)) == 598
    header = (run.folder.path / "results.csv").read_text().partition("\n")[0]
    assert "rare" not in header and "notes" not in header
    run.folder.unlock()


def test_a_table_that_was_interrupted_loses_no_change(fleet, monkeypatch):
    run, store = load(fleet, queued(600)), fleet.store
    written_states(run)
    with store.transaction():
        store.cells_by_key([run.keys[7]])[run.keys[7]].state = CellState.RUNNING
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(results_table, "csv_lines", lambda columns: 1 / 0)
        anyio.run(write_table, run)
    with store.transaction():
        store.fail_cells([run.keys[599]], "no luck")
    assert [row for row in written_states(run) if row[1] != "queued"] == [("id7", "running"), ("id599", "failed")]
    run.folder.unlock()


def test_a_cell_that_changes_between_two_pages_is_right_in_the_next_table(fleet, monkeypatch):
    run, store = load(fleet, queued(600)), fleet.store
    pages_by_key = store.pages_by_key

    def with_changes(*arguments, **keys):
        for page in pages_by_key(*arguments, **keys):
            yield page
            with store.transaction():
                store.fail_cells([run.keys[0], run.keys[599]], "no luck")
                store.set_cells([run.keys[1]], state=CellState.REMOVED)

    with monkeypatch.context() as patch:
        patch.setattr(store, "pages_by_key", with_changes)
        assert written_states(run)[:2] == [("id0", "queued"), ("id1", "queued")]
    rows = written_states(run)
    assert (*rows[:2], rows[-1]) == (("id0", "failed"), ("id2", "queued"), ("id599", "failed"))
    run.folder.unlock()


def test_a_table_reads_again_only_the_changed_cells_of_its_own_run(fleet, monkeypatch):
    run, other, store = load(fleet, queued(10)), load(fleet, queued(10)), fleet.store
    written_states(run)
    with store.transaction():
        store.fail_cells([run.keys[2], other.keys[3]], "no luck")
    monkeypatch.setattr(store, "pages_by_key", Mock(wraps=store.pages_by_key))
    written_states(run)
    written_states(run)
    assert [call.args[0] for call in store.pages_by_key.call_args_list] == [[run.keys[2]], []]
    run.folder.unlock()


def test_a_loaded_run_learns_its_durations_and_knows_its_unusual_cells(fleet):
    cells = [CellSpec(id=f"id{n}", params={"n": f"n{n}", "size": "ab"[n % 2]}) for n in range(6000)]
    done = [replace(cell, result=result(30 if cell.params["size"] == "a" else 300)) for cell in cells[:-4]]
    run, store = load(fleet, done + cells[-4:]), fleet.store
    with store.transaction():
        store.set_cells([run.keys[-1]], failed_on="pod-1")
        store.set_cells([run.keys[-2]], runs_alone=True)
        store.set_cells([run.keys[0]], sharded_cell="id0")  # its shards would be counted, and not its own row
    queue = anyio.run(fleet.load, run.row, run.folder, Credentials(), {}).queue
    queue.refit([], 0)
    works = [queue.work(place) for place in range(5996, 6000)]
    assert [work.weight for work in works] == pytest.approx([10, 100, 10, 100], rel=0.01)
    assert [work.failed_on for work in works] == [None, None, None, "pod-1"]
    assert (queue._alone, queue.finished[0], len(queue)) == ({5998}, 5995, 4)
    assert {value for axis, value in queue.passed_values if axis == "n"} == {f"n{n}" for n in range(1, 5996)}


def test_a_loaded_run_counts_every_done_cell_and_finds_the_deleted_ones(fleet):
    run = load(fleet, [replace(cell, result=result(number)) for number, cell in enumerate(queued(6000))])
    assert (run.queue.finished[0], len(run.queue)) == (6000, 0)
    (run.folder.path / "cells/5500").mkdir(parents=True)
    (run.folder.path / "cells/5500" / MANIFEST).touch()
    assert anyio.run(find_deleted, run) == run.keys[:5500] + run.keys[5501:]
    run.folder.unlock()


def test_a_retry_queues_every_page_but_not_the_kept_cells_or_another_run(fleet):
    run, other, store = load(fleet, queued(6000)), load(fleet, queued(10)), fleet.store
    with store.transaction():
        store.close_queue(run.keys + other.keys, tried=CellState.CANCELLED, why=None)
    held = store.cells_by_key([run.keys[5999], run.keys[1]])
    anyio.run(fleet.reopen, run.row, None, {"id0": result(0, score=1), "id5999": result(5999, score=2)}, None)
    assert store.count_cells(run.id)["queued"] == 5998
    assert [cell.metrics for cell in store.cells(run.id, CellState.DONE)] == [{"score": 1}, {"score": 2}]
    assert [held[key].state for key in sorted(held)] == ["queued", "done"]
    assert store.count_cells(other.id)["cancelled"] == 10


def test_a_page_that_cannot_be_read_is_a_store_error(fleet, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("drop table cell")
    with pytest.raises(StoreError, match="no such table"):
        next(fleet.store.cell_pages("run", ["id"]))
