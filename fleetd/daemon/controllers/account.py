"""One task for each account: a single listing serves all of its pods."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import anyio
import structlog

from fleetd.daemon.controllers.containment import contained, report_error
from fleetd.daemon.controllers.poller import Poller
from fleetd.daemon.state import events
from fleetd.daemon.state.account import Account
from fleetd.daemon.state.apply import Reloading, apply
from fleetd.daemon.state.fleet import Fleet
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.shared.errors import BadKey, ProviderError, Unavailable
from fleetd.shared.offers import Listed, Status, home_of
from fleetd.shared.tasks import Backoff, task_group
from fleetd.store.connection import StoreError

log = structlog.get_logger()

# The pauses between listings.
_BUSY_SECONDS = 2  # while some pod is changing state
_CALM_SECONDS = 15
_LEAST_SECONDS = 0.3
_LEAST_FREE_SECONDS = 0.05  # for one's own machines
_LEAST_FAILING_SECONDS = 1.0


class AccountController:
    def __init__(self, fleet: Fleet, account: Account) -> None:
        self._fleet, self._account, self._now = fleet, account, fleet.runtime.now
        self._swept_at = -math.inf  # when strays were last terminated, or could have been

    def _runs(self) -> list[LiveRun]:
        return [run for run in self._fleet.runs.values() if self._account in run.accounts.values()]

    def _run_ids(self) -> list[str]:
        return [run.id for run in self._runs()]

    def _pods(self) -> list[LivePod]:
        runs = (run for run in self._runs() if not run.fatal_error)
        return [pod for run in runs for pod in run.pods.values() if pod.account is self._account]

    async def keep_listing(self) -> None:
        """Returns when the account is no longer needed."""
        name, poller = self._account.settings.name, Poller(self._account, self._pods, self._now)
        # A run may take the account up while its tasks are ending.
        while self._is_needed():
            async with task_group() as tasks:
                for job in poller.jobs():
                    tasks.start_soon(contained, self._fleet, f"asking {name} about a pod", job, self._run_ids)
                await contained(self._fleet, f"listing the pods on {name}", self._list_while_needed, self._run_ids)
                tasks.cancel_scope.cancel()

    def _is_needed(self) -> bool:
        account = self._account
        return bool(self._runs() or self._now() < account.listed_until or (account.orphans and account.settings.paid))

    async def _list_while_needed(self) -> None:
        account, failures = self._account, Backoff(1, 30)
        while self._is_needed():
            began = self._now()
            error = await self._try_to_list(began)
            if error and str(error) != str(account.error):
                log.warning("listing failed", provider=account.settings.name, why=str(error))
            account.end_listing(began, self._now(), error)
            for run in self._runs():
                run.wakeup.set()
            if error:
                least, pause = _LEAST_FAILING_SECONDS, failures.next()
            else:
                failures.reset()
                least = _LEAST_SECONDS if account.settings.paid else _LEAST_FREE_SECONDS
                pause = _CALM_SECONDS if all(map(self._is_calm, self._pods())) else _BUSY_SECONDS
            await anyio.sleep(least)
            await account.wakeup.wait(max(pause, account.provider.call_interval) - least)

    def _is_calm(self, pod: LivePod) -> bool:
        if pod.is_listed(Status.QUEUED):
            return self._now() - pod.row.created_at > 2 * _CALM_SECONDS
        if pod.order:
            return self._account.provider.slow_to_rent
        return bool(pod.link or (pod.parked and pod.parked.is_held_up and not pod.parked.starting_until))

    async def _try_to_list(self, began: float) -> ProviderError | None:
        try:
            await self._list(began)
        except ProviderError as error:
            return error
        except StoreError:
            raise
        except Exception as error:
            # It counts as a failed listing, so that no pod is judged by it and no command waits for ever.
            name = self._account.settings.name
            line = report_error(self._fleet, f"listing the pods on {name}", error, self._run_ids())
            return Unavailable(f"fleetd could not list the pods on {name}: {line}")
        return None

    async def _list(self, began: float) -> None:
        account, for_command = self._account, self._account.begin_listing()
        # A listing says nothing of a pod whose create call had not returned when it began.
        asked = {pod: bool(pod.terminating and pod.terminating.confirmed_at) for pod in self._pods() if not pod.order}
        listing = await account.provider.pods([pod.row.provider_id for pod in asked if pod.row.provider_id])
        ours = [listed for listed in listing if home_of(listed.name) == self._fleet.runtime.home.id]
        for run in self._runs():
            with suppress(Reloading):
                apply(events.Ticked(run))
                if began >= run.awake_since:
                    apply(*self._findings({pod: was for pod, was in asked.items() if pod.run is run}, listing, began))
        live = {name: pod for run in self._fleet.runs.values() for name, pod in run.pods.items()}
        account.note_listing(listing, [each for each in ours if each.name not in live and self._is_orphan(each)])
        for listed in ours:
            if pod := live.get(listed.name):
                self._replace_bad_key(pod)
        if self._may_terminate_strays(began, for_command=for_command):
            self._swept_at = began
            for listed in [each for each in ours if self._is_unwanted(each, live.get(each.name), began)]:
                log.warning("terminating a stray", pod=listed.name, id=listed.id)
                account.watch(self._now() + 4 * _CALM_SECONDS)
                with suppress(ProviderError):
                    await account.provider.release(listed.id)

    def _findings(self, asked: dict[LivePod, bool], listing: list[Listed], began: float) -> Iterator[events.Event]:
        by_id, by_name = {listed.id: listed for listed in listing}, defaultdict(list)
        for listed in listing:
            by_name[listed.name].append(listed)
        for pod, was_terminated in asked.items():
            if pod.vanished or pod.account is not self._account:
                continue
            if found := by_id.get(pod.row.provider_id or "") or next(iter(by_name[pod.name]), None):
                yield events.Listed(pod, found, began)
            else:
                yield events.Missing(pod, began, was_terminated)

    def _is_orphan(self, listed: Listed) -> bool:
        return self._fleet.store.pod(listed.name) is None

    def _replace_bad_key(self, pod: LivePod) -> None:
        """If the key of the pod's run has stopped working, the run takes this one, which lists the pod."""
        run, account, name = pod.run, self._account, pod.offer.provider
        if pod.account is not account and isinstance(pod.account.error, BadKey):
            with suppress(Reloading):
                self._fleet.change_credentials(run, run.credentials.with_key(name, account.key), {name: account})
                apply(events.Logged(run, "warning", f"the run now uses the new key for {account.settings.name}"))

    def _may_terminate_strays(self, began: float, *, for_command: bool) -> bool:
        """Not after a listing that a command asked for, unless the daemon has had none of its own for a minute."""
        if self._fleet.passive or not (self._runs() or began < self._account.watched_until):
            return False
        if any(began < run.awake_since for run in self._runs()):
            return False  # the listing is from before a sleep
        return not for_command or began - self._swept_at > 4 * _CALM_SECONDS

    def _is_unwanted(self, listed: Listed, live: LivePod | None, began: float) -> bool:
        """Whether this pod of our home must be terminated here, because no controller will do it."""
        if live:
            # One create call made two pods.
            return live.account is self._account and live.row.provider_id not in (None, listed.id)
        stored = self._fleet.store.leased_pod(listed.name)
        if not stored or stored.row.gone_at is None or stored.row.gone_at >= began:
            return False
        run = self._fleet.runs.get(stored.lease.run_id)
        if not (run and run in self._runs()) or run.finishing:
            self._fleet.charge_late_pod(stored, listed)
            return True
        with suppress(Reloading):
            apply(*(events.Reappeared(pod, listed) for pod in run.gone if pod.name == listed.name))
        return False
