"""Cancels some of a live run's cells, and brings them back.

The cell's state is all that is stored. A pod that holds the cell is told whenever it can next be reached, and a result
that it has finished by then is kept.
"""

from collections.abc import Sequence

import numpy as np

from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LiveAttempt
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.transitions import attempts
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import tell
from fleetd.shared.states import AttemptState, CellState
from fleetd.shared.text import count


@transition.register
def _cells_cancelled(event: events.CellsCancelled, now: float) -> None:
    run, flags = event.run, " ".join(f"--where {condition}" for condition in event.where)
    unfinished = (CellState.QUEUED, CellState.RUNNING)
    if cancelled := run.store.count_among(event.keys, unfinished):
        run.store.set_cells(event.keys, unfinished, state=CellState.CANCELLED, error=f"it matched `cancel {flags}`")
        tell(run, "update", f"{count(cancelled, 'cell')} cancelled: {flags}")
    withdraw(run, event.keys)


def _places(run: LiveRun, keys: Sequence[int]) -> list[int]:
    """Several times faster than `run.place` for each."""
    places: list[int] = np.searchsorted(run.keys, keys).tolist()
    return places


def withdraw(run: LiveRun, keys: Sequence[int]) -> None:
    """The cells have just become cancelled or removed, unless they had ended."""
    run.queue.take(_places(run, keys))
    for attempt in run.open_attempts():
        if attempt.is_withdrawn:
            attempts.recall(attempt)
    run.table_wakeup.set()


def queue_unless_held(run: LiveRun, keys: Sequence[int]) -> None:
    """The cells have just become queued. One that a pod still holds goes on there, or is queued when it comes back."""
    wanted, held = set(keys), set()
    for attempt in run.open_attempts():
        if attempt.cell.key in wanted and not attempt.pod.is_replaced:
            held.add(attempt.cell.key)
            if attempt.row.state != AttemptState.WAITING:
                attempt.cell.state = CellState.RUNNING
    run.queue.put(_places(run, [key for key in keys if key not in held]))


def end_stopped(attempt: LiveAttempt, folder: str) -> None:
    """The cell was withdrawn, so nothing counts against it or the pod. The row leads to its log."""
    if attempt.cell.state != CellState.DONE:
        attempts.note_failure(attempt, folder)
    if attempt.cell.state == CellState.CANCELLED and attempt.cell.error:
        text = f"{attempt.cell.label} was stopped: {attempt.cell.error}"
        tell(attempt.pod.run, "update", text, attempt.pod)
    if attempt.marker and attempt.marker.cause != "cancel":
        attempts.close(attempt, AttemptState.FAILED)  # by itself, before it could be stopped
    else:
        attempts.give_back(attempt)
