"""What a pod has cost. Where that is not known, the count errs high, so that the budget holds."""

from fleetd.daemon.pod import Doubt, LivePod
from fleetd.shared.spec import RunSpec
from fleetd.store.tables import Pod

_WATCHED_SECONDS = 60  # a shorter silence is charged in full
_BILLING_LAG_HOURS = 1
_STOP_SECONDS = 2  # from a parked pod's last sign of life to the end of its bill


def meter(row: Pod, now: float) -> None:
    row.spent += row.rate * max(0, now - row.metered_at) / 3600
    row.metered_at = now


def set_rate(row: Pod, rate: float, now: float) -> None:
    meter(row, now)
    row.rate = rate


def correct_rate(row: Pod, rate: float, now: float) -> None:
    """The pod's own price has applied from its start."""
    row.rate, row.spent, row.metered_at = rate, 0, row.created_at
    meter(row, now)


def note_stop(pod: LivePod, spec: RunSpec, now: float) -> None:
    """The pod was found stopped or gone. Unless we watched, it is taken to have used its share, and no more."""
    row = pod.row
    meter(row, now)
    if pod.unwatched or now - pod.heard_at > _WATCHED_SECONDS:
        known = max(0, row.spent - row.rate * max(0, now - pod.heard_at) / 3600)
        # One that was never reached had nothing to do, so its lease ended it.
        idle_life = row.rate * (spec.boot_timeout + spec.lease + _WATCHED_SECONDS) / 3600
        row.spent = min(row.spent, max(known, row.share if row.nonce else min(row.share, idle_life)))
        pod.doubt = Doubt(pod.heard_at, row.rate, row.spent - known)


def apply_bill(pod: LivePod, billed: float) -> None:
    """The provider's records may lag, so they set a floor, and a ceiling somewhat above it."""
    if doubt := pod.doubt:
        known = pod.row.spent - doubt.charged
        ceiling = billed + doubt.rate * _BILLING_LAG_HOURS
        _recharge(pod, doubt, max(0, billed - known, min(doubt.charged, ceiling - known)))


def apply_stop_time(pod: LivePod, stopped_at: float) -> None:
    if (doubt := pod.doubt) and stopped_at + _STOP_SECONDS >= doubt.since:
        _recharge(pod, doubt, doubt.rate * (stopped_at + _STOP_SECONDS - doubt.since) / 3600)


def _recharge(pod: LivePod, doubt: Doubt, dollars: float) -> None:
    pod.row.spent += dollars - doubt.charged
    doubt.charged = dollars
