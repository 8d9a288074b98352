"""One link to a pod, from its hello until the link drops or the pod is drained."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio

from fleetd.billing.reserve import FORCE_MARGINS, grace, park_in, seconds_bought, self_stop_in
from fleetd.daemon.controllers import jobs
from fleetd.daemon.controllers.catching_up import CatchingUp
from fleetd.daemon.controllers.inputs import InputSender
from fleetd.daemon.controllers.pod_notes import PodNotes
from fleetd.daemon.controllers.poller import send_stop_time
from fleetd.daemon.controllers.service_log import ServiceLog
from fleetd.daemon.controllers.upload import Upload
from fleetd.daemon.state import events, shares, stop_times
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.paging import PAUSE_SECONDS
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.transfer.checkpoints import Checkpoints
from fleetd.daemon.transfer.failure_text import describe_failure, quote_step_log
from fleetd.daemon.transfer.fetch import ResultFetcher
from fleetd.daemon.transfer.last_checkpoint import LastCheckpoint
from fleetd.daemon.transfer.recover import recover_from_bucket
from fleetd.planner.host_check import Host, check_host
from fleetd.results.folder import cell_folder
from fleetd.shared.errors import CommandFailed, DiskFull
from fleetd.shared.handover import Handover
from fleetd.shared.link import PREPARATION, Hello, Link, Orders, Report, Timers
from fleetd.shared.states import AttemptState, CellState, PodState
from fleetd.shared.tasks import task_group
from fleetd.shared.text import mask, printable

_LAUNCH_SECONDS = 10  # for an idle runner to start a staged cell
_FORGET_SECONDS = 1  # deleting fetched files waits this long for other orders, or for more to delete
_GIVEN_BACK_AT_ONCE = 200  # attempts, so that halting a pod with a large slice does not hold up the loop
_RESEND_SECONDS = 1  # after the pod's disk had no room for an order
_LONGEST_RENEWAL_SECONDS = 60
_LOG_BYTES = 2**18
_SIGNED_AT_ONCE = 8  # attempts; signing their bucket URLs holds up the loop


class ConnectionController:
    def __init__(self, pod: LivePod, link: Link) -> None:
        self._run, self._pod, self._link, self._now = pod.run, pod, link, pod.run.runtime.now
        # A link that outlives a sleep may still deliver old reports, from a pod that has long since stopped.
        self._is_fresh = partial(pod.run.awake_all_along, self._now())
        self._checkpoints = Checkpoints(pod, link)
        self._last_checkpoint = LastCheckpoint(pod, self._checkpoints)
        self._notes = PodNotes(pod)
        self._catching_up = CatchingUp(pod, link)
        self._inputs = InputSender(pod, link)
        self._share_version = 0  # of the last update after which its share was looked at
        self._service_log = ServiceLog(pod, link)
        # What this link has carried. After a reconnect everything is sent again, which is harmless.
        self._staged: set[str] = set()
        self._recalled: set[str] = set()
        self._forgotten: set[str] = set()
        self._deferred: set[str] = set()  # the pod's disk had no room for the latest order about these
        self._on_pod: set[str] = set()
        self._halted = False
        self._awaits_another_setup = False  # its `setup` met an outage, and the next link runs it again
        self._sent_share: float | None = None
        self._sent_end_time: float | None = None
        self._renew_at = self._forget_at = self._resend_at = 0.0
        self._idle_since: float | None = None

    async def serve(self) -> None:
        pod, hello = self._pod, await self._link.hello()
        if pod.row.nonce not in (None, hello.nonce):
            await recover_from_bucket(pod, pod_is_gone=False)
        self._note_steps(hello.report)
        hello = replace(hello, report=self._last_checkpoint.hold_back(hello.report))
        apply(events.Connected(pod, self._link, hello, self._is_fresh()))
        self._notes.tell(hello.report.notes)
        async with task_group() as tasks:
            tasks.start_soon(self._keep_sending_orders)
            tasks.start_soon(ResultFetcher(pod, self._link, self._checkpoints).keep_fetching)
            tasks.start_soon(self._catching_up.keep_sending_files)
            tasks.start_soon(self._inputs.keep_sending)
            tasks.start_soon(self._checkpoints.keep_copying)
            tasks.start_soon(self._checkpoints.keep_restoring)
            tasks.start_soon(self._last_checkpoint.keep_copying)
            tasks.start_soon(self._service_log.keep_copying)
            handover = Handover.model_validate(pod.lease.handover) if pod.lease.handover else None
            if pod.state == PodState.PREPARING and handover and handover.id != hello.handover:
                await self._start_runner(hello, handover)
            elif pod.state == PodState.PREPARING and not hello.report.running:
                await self._start_runner(hello)
            async with self._link.watch() as reports:
                async for report in reports:
                    self._pass_on(report)
                    self._checkpoints.note_report(report)
                    await self._check_progress(report)

    def _note_steps(self, report: Report) -> None:
        self._on_pod = {*report.markers, *report.taken_back}.difference(PREPARATION)

    def _pass_on(self, report: Report) -> None:
        self._note_steps(report)
        self._inputs.note_report(report)
        apply(events.Reported(self._pod, self._last_checkpoint.hold_back(report), self._is_fresh()))
        self._notes.tell(report.notes)

    async def _start_runner(self, hello: Hello, handover: Handover | None = None) -> None:
        pod = self._pod
        cards = await self._link.cards() if pod.offer.gpus else []
        untouched = pod.lease.ready_at is None and not (hello.report.markers or handover)
        host = Host(cards, hello.free_gb, untouched)
        verdict = check_host(host, pod.offer, pod.pool.spec.needs, pod.account.settings.capabilities)
        driver, cuda = (printable(cards[0].driver)[:40], cards[0].cuda) if cards else ("", None)
        apply(events.HostChecked(pod, driver, cuda, verdict))
        if not verdict.flaw:
            await Upload(pod).send(self._link, handover)

    async def _check_progress(self, report: Report) -> None:
        """Raises CommandFailed if the pod has stopped doing its work."""
        pod = self._pod
        if pod.state not in (PodState.PREPARING, PodState.WORKING):
            return
        if not report.running:
            raise CommandFailed("its runner died")
        if self._awaits_another_setup:
            if not pod.pool.outage.holds_up_setup(self._now()):
                apply(events.Disconnected(pod))
            return
        if pod.state == PodState.PREPARING:
            await self._check_setup(report)
            return
        busy = any(marker.ended is None for marker in report.markers.values())
        # An attempt that the pod neither starts nor gives back counts too, or the pod would sit idle for ever.
        sent = (self._staged, self._recalled, self._deferred)
        waiting = [] if busy else pod.attempts_in(AttemptState.WAITING)
        due = [each for each in waiting if any(each.step in steps for steps in sent)]
        if not due or not self._on_pod <= self._forgotten:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = report.now
        elif report.now - self._idle_since > _LAUNCH_SECONDS:
            apply(events.DidNotStart(due[0]))
            why = "its disk is full, so " if due[0].step in self._deferred else ""
            raise CommandFailed(f"{why}a cell did not start within {_LAUNCH_SECONDS}s")

    async def _check_setup(self, report: Report) -> None:
        run, pod, spec = self._run, self._pod, self._pod.pool.spec
        markers = {step: report.markers[step] for step in PREPARATION if step in report.markers}
        ended = {step: marker for step, marker in markers.items() if marker.ended is not None}
        failed = next((step for step, marker in ended.items() if not marker.passed), None)
        if not failed and len(ended) < len(PREPARATION):
            return
        ended_at = self._now() - report.now + max(marker.ended or 0 for marker in ended.values())
        logs = {step: await self._read_log(step) for step in ended if getattr(spec.recipe, step)}
        if text := "".join(f"--- {step}\n{log}" for step, log in logs.items()):
            await run.runtime.offload(partial(run.folder.add_to_pod_log, pod.name, text))
        setup = ended.get("setup") if spec.recipe.setup else None
        seconds = max(0, (setup.ended or 0) - setup.began) if setup else 0
        failure = None
        if failed:
            why = describe_failure(ended[failed], spec, spec.setup_timeout)
            failure = f"its {failed} {why}\n{quote_step_log(logs.get(failed, ''), ended[failed])}".strip()
        apply(events.SetupEnded(pod, ended_at, seconds, failure))
        self._awaits_another_setup = pod.lease.handover is not None

    async def _read_log(self, step: str) -> str:
        end = await self._link.read_log(step, -_LOG_BYTES)
        return mask(end.decode(errors="replace"), self._run.credentials.hidden)

    async def _keep_sending_orders(self) -> None:
        pod = self._pod
        while True:
            await self._checkpoints.look_up()
            await self._cut_share()
            self._catching_up.look()
            self._inputs.look()
            if pod.is_in_live_check:
                # Its result is left on it, so that the watchdog parks it if it can.
                apply(events.Disconnected(pod))
                return
            if pod.state == PodState.DRAINING and not pod.attempts:
                apply(events.Drained(pod))
                if not pod.kept:
                    return
            if pod.kept and (until := pod.lease.kept_until) and self._sent_end_time != until:
                await self._send_end_time(until)
                continue
            orders, now = self._orders(), self._now()
            if orders == Orders():
                waits = [moment - now for moment in (self._renew_at, self._resend_at) if moment > now]
                await pod.wakeup.wait(min([_LONGEST_RENEWAL_SECONDS, *waits]))
            elif orders == Orders(forget=orders.forget) and now < self._forget_at:
                await pod.wakeup.wait(min(_FORGET_SECONDS, self._forget_at - now))
            else:
                await self._send(orders)

    async def _send_end_time(self, until: float) -> None:
        """Its fetched results are deleted with the same order, so that its watchdog terminates it and does not park."""
        pod, left = self._pod, max(0, until - self._now())
        timers = Timers(left, left, left) if pod.account.settings.capabilities.stops_itself else None
        await self._send(replace(self._orders(), timers=timers))
        self._sent_end_time = until
        if stop_times.due_at(pod, self._now()) <= self._now():
            await send_stop_time(pod)
        await self._service_log.copy_last()
        apply(events.EndTimeTaken(pod, until))

    async def _cut_share(self) -> None:
        """Here, so that no other timers are on their way to the pod."""
        pod, version = self._pod, self._run.revision.version
        is_updated = version != self._share_version
        if not (is_updated or pod.cut_to is not None) or pod.state not in (PodState.PREPARING, PodState.WORKING):
            return
        has_timers = pod.account.settings.capabilities.stops_itself
        if has_timers and not self._may_send_timers():
            return
        self._share_version = version
        updated_share = shares.smaller_share(pod, self._now()) if is_updated else None
        if (share := updated_share or shares.planned_share(pod, self._now())) is None:
            return
        timers = self._timers(less=pod.lease.share - share) if has_timers else None
        if timers:
            await self._send(Orders(timers=timers))
        # A lowered budget can't wait for the provider. The poller goes on trying.
        if await send_stop_time(pod, less=pod.lease.share - share) or updated_share:
            apply(events.ShareCut(pod, share, timers.stop_in if timers else None))
        else:
            self._renew_at = 0
            apply(events.CutGivenUp(pod))

    async def _send(self, orders: Orders) -> None:
        pod = self._pod
        if orders.forget:
            self._forget_at = self._now() + _FORGET_SECONDS
        if timers := orders.timers:
            apply(events.TimersChosen(pod, timers.stop_in))
            self._sent_share = pod.lease.share
            self._renew_at = self._now() + max(0.25, min(_LONGEST_RENEWAL_SECONDS, timers.lease / 4, timers.park / 4))
        running = pod.attempts_in(AttemptState.RUNNING) if orders.halt else []
        if orders.halt:
            self._last_checkpoint.let_through()
        report = await self._link.send(orders)
        self._staged.update(orders.stage.keys() - report.deferred)
        self._recalled.update(set(orders.take_back) - report.deferred)
        self._catching_up.stopped.update(set(orders.stop) - report.deferred)
        self._deferred = self._deferred.difference(orders.stage, orders.take_back) | report.deferred
        if report.deferred:
            self._resend_at = self._now() + _RESEND_SECONDS
        self._forgotten.update(orders.forget)
        self._pass_on(report)
        # Otherwise the halt is sent again, once the checkpoint is copied.
        if orders.halt and not self._last_checkpoint.is_holding:
            self._halted = True
            while len(waiting := pod.attempts_in(AttemptState.WAITING)) > _GIVEN_BACK_AT_ONCE:
                apply(events.WaitingGivenBack(pod, waiting[:_GIVEN_BACK_AT_ONCE]))
                await anyio.sleep(PAUSE_SECONDS)
            apply(events.Halted(pod))
            for attempt in running:
                if attempt.row.state == AttemptState.RETURNED:
                    await self._save_halted_log(attempt)

    async def _save_halted_log(self, attempt: LiveAttempt) -> None:
        """People cancel because a cell misbehaves, so its log is the one that they want."""
        run, cell, text = self._run, attempt.cell, await self._read_log(attempt.step)
        if cell.attempts == attempt.row.number and cell.state != CellState.DONE:
            save = partial(run.folder.keep_halted, text, cell_folder(cell.id, cell.params), run.id, cell.attempts)
            with suppress(DiskFull):
                apply(events.HaltedLogSaved(attempt, await run.runtime.offload(save)))

    def _orders(self) -> Orders:
        pod = self._pod
        is_paused = pod.state == PodState.DRAINING or self._now() < self._resend_at
        waiting = [] if is_paused else pod.attempts_in(AttemptState.WAITING)
        halt = pod.state == PodState.DRAINING and not self._halted and not self._last_checkpoint.is_copying
        due = [each for each in waiting if each.step not in self._staged and not each.recalled]
        due = list(filter(self._inputs.may_stage, filter(self._catching_up.may_stage, due)))
        due = list(filter(self._checkpoints.may_stage, due))[: _SIGNED_AT_ONCE if self._run.run_bucket else None]
        return Orders(
            stage={each.step: jobs.staged_form(each, self._checkpoints.addresses(each)) for each in due},
            take_back=tuple(each.step for each in waiting if each.recalled and each.step not in self._recalled),
            stop=() if is_paused else self._catching_up.steps_to_stop(),
            forget=tuple(sorted(self._on_pod - pod.attempts.keys() - self._forgotten)),
            timers=self._timers() if self._timers_are_due(halting=halt) else None,
            halt=halt,
        )

    def _may_send_timers(self) -> bool:
        run, pod = self._run, self._pod
        if pod.lease.kept_until is not None:
            return False
        # While this disk can't take results the lease is left to run out, so that the pod parks with them.
        if run.disk_full:
            return False
        # Only the planner ends a pod at the end of its share. Without the planner, the watchdog must.
        if run.planning_failed_at is not None:
            return False
        return pod.account.settings.capabilities.stops_itself and self._is_fresh()

    def _timers_are_due(self, *, halting: bool) -> bool:
        write_error_may_last = self._run.write_errors and self._sent_share is not None
        if write_error_may_last or not self._may_send_timers():
            return False
        return halting or self._now() >= self._renew_at or self._pod.lease.share != self._sent_share

    def _timers(self, less: float = 0) -> Timers:
        pod, now, margin = self._pod, self._now(), self._pod.lease.margin
        draining = pod.state == PodState.DRAINING
        dollars = pod.left_for_fetching(now) if draining else pod.left_for_work(now) - less
        left = seconds_bought(dollars, pod.ledger.rate)
        # A draining pod stays up until just after the moment at which the daemon would give up on it.
        least = min(grace(margin), left - FORCE_MARGINS * margin / 2) if draining else 0
        stop_in = max(least, self_stop_in(left, margin, pod.boot_seconds))
        park = max(least, park_in(left, margin, pod.boot_seconds, pod.offer))
        return Timers(pod.pool.spec.lease, stop_in, park)
