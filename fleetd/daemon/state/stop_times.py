"""The stop time that each pod should have, at a provider that has them. `planner/stop_time.py` has the rule."""

import math

from fleetd.billing.reserve import seconds_bought
from fleetd.daemon.state.pod import LivePod
from fleetd.planner import stop_time
from fleetd.shared.offers import Status
from fleetd.shared.states import LINKED, PodState

_LONGEST_SECONDS = 366 * 86400  # so that any budget gives a date


def _allowance(pod: LivePod, now: float, less: float = 0) -> stop_time.Allowance:
    fetching = pod.state in (PodState.DRAINING, PodState.PARKED)
    dollars = pod.left_for_fetching(now) if fetching else pod.left_for_work(now)
    seconds = seconds_bought(dollars - less, pod.restart_rate if pod.parked else pod.ledger.rate)
    has_answered, is_linked = pod.row.nonce is not None, pod.link is not None
    kept_for = pod.lease.kept_until - now if pod.kept and pod.lease.kept_until else None
    return stop_time.Allowance(pod.offer, pod.lease.share, seconds, pod.lease.margin, has_answered, is_linked, kept_for)


def _lag(pod: LivePod) -> float | None:
    """None where the pod has no stop time and will get none, or has one that can't be moved."""
    if pod.stop_time.is_fixed or (pod.account.refuses_stop_times and pod.stop_time.at is None):
        return None
    return pod.account.provider.stop_time_lag


def wanted_in(pod: LivePod, now: float, less: float = 0) -> float | None:
    """Seconds from now, if the pod should have a stop time. `less` is the dollars by which its share is being cut."""
    if (lag := _lag(pod)) is None:
        return None
    return min(_LONGEST_SECONDS, stop_time.stop_in(_allowance(pod, now, less), lag))


def must_wait(pod: LivePod, now: float) -> bool:
    """Whether the pod's stop time can't be moved just now, because calls to its provider are failing."""
    return _lag(pod) is not None and (now < pod.stop_time.retry_at or not pod.account.healthy)


def due_at(pod: LivePod, now: float) -> float:
    """When the pod's stop time must next be sent."""
    # After a time away, nothing is sent before the pod's cost is known again.
    is_running = pod.state in LINKED and pod.is_listed(Status.UP) and not pod.unwatched
    if (lag := _lag(pod)) is None or not is_running or pod.is_in_live_check:
        return math.inf
    if pod.stop_time.at is None:
        return pod.stop_time.retry_at
    current = pod.stop_time.at - now
    if current < _LONGEST_SECONDS / 2 and stop_time.must_move(_allowance(pod, now), lag, current):
        return pod.stop_time.retry_at
    return math.inf
