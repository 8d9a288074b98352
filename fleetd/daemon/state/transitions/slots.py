"""Cells that share a pod under `parallel`: whose time it is, which had neighbours, and which must run alone."""

from collections.abc import Mapping

from fleetd.billing.sharing import split_evenly
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.shared.link import PREPARATION, Report
from fleetd.shared.states import AttemptState

# Start times are moved to this machine's clock, so cells in a row can seem to overlap a little.
_CLOCK_ERROR_SECONDS = 1


def split_time(pod: LivePod, ends: Mapping[LiveAttempt, float]) -> None:
    """These running attempts have ended at these times. Share out the pod's time up to the last of them.

    Time is shared out once, from `shared_until` on, so no second is charged twice in whatever order news arrives.
    """
    ends = {attempt: end for attempt, end in ends.items() if attempt.row.parallel > 1}
    if not ends:
        return
    until = max(ends.values())
    running = pod.attempts_in(AttemptState.RUNNING)
    sharers = [each for each in running if each in ends or (each.row.parallel > 1 and not each.preparing)]
    spans = [(max(pod.shared_until, each.row.started_at or until), ends.get(each, until)) for each in sharers]
    for attempt, seconds in zip(sharers, split_evenly(spans), strict=True):
        attempt.row.pod_seconds = (attempt.row.pod_seconds or 0) + seconds
    pod.shared_until = max(pod.shared_until, until)


def had_neighbours(attempt: LiveAttempt, report: Report) -> bool:
    """Whether other cells ran beside this attempt, which has ended."""
    row, own = attempt.row, report.markers[attempt.step]
    if row.parallel == 1 or own.ended is None:
        return False
    # A neighbour that was fetched has no marker any more.
    if (row.seconds or 0) - (row.pod_seconds or 0) > _CLOCK_ERROR_SECONDS:
        return True
    others = (marker for step, marker in report.markers.items() if step != attempt.step and step not in PREPARATION)
    return any(other.began < own.ended and (other.ended is None or other.ended > own.began) for other in others)


def run_alone_from_now(attempt: LiveAttempt) -> None:
    attempt.cell.runs_alone = True
    attempt.pod.run.queue.run_alone([attempt.place])


def may_have_been_running(pod: LivePod) -> list[LiveAttempt]:
    """A cell can take its pod down before its start is reported, so the next cells count too while slots are free."""
    found, group_of = pod.attempts_in(AttemptState.RUNNING), pod.run.queue.group_key
    for attempt in pod.attempts_in(AttemptState.WAITING):
        slots = min(each.row.parallel for each in (*found, attempt))
        if len(found) >= slots or (found and group_of(attempt.place) != group_of(found[0].place)):
            break
        found.append(attempt)
    return found
