"""How long the remaining work takes, and how it would be sliced."""

import heapq
from collections.abc import Iterable, Sequence

from fleetd.planner.model import Snapshot, Work
from fleetd.planner.slices import MAX_SLICE_CELLS, cut
from fleetd.shared.states import STARTING

_EXACT_CELLS = 2000  # beyond the longest of these, cells fill the gaps evenly


def finish_time(longest_first: Sequence[float], total: float, free_at: Iterable[float]) -> float:
    """When the last cell ends, if each goes to the first pod that is free."""
    pods = sorted(free_at)
    for seconds in longest_first[:_EXACT_CELLS]:
        heapq.heapreplace(pods, pods[0] + seconds)
        total -= seconds
    return max(*pods, (sum(pods) + total) / len(pods))


def eta(snapshot: Snapshot, now: float) -> float | None:
    """Seconds until the last cell ends, on the pods that there are."""
    pace = snapshot.pace or (1 if snapshot.estimated else None)
    active = [pod for pod in snapshot.pods if pod.active]
    if pace is None or not active:
        return None
    waiting = [held.work for pod in active for held in pod.waiting]
    weights = sorted((work.weight for work in [*waiting, *snapshot.queue[:_EXACT_CELLS]]), reverse=True)
    free_at = []
    for pod in active:
        if pod.running and pod.running.started_at is not None:
            free_at.append(max(0, pod.running.work.weight * pace - (now - pod.running.started_at)))
        else:
            free_at.append(max(0, (snapshot.boot or 0) - pod.in_state) if pod.state in STARTING else 0)
    total = snapshot.queued_weight + sum(work.weight for work in waiting)
    return finish_time([weight * pace for weight in weights], total * pace, free_at)


def slices(longest_first: Sequence[Work], pods: int) -> list[list[Work]]:
    remaining, start, found = sum(work.weight for work in longest_first), 0, []
    while start < len(longest_first):
        found.append(cut(longest_first[start : start + MAX_SLICE_CELLS], remaining, pods))
        start += len(found[-1])
        remaining -= sum(work.weight for work in found[-1])
    return found
