"""What becomes of attempts and their cells. Nothing here commits."""

from collections.abc import Sequence

from fleetd.daemon.pod import LiveAttempt, LivePod
from fleetd.daemon.queue import as_work
from fleetd.daemon.run import LiveRun
from fleetd.planner.health import MAX_LOSSES
from fleetd.planner.model import Work
from fleetd.results.folder import cell_folder
from fleetd.shared.link import Report, step_name
from fleetd.shared.spec import Result
from fleetd.shared.states import AttemptState, CellState
from fleetd.shared.text import count, describe, mask
from fleetd.store.moves import move
from fleetd.store.tables import Attempt, Cell

_NAMED = 10  # cells listed in one message


def assign(run: LiveRun, pod: LivePod, slice_: Sequence[Work]) -> None:
    cells = run.store.cells_by_key(work.key for work in slice_)
    rows = [Attempt(cell_key=work.key, pod=pod.name, number=cells[work.key].attempts + 1) for work in slice_]
    run.store.add(*rows)
    run.queue.take(slice_)
    for row, work in zip(rows, slice_, strict=True):
        pod.attempts[step_name(row.id)] = LiveAttempt(step_name(row.id), row, cells[work.key], work)
    pod.bell.ring()


def absorb(run: LiveRun, pod: LivePod, report: Report) -> bool:
    """Apply a pod's markers. Reports may come out of order, so attempts only move on. True if any did."""
    changed = False
    for step in sorted(report.taken_back & pod.attempts.keys()):
        give_back(run, pod, pod.attempts[step])
        changed = True
    for step, marker in report.markers.items():
        if (attempt := pod.attempts.get(step)) is None or attempt.marker:
            continue
        row, cell = attempt.row, attempt.cell
        if row.state == AttemptState.WAITING:
            move(row, AttemptState.RUNNING)
            move(cell, CellState.RUNNING)
            row.started_at = run.world.now() - max(0, report.now - marker.began)
            cell.attempts = row.number
            changed = True
        if marker.ended is None:
            continue
        changed = True
        if marker.cause == "halt":
            give_back(run, pod, attempt)
        elif marker.cause == "restart":
            lose(run, pod, attempt, "its pod restarted", blamed=True)
        else:
            move(row, AttemptState.ENDED)
            row.seconds, attempt.marker = round(max(0, marker.ended - marker.began), 2), marker
    return changed


def _close(run: LiveRun, pod: LivePod, attempt: LiveAttempt, state: AttemptState) -> None:
    move(attempt.row, state)
    del pod.attempts[attempt.step]
    run.table_bell.ring()


def _requeue(run: LiveRun, cell: Cell) -> None:
    move(cell, CellState.QUEUED)
    run.queue.put(as_work(cell))


def give_back(run: LiveRun, pod: LivePod, attempt: LiveAttempt) -> None:
    ended = attempt.row.state == AttemptState.ENDED
    _close(run, pod, attempt, AttemptState.LOST if ended else AttemptState.RETURNED)
    _requeue(run, attempt.cell)


def lose(run: LiveRun, pod: LivePod, attempt: LiveAttempt, why: str, *, blamed: bool) -> None:
    """The pod's failure costs no retry, but a cell that keeps taking pods with it is given up."""
    cell = attempt.cell
    _close(run, pod, attempt, AttemptState.LOST)
    cell.losses += blamed
    if blamed and cell.losses >= MAX_LOSSES:
        cell.error = mask(
            f"given up after {cell.losses} attempts were lost; the last time, {why}", run.credentials.hidden
        )
        move(cell, CellState.FAILED)
        run.tell("failure", f"{describe(cell.params)} failed: {cell.error}", pod)
    else:
        _requeue(run, cell)


def write_off(run: LiveRun, pod: LivePod, why: str, *, blame: bool) -> None:
    """Nothing more will come from the pod."""
    recover_stored(run, pod)
    if unfetched := pod.in_state_of(AttemptState.ENDED):
        names = "; ".join(describe(attempt.cell.params) for attempt in unfetched[:_NAMED])
        run.tell("warning", f"{count(len(unfetched), 'unfetched result')} given up, because {why}: {names}", pod)
    # A cell can take its pod down before its start is reported.
    suspects = [*pod.in_state_of(AttemptState.RUNNING), *pod.in_state_of(AttemptState.WAITING)][:1]
    for attempt in list(pod.attempts.values()):
        if blame and attempt in suspects:
            lose(run, pod, attempt, why, blamed=True)
        else:
            give_back(run, pod, attempt)


def cost_of(pod: LivePod, attempt: LiveAttempt) -> float:
    """The cell's cost with this attempt. A pod started from parking may have no GPU, and a lower price."""
    rate = pod.offer.rate if pod.row.rescued else pod.row.rate
    return round(attempt.cell.cost + (attempt.row.seconds or 0) * rate / 3600, 6)


def succeed(run: LiveRun, pod: LivePod, attempt: LiveAttempt, result: Result) -> None:
    cell = attempt.cell
    _close(run, pod, attempt, AttemptState.DONE)
    move(cell, CellState.DONE)
    cell.folder, cell.seconds, cell.cost = result.folder, result.seconds, result.cost
    cell.metrics, cell.error = result.metrics, None
    run.queue.learn(attempt.work, result.seconds)
    pod.row.passed += 1
    pod.row.streak, pod.failed, pod.troubles = [], [], 0
    run.row.strikes = 0
    pass_canary(run, "its first result is verified", pod)


def pass_canary(run: LiveRun, why: str, pod: LivePod | None = None) -> None:
    if run.spec.canary is not None and not run.row.canary_passed:
        run.row.canary_passed = True
        run.tell("canary", f"the canary passed: {why}", pod)


def fail(run: LiveRun, pod: LivePod, attempt: LiveAttempt, error: str, folder: str) -> None:
    cell = attempt.cell
    _close(run, pod, attempt, AttemptState.FAILED)
    cell.cost, cell.seconds, cell.folder = cost_of(pod, attempt), attempt.row.seconds, folder
    cell.error, cell.failed_on = mask(error, run.credentials.hidden), pod.name
    cell.failures += 1
    if cell.key not in pod.row.streak:
        pod.row.streak, pod.failed = [*pod.row.streak, cell.key], [*pod.failed, attempt.work]
    if cell.failures > run.spec.retries:
        move(cell, CellState.FAILED)
        run.tell("failure", f"{describe(cell.params)} failed: {cell.error}", pod)
    else:
        _requeue(run, cell)
        run.tell("retry", f"{describe(cell.params)} will be tried again: {cell.error.splitlines()[0]}", pod)


def refund(run: LiveRun, pod: LivePod) -> None:
    """The host was at fault, so the cells that failed on it in a row get their retries back."""
    for cell in run.store.cells_by_key(pod.row.streak).values():
        if cell.state != CellState.DONE and cell.losses + 1 < MAX_LOSSES:
            cell.losses += 1
            cell.failures = max(0, min(cell.failures - 1, run.spec.retries))
            if cell.state == CellState.FAILED:
                _requeue(run, cell)


def recover_stored(run: LiveRun, pod: LivePod) -> None:
    """Count the results that reached the folder just before a crash."""
    for attempt in pod.in_state_of(AttemptState.ENDED):
        folder = f"cells/{cell_folder(attempt.cell.id, attempt.cell.params)}"
        manifest = run.folder.manifest(folder)
        ours = manifest and (manifest.run, manifest.step) == (run.id, attempt.step)
        if (
            manifest
            and ours
            and (result := run.folder.result(folder, manifest, run.spec.outputs, run.credentials.hidden))
        ):
            succeed(run, pod, attempt, result)
