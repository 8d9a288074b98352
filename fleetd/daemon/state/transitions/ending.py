"""The end of a pod: draining, the terminate call, and closing its row once it is seen gone."""

from fleetd.billing.unseen import latest_stop_after_work
from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LivePod, Terminating
from fleetd.daemon.state.transitions import attempts, costs, keeping, pods
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import notify, warn
from fleetd.planner import blame
from fleetd.planner.blame import Blame
from fleetd.shared.errors import ProviderError
from fleetd.shared.states import Fault, NoticeKind, PodState
from fleetd.shared.text import dollars

_QUIET_FAILURES = 3  # failed terminate calls before the user is warned
_STUCK_SECONDS = 60  # after the first terminate call, before the user is notified


@transition.register
def _control_requested(event: events.ControlRequested, now: float) -> None:
    event.pod.controlled = event.run.may_verify = True
    event.run.verify_wakeup.set()


@transition.register
def _retire_requested(event: events.RetireRequested, now: float) -> None:
    event.pod.was_reaped = True
    pods.retire(event.pod, Blame(event.reason))


@transition.register
def _drained(event: events.Drained, now: float) -> None:
    if event.pod.row.fault:
        keeping.keep_or_terminate(event.pod, "drained")
    else:
        pods.move(event.pod, PodState.TERMINATING, "drained")


@transition.register
def _forced(event: events.Forced, now: float) -> None:
    pods.abandon(event.pod, Blame("it was reaped with --force"))
    if terminating := event.pod.terminating:
        terminating.forced = True


@transition.register
def _boot_log_saved(event: events.BootLogSaved, now: float) -> None:
    event.pod.row.reason = f"{event.pod.row.reason}\n{event.last_lines}"
    warn(event.pod, f"the provider's log of its start:\n{event.last_lines}")


@transition.register
def _terminate_answered(event: events.TerminateAnswered, now: float) -> None:
    pod, terminating = event.pod, event.pod.terminating
    assert terminating
    terminating.asked_at = terminating.asked_at or now
    terminating.is_failing = isinstance(event.answer, ProviderError)
    if isinstance(event.answer, ProviderError):
        _note_failed_terminate(pod, terminating, event.answer)
    else:
        pod.note = None
        # After a sleep, the answer does not tell when the bill ended.
        if event.answer and pod.run.awake_all_along(event.asked_at):
            terminating.confirmed_at = now
        pod.account.wakeup.set()
    lag = 0 if terminating.is_failing else pod.account.provider.termination_lag
    overdue = now - terminating.asked_at > max(_STUCK_SECONDS, lag) and not pod.vanished
    if overdue and pod.offer.paid and not pod.run.store.has_notice(pod.name):
        why = pod.note or f"{pod.offer.provider} still lists it"
        text = f"has a pod that may still bill {dollars(pod.ledger.rate)}/h, {pod.name}: {why}"
        notify(pod.run, NoticeKind.STUCK, text, pod)


def _note_failed_terminate(pod: LivePod, terminating: Terminating, error: ProviderError) -> None:
    pod.note = f"it can't be terminated yet: {error}"
    terminating.failures += 1
    if terminating.failures == _QUIET_FAILURES:
        warn(pod, f"{pod.note}. fleetd keeps trying")
    # A host of one's own costs nothing, so it need not hold up the run for ever.
    if not pod.offer.paid and (terminating.forced or pod.in_state > pod.pool.spec.silence_timeout / 10):
        warn(pod, "its folder stays on the host until `fleetd reap` can reach it")
        pod.vanished = True


@transition.register
def _found_gone(event: events.FoundGone, now: float) -> None:
    pod, row = event.pod, event.pod.row
    costs.set_ledger(pod, pod.ledger.close(now))
    if pod.state != PodState.TERMINATING:
        if row.provider_id and not pod.kept:
            unseen = pod.unwatched or pod.ledger.guess is not None
            why = blame.for_vanishing(pod.offer, unseen=unseen, has_answered=row.nonce is not None)
            pods.blame(pod, why)
            warn(pod, why.reason)
        pods.move(pod, PodState.TERMINATING)
    pod.unwatched = False


@transition.register
def _work_found_in_bucket(event: events.WorkFoundInBucket, now: float) -> None:
    pod = event.pod
    if pod.row.stops_at is not None:
        idle_from = max(event.ended_at, pod.heard_at)
        costs.set_ledger(pod, pod.ledger.with_latest_stop(latest_stop_after_work(idle_from, pod.idle_limit)))


@transition.register
def _bucket_unreachable(event: events.BucketUnreachable, now: float) -> None:
    event.pod.note = event.note
    if terminating := event.pod.terminating:
        terminating.awaits_bucket = True


@transition.register
def _closed(event: events.Closed, now: float) -> None:
    pod, row = event.pod, event.pod.row
    if row.fault == Fault.OUTBID:
        pod.lease.lost_seconds = pod.unsaved_seconds(now)
    attempts.write_off(pod, row.reason or "its pod was lost", suspect_cell=row.fault == Fault.LOST)
    if row.provider_id is None:
        text = "it was never created"
    elif pod.offer.paid:
        text = f"gone, after {dollars(pod.ledger.spend(now))}"
    else:
        text = "gone"
    pods.close(pod, text, now)
