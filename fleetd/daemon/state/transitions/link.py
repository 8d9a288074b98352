"""What a pod says over its link, and what happens to the link."""

from fleetd.daemon.state import events
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.transitions import attempts, costs, downloads, keeping, pods, slots, trouble
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import warn
from fleetd.planner import blame, retries, symptoms
from fleetd.planner.blame import Blame
from fleetd.planner.estimates import progress
from fleetd.shared.link import Marker, Progress, Report
from fleetd.shared.offers import Status
from fleetd.shared.states import ENDED_CELL, AttemptState, CellState, Fault, PodState
from fleetd.shared.text import duration, mask
from fleetd.store.moves import move

_STALE_SECONDS = 45  # for `seen_at`, from which a restart guesses when a pod's lease ran out
_SAVED_EVERY = 100  # samples of GPU use; the end of the run saves the rest
_CUT_SHORT = ("halt", "restart")  # causes of an attempt's end that leave nothing to fetch


@transition.register
def _connected(event: events.Connected, now: float) -> None:
    pod, row, hello = event.pod, event.pod.row, event.hello
    if row.nonce not in (None, hello.nonce):
        warn(pod, "it restarted with an empty disk")
        attempts.write_off(pod, "its pod restarted", suspect_cell=not pod.unwatched)
    if row.linked_at is None:
        _note_unwatched_start(pod)
    row.nonce, row.linked_at = hello.nonce, row.linked_at or now
    pod.link, pod.silent, pod.note = event.link, 0, None
    if pod.cut_to is not None:
        _give_up_cut(pod)
    if event.is_fresh:
        ledger = pod.ledger if hello.parked_ago is None else pod.ledger.with_stop_time(now - hello.parked_ago)
        costs.set_ledger(pod, ledger.settle_guesses())
    _reported(events.Reported(pod, hello.report, event.is_fresh), now)
    for attempt in list(pod.attempts.values()):
        if attempt.row.state != AttemptState.WAITING and attempt.step not in hello.report.markers:
            attempts.lose(attempt, "its files vanished from the pod")
    if pod.state == PodState.BOOTING:
        pods.move(pod, PodState.PREPARING, "it answers on SSH" if pod.run.spec.drill else None)
    elif pod.state == PodState.WORKING and not hello.report.running:
        pod.lease.prepared = []
        pods.move(pod, PodState.PREPARING, "it restarted, and is being set up again")


@transition.register
def _reported(event: events.Reported, now: float) -> None:
    pod, report = event.pod, event.report
    if event.is_fresh:
        costs.note_heartbeat(pod, now)
    moved_on = _read_markers(pod, report, now)
    downloads.note_caches(pod, report.caches, now)
    if report.periodic:
        pod.gpu_use = report.gpu_use
        # A GPU that waits for `prepare` would not gain from more cells.
        if report.gpu_use is not None and report.progress:
            _note_gpu_use(pod, report.gpu_use)
        # With no cell to run, a card is idle whatever it shows.
        idle = report.gpu_use == 0 or not pod.attempts_in(AttemptState.RUNNING)
        pod.gpu_idle_since = (pod.gpu_idle_since or now) if idle and pod.state == PodState.WORKING else None
    elif moved_on and pod.gpu_use != 0:
        pod.gpu_idle_since = None
    for step, shown in report.progress.items():
        if (attempt := pod.attempts.get(step)) and not attempt.preparing:
            _note_progress(attempt, shown, now)


def _note_gpu_use(pod: LivePod, use: float) -> None:
    if pod.offer.paid:
        pod.pool.record.gpu_samples += 1
        pod.pool.record.gpu_use_total += use
        if pod.pool.record.gpu_samples % _SAVED_EVERY == 0:
            pod.pool.save()


def _note_progress(attempt: LiveAttempt, shown: Progress, now: float) -> None:
    queue = attempt.pod.run.queue
    predicted = queue.work(attempt.place).weight if queue.finished[attempt.pod.pool.id] else 0
    attempt.throughput.note(progress.read(shown.reported, shown.log), now - (attempt.row.started_at or now), predicted)
    attempt.pushes |= shown.pushing


def _read_markers(pod: LivePod, report: Report, now: float) -> bool:
    """Reports may come out of order, so attempts only move forward. True if any did."""
    moved_on = False
    for step in sorted(report.taken_back & pod.attempts.keys()):
        attempts.give_back(pod.attempts[step])
        moved_on = True
    ended: dict[LiveAttempt, Marker] = {}
    ends: dict[LiveAttempt, float] = {}
    for step, marker in report.markers.items():
        if (attempt := pod.attempts.get(step)) is None or attempt.marker:
            continue
        if attempt.preparing is None or (attempt.preparing and not marker.preparing):
            # After a restart of the pod, the marker may be by another clock than the report.
            _begin(attempt, marker, at=max(pod.began_at, now - max(0, report.now - marker.began)))
            moved_on = True
        if marker.ended is not None:
            ended[attempt] = marker
            if attempt.row.state == AttemptState.RUNNING and marker.cause not in _CUT_SHORT:
                ends[attempt] = (attempt.row.started_at or now) + _seconds(marker)
    slots.split_time(pod, ends)
    for attempt, marker in ended.items():
        _end(attempt, marker)
        if marker.passed and marker.gpu_idle:
            # A short cell may have run between two periodic reports.
            _note_gpu_use(pod, 0)
        attempt.had_neighbours = slots.had_neighbours(attempt, report)
    return moved_on or bool(ended)


def _seconds(marker: Marker) -> float:
    return round(max(0, (marker.ended or 0) - marker.began), 2)


def _begin(attempt: LiveAttempt, marker: Marker, at: float) -> None:
    pod, row, cell = attempt.pod, attempt.row, attempt.cell
    if row.state == AttemptState.WAITING:
        move(row, AttemptState.RUNNING)
        pod.note_begun(attempt)
        # A parked pod's replacement may have used the number, which names the attempt's folder.
        row.number = max(row.number, cell.attempts + 1)
    if cell.state not in ENDED_CELL:
        move(cell, CellState.RUNNING)
    if cell.state != CellState.DONE:
        cell.attempts = max(cell.attempts, row.number)
    row.started_at, row.prepared_in, attempt.preparing = at, marker.prepared_in, marker.preparing
    if marker.preparing or marker.cause in (*attempts.BEFORE_THE_CELL, *_CUT_SHORT):
        return
    group = pod.run.queue.group_key(attempt.place)
    del pod.failed_prepares[group]
    if group not in pod.lease.prepared and marker.prepared_in:
        pod.pool.record.prepares[group] = max(0.01, marker.prepared_in - marker.download_wait)
        pod.pool.save()
    pod.lease.prepared = [*(other for other in pod.lease.prepared if other != group), group]


def _end(attempt: LiveAttempt, marker: Marker) -> None:
    if marker.cause == "halt":
        _end_halted(attempt)
    elif marker.cause == "restart":
        attempts.lose(attempt, "its pod restarted")
    else:
        move(attempt.row, AttemptState.ENDED)
        attempt.row.seconds, attempt.marker = _seconds(marker), marker


def _end_halted(attempt: LiveAttempt) -> None:
    pod = attempt.pod
    unverified = any(other.pod is pod for other in pod.run.unverified.values())
    had_other_cells = pod.lease.passed or pod.lease.streak or pod.lease.adopted_at
    match retries.judge_halt(
        pod.row.fault,
        ended_by_provider=pod.is_listed(Status.ENDED),
        had_whole_pod=not (had_other_cells or unverified or pod.attempts_in(AttemptState.ENDED)),
        has_checkpoint=bool(attempt.saved_at or attempt.pushes),
    ):
        case retries.Halt.LOST:
            attempts.lose(attempt, pod.row.reason or "its pod was lost")
        case retries.Halt.TOO_LONG:
            attempts.close(attempt, AttemptState.RETURNED)
            limit = f"the time limit of a whole {pod.offer.provider} pod, {duration(pod.offer.lifetime or 0)}"
            attempts.count_failure(attempt, f"it did not end within {limit}; raise that, or use $FLEETD_CHECKPOINT")
        case retries.Halt.RETURNED:
            attempts.give_back(attempt)


@transition.register
def _host_checked(event: events.HostChecked, now: float) -> None:
    pod = event.pod
    pod.row.driver, pod.row.cuda = event.driver or pod.row.driver, event.cuda or pod.row.cuda
    for warning in event.verdict.warnings:
        warn(pod, warning)
    if event.verdict.flaw:
        pods.retire(pod, Blame(event.verdict.flaw, Fault.HOST))


@transition.register
def _setup_ended(event: events.SetupEnded, now: float) -> None:
    pod, created_at = event.pod, event.pod.began_at
    if pod.state != PodState.PREPARING:
        return
    pod.lease.setup_seconds += event.seconds
    was_handed_over, pod.lease.handover = pod.lease.handover is not None, None
    if event.failure:
        may_try_again = _must_wait_out_outage_itself(pod) and not pod.attempts
        if may_try_again and trouble.excuse_setup(pod, event.failure, event.ended_at, now):
            keeping.repeat_setup(pod)
            return
        pod.lease.failed_at = now
        keeping.keep_or_retire(pod, Blame(event.failure, _fault_for_setup(pod, event.failure, now)))
        return
    pod.pool.outage.note_setup_passed()
    if pod.lease.ready_at is None:
        pod.lease.ready_at = now
        _note_unwatched_start(pod)
        # After a time away, the pod was ready long before we saw it.
        if created_at >= pod.run.awake_since and pod.is_typical:
            pod.pool.boots.append(pod.cold_start_seconds(now))
    pods.move(
        pod,
        PodState.WORKING,
        f"ready after {duration(now - (pod.run.row.created_at if was_handed_over else created_at))}",
    )


def _note_unwatched_start(pod: LivePod) -> None:
    """If the daemon was away while the pod started, the measured time includes that absence."""
    if not pod.run.awake_all_along(pod.row.created_at):
        pods.ignore_start_time(pod)


def _must_wait_out_outage_itself(pod: LivePod) -> bool:
    """With `--keep`, the first pod is not replaced until a cell has passed."""
    return pod.run.keeps_its_canary and pod.is_typical


def _fault_for_setup(pod: LivePod, error: str, now: float) -> Fault | None:
    if not _must_wait_out_outage_itself(pod) and trouble.excuse_setup(pod, error, pod.began_at, now):
        return None
    would_fail_anywhere = pod.offer.paid and not pod.pool.boots and symptoms.names_the_command(error)
    return Fault.COMMAND if would_fail_anywhere else Fault.SETUP


@transition.register
def _timers_chosen(event: events.TimersChosen, now: float) -> None:
    row = event.pod.row
    # A pod counts whole seconds.
    if now + int(event.stop_in) > (row.stops_at or 0):
        row.stops_at = now + event.stop_in
    if row.seen_at and now - row.seen_at > _STALE_SECONDS:
        row.seen_at = now


@transition.register
def _cut_given_up(event: events.CutGivenUp, now: float) -> None:
    _give_up_cut(event.pod)


def _give_up_cut(pod: LivePod) -> None:
    pod.cut_to = None
    if not pod.stop_time.is_fixed:
        pod.stop_time.at = None  # the provider may have taken the earlier time, and its next listing will tell


@transition.register
def _waiting_given_back(event: events.WaitingGivenBack, now: float) -> None:
    for attempt in event.attempts:
        attempts.give_back(attempt)


@transition.register
def _halted(event: events.Halted, now: float) -> None:
    for attempt in list(event.pod.attempts.values()):
        if attempt.row.state != AttemptState.ENDED:
            attempts.give_back(attempt)


@transition.register
def _halted_log_saved(event: events.HaltedLogSaved, now: float) -> None:
    if event.attempt.cell.state != CellState.DONE:
        event.attempt.cell.folder = event.folder


@transition.register
def _did_not_start(event: events.DidNotStart, now: float) -> None:
    attempts.recall(event.attempt)


@transition.register
def _checkpoint_saved(event: events.CheckpointSaved, now: float) -> None:
    event.attempt.saved_at = max(event.attempt.saved_at, event.at)


@transition.register
def _disconnected(event: events.Disconnected, now: float) -> None:
    event.pod.interrupt()


@transition.register
def _link_lost(event: events.LinkLost, now: float) -> None:
    pod = event.pod
    pod.link, pod.link_lost_at = None, now
    pod.account.wakeup.set()
    if event.had_lasted:
        pod.address_lookup.pauses.reset()


@transition.register
def _note_changed(event: events.NoteChanged, now: float) -> None:
    event.pod.note = mask(event.text, event.run.credentials.hidden)


@transition.register
def _error_on_pod(event: events.ErrorOnPod, now: float) -> None:
    pod = event.pod
    pod.errors += 1
    pod.note = mask(event.text, pod.run.credentials.hidden)
    if removal := blame.for_errors(pod.errors, event.text, in_fleetd=event.in_fleetd):
        (pods.retire if removal.fetch_first else pods.abandon)(pod, removal.blame)
