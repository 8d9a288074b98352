"""What a pod has cost. Where that is not known, the count errs high, so that the budget holds."""

import math

from fleetd.daemon.pod import Doubt, LivePod
from fleetd.shared.spec import RunSpec
from fleetd.shared.states import PodState
from fleetd.store.tables import Pod

_WATCHED_SECONDS = 60  # a shorter silence is charged in full
_BILLING_LAG_SECONDS = 3600
_RESTART_SECONDS = 60  # a container that restarts as its timers end has no watchdog until it is back
_STOP_SECONDS = 2  # from a parked pod's last sign of life to the end of its bill


def meter(row: Pod, now: float) -> None:
    row.spent, row.metered_at = row.spent_by(now), now


def set_rate(row: Pod, rate: float, now: float) -> None:
    meter(row, now)
    row.rate = rate


def correct_rate(row: Pod, rate: float, now: float) -> None:
    """The pod's own price has applied from its start."""
    row.rate, row.spent, row.unproven, row.metered_at = rate, 0, 0, row.created_at
    meter(row, now)


def note_stop(pod: LivePod, spec: RunSpec, now: float) -> None:
    """The pod was found stopped or gone. Unless we watched, it is taken to have run until its timers ended it."""
    row = pod.row
    meter(row, now)
    if not pod.unwatched and now - pod.heard_at <= _WATCHED_SECONDS:
        return
    pod.doubt = Doubt(pod.heard_at, row.rate, row.rate * max(0, now - pod.heard_at) / 3600)
    _recharge(pod, pod.doubt, row.rate * max(0, min(now, _latest_stop(pod, spec)) - pod.heard_at) / 3600)
    pod.doubt.unproven = pod.doubt.charged
    row.unproven += pod.doubt.unproven
    # So that a restart does not take the same stretch off again.
    row.seen_at = now


def _latest_stop(pod: LivePod, spec: RunSpec) -> float:
    row = pod.row
    if pod.released_at:
        return pod.released_at + _WATCHED_SECONDS
    if row.stops_at is None or (row.provider_id and row.nonce is None and pod.state == PodState.TERMINATING):
        # Nothing shows that it ever had a watchdog, so a terminate whose reply was lost may have ended it.
        return math.inf
    by_share = max(
        row.stops_at + max(row.margin, _RESTART_SECONDS), 0 if row.nonce else row.created_at + spec.boot_timeout
    )
    if pod.attempts and not row.rescued:
        return by_share
    # It had no cell to run, so its lease ended it.
    preparing = 2 * spec.setup_timeout if row.nonce and not row.ready_at else 0
    return min(by_share, pod.heard_at + spec.boot_timeout + preparing + spec.lease + _WATCHED_SECONDS)


def apply_bill(pod: LivePod, billed: float, now: float) -> None:
    """The provider's records may lag, so they are the whole truth only where they ended long enough ago."""
    if doubt := pod.doubt:
        recorded = max(0, billed - (pod.row.spent - doubt.charged))
        complete = recorded <= doubt.rate * (now - _BILLING_LAG_SECONDS - doubt.since) / 3600
        _recharge(pod, doubt, recorded if complete else max(recorded, doubt.charged))


def apply_stop_time(pod: LivePod, stopped_at: float) -> None:
    if (doubt := pod.doubt) and stopped_at + _STOP_SECONDS >= doubt.since:
        _recharge(pod, doubt, doubt.rate * (stopped_at + _STOP_SECONDS - doubt.since) / 3600)
        pod.row.unproven, doubt.unproven = max(0, pod.row.unproven - doubt.unproven), 0


def apply_last_work(pod: LivePod, ended_at: float) -> None:
    """All of its results were in the bucket by then, so its lease ended it."""
    if (doubt := pod.doubt) and pod.row.stops_at is not None:
        latest = max(ended_at, doubt.since) + pod.pool.spec.lease + _WATCHED_SECONDS
        _recharge(pod, doubt, min(doubt.charged, doubt.rate * (latest - doubt.since) / 3600))


def _recharge(pod: LivePod, doubt: Doubt, dollars: float) -> None:
    pod.row.spent = max(0, pod.row.spent + dollars - doubt.charged)
    doubt.charged = dollars
