"""One task for each pod, from its create call until it is seen gone."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio
import structlog

from fleetd.daemon.controllers.connection import ConnectionController
from fleetd.daemon.controllers.containment import report_error
from fleetd.daemon.controllers.live_check import LiveCheck
from fleetd.daemon.controllers.resuming import Resumer, check_bill
from fleetd.daemon.state import events
from fleetd.daemon.state.apply import Reloading, apply
from fleetd.daemon.state.fleet import Fleet
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.transfer.recover import adopt_stored_results, recover_from_bucket
from fleetd.shared.errors import CommandFailed, LinkDown, ProviderError, StillPulling, StopTimeRefused, Unclear
from fleetd.shared.offers import Address, Listed, Order
from fleetd.shared.states import LINKED, Fault, PodState
from fleetd.shared.tasks import Backoff
from fleetd.shared.text import mask, tail
from fleetd.store.connection import StoreError

log = structlog.get_logger()

LATE_POD_SECONDS = 3600  # how long an account is watched after an unclear create
_TERMINATE_AGAIN_SECONDS = 10.0
_LASTING_LINK_SECONDS = 2  # after a link that lasted this long, the next is dialled at once


class PodController:
    def __init__(self, fleet: Fleet, pod: LivePod) -> None:
        self._fleet, self._pod, self._run, self._runtime = fleet, pod, pod.run, fleet.runtime
        self._resumer = Resumer(pod)
        self._between_dials = Backoff(0.25, 4)
        self._between_terminates = Backoff(0.5, 30)
        self._asked_for_boot_log = False

    async def control(self) -> None:
        """Safe to call again after an error."""
        pod = self._pod
        if pod.order:
            await self._create(pod.order)
        if pod.state == PodState.GONE:
            return
        await adopt_stored_results(pod)
        while not pod.vanished:
            if pod.is_in_live_check and pod.listed:
                await LiveCheck(pod).perform()
            elif pod.state in LINKED and pod.address:
                await self._connect(pod.address)
            elif pod.parked and pod.listed and pod.attempts:
                await self._pause(await self._resumer.step())
            elif pod.terminating and pod.row.provider_id:
                await self._terminate(pod.row.provider_id)
            else:
                await pod.wakeup.wait()
        # A pod that another run has adopted is closed already.
        if not pod.lease.ended_at:
            await self._close()

    async def _pause(self, seconds: float) -> None:
        """Wait, unless the pod is interrupted. Its wake-up is ignored, because most are no reason to try again."""
        with self._pod.interruptible():
            await anyio.sleep(seconds)

    async def _create(self, order: Order) -> None:
        pod = self._pod
        try:
            listed = await self._rent(order)
        except Unclear as error:
            self._note_unclear_create(error)
        except ProviderError as error:
            apply(events.CreateFailed(pod, error))
        except (StoreError, Reloading):
            raise
        except Exception as error:
            # The call may have been sent, so it must not be repeated.
            self._note_unclear_create(Unclear(report_error(self._fleet, "renting a pod", error, [self._run.id])))
        else:
            if self._run.awake_all_along(pod.row.created_at):
                apply(events.Created(pod, listed))
            else:
                # The reply may be hours old, and the pod long gone.
                self._note_unclear_create(Unclear("this machine slept during the call"))

    def _note_unclear_create(self, error: Unclear) -> None:
        self._pod.account.watch(self._runtime.now() + LATE_POD_SECONDS)
        apply(events.CreateUnclear(self._pod, error))

    async def _rent(self, order: Order) -> Listed:
        pod, provider = self._pod, self._pod.account.provider
        if provider.slow_to_rent:
            with pod.interruptible():
                return await provider.rent(order)
            raise Unclear("its create call was cut short")
        try:
            return await provider.rent(order)
        except StopTimeRefused as error:
            log.warning("stop time refused", pod=pod.name, why=str(error))
            apply(events.StopTimeNotSet(pod, error))
            return await provider.rent(replace(order, stop_at=None))

    async def _connect(self, address: Address) -> None:
        pod, began, problem = self._pod, self._runtime.now(), None
        try:
            with pod.interruptible():
                async with self._runtime.dial(pod.account.provider.login_address(address, pod.pool.spec.needs)) as link:
                    await ConnectionController(pod, link).serve()
            apply(events.Disconnected(pod))
            return
        except StillPulling as progress:
            apply(events.StillPulling(pod, str(progress)))
        except LinkDown as error:
            apply(events.NoteChanged(pod, f"no SSH: {error}"))
        except CommandFailed as error:
            problem = events.ErrorOnPod(pod, str(error), in_fleetd=False)
        except (StoreError, Reloading):
            raise
        except Exception as error:
            line = report_error(self._fleet, f"working with {pod.name}", error, [self._run.id])
            problem = events.ErrorOnPod(pod, line, in_fleetd=True)
        if pod.link:
            why = mask(problem.text, self._run.credentials.hidden) if problem else pod.note
            log.info("link lost", pod=pod.name, why=why)
            if had_lasted := self._runtime.now() - began > _LASTING_LINK_SECONDS:
                self._between_dials.reset()
            apply(events.LinkLost(pod, had_lasted))
        if problem:
            apply(problem)
        if pod.state in LINKED and not pod.vanished:
            await self._pause(self._between_dials.next() + (1 if problem else 0))

    async def _terminate(self, pod_id: str) -> None:
        pod = self._pod
        if pod.row.fault == Fault.BOOT and not self._asked_for_boot_log:
            self._asked_for_boot_log = True
            await self._save_boot_log(pod_id)
        asked_at = self._runtime.now()
        try:
            was_known = await pod.account.provider.release(pod_id)
        except ProviderError as error:
            apply(events.TerminateAnswered(pod, error, asked_at))
            pause = self._between_terminates.next()
        else:
            apply(events.TerminateAnswered(pod, was_known, asked_at))
            pause = _TERMINATE_AGAIN_SECONDS
        if not pod.vanished:
            await self._pause(pause)

    async def _save_boot_log(self, pod_id: str) -> None:
        run, pod = self._run, self._pod
        with suppress(ProviderError):
            if text := mask(await pod.account.provider.boot_log(pod_id), run.credentials.hidden):
                await self._runtime.offload(partial(run.folder.add_to_pod_log, pod.name, f"--- boot\n{text}\n"))
                apply(events.BootLogSaved(pod, tail(text)))

    async def _close(self) -> None:
        pod = self._pod
        await check_bill(pod)
        apply(events.FoundGone(pod))
        await adopt_stored_results(pod)
        await recover_from_bucket(pod, pod_is_gone=True)
        await self._runtime.offload(partial(self._run.folder.clear_staging, pod.name))
        apply(events.Closed(pod))
        self._runtime.home.host_key(pod.name).unlink(missing_ok=True)
