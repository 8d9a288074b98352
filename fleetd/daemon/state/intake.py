"""Takes in a run's cells a page at a time, so that a large grid does not hold up the pods of other runs."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import anyio

from fleetd.daemon.runtime import Runtime
from fleetd.daemon.state.paging import paced
from fleetd.planner.queue import Queue, sample_to_learn_from
from fleetd.shared.shards import stored_rows
from fleetd.shared.spec import CELL_PAGE, PAGE_CELLS, CellSpec, Past, RunSpec, Submission
from fleetd.store.cells import IS_UNUSUAL, Outline
from fleetd.store.database import Store
from fleetd.store.pages import parse_params
from fleetd.store.tables import Run

_BETWEEN_PAGES = 0.002  # enough for a whole request to be served
_LOADED_AT_ONCE = 2500


async def read_cells(path: Path) -> list[CellSpec]:
    cells: list[CellSpec] = []
    with path.open("rb") as pages:
        for page in pages:
            cells += CELL_PAGE.validate_json(page, extra="forbid")
            await anyio.sleep(_BETWEEN_PAGES)
    return cells


def build_queue(spec: RunSpec, cells: Outline, history: Sequence[Past]) -> Queue:
    params, variants = list(cells.params), list(cells.variant)
    if removed := [place for place, state in enumerate(cells.state) if state == "removed"]:
        # They only keep their places, and may be from a version with other axes and variants.
        axes = next(each for each, state in zip(params, cells.state, strict=True) if state != "removed")
        for place in removed:
            params[place], variants[place] = {axis: params[place].get(axis, "") for axis in axes}, 0
    queue = Queue(spec, params, cells.estimate, variants, history)
    places = range(len(params))
    sharded = {place for place in compress(places, cells.sharded_cell) if cells.shard[place] is None}
    queue.leave_out([*removed, *sharded])
    queue.run_alone(compress(places, cells.runs_alone))
    queued = [place for place, state in enumerate(cells.state) if state == "queued"]
    queue.put(queued)
    for place in filter(cells.failed_on.__getitem__, queued):
        queue.put([place], cells.failed_on[place])
    done = [place for place, state in enumerate(cells.state) if state == "done" and place not in sharded]
    queue.learn_stored(done, cells.seconds, cells.gpu, cells.pod, cells.overlap)
    return queue


async def take_in(runtime: Runtime, store: Store, run_id: str, submission: Submission) -> Queue:
    cells = submission.cells
    if submission.spec.has_shards:
        cells = await runtime.offload(partial(stored_rows, submission.spec, cells))
    for first in range(0, len(cells), PAGE_CELLS):
        if first:
            await anyio.sleep(_BETWEEN_PAGES)
        with store.transaction():
            store.add_cells(run_id, cells[first : first + PAGE_CELLS])
    return await runtime.offload(lambda: build_queue(submission.spec, Outline.of(cells), submission.history))


async def read_columns(
    store: Store, run_id: str, names: Sequence[str], *, removed: bool = True
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in names}
    async for page in paced(store.cell_pages(run_id, names, size=_LOADED_AT_ONCE, removed=removed, shards=True)):
        for name, values in page.items():
            columns[name] += parse_params(values) if name == "params" else values
    return columns


async def _read_some(
    store: Store, keys: list[int], places: Iterable[int], names: Sequence[str]
) -> dict[str, list[Any]]:
    """Read the columns `names` for the cells at `places`. Each list is as long as `keys`, with None elsewhere."""
    columns: dict[str, list[Any]] = {name: [None] * len(keys) for name in names}
    async for page in paced(store.pages_by_key([keys[place] for place in places], ["key", *names])):
        for key, *values in zip(*page.values(), strict=True):
            place = bisect_left(keys, key)
            for name, value in zip(names, values, strict=True):
                columns[name][place] = value
    return columns


async def _read_outline(store: Store, run_id: str) -> tuple[list[int], Outline]:
    """The keys and the outline of a run's cells. Reading every column of every cell would take twice as long."""
    columns = await read_columns(store, run_id, ["key", "params", "estimate", "variant", "state", IS_UNUSUAL])
    keys = columns.pop("key")
    unusual = compress(range(len(keys)), columns.pop(IS_UNUSUAL))
    sample = sample_to_learn_from([place for place, state in enumerate(columns["state"]) if state == "done"])
    columns |= await _read_some(store, keys, unusual, ["failed_on", "sharded_cell", "shard", "runs_alone"])
    columns |= await _read_some(store, keys, sample, ["seconds", "gpu", "pod", "overlap"])
    return keys, Outline(**columns)


async def load_queue(runtime: Runtime, store: Store, row: Run) -> tuple[list[int], Queue]:
    """The keys of a stored run's cells, and its queue."""
    spec, history = RunSpec.model_validate(row.spec), [Past(**past) for past in row.history]
    keys, outline = await _read_outline(store, row.id)
    return keys, await runtime.offload(partial(build_queue, spec, outline, history))
