"""Starting a parked pod, and running its cells on other pods if it won't start.

The parked pod keeps its attempts, so it is still fetched if it starts after all. A cell can thus have two attempts.
The first result that is verified counts, and the other attempt is dropped. That a cell is also in the queue is not
stored: after a restart of the daemon, the pod's starts must be refused again.
"""

import math

from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LivePod, Parked
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.transitions import attempts, costs, pods
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import warn
from fleetd.planner.blame import Blame
from fleetd.shared.errors import Unclear
from fleetd.shared.states import ENDED_CELL, AttemptState, CellState, PodState
from fleetd.shared.text import count, duration

_LISTING_SECONDS = 2  # a listing that began before a start may be answered after it


@transition.register
def _start_postponed(event: events.StartPostponed, now: float) -> None:
    if parked := event.pod.parked:
        parked.is_held_up, event.pod.note = True, event.reason


@transition.register
def _start_requested(event: events.StartRequested, now: float) -> None:
    """The start is charged before the call, because one whose reply is lost bills all the same."""
    pod = event.pod
    assert pod.parked
    if not pod.ledger.is_running:
        costs.set_ledger(pod, pod.ledger.change_rate(pod.restart_rate, event.at, running=True))
    elif pod.restarts_unwatched:
        costs.note_unwatched_restart(pod, now)
    pod.row.was_parked, pod.row.seen_at, pod.heard_at = True, now, now
    pod.parked.starting_until = math.inf


@transition.register
def _start_answered(event: events.StartAnswered, now: float) -> None:
    pod, error = event.pod, event.error
    if error and not isinstance(error, Unclear) and pod.state != PodState.DRAINING:
        costs.set_ledger(pod, pod.ledger.undo_start(event.requested_at))
    pod.account.wakeup.set()
    if not (parked := pod.parked):
        return
    if not pod.run.awake_all_along(event.requested_at):
        parked.starting_until = 0  # the pod may have started and parked again, so the next listing is believed
    elif error:
        parked.starting_until = now + (_LISTING_SECONDS if isinstance(error, Unclear) else 0)
        _note_refusal(pod, parked, str(error), now)
    elif parked.start_accepted:
        # Starts that come to nothing must not each be charged for the whole lag of listings.
        parked.starting_until = now + _LISTING_SECONDS
        _note_refusal(pod, parked, f"{pod.offer.provider} accepts the start, and still lists it as stopped", now)
    else:
        parked.start_accepted, parked.starting_until = True, now + pod.account.provider.listing_lag


def _note_refusal(pod: LivePod, parked: Parked, why: str, now: float) -> None:
    if parked.first_refusal is None:
        warn(pod, _refusal_warning(pod, why))
    # Time in which this machine slept is not time in which starts were refused.
    if parked.first_refusal is None or parked.first_refusal < pod.run.awake_since:
        parked.first_refusal = now
    parked.refused_for, parked.is_held_up = now - parked.first_refusal, True
    pod.note = f"it won't start yet: {why}"


def _refusal_warning(pod: LivePod, why: str) -> str:
    lines = [
        f"it won't start yet, and its results wait on its disk: {why}",
        f"fleetd keeps trying. After {duration(pod.run.spec.lease)} its cells run again on another pod, "
        "if the budget allows.",
        pod.account.provider.start_advice,
        'With "bucket" in the grid, pods push their results and need no start.',
    ]
    return "\n".join(line for line in lines if line)


def note_started(pod: LivePod) -> None:
    """A listing shows the parked pod running, so its cells need not go to any other."""
    pod.row.was_parked = True
    pod.run.queue.take(attempt.place for attempt in pod.attempts.values())
    pods.move(pod, PodState.DRAINING, "started again, to be fetched")


def queue_cells(pod: LivePod, share: float) -> None:
    """`share` is what the pod keeps of the budget. The rest pays for the other pods."""
    run, parked = pod.run, pod.parked
    assert parked
    pod.lease.share, parked.replaced = share, True
    run.duplicated.update(attempt.place for attempt in pod.attempts.values())
    taken = run.held_by_others(pod)
    unfinished = [each.place for each in pod.attempts.values() if each.cell.state not in ENDED_CELL]
    run.queue.put(place for place in unfinished if place not in taken)
    waited, cells = duration(parked.refused_for), count(len(pod.attempts), "cell")
    warn(pod, f"it has not started for {waited}; other pods will run its {cells}, and then it is terminated")


def clear_duplicates(run: LiveRun) -> None:
    """Clear away the attempts whose cells have ended on another pod."""
    for pod in run.pods.values() if run.duplicated else ():
        for attempt in [each for each in pod.attempts.values() if each.cell.state == CellState.DONE]:
            if pod.parked:
                attempts.close(attempt, AttemptState.LOST)
                pod.mark_changed()
            elif attempt.row.state == AttemptState.WAITING and not attempt.recalled:
                attempts.recall(attempt)
        if pod.parked and pod.attempts:
            _give_up_after_failures(pod, pod.parked)


def _give_up_after_failures(pod: LivePod, parked: Parked) -> None:
    """A cell that failed elsewhere may have a good result on the parked pod, which gets one more lease to start."""
    if any(attempt.cell.state not in ENDED_CELL for attempt in pod.attempts.values()):
        parked.last_chance_from = None
    elif parked.last_chance_from is None:
        parked.last_chance_from = parked.refused_for
    elif parked.refused_for - parked.last_chance_from >= pod.run.spec.lease:
        pods.abandon(pod, Blame("it still won't start, and its cells failed on other pods or were cancelled"))
