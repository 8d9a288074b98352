"""A pod's moves from state to state, which several transitions share."""

from fleetd.billing.ledger import BILL_LAG_SECONDS
from fleetd.daemon.state.pod import LivePod, details_for
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.snapshot import as_past
from fleetd.daemon.state.transitions.messages import tell
from fleetd.planner.blame import Blame
from fleetd.planner.health import STRIKES
from fleetd.shared.states import LEAVING, LINKED, Fault, PodState
from fleetd.shared.text import mask
from fleetd.store import moves


def move(pod: LivePod, state: PodState, text: str | None = None) -> None:
    moves.move(pod.row, state)
    pod.details, pod.in_state, pod.note = details_for(state), 0, None
    if text:
        tell(pod.run, state.value, text, pod)
    if state not in LINKED:
        pod.interrupt()


def blame(pod: LivePod, why: Blame) -> None:
    """Record why the pod goes. The first fault that is found stands."""
    if pod.row.fault is not None:
        return
    pod.row.reason, pod.row.fault = mask(why.reason, pod.run.credentials.hidden), why.fault
    if why.fault and pod.is_typical:
        pod.pool.record.strikes += STRIKES[why.fault]
        pod.pool.save()


def retire(pod: LivePod, why: Blame) -> None:
    """Fetch what the pod has finished, then terminate it."""
    if pod.state in LEAVING:
        return
    blame(pod, why)
    if not pod.attempts:
        move(pod, PodState.TERMINATING, why.reason)
    elif pod.state not in (PodState.DRAINING, PodState.PARKED):
        move(pod, PodState.DRAINING, why.reason)


def abandon(pod: LivePod, why: Blame) -> None:
    """Terminate the pod without fetching. Its cells are queued again once it is seen gone."""
    if pod.state not in LEAVING:
        blame(pod, why)
        move(pod, PodState.TERMINATING, why.reason)


def close(pod: LivePod, text: str | None, now: float) -> None:
    run, lease = pod.run, pod.lease
    move(pod, PodState.GONE, text)
    pod.row.gone_at = now
    del run.pods[pod.name]
    run.queue.forget_pod(pod.name)
    pod.pool.outage.forget_pod(pod.name)
    if pod.row.provider_id:
        for pool in run.pools.values():
            pool.markets[pod.offer.provider].note_room()
    if lease.ready_at and not (lease.prepared or lease.streak or pod.row.fault or pod.ledger.guess):
        pod.pool.unused += 1
    count_gone(pod, now)


def count_gone(pod: LivePod, now: float) -> None:
    """Add a gone pod to its run's and its pool's totals."""
    run, row, pool = pod.run, pod.row, pod.pool
    spend = pod.ledger.spend(now)
    run.gone.append(pod)
    run.spent_on_gone += spend
    pool.has_passed |= pod.lease.passed > 0
    if row.provider_id is None and not spend:
        # Only the costliest such pod counts. Otherwise an hour of unclear creates would use up the budget.
        run.unconfirmed_spend = max(run.unconfirmed_spend, pod.ledger.cost(now).high)
    elif row.provider_id and row.nonce is None:
        # Its spend assumes that it started. If it never did, it had no watchdog, and billed until it went.
        most = min(pod.ledger.cost(now).high, pod.lease.share, spend + row.rate * BILL_LAG_SECONDS / 3600)
        run.unconfirmed_spend = max(run.unconfirmed_spend, most - spend)
    if pod.lease.round == run.row.round and (row.fault or pod.lease.streak):
        pool.past.append(as_past(pod))
    if pod.offer.spot and row.provider_id:
        # Time that nobody saw would pass for useful work, so it is left out.
        seen_until = guess.start if (guess := pod.ledger.guess) else row.gone_at or row.created_at
        pool.spot_seconds += seen_until - pod.began_at
        pool.lost_seconds += pod.lease.lost_seconds
        if row.fault == Fault.OUTBID:
            pool.outbids += 1


def recount_gone(run: LiveRun, now: float) -> None:
    gone, run.gone, run.spent_on_gone, run.unconfirmed_spend = run.gone, [], 0.0, 0.0
    for pool in run.pools.values():
        pool.past, pool.outbids, pool.spot_seconds, pool.lost_seconds = [], 0, 0.0, 0.0
    for pod in gone:
        count_gone(pod, now)


def ignore_start_time(pod: LivePod) -> None:
    """Later runs leave this pod out when they learn how long a pod takes to start."""
    record = pod.pool.record
    if pod.name not in record.unwatched_starts:
        record.unwatched_starts.append(pod.name)
        pod.pool.save()
