"""Starts and ends the runs and accounts of one home, and the tasks that serve them."""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import structlog
from anyio.abc import TaskGroup

from fleetd.daemon.controllers import adoption
from fleetd.daemon.controllers.account import AccountController
from fleetd.daemon.controllers.containment import contained, report_error
from fleetd.daemon.controllers.pod import LATE_POD_SECONDS
from fleetd.daemon.controllers.provider_calls import Counts, guarded
from fleetd.daemon.controllers.run import RunController
from fleetd.daemon.runtime import Runtime
from fleetd.daemon.state import events, scores, unrecorded, update
from fleetd.daemon.state.account import Account
from fleetd.daemon.state.apply import Reloading, apply
from fleetd.daemon.state.credentials import agent_is_running
from fleetd.daemon.state.fleet import Fleet
from fleetd.daemon.state.load import CREATE_SECONDS
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.planner.queue import Queue
from fleetd.providers.base import Provider
from fleetd.results.locked_folder import LockedFolder
from fleetd.shared.errors import DiskFull, UserError
from fleetd.shared.files import fsync
from fleetd.shared.revision import Change
from fleetd.shared.spec import Credentials, ProviderSettings, Result, RunSpec, Submission
from fleetd.shared.states import CellState, RunState
from fleetd.shared.tasks import task_group
from fleetd.store.database import Store
from fleetd.store.tables import Run

log = structlog.get_logger()

# How long an account is still listed after its last use.
_LINGER_SECONDS = 600
_FREE_LINGER_SECONDS = 5
_WATCH_POLL_SECONDS = 60


class Manager:
    """A passive manager serves one command while no daemon runs. It touches only the pods that it is told to."""

    def __init__(self, fleet: Fleet, tasks: TaskGroup, *, database_unreadable: bool) -> None:
        self.fleet, self.runs, self.runtime, self.store = fleet, fleet.runs, fleet.runtime, fleet.store
        self.passive, self.credential_store = fleet.passive, fleet.credential_store
        self.database_unreadable = database_unreadable  # there is a database, and it could not be used just now
        self.accounts: dict[tuple[ProviderSettings, str | None], Account] = {}
        self.counts: dict[str, Counts] = defaultdict(Counts)  # by provider
        self._tasks = tasks
        self._submitting = anyio.Lock(fast_acquire=True)
        self._unloading: dict[str, anyio.Event] = {}  # by run

    @classmethod
    @asynccontextmanager
    async def open(
        cls, runtime: Runtime, store: Store, *, passive: bool = False, database_unreadable: bool = False
    ) -> AsyncIterator["Manager"]:
        async with task_group() as tasks:
            manager = cls(Fleet(runtime, store, passive=passive), tasks, database_unreadable=database_unreadable)
            try:
                await manager._recover()
                yield manager
            finally:
                tasks.cancel_scope.cancel()

    async def _recover(self) -> None:
        await self.fleet.record_offline_reaps()
        with_pods = [*self.store.live_runs(), *self.store.keeping_runs()]
        if not self.passive:
            self.fleet.drop_arrivals()
            # Keys with no run at all are left alone. They may be all that remains of a deleted database.
            for run_id in self.credential_store.run_ids():
                if (row := self.store.run(run_id)) and row.id not in [each.id for each in with_pods]:
                    self._start_forgetting_credentials(row)
        for row in with_pods:
            await self._launch(row, LockedFolder(Path(row.results)))

    # Runs.

    async def _launch(self, row: Run, folder: LockedFolder, queue: Queue | None = None) -> None:
        """Returns once the run is loaded, or has failed to load and is being retried."""
        tried = anyio.Event()
        self._tasks.start_soon(self._keep_run, row, folder, queue, tried)
        await tried.wait()

    async def _keep_run(self, row: Run, folder: LockedFolder, queue: Queue | None, tried: anyio.Event) -> None:
        async def load_and_control() -> LiveRun:
            nonlocal queue
            try:
                run = await self._load(row, folder, queue)
            finally:
                queue = None
                tried.set()
            with run.scope, suppress(Reloading):
                await RunController(self.fleet, run).control()
            if run.fatal_error:
                raise run.fatal_error
            return run

        try:
            run = await contained(self.fleet, "updating the run", load_and_control, lambda: [row.id])
        finally:
            folder.unlock()
        self.fleet.remove(run)
        if unloaded := self._unloading.pop(run.id, None):
            unloaded.set()
            return
        log.info("run ended", run=run.id, state=row.state, spend=run.spend)
        for account in run.accounts.values():
            account.watch(self._linger_until(account.settings))
        if not self.store.is_durable:
            return  # the run is still live in the stored database, and will need its keys and files
        self._start_forgetting_credentials(row)
        if row.state == RunState.DONE:
            self.runtime.home.bundle(run.id).unlink(missing_ok=True)

    async def _load(self, row: Run, folder: LockedFolder, queue: Queue | None) -> LiveRun:
        if (credentials := self.credential_store.load(row.id)) is None:
            credentials = Credentials()
            self.fleet.set_ending(row, RunState.FAILED, "its credentials file was lost; submit the grid again")
        spec = RunSpec.model_validate(row.spec)
        run = await self.fleet.load(row, folder, credentials, self._accounts_for(spec, credentials), queue)
        # Loading takes time, in which an account that had no run yet may have been closed.
        with suppress(Reloading):
            apply(events.CredentialsChanged(run, credentials, self._accounts_for(spec, credentials)))
        return run

    async def _unload(self, run: LiveRun) -> None:
        """End the tasks of a run that is about to be launched again."""
        self._unloading[run.id] = unloaded = anyio.Event()
        run.scope.cancel()
        await unloaded.wait()

    async def _lock_folder(self, results: str) -> LockedFolder:
        folder = LockedFolder(Path(results))
        try:
            await self.runtime.offload(folder.create)
        except DiskFull as error:
            raise UserError(str(error)) from error
        return folder

    def worth_watching(self) -> Run | None:
        """The latest live run, or else the latest."""
        return next(iter(self.store.live_runs()[-1:] or self.store.runs(1)), None)

    def other_rates(self, run_id: str) -> list[float]:
        """Of each pod that bills, and is not this run's."""
        others = (pod for run in self.runs.values() if run.id != run_id for pod in run.pods.values())
        rates = {pod.name: pod.ledger.rate for pod in others}
        rates |= {pod.name: pod.rate for account in self.accounts.values() for pod in account.orphans}
        return [rate for rate in rates.values() if rate]

    # Accounts and their keys.

    def account(self, settings: ProviderSettings, key: str | None, opened: Provider | None = None) -> Account:
        """A new account takes over the `opened` client, if there is one."""
        if (settings, key) not in self.accounts:
            report = partial(self._report_provider_bug, settings, key)
            provider = guarded(opened or self.runtime.provider(settings, key), self.counts[settings.name], report)
            self.accounts[settings, key] = Account(settings, key, provider)
            self._tasks.start_soon(self._keep_account, self.accounts[settings, key])
        self.accounts[settings, key].keep_listed(self._linger_until(settings))
        return self.accounts[settings, key]

    def _report_provider_bug(self, settings: ProviderSettings, key: str | None, error: Exception) -> str:
        account = self.accounts.get((settings, key))
        run_ids = [run.id for run in self.runs.values() if account in run.accounts.values()]
        return report_error(self.fleet, f"calling {settings.name}", error, run_ids)

    def _accounts_for(self, spec: RunSpec, credentials: Credentials) -> dict[str, Account]:
        if credentials.only_scores:
            # Nothing lists these accounts, and the run does not wait for that.
            return {
                each.name: Account(each, None, self.runtime.provider(each, None), asked_at=math.inf)
                for each in spec.providers
            }
        return {
            each.name: self.account(each.with_ssh_agent(credentials.ssh_agent), credentials.key_for(each.name))
            for each in spec.providers
        }

    def _linger_until(self, settings: ProviderSettings) -> float:
        return self.runtime.now() + (_LINGER_SECONDS if settings.paid else _FREE_LINGER_SECONDS)

    async def _keep_account(self, account: Account) -> None:
        try:
            await AccountController(self.fleet, account).keep_listing()
        finally:
            del self.accounts[account.settings, account.key]
            with anyio.move_on_after(1, shield=True):
                await account.provider.close()

    def late_pod_watches(self) -> dict[str, float]:
        """Until when a pod of an unclear create may still turn up, by run."""
        window = CREATE_SECONDS + LATE_POD_SECONDS
        pods = self.store.never_listed_pods(since=self.runtime.now() - window)
        return {pod.lease.run_id: pod.row.created_at + window for pod in pods if pod.row.rate}

    def _start_forgetting_credentials(self, row: Run) -> None:
        """The run has ended. Only a watch for a late pod keeps its providers' keys for a while."""
        until, credentials = self.late_pod_watches().get(row.id), self.credential_store.load(row.id)
        if not (until and credentials):
            self.credential_store.drop(row.id)
            return
        keys = Credentials(key=credentials.key, provider=credentials.provider, others=credentials.others)
        with suppress(OSError):
            self.credential_store.save(row.id, keys)

        async def watch() -> None:
            for account in self._accounts_for(RunSpec.model_validate(row.spec), keys).values():
                account.watch(until)
            while self.runtime.now() < until:
                await anyio.sleep(_WATCH_POLL_SECONDS)
            if row.state != RunState.RUNNING and row.id not in self.late_pod_watches():
                self.credential_store.drop(row.id)

        self._tasks.start_soon(contained, self.fleet, "watching for a late pod", watch, list)

    def replace_ended_agent(self, run: LiveRun, agent: str | None) -> None:
        """A run keeps its SSH agent until that agent ends, as a forwarded agent does at logout."""
        if agent and not run.fatal_error and not agent_is_running(run.credentials.ssh_agent):
            credentials = run.credentials.model_copy(update={"ssh_agent": agent})
            self.fleet.change_credentials(run, credentials, self._accounts_for(run.spec, credentials))

    # The user's commands.

    def attach(self, results: str, digest: str, credentials: Credentials) -> Run | None:
        """A results folder has one live run: the same grid attaches to it, and a changed one is refused."""
        if not (row := next((row for row in self.store.live_runs() if row.results == results), None)):
            return None
        if row.digest != digest:
            raise UserError(
                f"run {row.id} is still writing to {results}, with other cells, files or --provider. "
                f"Add --update to change the run while it goes on. Or wait for it (`fleetd wait {row.id}`), "
                f"or cancel it (`fleetd cancel {row.id}`), and submit again."
            )
        if (run := self.runs.get(row.id)) and not run.fatal_error:
            self.replace_ended_agent(run, credentials.ssh_agent)
            # The keys may be new ones, in place of some that have expired. A listing with them finds that out.
            for account in self._accounts_for(run.spec, credentials).values():
                account.wakeup.set()
            if run.run_bucket and credentials.bucket and credentials.bucket != run.credentials.bucket:
                self.fleet.change_credentials(
                    run, run.credentials.model_copy(update={"bucket": credentials.bucket}), {}
                )
        return row

    async def submit(self, submission: Submission) -> tuple[Run, bool]:
        """The run, and whether it was there already. Safe to repeat."""
        async with self._submitting:
            if row := self._submitted(submission):
                return row, True
            return await self._start(submission), False

    async def update(self, run_id: str, submission: Submission, change: Change) -> bool:
        async with self._submitting:
            run = self.runs.get(run_id)
            return run is not None and await update.update_run(self.fleet, run, submission, change)

    async def wait_for_submissions(self) -> None:
        """Returns once no grid is on its way in."""
        async with self._submitting:
            pass

    def _submitted(self, submission: Submission) -> Run | None:
        spec = submission.spec
        if live := self.attach(spec.results, submission.digest, submission.credentials):
            return live
        last = next((row for row in self.store.runs() if row.results == spec.results), None)
        if last and last.digest == submission.digest and (last.ended_at or 0) > submission.planned_at:
            # It ended after the plan was made, so the plan would pay again for its cells.
            return last
        return None

    async def _start(self, submission: Submission) -> Run:
        folder = await self._lock_folder(submission.spec.results)
        with _unlocked_on_error(folder):
            try:
                row, queue = await self.fleet.take_in(submission)
                self._save_files(row.id, submission)
            except Exception:
                self.fleet.drop_arrivals()
                raise
            adopted = await adoption.adopt(self.fleet, row, submission)
            if not adopted:
                self.fleet.admit(row)
        log.info("run submitted", run=row.id, cells=len(submission.cells))
        await self._launch(row, folder, queue)
        adoption.carry_over(self.fleet, row.id, adopted)
        return row

    def _save_files(self, run_id: str, submission: Submission) -> None:
        bundle = self.runtime.home.bundle(run_id)
        try:
            self.credential_store.save(run_id, submission.credentials)
            bundle.hardlink_to(submission.bundle)
            fsync(bundle)
            fsync(bundle.parent)
        except OSError as error:
            raise UserError(f"can't write to {self.runtime.home.path}: {error.strerror}") from error

    def cancel(self, run_id: str) -> None:
        if run := self.runs.get(run_id):
            apply(events.CancelRequested(run))
        elif (row := self.store.run(run_id)) and row.state == RunState.RUNNING:
            self.fleet.set_ending(row, RunState.CANCELLED, None)

    def cancel_marked_runs(self) -> None:
        """A `reap` that could not reach the database may have cancelled a run after this manager loaded it."""
        for run_id, mark in unrecorded.marks(self.runtime.home).items():
            if mark == unrecorded.Mark.CANCELLED:
                self.cancel(run_id)
            unrecorded.clear_mark(self.runtime.home, run_id, mark)

    async def retry(self, row: Run, credentials: Credentials, budget: float | None, kept: Mapping[str, Result]) -> int:
        """Queue again what is neither done nor `kept`, and say how many. The budget covers all of a run's rounds."""
        async with self._submitting:
            if row.state == RunState.RUNNING:
                return self._retry_live(row, credentials, budget)
            if later := self.store.later_runs(row):
                raise UserError(
                    f"run {later[0]} has used {row.results} since. "
                    "Submit the grid again, which runs only the cells that have no result."
                )
            if not self.runtime.home.bundle(row.id).exists():
                raise UserError(f"the files of run {row.id} are no longer kept. Submit the grid again.")
            folder = await self._lock_folder(row.results)
            with _unlocked_on_error(folder):
                resumed = await self._reopen(row, credentials, budget, kept)
            queued = self.store.count_cells(row.id)[CellState.QUEUED] + sum(self.store.count_unscored(row.id).values())
            await self._launch(row, folder)
            adoption.carry_over(self.fleet, row.id, resumed)
            return queued

    async def _reopen(
        self, row: Run, credentials: Credentials, budget: float | None, kept: Mapping[str, Result]
    ) -> LivePod | None:
        """Returns the run's kept pod, if the next round can use it."""
        resumed = None
        if keeping := self.runs.get(row.id):
            if credentials.only_scores:
                # The pod stays kept, and needs its key.
                credentials = keeping.credentials.model_copy(update={"environ": credentials.environ})
            elif any(adoption.why_out_of_reach(pod, keeping.spec, credentials) for pod in keeping.pods.values()):
                raise UserError(f"run {row.id} has a pod that was rented with another key. End it with `fleetd reap`.")
            else:
                resumed = await adoption.ready_own_pod(keeping, credentials, budget)
        # The pod may have gone meanwhile.
        if keeping := self.runs.get(row.id):
            if keeping.fatal_error:
                raise UserError(f"run {row.id} can't be changed just now; `fleetd status {row.id}` says why.")
            await self._unload(keeping)
        resumed = resumed if resumed and resumed[0].kept else None
        try:
            self.credential_store.save(row.id, credentials)
            await self.fleet.reopen(row, budget, kept, resumed)
        except Exception:
            if keeping:
                await self._launch(row, LockedFolder(Path(row.results)))
            raise
        return resumed and resumed[0]

    def _retry_live(self, row: Run, credentials: Credentials, budget: float | None) -> int:
        if not (run := self.runs.get(row.id)) or run.fatal_error:
            raise UserError(f"run {row.id} can't be changed just now; `fleetd status {row.id}` says why.")
        if row.ending or run.finishing:
            raise UserError(f"run {run.id} is ending. Wait for it (`fleetd wait {run.id}`), then retry.")
        if budget and budget < (run.spec.budget or 0):
            raise UserError("retry can't lower a live run's budget. Use `fleetd submit --update --budget DOLLARS`.")
        self.replace_ended_agent(run, credentials.ssh_agent)
        failed = self.store.cells(run.id, CellState.FAILED, CellState.CANCELLED)
        unscored = [
            key for keys in scores.keys_to_score(run, with_failed=True) for key in keys if key not in run.unscored
        ]
        apply(events.RetryRequested(run, budget, [cell.key for cell in failed]), events.ScoresWanted(run, unscored))
        return len({cell.sharded_cell or cell.id for cell in failed}) + len(unscored)


@contextmanager
def _unlocked_on_error(folder: LockedFolder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        folder.unlock()
        raise
