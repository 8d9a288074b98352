"""The queries about cells and their shards."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Row, case, text, update
from sqlmodel import col, func, select
from sqlmodel.sql.expression import SelectOfScalar

from fleetd.shared.spec import CellSpec, Result
from fleetd.shared.states import SHOWN_CELL, CellState
from fleetd.store.connection import Connection
from fleetd.store.pages import is_consecutive
from fleetd.store.shown import HAS_RESULT, shown
from fleetd.store.tables import Cell, Run

_KEYS_AT_ONCE = 10_000


def _among(keys: Sequence[int]) -> ColumnElement[bool]:
    """`keys` are in order. They are nearly always consecutive, and a range is much faster than a list."""
    if is_consecutive(keys):
        return (col(Cell.key) >= keys[0]) & (col(Cell.key) <= keys[-1])
    return col(Cell.key).in_(keys)


def _rows_of_sharded(row: Cell, which: ColumnElement[bool]) -> SelectOfScalar[Cell]:
    same_cell = (col(Cell.sharded_cell) == row.sharded_cell) & (col(Cell.run_id) == row.run_id)
    return select(Cell).where(same_cell, which, Cell.state != CellState.REMOVED)


def state_before_result(cell: CellSpec) -> CellState:
    return CellState.SPLIT if cell.sharded_cell == cell.id else CellState.QUEUED


# SQL for whether a cell has failed on a pod, must run alone, or has shards.
IS_UNUSUAL = "(failed_on NOT NULL OR runs_alone OR sharded_cell = id)"


class Outline(NamedTuple):
    """What planning needs of a run's cells, a column at a time.

    When a stored run is loaded, `seconds`, `gpu`, `pod` and `overlap` are None except in a sample of the done cells.
    `failed_on`, `sharded_cell`, `shard` and `runs_alone` are then None except in the cells that `IS_UNUSUAL` selects.
    """

    params: Sequence[dict[str, str]]
    estimate: Sequence[float | None]
    variant: Sequence[int]
    state: Sequence[str]
    seconds: Sequence[float | None]
    gpu: Sequence[str]
    pod: Sequence[str]
    failed_on: Sequence[str | None]
    sharded_cell: Sequence[str | None]
    shard: Sequence[int | None]
    runs_alone: Sequence[bool]
    overlap: Sequence[float]

    @classmethod
    def of(cls, cells: Sequence[CellSpec]) -> "Outline":
        return cls(
            [cell.params for cell in cells],
            [cell.estimate for cell in cells],
            [cell.variant for cell in cells],
            [CellState.DONE if cell.result else state_before_result(cell) for cell in cells],
            [cell.result.seconds if cell.result else 0 for cell in cells],
            [cell.result.gpu if cell.result else "" for cell in cells],
            [""] * len(cells),
            [None] * len(cells),
            [cell.sharded_cell for cell in cells],
            [cell.shard for cell in cells],
            [False] * len(cells),
            [cell.result.overlap if cell.result else 1 for cell in cells],
        )


class _StoredResult(NamedTuple):
    """The columns that a reused result fills."""

    attempts: int = 0
    folder: str | None = None
    seconds: float | None = None
    cost: float = 0
    gpu: str = ""
    metrics: str = "{}"
    notes: str = "[]"
    scored_by: str = ""
    overlap: float = 1

    @classmethod
    def of(cls, result: Result) -> "_StoredResult":
        return cls(
            attempts=result.attempts,
            folder=result.folder,
            seconds=result.seconds,
            cost=result.cost,
            gpu=result.gpu,
            metrics=json.dumps(result.metrics),
            notes=json.dumps(result.notes) if result.notes else "[]",
            scored_by=result.scored_by,
            overlap=result.overlap,
        )


_NO_RESULT = _StoredResult()


class CellQueries(Connection):
    def add_cells(self, run_id: str, cells: Sequence[CellSpec], *, hidden: bool = False) -> None:
        """In plain SQL, which is several times faster on a large grid. `hidden` cells are stored as removed."""
        rows = []
        for cell in cells:
            state = CellState.DONE if cell.result else state_before_result(cell)
            stored_state = (CellState.REMOVED if hidden else state).value
            result = _StoredResult.of(cell.result) if cell.result else _NO_RESULT
            given = (cell.id, to_json(cell.params).decode(), cell.estimate, cell.variant, cell.sharded_cell, cell.shard)
            rows.append((run_id, stored_state, *given, *result))
        columns = (
            "run_id",
            "state",
            "id",
            "params",
            "estimate",
            "variant",
            "sharded_cell",
            "shard",
            *_NO_RESULT._fields,
        )
        self._session.connection().exec_driver_sql(
            f"INSERT INTO cell ({', '.join(columns)}, failures, losses, pod) VALUES ({'?, ' * len(columns)}0, 0, '')",
            rows,
        )

    def cells_by_key(self, keys: Iterable[int]) -> dict[int, Cell]:
        return {cell.key: cell for cell in self._session.exec(select(Cell).where(col(Cell.key).in_(list(keys))))}

    def cells(self, run_id: str, *states: CellState) -> Sequence[Row[Any]]:
        """Plain rows, which load many times faster than `Cell` objects."""
        query = Cell.metadata.tables["cell"].select().where(col(Cell.run_id) == run_id).order_by(col(Cell.key))
        self._session.flush()
        return self._session.connection().execute(query.where(col(Cell.state).in_(states or SHOWN_CELL))).all()

    def failed_cells(self, run_id: str, limit: int) -> Sequence[Cell]:
        query = select(Cell).where(Cell.run_id == run_id, text(f"shard IS NULL AND {shown('state')} = 'failed'"))
        return self._session.exec(query.order_by(col(Cell.attempts) == 0).limit(limit)).all()

    def shards_of(self, cell: Cell) -> Sequence[Cell]:
        """In order. Empty unless `cell` is a sharded cell's own row."""
        if not cell.has_shards:
            return []
        return self._session.exec(_rows_of_sharded(cell, col(Cell.shard).is_not(None)).order_by(col(Cell.shard))).all()

    def cell_of(self, shard: Cell) -> Cell | None:
        """None if an update has removed it."""
        return self._session.exec(_rows_of_sharded(shard, col(Cell.shard).is_(None))).first()

    def shown_values(self, key: int, columns: Sequence[str]) -> dict[str, Any]:
        (values,) = self._plain_rows(f"SELECT {', '.join(map(shown, columns))} FROM cell WHERE key = ?", key)
        return dict(zip(columns, values, strict=True))

    def has_result(self, key: int) -> bool:
        """The cell is done, or all of its shards are."""
        return bool(self._plain_rows(f"SELECT 1 FROM cell WHERE key = ? AND {HAS_RESULT}", key))

    def count_among(self, keys: Sequence[int], states: Sequence[CellState]) -> int:
        """Of the cells that are in one of the states, or have a shard that is."""
        cells = func.count(func.coalesce(Cell.sharded_cell, Cell.id).distinct())
        return self._session.exec(select(cells).where(_among(keys), col(Cell.state).in_(states))).one()

    def count_unscored(self, run_id: str) -> dict[str, int]:
        """The cells that need no pod, and lack their scores or their merge, by the state that users see."""
        row = self._session.get(Run, run_id)
        if not row or not (row.spec.get("score") or row.spec.get("samples") or self._has_shards(run_id)):
            return {}
        waiting = f"state IN ('done', 'split') AND (score_state NOT NULL OR state = 'split') AND {HAS_RESULT}"
        query = f"SELECT {shown('state')}, count(*) FROM cell WHERE run_id = ? AND {waiting} GROUP BY 1"
        return dict(self._plain_rows(query, run_id))

    def _has_shards(self, run_id: str) -> bool:
        query = "SELECT 1 FROM cell INDEXED BY ix_cell_sharded WHERE sharded_cell NOT NULL AND run_id = ? LIMIT 1"
        return self._session.connection().exec_driver_sql(query, (run_id,)).first() is not None

    def count_cells(self, run_id: str) -> dict[str, int]:
        """By the state that users see."""
        if self._has_shards(run_id):
            by_state = f"SELECT {shown('state')}, count(*) FROM cell WHERE run_id = ? AND shard IS NULL GROUP BY 1"
            found = dict(self._plain_rows(by_state, run_id))
            return {state.value: found.get(state, 0) for state in SHOWN_CELL}
        # A count for each state takes half as long as GROUP BY.
        each = (f"(SELECT count(*) FROM cell WHERE run_id = :run AND state = '{state}')" for state in SHOWN_CELL)
        self._session.flush()
        numbers = self._session.connection().exec_driver_sql(f"SELECT {', '.join(each)}", {"run": run_id}).one()
        counts = {state.value: number for state, number in zip(SHOWN_CELL, numbers, strict=True)}
        for state, number in self.count_unscored(run_id).items():
            counts[state] += number
            counts[CellState.DONE] -= number
        return counts

    def fail_cells(self, keys: Sequence[int], error: str) -> None:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            chosen = update(Cell).where(col(Cell.key).in_(keys[start : start + _KEYS_AT_ONCE]))
            self._session.exec(chosen.values(state=CellState.FAILED, error=error, metrics={}, notes=[]))
            # A failed row could be queued again, which a sharded cell's own row must never be.
            sharded = chosen.where(col(Cell.sharded_cell) == Cell.id)
            self._session.exec(sharded.values(state=CellState.SPLIT, score_state=CellState.FAILED, folder=None))

    def set_cells(self, keys: Sequence[int], states: Sequence[CellState] = (), **values: object) -> int:
        """Change those of the cells that are in one of the states, or all of them. Returns how many that was."""
        changed = 0
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            chosen = update(Cell).where(_among(keys[start : start + _KEYS_AT_ONCE]))
            if states:
                chosen = chosen.where(col(Cell.state).in_(states))
            changed += self._session.exec(chosen.values(**values)).rowcount
        return changed

    def add_note(self, keys: Sequence[int], note: str) -> None:
        """To those of the cells that are done."""
        self.set_cells(keys, [CellState.DONE], notes=func.json_insert(Cell.notes, "$[#]", note))

    def edit_cells(self, changes: Sequence[Mapping[str, object]]) -> None:
        """Each change has a cell's `key`, and new values for its columns."""
        if changes:
            self._session.exec(update(Cell), params=changes)

    def close_queue(self, keys: Sequence[int], *, tried: CellState, why: str | None) -> None:
        """Of these cells, the queued ones become `tried` if they have an error, and cancelled if not."""
        queued = update(Cell).where(_among(keys), col(Cell.state) == CellState.QUEUED)
        state = case((col(Cell.error).is_(None), CellState.CANCELLED.value), else_=tried.value)
        self._session.exec(queued.values(state=state, error=func.coalesce(Cell.error, why)))

    def requeue(self, run_id: str, keys: Sequence[int] | None = None) -> None:
        """Queue the run's failed and cancelled cells again, or only those that are among `keys`."""
        given_up = col(Cell.state).in_([CellState.FAILED, CellState.CANCELLED])
        change = update(Cell).where(col(Cell.run_id) == run_id, given_up)
        if keys is not None:
            change = change.where(_among(keys))
        self._session.exec(change.values(state=CellState.QUEUED, failures=0, losses=0, failed_on=None, error=None))

    def take_as_done(self, results: Mapping[int, Result]) -> None:
        """`results` are by the cell's key."""
        changes = [
            {"key": key, "state": CellState.DONE, "error": None} | result.model_dump(exclude={"attempts", "cost"})
            for key, result in results.items()
        ]
        if changes:
            self._session.exec(update(Cell), params=changes)
