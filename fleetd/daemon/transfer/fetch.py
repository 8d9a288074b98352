"""Fetches a pod's finished attempts, checks their checksums and `outputs`, and only then records them."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import anyio

from fleetd.daemon.state import events
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.tally import overlap
from fleetd.daemon.transfer.checkpoints import Checkpoints
from fleetd.daemon.transfer.disk import wait_for_disk
from fleetd.daemon.transfer.failure_text import describe_failure, quote_log
from fleetd.daemon.transfer.oversized import OversizedResults
from fleetd.results.folder import FAILED, UNVERIFIED, File, Manifest, ResultsFolder
from fleetd.results.samples import read_attempt
from fleetd.results.scores import notes_before_scoring
from fleetd.results.unpack import LOG, OUT, Copy, unpack
from fleetd.shared.errors import BadOutput, CommandFailed, DiskFull
from fleetd.shared.files import read_tail
from fleetd.shared.link import Marker, Source
from fleetd.shared.spec import Result, RunSpec
from fleetd.shared.states import AttemptState, CellState
from fleetd.shared.text import describe, printable

_CHANGED_FILES_NOTE = "warning: a shipped file was changed earlier on its pod, and could not be restored"
_SHARED_FILES_NOTE = "warning: a shipped file was changed while it ran beside other cells"
_RESTORED_FILES_NOTE = "note: it ran after a change to a shipped file on its pod was undone"
_BATCH = 50
_RETRY_SECONDS = 0.2  # times the number of failed fetches
_IDLE_GPU_SECONDS = 15  # a shorter cell can use the card between two samples


class _Arrival(NamedTuple):
    """An attempt whose copy has passed its checksums."""

    spec: RunSpec
    copy: Copy
    marker: Marker
    manifest: Manifest


@dataclass(frozen=True)
class _Failure:
    error: str
    folder: str


def _log_tail(path: Path, marker: Marker) -> str:
    with path.open("rb") as file:
        return quote_log(read_tail(file), marker)


def _links_note(copy: Copy) -> str:
    names = printable(", ".join(copy.dropped[:5]))
    return f"; a link out of $FLEETD_OUT is not fetched, so copy it instead: {names}" if names else ""


def _store_all(
    folder: ResultsFolder, hidden: Sequence[str], arrivals: Sequence[_Arrival]
) -> Iterator[Result | _Failure]:
    folder.seal({each.copy.folder: each.manifest for each in arrivals if each.marker.passed})
    for arrival in arrivals:
        yield _store(folder, hidden, arrival)


def _store(folder: ResultsFolder, hidden: Sequence[str], arrival: _Arrival) -> Result | _Failure:
    spec, copy, marker, manifest = arrival
    notes = list(manifest.notes)
    try:
        if not marker.passed:
            raise BadOutput(describe_failure(marker, spec, spec.timeout))
        metrics = read_attempt(copy.folder / OUT, spec, hidden, notes, is_shard=manifest.shard is not None)
    except (BadOutput, OSError) as problem:
        error = f"{problem}{_links_note(copy)}\n{_log_tail(copy.folder / LOG, marker)}".strip()
        return _Failure(error, folder.set_aside(copy.folder, manifest, FAILED))
    if spec.verify:
        kept = folder.set_aside(copy.folder, manifest, UNVERIFIED)
    else:
        kept = folder.move_into_cells(copy.folder, manifest)
    return Result(
        folder=kept,
        seconds=manifest.seconds,
        cost=manifest.cost,
        attempts=manifest.attempts,
        metrics=metrics,
        notes=notes_before_scoring(notes, spec),
        overlap=manifest.overlap,
    )


class ResultFetcher:
    def __init__(self, pod: LivePod, source: Source, checkpoints: Checkpoints | None = None) -> None:
        self._run, self._pod, self._source, self._checkpoints = pod.run, pod, source, checkpoints
        self._oversized = OversizedResults(pod, source)
        self._one_by_one = False  # after a batch that did not fit on this disk
        self._warned_of_idle_gpu = self._warned_of_links = False

    async def keep_fetching(self) -> None:
        while True:
            # One result that can't be fetched must not hold up the others.
            ended = sorted(self._pod.attempts_in(AttemptState.ENDED), key=lambda attempt: attempt.bad_fetches)
            if batch := [attempt for attempt in ended if not attempt.oversized]:
                await self.fetch(batch[: 1 if self._one_by_one or batch[0].bad_fetches else _BATCH])
            elif ended:
                if fitting := await self._oversized.wait_for_room(ended):
                    await self.fetch([fitting])
            else:
                await self._pod.fetch_wakeup.wait()

    async def fetch(self, batch: Sequence[LiveAttempt]) -> None:
        run = self._run
        try:
            async with self._first_results(batch) as batch:
                if batch:
                    await self._download(batch)
        except DiskFull as error:
            await run.runtime.offload(partial(run.folder.clear_staging, self._pod.name))
            if len(batch) > 1:
                self._one_by_one = True
            elif not await self._oversized.set_aside(batch[0], error):
                await wait_for_disk(run, error, self._pod)
        except CommandFailed as error:
            apply(*(events.FetchFailed(attempt, str(error)) for attempt in batch))
            await anyio.sleep(_RETRY_SECONDS * batch[0].bad_fetches)

    @asynccontextmanager
    async def _first_results(self, batch: Sequence[LiveAttempt]) -> AsyncIterator[Sequence[LiveAttempt]]:
        """Where two pods have a result for one cell, they take turns, and the second result is dropped."""
        run = self._run
        if run.duplicated.isdisjoint(attempt.place for attempt in batch):
            yield batch
            return
        async with run.storing_duplicates:
            apply(*(events.Superseded(attempt) for attempt in batch if attempt.cell.state == CellState.DONE))
            yield [attempt for attempt in batch if attempt.row.state == AttemptState.ENDED]

    async def _download(self, batch: Sequence[LiveAttempt]) -> None:
        run, steps = self._run, [attempt.step for attempt in batch]
        copies, sums = await self._source.fetch(steps, partial(self._unpack, steps))
        whole = [attempt for attempt in batch if copies[attempt.step].digests == sums.get(attempt.step)]
        arrivals = [self._arrival(attempt, copies[attempt.step]) for attempt in whole]
        outcomes: list[Result | _Failure] = []
        try:
            await run.runtime.offload(lambda: outcomes.extend(_store_all(run.folder, run.credentials.hidden, arrivals)))
        except DiskFull:
            await self._record(list(zip(whole, outcomes, strict=False)), copies)
            raise
        await self._record(list(zip(whole, outcomes, strict=True)), copies)
        damaged = [attempt for attempt in batch if attempt not in whole]
        apply(*(events.FetchFailed(each, "the checksums do not match", copies[each.step].size) for each in damaged))
        self._one_by_one = False

    def _unpack(self, steps: Sequence[str], archive: IO[bytes]) -> dict[str, Copy]:
        """Runs in a thread."""
        folder = self._run.folder
        folder.require()
        return unpack(folder.staging(self._pod.name), steps, self._run.credentials.hidden, archive)

    def _arrival(self, attempt: LiveAttempt, copy: Copy) -> _Arrival:
        run, pod, row, cell = self._run, self._pod, attempt.row, attempt.cell
        spec = run.variants[cell.variant]
        assert attempt.marker
        manifest = Manifest(
            id=cell.id,
            params=cell.params,
            shard=cell.shard,
            recipe=spec.recipe_for(cell.params),
            outputs={name: File(size=size, sha256=sha) for name, (size, sha) in copy.files.items()},
            metrics=spec.metrics,
            samples=spec.samples,
            withheld=tuple(sorted({*spec.withheld, *(spec.score.own if spec.score else ())})),
            git_commit=spec.git_commit,
            run=run.id,
            step=attempt.step,
            attempts=row.number,
            provider=pod.offer.provider,
            pod=pod.name,
            gpu=pod.offer.label,
            driver=pod.row.driver,
            started_at=row.started_at or 0,
            seconds=row.seconds or 0,
            cost=pod.cost_with(attempt),
            parallel=row.parallel,
            overlap=overlap(row),
            reused_pod_of=pod.lease.adopted_from,
            notes=_notes(attempt.marker),
        )
        return _Arrival(spec, copy, attempt.marker, manifest)

    async def _record(self, stored: list[tuple[LiveAttempt, Result | _Failure]], copies: dict[str, Copy]) -> None:
        """Results are committed before any `await`, so that a link that drops now can't get them stored twice."""
        results = [(attempt, outcome) for attempt, outcome in stored if isinstance(outcome, Result)]
        apply(*(events.Fetched(attempt, result, copies[attempt.step].size) for attempt, result in results))
        for attempt, outcome in stored:
            self._warn(attempt, outcome, copies[attempt.step])
            if isinstance(outcome, _Failure):
                if self._checkpoints:
                    await self._checkpoints.copy(attempt)
                apply(events.CellFailed(attempt, outcome.error, outcome.folder, copies[attempt.step].size))

    def _warn(self, attempt: LiveAttempt, outcome: Result | _Failure, copy: Copy) -> None:
        run, pod, params = self._run, self._pod, attempt.cell.params
        if (note := _links_note(copy)) and not self._warned_of_links:
            self._warned_of_links = True
            apply(events.Logged(run, "warning", describe(params) + note, pod))
        is_long = isinstance(outcome, Result) and outcome.seconds >= _IDLE_GPU_SECONDS
        if is_long and attempt.marker and attempt.marker.gpu_idle and pod.offer.paid and not self._warned_of_idle_gpu:
            self._warned_of_idle_gpu = True
            apply(events.Logged(run, "warning", f"its GPU sat idle through {describe(params)}; is CUDA in use?", pod))


def _notes(marker: Marker) -> tuple[str, ...]:
    if marker.saw_changed_files:
        return (_CHANGED_FILES_NOTE,)
    if marker.saw_shared_files:
        return (_SHARED_FILES_NOTE,)
    return (_RESTORED_FILES_NOTE,) if marker.saw_restored_files else ()
