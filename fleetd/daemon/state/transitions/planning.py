"""A run's clock, and carrying out the planner's actions."""

from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.snapshot import pod_view
from fleetd.daemon.state.transitions import attempts, keeping, parking, pods, renting, results, updating
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import notify, tell
from fleetd.planner.blame import Blame
from fleetd.planner.model import Abandon, Assign, Cut, Grant, Keep, PassCanary, Rent, Rerun, Retire, TakeBack
from fleetd.shared.offers import Status
from fleetd.shared.states import LINKED, Fault, NoticeKind, PodState
from fleetd.shared.text import count, duration

_LONGEST_TICK_SECONDS = 10
_BLACKOUT_PATIENCE = 4  # when every pod falls silent together, it is more likely that our own SSH is blocked


@transition.register
def _ticked(event: events.Ticked, now: float) -> None:
    run = event.run
    slept, passed, run.ticked_at = run.has_slept(now), now - run.ticked_at, now
    if slept:
        _wake(run, now)
    elif not run.disk_full:
        _advance_deadlines(run, min(passed, _LONGEST_TICK_SECONDS))


def _wake(run: LiveRun, now: float) -> None:
    """Nothing that was known before the machine slept can be trusted."""
    run.awake_since = now
    for account in run.accounts.values():
        account.asked_at = min(account.asked_at, now - 1)
        account.wakeup.set()
    for pod in run.pods.values():
        pod.unwatched = True
        pod.interrupt()


def _advance_deadlines(run: LiveRun, seconds: float) -> None:
    """A pod's deadlines advance only while a fault could not be this machine's."""
    holding_work = sum(bool(pod.attempts) for pod in run.pods.values())
    blackout = holding_work > 1 and not any(pod.link for pod in run.pods.values())
    for pod in run.pods.values():
        if not run.has_asked(account := pod.account):
            continue
        if pod.link:
            pod.in_state += seconds
        elif account.healthy and not (pod.is_listed(Status.QUEUED) or pod.awaits_address):
            pod.in_state += seconds
            silence = seconds / _BLACKOUT_PATIENCE if blackout and pod.attempts else seconds
            pod.silent = pod.silent + silence if pod.state in LINKED else 0


@transition.register
def _plan_due(event: events.PlanDue, now: float) -> None:
    run = event.run
    run.planned_at = now
    updating.write_edits(run)
    parking.clear_duplicates(run)


@transition.register
def _refit_due(event: events.RefitDue, now: float) -> None:
    run = event.run
    if run.queue.is_stale(now, now - run.row.created_at):
        # A pod that can't be heard may have ended its cell long ago.
        views = (pod_view(pod, now) for pod in run.pods.values() if pod.link)
        run.queue.refit([timing for view in views for timing in view.timings], now)


@transition.register
def _planning_failed(event: events.PlanningFailed, now: float) -> None:
    event.run.planning_failed_at = event.run.planning_failed_at or now


@transition.register
def _planning_recovered(event: events.PlanningRecovered, now: float) -> None:
    event.run.planning_failed_at = None
    for pod in event.run.pods.values():
        pod.mark_changed()


@transition.register
def _planned(event: events.Planned, now: float) -> None:
    run = event.run
    for action in event.actions:
        if isinstance(action, Rent):
            renting.add_pod(run, action, now)
        elif isinstance(action, PassCanary):
            why = f"its cell is healthy after {duration(run.spec.canary or 0)}"
            results.pass_canary(run, run.pools[action.pool], why)
        elif isinstance(action, Keep | Retire) and run.pods[action.pod].kept:
            keeping.carry_out(run.pods[action.pod], action, now)
        elif isinstance(action, Assign | TakeBack | Grant | Cut | Rerun | Retire | Abandon):
            _act_on(run.pods[action.pod], action)


def _act_on(pod: LivePod, action: Assign | TakeBack | Grant | Cut | Rerun | Retire | Abandon) -> None:
    match action:
        case Assign():
            attempts.assign(pod, action.cells, probe=action.probe)
        case TakeBack():
            for step in action.steps:
                attempts.recall(pod.attempts[step])
        case Grant():
            pod.lease.share = action.share
        case Cut():
            pod.cut_to = action.seconds
        case Rerun():
            parking.queue_cells(pod, action.share)
        case Retire():
            if action.fault == Fault.CELLS:
                attempts.refund(pod)
            leave = keeping.keep_or_retire if pod.state == PodState.WORKING else pods.retire
            leave(pod, Blame(_explain(pod, action), action.fault))
        case Abandon():
            pods.abandon(pod, Blame(action.reason, action.fault))
    pod.mark_changed()


def _explain(pod: LivePod, action: Retire) -> str:
    if action.fault == Fault.BOOT and pod.note:
        return f"{action.reason} ({pod.note})"
    if action.fault == Fault.COMMAND:
        return f"{action.reason}: {pod.command_errors[pod.lease.streak[-1]]}"
    return action.reason


@transition.register
def _pool_given_up(event: events.PoolGivenUp, now: float) -> None:
    run, pool = event.run, event.pool
    text = f"{count(event.cells, 'cell')} will not run, because {event.why}"
    if last := next((pod.row.reason for pod in reversed(run.gone) if pod.pool is pool and pod.row.fault), None):
        text += f". The last: {last.splitlines()[0]}"
    pool.record.given_up = text
    pool.save()
    tell(run, "failure", text)
    notify(run, NoticeKind.HALTED, f"is halted in part: {text}")
