"""Tracks which cells change, so that a large run's table need not read all of them again.

A trigger does the tracking, so no UPDATE can be missed. It is temporary: it belongs to this connection, and is not
stored in the database.
"""

from functools import cached_property

from fleetd.store.connection import Connection

_TRIGGER = (
    "CREATE TEMP TRIGGER IF NOT EXISTS cell_changed AFTER UPDATE ON cell "
    "BEGIN SELECT mark_changed(new.run_id, new.key); END"
)


class ChangeQueries(Connection):
    @cached_property
    def _changed(self) -> dict[str, set[int]]:
        """The keys of cells, for each run that is tracked."""
        changed: dict[str, set[int]] = {}

        def mark_changed(run_id: str, key: int) -> None:
            if run_id in changed:
                changed[run_id].add(key)

        self._sqlite.create_function("mark_changed", 2, mark_changed)
        return changed

    def take_changed_cells(self, run_id: str) -> set[int]:
        """The keys of the run's cells that may look different since the last call. The first call starts the tracking.

        Call it outside a transaction, whose rollback would take the trigger with it.
        """
        changed, self._changed[run_id] = self._changed.get(run_id, set()), set()
        self._plain_rows(_TRIGGER)
        # A split cell is shown from its shards' rows, which can change while its own does not. So it always counts.
        split = self._plain_rows("SELECT key FROM cell WHERE run_id = ? AND state = 'split'", run_id)
        changed.update(key for (key,) in split)
        return changed
