"""Copies a running cell's $FLEETD_CHECKPOINT home, and restores it before the cell's next attempt."""

from functools import partial
from pathlib import Path

import anyio

from fleetd.daemon.pod import LiveAttempt, LivePod
from fleetd.daemon.run import LiveRun
from fleetd.planner.saves import QUIET_SECONDS, Saves
from fleetd.results import checkpoint
from fleetd.results.unpack import OUT, unpack
from fleetd.shared.errors import BadCopy, CommandFailed, DiskFull
from fleetd.shared.link import Link, Report
from fleetd.shared.saved import Saved
from fleetd.shared.states import AttemptState, CellState
from fleetd.shared.tasks import Bell
from fleetd.shared.text import describe

_LONGEST_PAUSE = 15
_FILES_AT_ONCE = 500
_QUIET_FAILURES = 5
_KILLED = 128  # exit codes above this are signals


class Checkpoints:
    def __init__(self, run: LiveRun, pod: LivePod, link: Link) -> None:
        self._run, self._pod, self._link = run, pod, link
        self._restored: dict[str, bool] = {}
        self._saving: LiveAttempt | None = None
        self._saves: dict[str, Saves] = {}
        self._failures = 0
        self._to_restore, self._to_copy, self._copying = Bell(), Bell(), anyio.Lock()

    def _home(self, attempt: LiveAttempt) -> Path:
        return self._run.folder.checkpoint(attempt.cell.id, attempt.cell.params)

    def may_stage(self, attempt: LiveAttempt) -> bool:
        if attempt.step not in self._restored:
            self._restored[attempt.step] = not self._home(attempt).is_dir()
            if not self._restored[attempt.step]:
                self._to_restore.ring()
        return self._restored[attempt.step]

    def hear(self, report: Report) -> None:
        if report.saving and report.progress:
            self._saving = self._pod.attempts.get(report.progress[0])
            self._to_copy.ring()

    async def keep_restoring(self) -> None:
        """A task of its own, so that a long upload holds up no lease."""
        while True:
            await self._to_restore.wait()
            for attempt in self._pod.in_state_of(AttemptState.WAITING):
                if self._restored.get(attempt.step) is False and not attempt.recalled:
                    await self._link.restore(attempt.step, self._home(attempt))
                    self._restored[attempt.step] = True
                    self._run.tell("resumed", f"{describe(attempt.cell.params)} goes on from its checkpoint", self._pod)
                    self._run.commit()
                    self._pod.bell.ring()

    async def keep_copying(self) -> None:
        while True:
            await self._to_copy.wait()
            while (attempt := self._saving) and attempt.row.state == AttemptState.RUNNING:
                await self.copy(attempt)
                age = self._run.world.now() - (attempt.row.started_at or 0)
                await anyio.sleep(min(_LONGEST_PAUSE, max(QUIET_SECONDS, age / 60)))

    async def copy(self, attempt: LiveAttempt) -> None:
        """A checkpoint that can't be copied fails nothing."""
        run = self._run
        async with self._copying:
            try:
                await self._copy(attempt)
                self._failures = 0
            except (CommandFailed, DiskFull) as error:
                self._failures += 1
                if self._failures == _QUIET_FAILURES:
                    run.tell("warning", f"a checkpoint is not being copied home: {error}", self._pod)
                    run.commit()

    async def _copy(self, attempt: LiveAttempt) -> None:
        run, step, home, marker = self._run, attempt.step, self._home(attempt), attempt.marker
        if not (listing := await self._link.saved(step)):
            return
        if step not in self._saves:
            self._saves = {other: each for other, each in self._saves.items() if other in self._pod.attempts}
            self._saves[step] = Saves(await run.world.offload(partial(checkpoint.held, home)))
        exited = bool(marker and marker.cause == "exit" and marker.code <= _KILLED)
        wanted = self._saves[step].look(listing, run.world.now(), ended=marker is not None, exited=exited)
        staging = f"{self._pod.name}-checkpoint"
        try:
            folders = await self._fetch(step, list(wanted), run.folder.staging(staging))
            # One that was written to meanwhile may have arrived torn.
            after = await self._link.saved(step) if wanted else {}
            arrived: dict[str, Saved] = {name: saved for name, saved in wanted.items() if after.get(name) == saved}
            gone = self._saves[step].superseded(listing, arrived)
            if (arrived or gone) and step in self._pod.attempts:
                await run.world.offload(partial(checkpoint.update, home, dict.fromkeys(folders, arrived), gone))
                self._saves[step].note(arrived, gone)
            if attempt.cell.state == CellState.DONE:
                await run.world.offload(partial(run.folder.drop_checkpoint, attempt.cell.id, attempt.cell.params))
        finally:
            if wanted:
                with anyio.CancelScope(shield=True):
                    await run.world.offload(partial(run.folder.clear_staging, staging))

    async def _fetch(self, step: str, names: list[str], staging: Path) -> list[Path]:
        folders = []
        for start in range(0, len(names), _FILES_AT_ONCE):
            read = partial(unpack, staging / str(start), [step], ())
            copies, sums = await self._link.fetch_saved(step, names[start : start + _FILES_AT_ONCE], read)
            if copies[step].digests != sums.get(step, {}):
                raise BadCopy("the checksums do not match")
            folders.append(copies[step].folder / OUT)
        return folders
