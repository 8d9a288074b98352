"""The calls about one pod that a listing can't replace: its address, its boot log and its stop time."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio
import structlog

from fleetd.daemon.state import events, stop_times
from fleetd.daemon.state.account import Account
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.pod import LivePod
from fleetd.shared.boot_log import BootProgress
from fleetd.shared.errors import ProviderError
from fleetd.shared.states import LINKED

log = structlog.get_logger()

_STOP_TIME_CHECK_SECONDS = 5  # listings can be too far apart for the last stretch of a share
_LOG_SECONDS = (3, 30)  # between two readings of a boot log: at first, and at the most


class Poller:
    def __init__(self, account: Account, pods: Callable[[], Sequence[LivePod]], now: Callable[[], float]) -> None:
        self._account, self._pods, self._now = account, pods, now

    def jobs(self) -> list[Callable[[], Awaitable[None]]]:
        """Each kind of call is a task of its own, and is made for one pod at a time."""
        jobs: list[Callable[[], Awaitable[None]]] = [
            partial(self._poll, _address_due_at, _ask_for_address),
            partial(self._poll, _log_due_at, _read_boot_log),
        ]
        if self._account.provider.stop_time_lag is not None:
            jobs.append(partial(self._poll, stop_times.due_at, send_stop_time, _STOP_TIME_CHECK_SECONDS))
        return jobs

    async def _poll(
        self,
        due_at: Callable[[LivePod, float], float],
        ask: Callable[[LivePod], Awaitable[object]],
        check_every: float | None = None,
    ) -> None:
        """The pod that has been due the longest goes first."""
        while True:
            now = self._now()
            due = {pod: due_at(pod, now) for pod in self._pods() if pod.controlled and not pod.vanished}
            pod = min(due, key=due.__getitem__, default=None)
            if pod and due[pod] <= now:
                await ask(pod)
            else:
                with anyio.move_on_after(check_every):
                    await self._account.next_listing()


def _address_due_at(pod: LivePod, now: float) -> float:
    """A pod with a working link is never asked about."""
    if pod.link or pod.state not in LINKED or not (pod.listed and pod.listed.ask_for_address):
        return math.inf
    return pod.address_lookup.due_at


async def _ask_for_address(pod: LivePod) -> None:
    assert pod.listed
    address = None
    with suppress(ProviderError):
        address = await pod.account.provider.address(pod.listed)
    apply(events.AddressLookedUp(pod, address))


def _log_due_at(pod: LivePod, now: float) -> float:
    if not (pod.booting and pod.listed and pod.listed.ask_for_log):
        return math.inf
    if pod.awaits_boot_log:
        return -math.inf
    least, most = _LOG_SECONDS
    pause = max(least, min(most, (now - pod.row.created_at) / 4))
    return max(pod.booting.log_read_at, pod.row.created_at) + pause


async def _read_boot_log(pod: LivePod) -> None:
    assert pod.listed
    progress = BootProgress()
    with suppress(ProviderError):
        progress = await pod.account.provider.boot_progress(pod.listed.id)
    apply(events.BootLogRead(pod, progress))
    # Logs matter least, so they give way when the rate limit is near.
    await anyio.sleep(pod.account.provider.call_interval)


async def send_stop_time(pod: LivePod, less: float = 0) -> bool:
    """For the pod's share, or for one that is `less` dollars smaller. False if the call fails."""
    now = pod.run.runtime.now()
    if (seconds := stop_times.wanted_in(pod, now, less)) is None or not pod.row.provider_id:
        return True
    try:
        await pod.account.provider.set_stop_time(pod.row.provider_id, now + seconds)
    except ProviderError as error:
        log.info("stop time not set", pod=pod.name, why=str(error))
        apply(events.StopTimeNotSet(pod, error))
        return False
    apply(events.StopTimeSet(pod, now + seconds))
    return True
