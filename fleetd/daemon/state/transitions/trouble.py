"""Failures that are not the cell's own: an outage, too little memory or disk, and a result too large to fetch."""

from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LiveAttempt, LivePod, Oversized
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.transitions import attempts, pods, slots
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import tell, warn, warn_once
from fleetd.planner import full_disks, memory
from fleetd.planner.blame import Blame
from fleetd.planner.outage import Failure, History
from fleetd.shared.log_excerpt import error_line
from fleetd.shared.states import AttemptState, CellState, Fault, PodState
from fleetd.shared.text import duration, file_size, mask


def _save_outage(pool: LivePool) -> None:
    if pool.record.outage != pool.outage.record:
        pool.record.outage = pool.outage.record
        pool.save()


def _history(pod: LivePod) -> History:
    queue, pool = pod.run.queue, pod.pool
    return History(queue.finished[pool.id] > 0 or pool.record.canary_passed, queue.passed_values)


def note_pass(attempt: LiveAttempt, now: float) -> None:
    pod = attempt.pod
    pod.last_passed_attempt = max(pod.last_passed_attempt or 0, attempt.row.id)
    pod.pool.outage.note_pass(pod.run.queue.work(attempt.place), pod.name, attempt.row.started_at or 0, now)
    _save_outage(pod.pool)


def _last_words(error: str) -> str:
    first, *log = error.splitlines()
    return f'{first}, with "{error_line(log)}"' if log else first


def _announce_outage(pod: LivePod, subject: str, error: str, *, was_on: bool) -> None:
    _save_outage(pod.pool)
    if not was_on:
        warn_once(pod.run, f"{subject} {_last_words(error)}. This may be a passing outage, so it will be tried again")


def excuse_for_outage(attempt: LiveAttempt, error: str, folder: str, now: float) -> bool:
    """If an outage is the likely cause, queue the cell again at no charge, and return True."""
    pod, cell, run, outage = attempt.pod, attempt.cell, attempt.pod.run, attempt.pod.pool.outage
    if cell.state == CellState.DONE:
        return False
    follows_a_pass = pod.last_passed_attempt is not None and pod.last_passed_attempt < attempt.row.id
    began_at = attempt.row.started_at or now
    failure = Failure(
        run.queue.work(attempt.place), pod.name, error, began_at, follows_a_pass, is_retry=cell.failures > 0
    )
    was_on = outage.is_on(now)
    if not (excused := outage.excuse(failure, now, _history(pod))):
        if (record := outage.record) and began_at - record.since >= record.limit and outage.is_alike(error):
            warn_once(run, f"cells still fail after a wait of {duration(record.limit)}, so their failures count again")
        return False
    if len(excused) > 1:
        attempts.forgive(run, [run.keys[each.work.row] for each in excused])
    attempts.note_failure(attempt, folder)
    cell.error = error
    attempts.give_back(attempt)
    _announce_outage(pod, cell.label, error, was_on=was_on)
    if outage.is_the_hosts_own(pod.name, now):
        pods.retire(pod, Blame(f"its cells keep failing while other pods' pass: {error}", Fault.HOST))
    return True


def excuse_setup(pod: LivePod, error: str, tried_at: float, now: float) -> bool:
    outage = pod.pool.outage
    was_on = outage.is_on(now)
    if not outage.excuse_setup(error, tried_at, now, _history(pod)):
        return False
    _announce_outage(pod, "on one pod,", error, was_on=was_on)
    return True


def retry_alone(attempt: LiveAttempt, error: str, folder: str, what: str) -> None:
    """The cell failed beside others, which may be why, so it is charged nothing. `what` says what it did."""
    pod, cell = attempt.pod, attempt.cell
    if cell.state != CellState.DONE:
        attempts.note_failure(attempt, folder)
        cell.error = error
        slots.run_alone_from_now(attempt)
        text = f"{cell.label} will be tried again: it {what} beside other cells, so it now runs alone"
        tell(pod.run, "retry", text, pod)
        warn_once(pod.run, f'a cell {what} beside others, and runs again alone. If many do, lower "parallel"')
    attempts.give_back(attempt)


def advise_larger_pod(attempt: LiveAttempt, error: str, ran_out: memory.Shortage) -> str:
    """The error, with the line to add. What `prepare` or the service needs, all the cells of their group need."""
    run, cell = attempt.pod.run, attempt.cell
    spec, when = run.variants[cell.variant], cell.params
    if spec.affinity and attempt.marker and attempt.marker.cause in attempts.BEFORE_THE_CELL:
        when = {axis: cell.params[axis] for axis in spec.affinity}
    advised = memory.with_advice(
        error, ran_out, when, attempt.pod.offer, spec.needs, has_overrides=bool(run.spec.variants)
    )
    return mask(advised, run.credentials.hidden)


def is_first_on_its_pod(attempt: LiveAttempt) -> bool:
    """First to be assigned and first to start. A cell that waits for its checkpoint or input can be overtaken."""
    pod, own = attempt.pod, attempt.row
    begun = pod.run.store.begun_attempts(pod)
    return not pod.lease.adopted_at and all(row.id >= own.id and row.started_at >= own.started_at for row in begun)


def move_to_fresh_pod(attempt: LiveAttempt, error: str, folder: str) -> None:
    """Earlier cells helped to fill the pod's disk, so the cell is charged nothing."""
    pod, cell = attempt.pod, attempt.cell
    if cell.state != CellState.DONE:
        attempts.note_failure(attempt, folder)
        cell.error = error
    attempts.give_back(attempt)
    if pod.state == PodState.WORKING:
        pod.pool.need_fresh_pod.add(attempt.place)
        warn(pod, f"its disk is full after earlier cells, so {cell.label} will run on a fresh pod")
        pods.retire(pod, Blame("its disk is full", Fault.FULL))


def retire_too_small(attempt: LiveAttempt, error: str) -> None:
    """The cell has failed, because it alone filled a fresh pod."""
    pod = attempt.pod
    if attempt.cell.state == CellState.FAILED:
        pod.pool.too_large.append(pod.run.queue.work(attempt.place))
        # Many large cells can fail side by side. After the first, only a small cell says more about the others.
        fault = Fault.TOO_SMALL if attempt.probe or not pod.pool.record.strikes else Fault.FULL
        pods.retire(pod, Blame(f"{attempt.cell.label}: {error}", fault))
    else:
        pod.pool.need_fresh_pod.add(attempt.place)
        pods.retire(pod, Blame("its disk is full", Fault.FULL))


@transition.register
def _result_oversized(event: events.ResultOversized, now: float) -> None:
    attempt, run = event.attempt, event.run
    if attempt.oversized:
        attempt.oversized.size = event.size
        return
    wait = full_disks.wait_for_room(attempt.row.seconds or 0, run.spec.lease)
    attempt.oversized = Oversized(event.size, now + wait)
    run.oversized_probes += attempt.probe
    event.pod.pool.too_large.append(run.queue.work(attempt.place))
    text = (
        f"the result of {attempt.cell.label} is {file_size(event.size)}, and the disk that holds "
        f"{run.row.results} has room for {file_size(event.room)}. Make room: it waits on its pod for {duration(wait)} "
        "or while that pod has other cells, and is then given up"
    )
    warn(event.pod, text)


@transition.register
def _oversized_given_up(event: events.OversizedGivenUp, now: float) -> None:
    attempt, cell = event.attempt, event.attempt.cell
    assert attempt.oversized
    attempts.close(attempt, AttemptState.FAILED)
    if cell.state == CellState.DONE:
        return
    attempts.note_failure(attempt, event.folder)
    error = (
        f"its result of {file_size(attempt.oversized.size)} was given up, because it does not fit on the disk that "
        f'holds {event.run.row.results}. Make room, write less to $FLEETD_OUT, or set "results" to a larger disk'
    )
    attempts.count_failure(attempt, error, is_final=True)
