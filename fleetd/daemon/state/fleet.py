"""All the live runs of one home, and the changes that make a run live."""

from collections.abc import Mapping
from contextlib import suppress

import anyio

from fleetd.daemon.runtime import Runtime
from fleetd.daemon.state import cell_edits, events, intake, load, scores, unrecorded
from fleetd.daemon.state.account import Account
from fleetd.daemon.state.apply import Reloading, apply
from fleetd.daemon.state.credentials import CredentialStore
from fleetd.daemon.state.next_bundle import take_staged_bundle
from fleetd.daemon.state.paging import paced
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.transitions.keeping import set_up_again
from fleetd.daemon.state.transitions.pods import recount_gone
from fleetd.planner.queue import Queue
from fleetd.results.locked_folder import LockedFolder
from fleetd.shared.handover import Handover
from fleetd.shared.offers import Listed
from fleetd.shared.spec import Credentials, Result, Submission
from fleetd.shared.states import RunState
from fleetd.store.database import Store
from fleetd.store.pages import CellPage
from fleetd.store.pods import LeasedPod
from fleetd.store.tables import Notice, Run

_ERROR_SHOWN_SECONDS = 45  # longer than any pause before a retry, so an error that goes on is always shown
_REQUEUED_AT_ONCE = 2500


class Fleet:
    """A passive fleet serves one command while no daemon runs. It acts only on the pods that it is told to."""

    def __init__(self, runtime: Runtime, store: Store, *, passive: bool) -> None:
        self.runtime, self.store, self.passive = runtime, store, passive
        self.credential_store = CredentialStore(runtime.home)
        self.runs: dict[str, LiveRun] = {}
        self._errors: dict[str, tuple[float, str]] = {}  # the latest of each run, with its time

    def note_error(self, run_id: str, text: str) -> None:
        self._errors[run_id] = self.runtime.now(), text

    def error_of(self, run_id: str) -> str | None:
        """A recent unexpected error in one of the run's tasks."""
        at, text = self._errors.get(run_id, (0, None))
        return text if self.runtime.now() - at < _ERROR_SHOWN_SECONDS else None

    def drop_arrivals(self) -> None:
        """Delete the runs that were not taken in whole."""
        with self.store.transaction():
            run_ids = self.store.drop_arrivals()
        for run_id in run_ids:
            self.credential_store.drop(run_id)
            self.runtime.home.bundle(run_id).unlink(missing_ok=True)

    async def record_offline_reaps(self) -> None:
        """Before any run is loaded: take in what `reap` did while the database could not be written."""
        home = self.runtime.home
        for run_id, mark in unrecorded.marks(home).items():
            if (row := self.store.run(run_id)) and row.state == RunState.RUNNING:
                if mark == unrecorded.Mark.CANCELLED:
                    self.set_ending(row, RunState.CANCELLED, None)
                credentials = self.credential_store.load(run_id) or Credentials()
                await unrecorded.take_saved_results(self.runtime, self.store, row, credentials.hidden)
            if self.store.is_durable:
                unrecorded.clear_mark(home, run_id, mark)

    async def take_in(self, submission: Submission) -> tuple[Run, Queue]:
        """Store a grid. Nobody sees its run until `admit`."""
        while self.store.run(run_id := self.runtime.serial()):
            pass
        row = Run(
            id=run_id,
            number=self.store.next_run_number(),
            name=submission.spec.name,
            results=submission.spec.results,
            digest=submission.digest,
            spec=submission.spec.model_dump(mode="json"),
            state=RunState.ARRIVING,
            history=[past.model_dump() for past in submission.history],
            created_at=self.runtime.now(),
        )
        with self.store.transaction():
            self.store.add(row)
        return row, await intake.take_in(self.runtime, self.store, run_id, submission)

    def admit(self, row: Run) -> None:
        with self.store.transaction():
            row.state = RunState.RUNNING

    async def reopen(
        self, row: Run, budget: float | None, kept: Mapping[str, Result], resumed: tuple[LeasedPod, Handover] | None
    ) -> None:
        """Start another round of an ended run, with the cells that are neither done nor `kept`, and with its kept pod.

        The run stays ended until the last page is committed, so after a crash the command can simply be repeated.
        """
        pages = self.store.cell_pages(row.id, ("key", "id"), size=_REQUEUED_AT_ONCE, shards=True)
        first = next(pages)
        async for page in paced(pages):
            with self.store.transaction():
                self._requeue(row, page, kept)
        with self.store.transaction():
            self._requeue(row, first, kept)
            row.rounds = [*row.rounds, [row.created_at, row.ended_at]]
            row.state, row.ending, row.reason, row.ended_at = RunState.RUNNING, None, None, None
            row.round, row.pools, row.created_at = row.round + 1, {}, self.runtime.now()
            row.spec = row.spec | {"budget": budget or row.spec["budget"]}
            if resumed:
                resumed[0].lease.round = row.round
                set_up_again(*resumed)

    def _requeue(self, row: Run, page: CellPage, kept: Mapping[str, Result]) -> None:
        self.store.requeue(row.id, page["key"])
        cells = zip(page["key"], page["id"], strict=True)
        self.store.take_as_done({key: kept[cell_id] for key, cell_id in cells if cell_id in kept})

    def set_ending(self, row: Run, state: RunState, reason: str | None) -> None:
        """For a run that is not loaded."""
        if row.ending is None:
            with self.store.transaction():
                row.ending, row.reason = state, reason

    async def load(
        self,
        row: Run,
        folder: LockedFolder,
        credentials: Credentials,
        accounts: dict[str, Account],
        queue: Queue | None = None,
    ) -> LiveRun:
        if queue is None:
            await cell_edits.write_all(self.store, row)
            keys, queue = await intake.load_queue(self.runtime, self.store, row)
        else:
            keys = (await intake.read_columns(self.store, row.id, ["key"]))["key"]
        run = LiveRun(self.runtime, self.store, row, folder, credentials, accounts, keys, queue)
        run.may_verify = not self.passive
        take_staged_bundle(self.runtime.home, row.id, run.revision.version)
        for stored in self.store.pods(row.id):
            load.load_pod(run, stored, controlled=not self.passive)
            await anyio.sleep(0)
        load.take_held_cells(run)
        if not run.is_keeping:
            with suppress(Reloading):
                async for unscored in paced(scores.keys_to_score(run, with_failed=not self.passive)):
                    apply(events.ScoresWanted(run, unscored))
        if run.fatal_error:
            raise run.fatal_error  # so that the user is shown the cause
        self.runs[row.id] = run
        return run

    def remove(self, run: LiveRun) -> None:
        del self.runs[run.id]
        self._errors.pop(run.id, None)

    def change_credentials(self, run: LiveRun, credentials: Credentials, accounts: Mapping[str, Account]) -> None:
        self.credential_store.save(run.id, credentials)
        apply(events.CredentialsChanged(run, credentials, accounts))

    def charge_late_pod(self, pod: LeasedPod, listed: Listed) -> None:
        """A pod that was thought gone has billed until now, and is terminated without its run's help.

        Its row is left as it is, so that a watch for it goes on if the terminate fails.
        """
        with self.store.transaction():
            ledger = pod.ledger.reopen(listed.rate or pod.row.rate, pod.row.created_at)
            pod.ledger = ledger.close(self.runtime.now())
            self.store.save_ledger(pod)
        if run := self.runs.get(pod.lease.run_id):
            for gone in run.gone:
                if gone.name == pod.name:
                    gone.ledger = pod.ledger
            recount_gone(run, self.runtime.now())

    def mark_sent(self, notice: Notice) -> None:
        with self.store.transaction():
            notice.sent = True
