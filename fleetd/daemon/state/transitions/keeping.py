"""A pod that stays up after its run, and its move to the next run. `planner/keeping.py` has the rules."""

from fleetd.billing.ledger import Ledger
from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.snapshot import pod_view
from fleetd.daemon.state.transitions import costs, pods
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import tell
from fleetd.planner import keeping
from fleetd.planner.blame import Blame
from fleetd.planner.health import MAX_STRIKES
from fleetd.planner.model import Keep, Retire
from fleetd.shared.handover import GROUP_COMMANDS, Handover
from fleetd.shared.states import PodState, RunState
from fleetd.shared.text import duration
from fleetd.store.moves import move
from fleetd.store.pods import LeasedPod, former_row
from fleetd.store.tables import Event, Lease


def _may_keep(pod: LivePod) -> bool:
    run = pod.run
    if not (run.spec.keep and pod.link) or run.row.ending or pod.row.was_parked or pod.was_reaped:
        return False
    if pod.pool.is_former:
        return False  # it may have an earlier version's code
    others_passed = any(other.lease.passed for other in (*run.gone, *run.pods.values()) if other is not pod)
    return keeping.may_keep(pod.row.fault, others_passed=others_passed)


def keep_or_retire(pod: LivePod, why: Blame) -> None:
    """For a pod that is set up, or whose `setup` has failed."""
    if not pod.attempts:
        pods.blame(pod, why)
        keep_or_terminate(pod, why.reason)
    else:
        pods.retire(pod, why)


def keep_or_terminate(pod: LivePod, text: str) -> None:
    """For a pod that holds nothing."""
    if not _may_keep(pod):
        pods.move(pod, PodState.TERMINATING, text)
        return
    pods.move(pod, PodState.KEPT)
    if pod.row.fault:
        tell(pod.run, "warning", text, pod)
        # The user will look at this pod and fix the grid, so a second opinion is not worth a pod.
        for pool in pod.run.pools.values() if pod.run.keeps_its_canary and pod.is_typical else ():
            pool.record.strikes = MAX_STRIKES
            pool.save()


def carry_out(pod: LivePod, action: Keep | Retire, now: float) -> None:
    """The end time is stored before the pod is told of it."""
    if isinstance(action, Retire):
        pods.move(pod, PodState.TERMINATING, action.reason)
    else:
        pod.lease.kept_until, pod.lease.share = now + action.seconds, action.share
    pod.mark_changed()


def begin_its_time(run: LiveRun, now: float) -> None:
    """The run's cells have ended."""
    # A pod from an earlier round, as when `retry` only scores, has had its time set.
    if not (pod := run.kept_pod) or pod.lease.round != run.row.round:
        return
    view, wanted = pod_view(pod, now), run.spec.keep or 0
    free = (run.spec.budget or 0) - run.spent_on_gone - run.unconfirmed_spend - view.share
    action = keeping.keep_for(view, wanted, free)
    carry_out(pod, action, now)
    if isinstance(action, Keep) and action.seconds < wanted:
        limit = "its provider ends it" if action.seconds == view.time_left else "the budget is spent"
        tell(run, "warning", f"it is kept for only {duration(action.seconds)}, because {limit} then", pod)


@transition.register
def _end_time_taken(event: events.EndTimeTaken, now: float) -> None:
    pod, kept = event.pod, event.pod.kept
    if not kept or pod.lease.kept_until != event.until or kept.told_until == event.until:
        return
    kept.told_until = event.until
    if pod.row.stops_at is not None:
        pod.row.stops_at = max(now, event.until)
    # It can't spend more now, unless a restart wipes its timers and it idles through a lease.
    needed = keeping.share_for(pod_view(pod, now), max(0, event.until - now) + pod.idle_limit + pod.boot_seconds)
    pod.lease.share = min(pod.lease.share, needed)


@transition.register
def _end_time_moved(event: events.EndTimeMoved, now: float) -> None:
    event.pod.lease.kept_until = event.until


def set_up_again(pod: LeasedPod, handover: Handover) -> None:
    """Make a kept pod the newest pod of the lease's run. The run need not be loaded."""
    move(pod.row, PodState.PREPARING)
    pod.row.fault = pod.row.reason = None
    pod.lease.handover, pod.lease.kept_until, pod.lease.failed_at, pod.lease.streak = (
        handover.model_dump(),
        None,
        None,
        [],
    )
    if handover.runs_again.keys() & set(GROUP_COMMANDS):
        pod.lease.prepared = []


def repeat_setup(pod: LivePod) -> None:
    """Run the failed `setup` again, through a handover to the pod's own run."""
    run, runs_again = pod.run, {"setup": "it met an outage"}
    handover = Handover(id=run.runtime.serial(), from_run=run.id, runs_again=runs_again, was_set_up=False)
    pod.lease.handover, pod.in_state = handover.model_dump(), 0
    pods.ignore_start_time(pod)


@transition.register
def _handed_over(event: events.HandedOver, now: float) -> None:
    """One commit starts the new run and gives it the pod. The earlier run pays up to now, and the new one from now."""
    pod, run, terms, new_run = event.pod, event.run, event.terms, event.to
    rate, row = pod.ledger.rate, pod.row
    costs.set_ledger(pod, pod.ledger.settle_guesses().close(now))
    pod.lease.ended_at = now
    lease = Lease(pod=pod.name, run_id=new_run.id, pool=terms.pool, round=0, share=terms.share, margin=terms.margin)
    lease.adopted_at, lease.adopted_from, lease.prepared = now, run.id, pod.lease.prepared
    run.store.add(lease)
    adopted = LeasedPod(row, lease, Ledger.opened(rate, now).confirm(begun_by=now, until=now))
    run.store.save_ledger(adopted)
    set_up_again(adopted, terms.handover)
    new_run.state = RunState.RUNNING
    run.store.add(Event(run_id=new_run.id, at=now, kind="adopted", pod=pod.name, text=f"adopted from run {run.id}"))

    tell(run, "adopted", f"adopted by run {new_run.id}", pod)
    pod.row, pod.details, pod.vanished = former_row(row, now), None, True
    pod.interrupt()
    del run.pods[pod.name]
    pods.count_gone(pod, now)


@transition.register
def _adopted(event: events.Adopted, now: float) -> None:
    """What the provider last said still holds, so the pod can be dialled at once."""
    pod, before = event.pod, event.before
    if not pod.listed:
        pod.listed, pod.ends_at = before.listed, before.ends_at
        pod.address_lookup, pod.stop_time = before.address_lookup, before.stop_time
