"""Handles the command line's requests. `fleetd/protocol/` defines them."""

from dataclasses import asdict
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

import anyio

from fleetd.daemon.api.hosts import ask_hosts
from fleetd.daemon.api.orphans import find_address
from fleetd.daemon.api.reaper import Reaper
from fleetd.daemon.manager import Manager
from fleetd.daemon.state.intake import read_cells
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.unrecorded import Mark, marks, set_mark
from fleetd.daemon.state.update import cancel_cells
from fleetd.daemon.transfer.moved import find_moved
from fleetd.daemon.transfer.results_table import results_json
from fleetd.daemon.views import logs
from fleetd.daemon.views.cell import cell_details
from fleetd.daemon.views.kept import kept_pods
from fleetd.daemon.views.login import find_target
from fleetd.daemon.views.names import find_cell
from fleetd.daemon.views.report import cells_json, run_overview
from fleetd.daemon.views.status import Json, run_status
from fleetd.protocol.base import JsonText, Request
from fleetd.protocol.kept import FindKeptPods, KeptPod
from fleetd.protocol.pods import Access, ListPods, PodList, Reap
from fleetd.protocol.runs import (
    Cancel,
    FindLog,
    Follow,
    GetCell,
    GetLogin,
    GetPage,
    GetReport,
    GetResults,
    GetStatus,
    ListRuns,
    Page,
    PodLogin,
    ReadLog,
    ReportData,
    RunUpdate,
)
from fleetd.protocol.submissions import (
    AskHosts,
    Attach,
    CancelCells,
    FindLiveRun,
    LiveRunFound,
    OffersFound,
    Retried,
    Retry,
    Submit,
    Submitted,
    Update,
)
from fleetd.shared.errors import UserError
from fleetd.shared.spec import Credentials
from fleetd.shared.text import suggestion
from fleetd.store.tables import Run

_FOLLOW_SECONDS = 0.5
_POLL_SECONDS = 0.05
_RECENT_FAILURES = 5


class CommandHandler:
    def __init__(self, manager: Manager) -> None:
        self._manager, self._store = manager, manager.store

    @singledispatchmethod
    async def call(self, request: Request[Any]) -> Any:
        """Runs the method that is registered for the request's type. It returns the reply, or the reply's JsonText."""
        raise NotImplementedError(f"no handler is registered for {type(request).__name__}")

    def _find(self, word: str | None, *, to_change: bool = False) -> Run:
        if word and (exact := self._store.run(word)):
            return exact
        runs = self._store.runs()
        if not runs:
            raise UserError("there are no runs yet. Start one with `fleetd submit grid.yaml`.")
        if word is None:
            live = [run for run in self._manager.runs.values() if not run.is_keeping]
            if to_change and len(live) > 1:
                names = ", ".join(f"{run.id} ({run.row.name})" for run in live)
                raise UserError(f"several runs are live; name one: {names}")
            return runs[0]
        by_prefix = [row for row in runs if word and row.id.startswith(word)]
        if found := [row for row in runs if row.name == word] or (by_prefix if len(by_prefix) == 1 else []):
            return found[0]
        advice = suggestion(word, {row.name for row in runs}) or "; `fleetd runs` lists them"
        raise UserError(f'no run or grid is called "{word}"{advice}')

    def _runs_to_search(self, word: str | None) -> list[Run]:
        """The latest first. There is at least one."""
        row = self._find(word)
        return [row] if word else list(self._store.runs())

    def _status(self, row: Run) -> Json:
        return run_status(self._manager, row)

    def _failures(self, row: Run) -> list[str]:
        return [event.text for event in self._store.latest_events(row.id, ["failure"], _RECENT_FAILURES)]

    def _old_secrets(self, row: Run, given: Credentials) -> list[str]:
        run = self._manager.runs.get(row.id)
        held = run.credentials.secrets if run and not run.is_keeping else {}
        return [name for name, value in held.items() if given.secrets.get(name, value) != value]

    def _submitted(self, row: Run, event: int, given: Credentials, *, attached: bool) -> Submitted:
        old_secrets = self._old_secrets(row, given)
        return {"run": row.id, "attached": attached, "event": event, "spec": row.spec, "old_secrets": old_secrets}

    @call.register
    async def _attach(self, request: Attach) -> Submitted | None:
        if row := self._manager.attach(request.results, request.digest, request.credentials):
            return self._submitted(row, self._store.last_event(), request.credentials, attached=True)
        return None

    @call.register
    async def _find_kept_pods(self, request: FindKeptPods) -> list[KeptPod]:
        await self._manager.wait_for_submissions()
        return kept_pods(self._manager, request)

    @call.register
    async def _ask_hosts(self, request: AskHosts) -> OffersFound | None:
        return await ask_hosts(self._manager, request.settings.with_ssh_agent(request.ssh_agent), request.needs)

    @call.register
    async def _submit(self, request: Submit) -> Submitted:
        try:
            cells = await read_cells(Path(request.cells_file))
        except FileNotFoundError:
            raise UserError("the command that submitted this has ended") from None
        event = self._store.last_event()
        row, attached = await self._manager.submit(request.submission.model_copy(update={"cells": cells}))
        return self._submitted(row, event, request.submission.credentials, attached=attached)

    def _loaded(self, row: Run) -> LiveRun:
        if not (run := self._manager.runs.get(row.id)) or run.fatal_error:
            raise UserError(f"run {row.id} can't be changed just now; `fleetd status {row.id}` says why.")
        return run

    @call.register
    async def _find_live_run(self, request: FindLiveRun) -> LiveRunFound | None:
        await self._manager.wait_for_submissions()
        if not (row := next((row for row in self._store.live_runs() if row.results == request.results), None)):
            return None
        run = self._loaded(row)
        return {
            "run": row.id,
            "spec": row.spec,
            "digest": row.digest,
            "version": run.revision.version,
            "spend": run.spend,
            # A run that only scores has no key to rent with.
            "is_ending": row.ending is not None or run.credentials.only_scores,
        }

    @call.register
    async def _update(self, request: Update) -> Submitted | None:
        try:
            cells = await read_cells(Path(request.cells_file))
        except FileNotFoundError:
            raise UserError("the command that submitted this has ended") from None
        event, submission = self._store.last_event(), request.submission.model_copy(update={"cells": cells})
        if not await self._manager.update(request.run, submission, request.change):
            return None
        return self._submitted(self._find(request.run), event, submission.credentials, attached=False)

    @call.register
    async def _cancel_cells(self, request: CancelCells) -> dict[str, int]:
        run = self._loaded(self._find(request.run))
        return await cancel_cells(self._manager.fleet, run, request.where, dry_run=request.dry_run)

    @call.register
    async def _get_status(self, request: GetStatus) -> Json:
        if request.to_change:
            await self._manager.wait_for_submissions()
        row = self._manager.worth_watching() if request.to_watch and not request.run else None
        row = row or self._find(request.run, to_change=request.to_change)
        return self._status(row) | {
            "_failures": self._failures(row),
            "_spec": row.spec,
            "_digest": row.digest,
            "_others_keeping": [run.id for run in self._manager.runs.values() if run.kept_pod and run.id != row.id],
            "_event": self._store.last_event(),
        }

    @call.register
    async def _list_runs(self, request: ListRuns) -> list[Json]:
        store = self._store
        rows = [*store.live_runs(), *store.keeping_runs()] if request.only_live else store.runs()
        return [self._status(row) for row in rows]

    @call.register
    async def _follow(self, request: Follow) -> RunUpdate:
        with anyio.move_on_after(_FOLLOW_SECONDS):
            while (run := self._manager.runs.get(request.run)) and not run.is_keeping:
                await anyio.sleep(_POLL_SECONDS)
        row = self._find(request.run)
        status = self._status(row) | {"_failures": self._failures(row)}
        events = [] if request.after_event is None else self._store.events(row.id, request.after_event)
        return {
            "status": status,
            "events": [event.model_dump() for event in events],
            "other_rates": self._manager.other_rates(row.id),
        }

    @call.register
    async def _get_results(self, request: GetResults) -> JsonText:
        row = self._find(request.run)
        moved = await find_moved(self._manager.runtime, self._store, row)
        return JsonText(await results_json(self._store, row, moved))

    @call.register
    async def _get_page(self, request: GetPage) -> Page:
        """For a command that works without a daemon. A daemon answers this request in `main.py`."""
        return {"url": None, "trouble": None}

    @call.register
    async def _get_report(self, request: GetReport) -> ReportData:
        row = self._find(request.run)
        overview = await run_overview(self._manager, row)
        return {
            "overview": overview | {"runs": [], "other_rates": []},
            "cells": await cells_json(self._manager, row),
        }

    @call.register
    async def _get_login(self, request: GetLogin) -> PodLogin:
        runs = self._runs_to_search(request.run)
        target = await find_target(self._manager, runs, request.words, open_ended=request.open_ended)
        pod = target.pod
        await pod.account.list_since(pod.run.awake_since)
        address = pod.address if pod.link else await find_address(pod.account, pod.listed) or pod.address
        if not address:
            raise UserError(f"{pod.name} is {pod.state}, and has no SSH address now.")
        return {
            "name": pod.name,
            "kind": pod.account.settings.kind,
            "address": asdict(address),
            "cell": target.cell,
            "words_used": target.words_used,
            "warnings": target.warnings,
        }

    @call.register
    async def _get_cell(self, request: GetCell) -> Json:
        row, cell = await find_cell(self._manager, self._runs_to_search(request.run), request.words, "cell")
        return await cell_details(self._manager, row, cell)

    @call.register
    async def _find_log(self, request: FindLog) -> Json:
        return await logs.find(self._manager, request.words, self._runs_to_search(request.run))

    @call.register
    async def _read_log(self, request: ReadLog) -> Json:
        row = self._find(request.run)
        if request.pod and (stored := self._store.pod(request.pod)):
            return await logs.read_pod(self._manager, row, stored, request.cursor)
        assert request.cell is not None
        return await logs.read_cell(self._manager, row, request.cell, request.cursor)

    @call.register
    async def _cancel(self, request: Cancel) -> None:
        self._manager.cancel(request.run)

    @call.register
    async def _retry(self, request: Retry) -> Retried:
        event, row = self._store.last_event(), self._find(request.run)
        cells = await self._manager.retry(row, request.credentials, request.budget, request.kept)
        return {"event": event, "cells": cells, "old_secrets": self._old_secrets(row, request.credentials)}

    def _reaper(self, access: Access, spare_folder: Path | None = None) -> Reaper:
        manager = self._manager
        kept = [each for run, each in manager.credential_store.everything().items() if run not in manager.runs]
        given = [*access.accounts, *(account for each in kept for account in each.accounts)]
        opened = [manager.account(settings.with_ssh_agent(access.ssh_agent), key) for settings, key in given]
        return Reaper(
            manager, [*opened, *(each for each in manager.accounts.values() if each.settings.paid)], spare_folder
        )

    @call.register
    async def _list_pods(self, request: ListPods) -> PodList:
        await self._manager.wait_for_submissions()
        reaper = self._reaper(request.access)
        found, problems = await reaper.survey(peek=request.peek)
        if not (found or problems or self._manager.database_unreadable):
            # Keys whose runs went with the database are kept until their pods are gone.
            needed = {
                *(row.id for row in self._store.live_runs()),
                *self._manager.runs,
                *self._manager.late_pod_watches(),
            }
            for run_id in self._manager.credential_store.run_ids():
                if run_id not in needed:
                    self._manager.credential_store.drop(run_id)
        return {
            "pods": [reaper.describe(each) for each in found],
            "problems": problems,
            "notes": [note for account in self._manager.accounts.values() for note in account.provider.notes],
            "asked": sorted({account.settings.name for account in self._manager.accounts.values() if account.healthy}),
            "live": self._live_run_ids(),
        }

    def _live_run_ids(self) -> list[str]:
        manager = self._manager
        if self._store.is_durable or self._store.runs(1):
            return [run.id for run in manager.runs.values() if not run.is_keeping]
        # With no database, the runs that may be live are those that still have their keys and their files.
        home = manager.runtime.home
        reaped = [run_id for run_id, mark in marks(home).items() if mark == Mark.REAPED]
        return [each for each in manager.credential_store.run_ids() if each in reaped or home.bundle(each).exists()]

    def _mark_runs(self, request: Reap) -> list[str]:
        """Leaves word for the next daemon, of what the database will not have. Returns what the user should know."""
        reaped = [run.id for run in self._manager.runs.values() if run.pods.keys() & set(request.pods)]
        notes = []
        for run_id, mark in (
            dict.fromkeys(reaped, Mark.REAPED) | dict.fromkeys(request.cancel_runs, Mark.CANCELLED)
        ).items():
            try:
                set_mark(self._manager.runtime.home, run_id, mark)
            except OSError as error:
                notes.append(
                    f"Run {run_id} may rent pods again, because this could not be recorded ({error.strerror}). "
                    f"Once the home works, run `fleetd cancel {run_id}` before any other command."
                )
        return notes

    @call.register
    async def _reap(self, request: Reap) -> list[str]:
        notes = [] if self._store.is_durable else self._mark_runs(request)
        cancelled = [run for run in self._manager.runs.values() if run.id in request.cancel_runs]
        for run in cancelled:
            self._manager.cancel(run.id)
        # Pods rented since the user saw the list go with their run.
        names = {*request.pods, *(name for run in cancelled for name in run.pods)}
        for run in self._manager.runs.values():
            if run.pods.keys() & names:
                self._manager.replace_ended_agent(run, request.access.ssh_agent)
        spare_folder = Path(request.spare_folder) if request.spare_folder else None
        notes += await self._reaper(request.access, spare_folder).reap(names, force=request.force)
        while any(map(self._is_closing, self._manager.runs.values())):
            await anyio.sleep(_POLL_SECONDS)
        return notes

    def _is_closing(self, run: LiveRun) -> bool:
        """Whether `reap` should wait for the run, which is about to end or to verify what was fetched."""
        if run.disk_full or self._manager.fleet.error_of(run.id):
            return False
        if run.unverified:
            # A daemon goes on verifying after the command has returned.
            return self._manager.passive and run.may_verify
        return bool(run.row.ending) and not run.pods
