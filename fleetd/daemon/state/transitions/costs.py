"""Enters what is learned of a pod in its ledger. `billing/` has the arithmetic."""

from dataclasses import replace

from fleetd.billing import unseen
from fleetd.billing.ledger import STOP_SECONDS, Guess, Ledger
from fleetd.billing.reserve import SELF_STOP_MARGINS, seconds_bought, self_stop_in
from fleetd.daemon.state.pod import LivePod, Terminating
from fleetd.shared.offers import Listed, Status
from fleetd.shared.states import STARTING, PodState

_HEARTBEAT_LAG_SECONDS = 30  # a report can be this old when it is read


def set_ledger(pod: LivePod, ledger: Ledger) -> None:
    if ledger != pod.ledger:
        pod.ledger = ledger
        pod.run.store.save_ledger(pod)


def _confirm(pod: LivePod, until: float, now: float) -> None:
    confirmed = pod.ledger.confirm(begun_by=now, until=until)
    if pod.ledger.is_confirmed:
        # Only the low figure moves. That is not worth a write, and loading restores it from `seen_at`.
        pod.ledger = confirmed
    else:
        set_ledger(pod, confirmed)


def _was_watched(pod: LivePod, now: float) -> bool:
    return not pod.unwatched and now - pod.heard_at <= unseen.WATCHED_SECONDS


def _may_hold_files(pod: LivePod) -> bool:
    """A pod that can't park outstays its lease while it has a cell's files, even files that we no longer need."""
    if pod.is_listed(Status.TAKEN):
        return True  # an idle pod would have terminated itself, so this one still had files
    return pod.state == PodState.DRAINING and not pod.is_listed(Status.STOPPED)


def _last_seen(pod: LivePod) -> unseen.LastSeen:
    row, spec = pod.row, pod.pool.spec
    return unseen.LastSeen(
        at=pod.heard_at,
        created_at=row.created_at,
        stops_at=row.stops_at,
        margin=pod.lease.margin,
        lease=pod.idle_limit,
        boot_timeout=pod.boot_timeout,
        setup_timeout=spec.setup_timeout,
        has_answered=row.nonce is not None,
        is_ready=pod.lease.ready_at is not None,
        has_cells=bool(pod.attempts) or _may_hold_files(pod) or pod.lease.kept_until is not None,
        was_parked=row.was_parked,
        is_terminating=pod.state == PodState.TERMINATING and row.provider_id is not None,
        terminated_at=pod.terminating.confirmed_at if pod.terminating else None,
    )


def note_unwatched_restart(pod: LivePod, now: float) -> None:
    set_ledger(pod, pod.ledger.mark_unattended(pod.heard_at, now))


def _note_life(pod: LivePod, now: float) -> None:
    if pod.restarts_unwatched:
        note_unwatched_restart(pod, now)
    elif not _was_watched(pod, now):
        since = unseen.stop_due_at(_last_seen(pod)) if pod.ledger.is_running else pod.heard_at
        set_ledger(pod, pod.ledger.mark_unattended(since, now))
    pod.heard_at, pod.unwatched = max(pod.heard_at, now), False


def note_heartbeat(pod: LivePod, now: float) -> None:
    _note_life(pod, now)
    _confirm(pod, now - _HEARTBEAT_LAG_SECONDS, now)


def note_price(pod: LivePod, listed: Listed, now: float) -> None:
    """A listing has the pod, and not as stopped."""
    if listed.billed_for is not None:
        set_ledger(pod, Ledger.opened(pod.ledger.rate, now - listed.billed_for))
    if not pod.ledger.is_running:
        if listed.status != Status.ENDED:
            _note_unexpected_start(pod, listed.rate or pod.restart_rate, now)
    elif listed.rate and listed.rate != pod.ledger.rate:
        # A pod may be given up before its create call or any listing has told its real price.
        if pod.lease.ready_at is None and (pod.state in STARTING or pod.row.seen_at is None):
            set_ledger(pod, pod.ledger.reprice(listed.rate))
        else:
            set_ledger(pod, pod.ledger.change_rate(listed.rate, now, running=True))
        # A pod that is started only to be fetched may have no GPU, and so a price that its cells did not have.
        if not pod.row.was_parked:
            pod.row.rate = listed.rate


def _note_unexpected_start(pod: LivePod, rate: float, now: float) -> None:
    last_listed_stopped = pod.heard_at - pod.account.provider.listing_lag
    if _was_watched(pod, now):
        set_ledger(pod, pod.ledger.change_rate(rate, last_listed_stopped, running=True))
    else:
        _note_life(pod, now)
        set_ledger(pod, pod.ledger.start_unseen(rate, after=last_listed_stopped, by=now))


def note_listed(pod: LivePod, listed: Listed, asked_at: float, now: float) -> None:
    """The listing's status agrees with the ledger's open interval."""
    _note_life(pod, now)
    # A terminated pod can stay listed for a while, in any status.
    if listed.status in (Status.UP, Status.STOPPED) and not pod.terminating:
        _confirm(pod, asked_at - pod.account.provider.listing_lag, now)


def note_stop(pod: LivePod, disk_rate: float | None, now: float) -> None:
    """The pod is found stopped, or gone if `disk_rate` is None."""
    ledger = pod.ledger
    if ledger.is_running:
        guess = None if _was_watched(pod, now) else _guess(pod, now, is_stopped=disk_rate is not None)
        ledger = ledger.stop(now, disk_rate=disk_rate, due_at=_stop_due_at(pod), guess=guess)
        set_ledger(pod, _with_unseen_disk(pod, ledger, now) if guess and disk_rate is None else ledger)
        if disk_rate is not None:
            pod.heard_at, pod.unwatched = now, False
    elif disk_rate is None:
        set_ledger(pod, ledger.close(now))
    elif disk_rate != ledger.rate:
        set_ledger(pod, ledger.change_rate(disk_rate, now, running=False))


def _with_unseen_disk(pod: LivePod, ledger: Ledger, now: float) -> Ledger:
    """A pod that we were terminating may have parked meanwhile, on results that were fetched and not yet deleted."""
    if not (pod.terminating and pod.row.nonce and pod.account.settings.capabilities.parks):
        return ledger
    # A terminate call that seemed to fail may have ended the pod just now. Otherwise it most likely ended long ago.
    return ledger.with_disk(pod.offer.disk_price, pod.heard_at, now, is_likely=pod.terminating.failures > 0)


def _stop_due_at(pod: LivePod) -> float:
    if pod.restarts_unwatched:
        return pod.heard_at
    due_at = unseen.stop_due_at(_last_seen(pod))
    if pod.row.was_parked:
        return due_at
    left = seconds_bought(pod.left_for_work(pod.heard_at), pod.ledger.rate)
    spare = pod.heard_at + left - (pod.row.stops_at or 0)
    if pod.state == PodState.DRAINING and 0 <= spare < SELF_STOP_MARGINS * pod.lease.margin:
        # It was told to use its last margins for the fetch, so they are spent and no longer in reserve.
        return due_at
    # Its first deadline was set by the offer's price, so a dearer pod was later told to stop sooner.
    return min(due_at, pod.heard_at + self_stop_in(left, pod.lease.margin, pod.boot_seconds) + STOP_SECONDS)


def _guess_while_terminating(pod: LivePod, terminating: Terminating) -> Guess:
    """A pod that can't park outstays its lease for results that were fetched and not yet deleted."""
    # A call that seemed to fail since the daemon came back may be what ended it.
    may_have_just_ended = terminating.failures > 0 and (terminating.asked_at or 0) >= pod.run.awake_since
    last_seen = replace(_last_seen(pod), has_cells=True) if may_have_just_ended else _last_seen(pod)
    return Guess(unseen.latest_stop(last_seen) + pod.offer.stop_lag, has_watchdog=False)


def _guess(pod: LivePod, now: float, *, is_stopped: bool) -> Guess:
    had_results = pod.row.nonce and (pod.lease.prepared or pod.lease.failed_at)
    if pod.terminating and not pod.terminating.confirmed_at and had_results and not is_stopped:
        return _guess_while_terminating(pod, pod.terminating)
    latest = unseen.latest_stop(_last_seen(pod)) + pod.offer.stop_lag
    if is_stopped and pod.stop_time.at is not None and pod.stop_time.at <= now:
        # Its watchdog may have failed, and left it to the provider's stop time.
        latest = max(latest, pod.stop_time.at + (pod.account.provider.stop_time_lag or 0))
    # A restart can wipe a pod's timers. It then falls back on its first deadline, which these pods' time ends before.
    may_lose_its_deadline = pod.lease.kept_until is not None or pod.lease.adopted_at is not None
    return Guess(latest, has_watchdog=pod.row.nonce is not None and not may_lose_its_deadline)
