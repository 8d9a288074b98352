"""A run's results as text: results.csv, results.json, and the reply to `fleetd results`.

All of it is made a page at a time and a column at a time, which keeps a large grid quick.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, repeat
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from fleetd.daemon.state.paging import BACKGROUND, FOREGROUND, PAUSE_SECONDS, Pace, paced
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.transfer.carried_rows import CarriedRows
from fleetd.daemon.transfer.moved import Moved
from fleetd.results.table import csv_lines, tabulate, tabulate_columns, to_csv
from fleetd.results.unpack import OUT
from fleetd.shared.errors import DiskFull
from fleetd.shared.states import CellState
from fleetd.store.database import Store
from fleetd.store.pages import CellPage, parse_column, parse_params
from fleetd.store.tables import Run

_COLUMNS = ("id", "params", "state", "metrics", "folder", "seconds", "cost", "attempts", "error", "gpu", "notes")
_FILES_DELETED = "deleted: a later run replaced its files, and they have since been deleted"
_LARGE_REPLY_BYTES = 2**20
_BETWEEN_TABLES = 1
_BETWEEN_TABLES_A_CELL = 0.0005  # so that rewriting a large table stays a small part of the daemon's time


@dataclass
class _Table:
    """A run's rows, by the cell's key. A row is made again only when its cell has changed.

    Every key of the run is there, in order. The rows of shards and of removed cells are empty.
    """

    stale: set[int] = field(default_factory=set)  # the keys whose rows are yet to be made, or made again
    header: list[str] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    with_notes: bool = False
    json: dict[int, str] = field(default_factory=dict)
    csv: dict[int, str] = field(default_factory=dict)
    metric_names: dict[int, tuple[str, ...]] = field(default_factory=dict)
    rows_with_notes: set[int] = field(default_factory=set)

    def empty_rows(self, keys: Sequence[int]) -> None:
        for texts in (self.json, self.csv):
            texts.update(zip(keys, repeat("")))
        self.metric_names.update(zip(keys, repeat(())))
        self.rows_with_notes.difference_update(keys)


_last_tables: WeakKeyDictionary[LiveRun, _Table] = WeakKeyDictionary()
_carried_rows: WeakKeyDictionary[LiveRun, tuple[int, CarriedRows]] = WeakKeyDictionary()


def _json_rows(page: CellPage, dir_prefix: str) -> list[str]:
    """The params, metrics and notes are stored as JSON, so their text is used as it is."""
    return [
        f'{{"id": {quoted(cell_id)}, "params": {params}, "state": "{state}", "metrics": {metrics}, '
        f'"dir": {quoted(f"{dir_prefix}{folder}/{OUT}") if folder else "null"}, '
        f'"seconds": {"null" if seconds is None else seconds}, "cost": {cost}, "attempts": {attempts}, '
        f'"error": {"null" if error is None else quoted(error)}, "gpu": {quoted(gpu) if gpu else "null"}, '
        f'"notes": {notes}}}'
        for cell_id, params, state, metrics, folder, seconds, cost, attempts, error, gpu, notes in zip(
            *(page[name] for name in _COLUMNS), strict=True
        )
    ]


def _params_json(params: Sequence[Mapping[str, str]]) -> list[str]:
    """`json.dumps` of each, mostly in one call. The stored text won't do: it has no spaces, and may not be ASCII."""
    insides = json.dumps(params)[2:-2].split("}, {")
    if len(insides) != len(params):  # a value contains the separator
        return [json.dumps(each) for each in params]
    return [f"{{{inside}}}" for inside in insides]


def _with_moves(page: CellPage, moved: Moved) -> CellPage:
    notes = [
        json.dumps([*json.loads(stored), _FILES_DELETED]) if name and not moved.get(name, name) else stored
        for name, stored in zip(page["folder"], page["notes"], strict=True)
    ]
    return page | {"folder": [moved.get(name, name) for name in page["folder"]], "notes": notes}


async def results_json(store: Store, row: Run, moved: Moved | None = None) -> bytes:
    """Each `dir` is absolute."""
    pages, prefix = store.cell_pages(row.id, _COLUMNS, as_shown=True), f"{Path(row.results)}/"
    parts: list[bytes] = []
    async for page in paced(pages):
        parts += [b",", ",".join(_json_rows(_with_moves(page, moved) if moved else page, prefix)).encode()]
    reply = b"".join([b"[", *parts[1:], b"]"])
    if len(reply) > _LARGE_REPLY_BYTES:
        await anyio.sleep(PAUSE_SECONDS)  # sending it makes another copy, and each copy holds up the loop
    return reply


async def _carried(run: LiveRun) -> CarriedRows:
    if not run.spec.carried:
        return CarriedRows()
    version, rows = _carried_rows.get(run, (None, None))
    if rows is None or (version, rows.scorer) != (run.revision.version, run.spec.score):
        read = partial(CarriedRows.read, run.folder, run.spec, run.credentials.hidden)
        _carried_rows[run] = run.revision.version, await run.runtime.offload(read)
    return _carried_rows[run][1]


def _names(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(groups)))


def _parsed(page: CellPage) -> CellPage:
    """The CSV shows a number as JSON does, so numbers need not be parsed and formatted again."""
    parsed = {name: parse_column(page[name], numbers_as_text=True) for name in ("metrics", "notes")}
    return page | parsed | {"params": parse_params(page["params"])}


async def _make_json_rows(run: LiveRun, table: _Table, pace: Pace) -> deque[CellPage]:
    """Make the stale rows' JSON. Returns their cells, from which the CSV is made once its columns are known."""
    table.empty_rows(stale := sorted(table.stale))
    pages: deque[CellPage] = deque()
    shapes: dict[tuple[str, ...], tuple[str, ...]] = {}  # most cells have the same metrics, and share one tuple
    async for stored in paced(run.store.pages_by_key(stale, ("key", *_COLUMNS), as_shown=True), pace):
        if not (keys := stored["key"]):
            continue
        pages.append(page := _parsed(stored))
        lines = _json_rows(stored | {"params": _params_json(page["params"])}, "")
        names = [shapes.setdefault(shape, shape) for shape in map(tuple, page["metrics"])]
        table.json.update(zip(keys, lines, strict=True))
        table.metric_names.update(zip(keys, names, strict=True))
        table.rows_with_notes.update(compress(keys, page["notes"]))
    return pages


async def _make_table(run: LiveRun, earlier: CarriedRows, pace: Pace) -> _Table:
    """The table of the run's own cells, with the columns that the `earlier` rows need too.

    Make one call at a time. If it is interrupted, its rows stay stale, and the next call makes them.
    """
    table = _last_tables.setdefault(run, _Table())
    new_keys = run.keys[len(table.json) :]  # an update only ever adds keys, at the end
    table.stale.update(new_keys, run.store.take_changed_cells(run.id))
    pages = await _make_json_rows(run, table, pace)

    table.axes = _names([run.queue.params[0], earlier.axes])
    table.metrics = _names([earlier.metrics, *dict.fromkeys(table.metric_names.values())])
    table.with_notes = earlier.has_notes or bool(table.rows_with_notes)
    header, _ = tabulate([], table.metrics, table.axes, with_notes=table.with_notes)
    if table.header and table.header != header:
        del _last_tables[run]
        return await _make_table(run, earlier, pace)
    table.header = header
    # Each page is freed once it is used, because freeing them all at once would hold up the loop.
    async for _page in paced(range(len(pages)), pace):
        page = pages.popleft()
        if not table.with_notes:
            del page["notes"]
        table.csv.update(zip(page["key"], csv_lines(tabulate_columns(page, table.metrics, table.axes)), strict=True))
    table.stale = set()
    return table


async def write_table(run: LiveRun, pace: Pace = FOREGROUND) -> None:
    if not run.spec.writes_table or run.revision.unwritten:
        return
    with suppress(DiskFull):
        version, earlier = run.revision.version, await _carried(run)
        table = await _make_table(run, earlier, pace)
        if version != run.revision.version:
            return  # it could lack rows that the update carries over; the update has asked for another table

        def write() -> None:
            carried = earlier.csv(table.metrics, table.axes, with_notes=table.with_notes)
            csv = [to_csv([table.header]), *table.csv.values(), *carried]
            run.folder.write_table(csv, [*filter(None, table.json.values()), *earlier.json])

        await run.runtime.offload(write)


async def keep_table(run: LiveRun) -> None:
    while True:
        await write_table(run, BACKGROUND)
        await anyio.sleep(_BETWEEN_TABLES + len(run.keys) * _BETWEEN_TABLES_A_CELL)
        await run.table_wakeup.wait()


async def done_cells(run: LiveRun, column: str) -> dict[int, Any]:
    """One column of the run's done cells and shards, by key."""
    found: dict[int, Any] = {}
    async for page in paced(
        run.store.cell_pages(run.id, ("key", column), state=CellState.DONE, size=5000, shards=True)
    ):
        found.update(zip(page["key"], page[column], strict=True))
    return found


async def find_deleted(run: LiveRun) -> list[int]:
    """The keys of the done cells whose results are gone. Raises DiskFull if the whole folder is out of reach."""
    folder, done = run.folder, await done_cells(run, "folder")

    def scan() -> list[int]:
        folder.require()
        unseen = folder.without_manifest(done)
        # The volume may have been away for a moment during the scan.
        folder.require()
        return [key for key in unseen if folder.is_deleted(done[key])]

    return await run.runtime.offload(scan)
