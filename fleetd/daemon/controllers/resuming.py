"""Starting a parked pod, so that its results can be fetched."""

from contextlib import suppress

from fleetd.billing.escrow import may_restart
from fleetd.daemon.controllers.poller import send_stop_time
from fleetd.daemon.state import events
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.snapshot import pod_view
from fleetd.shared.errors import ProviderError
from fleetd.shared.tasks import Backoff

_BILL_TRIES = 3
_BILL_AGAIN_SECONDS = 600  # a provider's bill lags, so a later one may say more
_CHECK_AGAIN_SECONDS = 2


async def check_bill(pod: LivePod) -> None:
    """Correct a guessed cost from the provider's bill."""
    for _ in range(_BILL_TRIES):
        if not (pod.ledger.guess and pod.row.provider_id):
            return
        with suppress(ProviderError):
            asked_at = pod.run.runtime.now()
            billed = await pod.account.provider.billed(pod.row.provider_id, pod.row.created_at)
            if billed is not None:
                apply(events.BillRead(pod, billed, asked_at))
            return


class Resumer:
    def __init__(self, pod: LivePod) -> None:
        self._pod, self._run, self._now = pod, pod.run, pod.run.runtime.now
        self._pauses = Backoff(2, 120)
        self._checked_guess: float | None = None  # the start of the guess that the bill was last asked about
        self._checked_at = 0.0

    async def step(self) -> float:
        """Try to start the pod, if a try is due. Returns the seconds to wait before the next step."""
        pod, lease, guess = self._pod, self._run.spec.lease, self._pod.ledger.guess
        if guess and (guess.start != self._checked_guess or self._now() - self._checked_at > _BILL_AGAIN_SECONDS):
            self._checked_guess, self._checked_at = guess.start, self._now()
            await check_bill(pod)
            return 0
        if not self._listing_is_current():
            return _CHECK_AGAIN_SECONDS
        if reason := self._reason_to_wait():
            apply(events.StartPostponed(pod, reason))
            return _CHECK_AGAIN_SECONDS
        # Its old stop time has most likely passed, and would stop it again.
        await send_stop_time(pod)
        if pod.parked and not pod.vanished and self._listing_is_current():
            await self._start()
        if not (parked := pod.parked) or pod.vanished:
            return 0
        pause = self._pauses.next()
        if parked.refused_for < lease:
            pause = min(pause, max(_CHECK_AGAIN_SECONDS, lease - parked.refused_for))
        return max(pause, parked.starting_until - self._now())

    def _listing_is_current(self) -> bool:
        """After a sleep, a listing must first show whether the last start is over, or the whole sleep is charged."""
        account = self._pod.account
        return account.healthy and self._run.awake_all_along(account.asked_at)

    def _reason_to_wait(self) -> str | None:
        pod, now = self._pod, self._now()
        if self._run.disk_full:
            return "it waits for room for its results"
        # A pod that won't start is not worth waiting for.
        others = [
            each for each in self._run.pods.values() if not (each is pod or (each.parked and each.parked.is_held_up))
        ]
        if not may_restart(pod_view(pod, now), [pod_view(each, now) for each in others]):
            return "it waits for budget that other pods hold"
        return None

    async def _start(self) -> None:
        pod, requested_at = self._pod, self._now()
        assert pod.row.provider_id
        apply(events.StartRequested(pod, requested_at))
        try:
            await pod.account.provider.resume(pod.row.provider_id)
        except ProviderError as error:
            apply(events.StartAnswered(pod, requested_at, error))
        else:
            apply(events.StartAnswered(pod, requested_at, None))
