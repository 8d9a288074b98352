"""Keeps results.csv current. It works a page at a time, so that a large grid does not hold up the loop."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio

from fleetd.daemon import views
from fleetd.daemon.run import LiveRun
from fleetd.results.table import csv_lines
from fleetd.shared.errors import DiskFull
from fleetd.shared.states import CellState
from fleetd.store.database import Store

_PAGE_CELLS = 500
_BETWEEN_PAGES = 0.002
_BETWEEN_TABLES = 1
_BETWEEN_TABLES_A_CELL = 0.0005  # so that rewriting a large table stays a small part of the daemon's time


async def pages(store: Store, keys: range) -> list[Sequence[Any]]:
    found = []
    for first in keys[::_PAGE_CELLS]:
        found.append(store.page(first, min(first + _PAGE_CELLS, keys.stop) - 1))
        await anyio.sleep(_BETWEEN_PAGES)
    return found


async def write_table(run: LiveRun) -> None:
    found = await pages(run.store, run.keys)
    parts: list[str] = []
    metrics: dict[str, Any] = {}
    for page in found:
        for cell in page:
            metrics |= cell.metrics
        await anyio.sleep(0)
    while found:
        parts.append(csv_lines(views.results(run.folder, found.pop(0)), list(metrics), with_header=not parts))
        await anyio.sleep(_BETWEEN_PAGES)
    with suppress(DiskFull):
        await run.world.offload(lambda: run.folder.write_table("".join(parts)))


async def keep_table(run: LiveRun) -> None:
    while True:
        await write_table(run)
        await anyio.sleep(_BETWEEN_TABLES + len(run.keys) * _BETWEEN_TABLES_A_CELL)
        await run.table_bell.wait()


async def fail_deleted(run: LiveRun) -> None:
    """A run must not end as done when someone has deleted its results."""
    found = await pages(run.store, run.keys)
    done = [(cell.key, cell.folder) for page in found for cell in page if cell.state == CellState.DONE]
    if deleted := await run.world.offload(lambda: [key for key, folder in done if not run.folder.holds(folder)]):
        run.store.fail_cells(deleted, f"its result was deleted from {run.row.results} while the run went on")
        run.commit()
