"""Reads many cells at once: a page at a time, and a column at a time within each page."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from fleetd.shared.states import CellState
from fleetd.store.connection import Connection
from fleetd.store.shown import HAS_RESULT, shown

_PAGE_CELLS = 250
_PAGE_KEYS = 2500
# The index has a run's keys in order only within each state. A plain min(key) would read all of them.
_KEY_RANGE = "SELECT min(key), max(key) FROM ({})".format(
    " UNION ALL ".join(
        f"SELECT {end}(key) AS key FROM cell INDEXED BY ix_cell_run_state WHERE run_id = ?1 AND state = '{state}'"
        for state in CellState
        for end in ("min", "max")
    )
)
CellPage = dict[str, Sequence[Any]]  # some cells' stored values, by column


def parse_column(texts: Iterable[str], *, numbers_as_text: bool = False) -> list[Any]:
    """The values of a JSON column. One call for the page is several times faster than one for each cell."""
    number = str if numbers_as_text else None
    values: list[Any] = json.loads(f"[{','.join(texts)}]", parse_float=number, parse_int=number)
    return values


def parse_params(texts: Iterable[str]) -> list[dict[str, str]]:
    """As `parse_column`, but cells with the same value share one string, which saves time and memory."""
    params: list[dict[str, str]] = from_json(f"[{','.join(texts)}]")
    return params


def _by_column(columns: Sequence[str], rows: Sequence[Any]) -> CellPage:
    return dict(zip(columns, zip(*rows, strict=True), strict=True)) if rows else dict.fromkeys(columns, ())


def is_consecutive(keys: Sequence[int]) -> bool:
    """`keys` are in order."""
    return bool(keys) and keys[-1] - keys[0] + 1 == len(keys)


class PageQueries(Connection):
    def cell_pages(
        self,
        run_id: str,
        columns: Sequence[str],
        *,
        state: CellState | None = None,
        size: int = _PAGE_CELLS,
        removed: bool = False,
        as_shown: bool = False,
        shards: bool = False,
    ) -> Iterator[CellPage]:
        """In the order of the grid, with JSON left as text. Each page is its own query, so the caller may await.

        `as_shown` gives the values that users see. `shards` and `removed` add those rows. With `state`, a page may be
        empty, so that the caller can pause in a long stretch of other cells.
        """
        selected = map(shown, columns) if as_shown else columns
        which = "state = coalesce(?, state) AND (? OR state != 'removed') AND (? OR shard IS NULL)"
        for rows in self._row_pages(run_id, selected, size, which, state and state.value, removed, shards):
            if rows or state:
                yield _by_column(columns, rows)

    def keys_to_score(self, run_id: str, scorer_id: str, *, with_failed: bool) -> Iterator[list[int]]:
        """In pages: the results that lack this scorer's scores or a merge, or whose scores are not wanted now."""
        which = (
            "CASE score_state WHEN 'failed' THEN ? ELSE score_state NOT NULL OR scored_by != ? OR state = 'split' END "
            f"AND {HAS_RESULT}"
        )
        for rows in self._row_pages(run_id, ["key"], _PAGE_KEYS, which, with_failed, scorer_id):
            yield [key for (key,) in rows]

    def _row_pages(
        self, run_id: str, selected: Iterable[str], size: int, which: str, *values: object
    ) -> Iterator[list[Any]]:
        """For each range of `size` keys, the rows that meet `which`, an SQL condition with parameters `values`."""
        ((first, last),) = self._plain_rows(_KEY_RANGE, run_id)
        # The + keeps SQLite from using the index on run_id, which would make it read the whole run for each page.
        query = (
            f"SELECT {', '.join(selected)} FROM cell WHERE key >= ? AND key < ? AND +run_id = ? AND {which} "
            "ORDER BY key"
        )
        for start in range(first, last + 1, size) if first is not None else ():
            yield self._plain_rows(query, start, start + size, run_id, *values)

    def pages_by_key(
        self, keys: Sequence[int], columns: Sequence[str], *, as_shown: bool = False
    ) -> Iterator[CellPage]:
        """The rows with these keys, which are in order. `as_shown` gives only the rows and values that users see."""
        selected = ", ".join(map(shown, columns) if as_shown else columns)
        which = "state != 'removed' AND shard IS NULL" if as_shown else "1"
        for first in range(0, len(keys), _PAGE_CELLS):
            page = keys[first : first + _PAGE_CELLS]
            if is_consecutive(page):
                among, values = "BETWEEN ? AND ?", [page[0], page[-1]]
            else:
                among, values = f"IN ({', '.join('?' * len(page))})", list(page)
            query = f"SELECT {selected} FROM cell WHERE key {among} AND {which} ORDER BY key"
            yield _by_column(columns, self._plain_rows(query, *values))

    def cell_keys(self, run_id: str) -> list[int]:
        """In the order of the grid."""
        ((keys,),) = self._plain_rows("SELECT group_concat(key) FROM cell WHERE run_id = ?", run_id)
        return sorted(map(int, keys.split(","))) if keys else []
