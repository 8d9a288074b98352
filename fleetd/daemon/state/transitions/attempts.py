"""What becomes of attempts and their cells, which several transitions share. `planner/retries.py` has the rules."""

from collections.abc import Sequence

from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.transitions import slots
from fleetd.daemon.state.transitions.messages import tell, warn
from fleetd.planner import retries
from fleetd.planner.work import Work
from fleetd.results.folder import UNVERIFIED
from fleetd.shared.link import step_name
from fleetd.shared.log_excerpt import failure_summary
from fleetd.shared.states import ENDED_CELL, AttemptState, CellState
from fleetd.shared.text import count, mask
from fleetd.store.moves import move
from fleetd.store.tables import Attempt, Cell

BEFORE_THE_CELL = ("download", "prepare", "service")  # causes of an attempt's end
_NAMED_CELLS = 10  # in one message


def assign(pod: LivePod, works: Sequence[Work], *, probe: bool) -> None:
    run = pod.run
    by_key = run.store.cells_by_key(run.keys[work.row] for work in works)
    cells = [by_key[run.keys[work.row]] for work in works]
    rows = [
        Attempt(cell_key=cell.key, pod=pod.name, number=cell.attempts + 1, parallel=work.parallel)
        for cell, work in zip(cells, works, strict=True)
    ]
    run.store.add(*rows)
    run.queue.take(work.row for work in works)
    for row, cell, work in zip(rows, cells, works, strict=True):
        pod.add_attempt(LiveAttempt(pod, step_name(row.id), row, cell, work.row, probe))


def recall(attempt: LiveAttempt) -> None:
    attempt.recalled = True
    attempt.pod.mark_changed()


def close(attempt: LiveAttempt, state: AttemptState) -> None:
    pod, run, row = attempt.pod, attempt.pod.run, attempt.row
    if row.state == AttemptState.RUNNING:
        slots.split_time(pod, {attempt: pod.heard_at})
    if row.state == AttemptState.FETCHED:
        del run.unverified[attempt.step]
    else:
        pod.remove_attempt(attempt)
    move(row, state)
    if row.started_at is not None:
        if row.seconds is None:
            row.seconds = round(max(0, pod.heard_at - row.started_at), 2)
        run.tallies[pod.name].add(row)
    run.table_wakeup.set()


def _requeue(run: LiveRun, cell: Cell) -> None:
    place = run.place(cell.key)
    move(cell, CellState.QUEUED)
    if why := run.pools[run.queue.pool_of(place)].record.halted.get(run.queue.group_key(place)):
        move(cell, CellState.FAILED)
        cell.error = cell.error or why
    else:
        run.queue.put([place], cell.failed_on)


def _release_cell(attempt: LiveAttempt) -> None:
    """The attempt was closed with no result. Its cell is queued, unless another pod has it or has ended it."""
    run, place = attempt.pod.run, attempt.place
    if attempt.is_withdrawn:
        return
    if place in run.duplicated and (attempt.cell.state in ENDED_CELL or place in run.held_by_others(attempt.pod)):
        return
    _requeue(run, attempt.cell)


def _give_up_cell(attempt: LiveAttempt, error: str) -> None:
    run, cell = attempt.pod.run, attempt.cell
    move(cell, CellState.FAILED)
    cell.error = error
    if attempt.place in run.duplicated:
        run.queue.take([attempt.place])
    tell(run, "failure", f"{cell.label} failed: {error}", attempt.pod)


def give_back(attempt: LiveAttempt) -> None:
    """Queue the cell again, and count nothing against it."""
    has_ended = attempt.row.state in (AttemptState.ENDED, AttemptState.FETCHED)
    close(attempt, AttemptState.LOST if has_ended else AttemptState.RETURNED)
    _release_cell(attempt)


def lose(attempt: LiveAttempt, why: str, folder: str | None = None) -> None:
    """The pod's failure costs no retry, but a cell that keeps taking pods with it is given up."""
    cell = attempt.cell
    close(attempt, AttemptState.LOST)
    if cell.state in ENDED_CELL:
        return
    cell.losses, must_run_alone = retries.count_loss(cell.losses, may_have_shared=attempt.row.parallel > 1)
    if must_run_alone:
        slots.run_alone_from_now(attempt)
    cell.folder = folder or cell.folder
    if retries.may_retry_loss(cell.losses):
        _release_cell(attempt)
    else:
        error = f"given up after {cell.losses} attempts were lost; the last time, {why}"
        _give_up_cell(attempt, mask(error, attempt.pod.run.credentials.hidden))


def is_unverified(folder: str | None) -> bool:
    return (folder or "").startswith(f"{UNVERIFIED}/")


def note_failure(attempt: LiveAttempt, folder: str | None) -> None:
    """Point the cell's row at the failed attempt, whoever is to blame."""
    pod, cell = attempt.pod, attempt.cell
    cell.cost, cell.seconds, cell.folder = pod.cost_with(attempt), attempt.row.seconds, folder
    cell.gpu, pod.lease.failed_at = pod.offer.label, pod.run.runtime.now()


def count_failure(attempt: LiveAttempt, error: str, *, is_final: bool = False) -> None:
    """The attempt is closed, and the fault is the cell's own."""
    run, cell = attempt.pod.run, attempt.cell
    if cell.state in ENDED_CELL:
        return
    cell.failures += 1
    if not retries.may_retry_failure(cell.failures, run.variants[cell.variant].retries, is_final=is_final):
        _give_up_cell(attempt, error)
        return
    cell.error = error
    _release_cell(attempt)
    tell(run, "retry", f"{cell.label} will be tried again: {failure_summary(error)}", attempt.pod)


def refund(pod: LivePod) -> None:
    """The host was at fault, so the cells that failed on it in a row get their retries back."""
    run = pod.run
    for cell in run.store.cells_by_key(pod.lease.streak).values():
        setbacks = retries.Setbacks(cell.failures, cell.losses)
        refunded = retries.refund(
            setbacks, run.variants[cell.variant].retries, failed_verify=is_unverified(cell.folder)
        )
        if refunded and cell.state != CellState.DONE:
            cell.failures, cell.losses = refunded
            if cell.state == CellState.FAILED:
                _requeue(run, cell)


def forgive(run: LiveRun, keys: Sequence[int]) -> None:
    """An outage was at fault, so these cells and their pods are cleared of their failures."""
    for pod in run.pods.values():
        pod.lease.streak = [key for key in pod.lease.streak if key not in keys]
        pod.failed_probes = min(pod.failed_probes, len(pod.lease.streak))
        pod.mark_changed()
    for cell in run.store.cells_by_key(keys).values():
        cell.failures = 0
        if cell.state == CellState.FAILED and not is_unverified(cell.folder):
            _requeue(run, cell)


def write_off(pod: LivePod, why: str, *, suspect_cell: bool) -> None:
    """Nothing more will come from the pod. With `suspect_cell`, the cells that it was running are charged a loss."""
    for attempt in [each for each in pod.attempts.values() if each.cell.state == CellState.DONE]:
        close(attempt, AttemptState.LOST)
    suspects = slots.may_have_been_running(pod) if suspect_cell else []
    unfinished = [*pod.attempts_in(AttemptState.RUNNING), *pod.attempts_in(AttemptState.WAITING)]
    if unfetched := pod.attempts_in(AttemptState.ENDED):
        warn(pod, f"{count(len(unfetched), 'unfetched result')} given up, because {why}: {_names(unfetched)}")
    if unfinished and (pod.ledger.guess or pod.silent or pod.row.was_parked):
        cells = count(len(unfinished), "cell")
        warn(pod, f"{cells} that may have finished unseen given up, because {why}: {_names(unfinished)}")
    for attempt in list(pod.attempts.values()):
        if attempt in suspects:
            lose(attempt, why)
        else:
            give_back(attempt)


def _names(attempts: Sequence[LiveAttempt]) -> str:
    return "; ".join(attempt.cell.label for attempt in attempts[:_NAMED_CELLS])
