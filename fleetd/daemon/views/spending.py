"""Where a run's time and money went."""

from collections.abc import Iterable, Mapping

from fleetd.billing.phases import PHASES, Timeline, busy_seconds, split_spend
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.tally import Tally
from fleetd.shared.offers import Offer
from fleetd.shared.states import LEAVING
from fleetd.store.pods import LeasedPod


def _busy_seconds(pod: LeasedPod, tally: Tally, now: float) -> dict[str, float]:
    row = pod.row
    working, preparing = pod.open_seconds(now) if isinstance(pod, LivePod) else (0, 0)
    work, prepare = tally.work + working, tally.prepare + preparing
    return busy_seconds(
        Timeline(pod.began_at, pod.linked_at, pod.lease.ready_at, row.gone_at or now, work, tally.wasted, prepare)
    )


def spend_by_phase(pods: Iterable[LeasedPod], tallies: Mapping[str, Tally], now: float) -> dict[str, float]:
    total = dict.fromkeys(PHASES, 0.0)
    for pod in pods:
        spend = pod.ledger.spend(now)
        if pod.lease.ready_at is None and pod.row.state in LEAVING:
            total["wasted"] += spend
            continue
        for phase, dollars in split_spend(spend, pod.row.rate, _busy_seconds(pod, tallies[pod.name], now)).items():
            total[phase] += dollars
    return total


def seconds_by_phase(pods: Iterable[LeasedPod], tallies: Mapping[str, Tally], now: float) -> dict[str, float]:
    total = dict.fromkeys(PHASES, 0.0)
    for pod in (pod for pod in pods if pod.row.provider_id):
        busy = _busy_seconds(pod, tallies[pod.name], now)
        busy["idle"] = max(0, (pod.row.gone_at or now) - pod.began_at - sum(busy.values()))
        total = {phase: total[phase] + busy[phase] for phase in PHASES}
    return total


def setup_cost(pods: Iterable[LeasedPod]) -> dict[str, float]:
    """What `setup` and the upload of the run's files took."""
    set_up = [(pod, seconds) for pod in pods if (seconds := pod.lease.setup_seconds + pod.lease.upload_seconds)]
    dollars = (seconds * Offer(**pod.row.offer).rate / 3600 for pod, seconds in set_up)
    return {
        "pods": len(set_up),
        "seconds": round(sum(seconds for _, seconds in set_up), 1),
        "upload_seconds": round(sum(pod.lease.upload_seconds for pod, _ in set_up), 1),
        "cost": round(sum(dollars), 6),
    }
