"""A results folder. It needs no database: each result's manifest has all that is needed to trust the result."""

import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ValidationError

from fleetd.results.merge import merge_shards
from fleetd.results.outputs import check_outputs, read_outputs
from fleetd.results.samples import SampleFiles, add_sample_means, may_skip_checks, read_attempt, with_own_samples
from fleetd.results.scores import (
    FROM_EARLIER_SCORER,
    SCORE,
    notes_before_scoring,
    read_record,
    unscored_notes,
    with_stored_scores,
)
from fleetd.results.unpack import LOG, OUT, has_room
from fleetd.shared.cells import NOT_SCORED
from fleetd.shared.errors import BadOutput, DiskFull
from fleetd.shared.files import RESULTS_LOCK, fsync, fsync_tree, try_lock, write_atomically
from fleetd.shared.run_spec import Scorer
from fleetd.shared.shards import NOT_MERGED, NOT_READ, UNMERGED, cell_id_of, shard_name
from fleetd.shared.spec import Metrics, Recipe, Result, RunSpec

MANIFEST = "manifest.json"
FAILED, UNVERIFIED, CHECKPOINTS, REPLACED = "failed", "unverified", "checkpoints", "replaced"
SHARDS = "shards"  # at the top, those that wait for the rest of their cell; in a result, those that it was joined from
_ROWS = "results.json"
_ROW_KEYS = {"id", "params", "state", "metrics", "dir", "seconds", "cost", "attempts", "error", "gpu"}
_ROW_TYPES = {"id": str, "params": dict, "state": str, "metrics": dict, "notes": list}
_LINES_AT_ONCE = 1000
_LABEL_LENGTH = 80
_REHASHED_BYTES = 4 * 2**20


class File(BaseModel):
    size: int
    sha256: str

    def matches(self, path: Path) -> bool:
        """A large file is known by its size alone, so that submitting again stays quick."""
        if path.stat().st_size != self.size:
            return False
        return self.size > _REHASHED_BYTES or hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256


class Manifest(BaseModel):
    """Stored in users' folders: add fields with defaults, and change none."""

    format: int = 1
    id: str
    params: dict[str, str]
    recipe: Recipe
    shard: int | None = None  # set if this is one shard of a cell
    outputs: dict[str, File]
    git_commit: str | None
    run: str
    step: str
    attempts: int
    provider: str
    pod: str
    gpu: str
    driver: str
    started_at: float
    seconds: float
    cost: float
    parallel: int = 1  # the most cells that could run at once on its pod; `cost` has only its part of that time
    overlap: float = 1  # how many did, on average
    verified_by: str | None = None  # the `verify` command that it passed
    metrics: tuple[str, ...] = ()  # the grid's `metrics`, for reading the result without its grid
    samples: tuple[str, ...] = ()  # the grid's `samples`, likewise
    notes: tuple[str, ...] = ()  # warnings from when it ran, which its row shows whenever it is reused
    withheld: tuple[str, ...] = ()  # the files that were not shipped, because only `score` named them
    reused_pod_of: str | None = None  # the run that had kept its pod, if the pod was adopted

    @property
    def is_joined(self) -> bool:
        """Its outputs are those of several shards."""
        return self.recipe.shards > 1 and self.shard is None


def cell_folder(cell_id: str, params: Mapping[str, str]) -> str:
    words = (re.sub(r"[^A-Za-z0-9.+]+", "-", value).strip("-.") for value in params.values())
    return f"{'_'.join(filter(None, words))[:_LABEL_LENGTH]}-{cell_id}".lstrip("-")


def result_place(cell_id: str, params: Mapping[str, str]) -> str:
    """Where the verified result of a cell, or of a shard, is kept."""
    return f"{'cells' if cell_id_of(cell_id) == cell_id else SHARDS}/{cell_folder(cell_id, params)}"


def joined_shard(place: str, shard: int) -> str:
    """The folder of one shard of the result at `place`."""
    return f"{place}/{SHARDS}/{shard_name(shard)}"


def attempt_folder(cell: str, run: str, attempt: int, under: str = FAILED) -> str:
    return f"{under}/{cell}/{run}-attempt-{attempt}"


def _read_metrics(
    out: Path, manifest: Manifest, spec: RunSpec, hidden: Sequence[str], notes: list[str], *, had_failed: bool
) -> Metrics | None:
    """None if the result stays, but can't be merged or lacks the `samples` that the grid names now. The last note then
    says why. Raises BadOutput or OSError.
    """
    shards = manifest.recipe.shards
    if manifest.is_joined:
        # Each shard has passed the default check, for any file with content, or has passed as one with no samples.
        for shard in range(shards) if spec.outputs else ():
            check_outputs(out / shard_name(shard), spec.outputs)
    elif had_failed:
        return read_attempt(out, spec, hidden, notes, is_shard=manifest.shard is not None)
    elif manifest.shard is not None and may_skip_checks(out, spec.outputs, spec.samples):
        return {}
    else:
        metrics = read_outputs(out, spec.outputs, hidden, spec.metrics, notes)
        if manifest.shard is not None:
            return metrics
    try:
        if not manifest.is_joined:
            return with_own_samples(metrics, out, spec, hidden, notes)
        return merge_shards(
            out,
            shards,
            hidden,
            notes,
            metrics=spec.metrics,
            samples=spec.samples,
            has_score=bool(spec.score),
            outputs=spec.outputs,
        )
    except BadOutput as refusal:
        notes[:] = [*manifest.notes, f"{NOT_MERGED if manifest.is_joined else NOT_READ}{refusal}"]
        return None


def _is_whole_row(row: dict[str, Any]) -> bool:
    return row.keys() >= _ROW_KEYS and all(isinstance(row[key], kind) for key, kind in _ROW_TYPES.items())


def _joined(separator: str, lines: Sequence[str]) -> Iterator[bytes]:
    """In pieces, because copying a large table in one call would hold up the daemon's other threads."""
    for first in range(0, len(lines), _LINES_AT_ONCE):
        yield ((separator if first else "") + separator.join(lines[first : first + _LINES_AT_ONCE])).encode()


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._synced: set[Path] = set()  # the folders for results that exist, and are synced to disk

    def lock(self) -> IO[bytes] | None:
        self.path.mkdir(parents=True, exist_ok=True)
        return try_lock(self.path / RESULTS_LOCK)

    def require(self) -> None:
        """Raises DiskFull if the folder must not be written to just now. Every write calls this first."""

    def can_take(self, size: int) -> bool:
        try:
            self.require()
            self.path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
                probe.write(b"\0")
            return has_room(self.path, size)
        except (OSError, DiskFull):
            return False

    def staging(self, pod: str) -> Path:
        return self.path / ".incoming" / pod

    def clear_staging(self, pod: str) -> None:
        shutil.rmtree(self.staging(pod), ignore_errors=True)

    def tidy(self) -> None:
        shutil.rmtree(self.path / ".incoming", ignore_errors=True)
        with suppress(OSError):
            (self.path / SHARDS).rmdir()

    def pod_log(self, pod: str) -> Path:
        return self.path / "pods" / f"{pod}.log"

    def add_to_pod_log(self, pod: str, text: str) -> None:
        with suppress(DiskFull), self._writing():
            self.pod_log(pod).parent.mkdir(parents=True, exist_ok=True)
            with self.pod_log(pod).open("a", encoding="utf-8") as log:
                log.write(text)

    def write_table(self, csv: Sequence[str], rows: Sequence[str]) -> None:
        """`csv` is lines, with their ends. `rows` are JSON, with each `dir` relative to this folder."""
        with self._writing():
            write_atomically(self.path / "results.csv", _joined("", csv))
            write_atomically(
                self.path / _ROWS, chain([b'{"format": 1, "rows": [\n'], _joined(",\n", rows), [b"\n]}\n"])
            )

    def write_file(self, name: str, text: str) -> None:
        with self._writing():
            write_atomically(self.path / name, text.encode())

    def stored_rows(self) -> list[dict[str, Any]]:
        """The table that was last written. A folder that has none, or a damaged one, still has its manifests."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = list(json.loads((self.path / _ROWS).read_bytes())["rows"])
            for row in stored:
                row.setdefault("notes", [])  # which the first release did not write
            if all(map(_is_whole_row, stored)):
                return stored
        rows = {}
        # Of two results for the same values the later one counts. Smoke tests count only if there is nothing else.
        ranked = sorted(self.manifests(), key=lambda entry: (not entry[1].recipe.smoke, entry[1].started_at))
        records = [record for folder, _ in ranked if (record := read_record(self.path / folder))]
        scorer = max(records, key=lambda record: record.scored_at).scorer if records else None
        for folder, manifest in ranked:
            if manifest.recipe.smoke and not ranked[-1][1].recipe.smoke:
                continue
            notes = list(manifest.notes)
            samples = self.sample_files(folder, manifest.samples, manifest.recipe.shards)
            with suppress(OSError, BadOutput):
                if manifest.is_joined:
                    if not self.is_intact(folder, manifest):
                        continue
                    wanted, shards, has_score = manifest.metrics, manifest.recipe.shards, bool(scorer)
                    metrics = merge_shards(
                        self.out(folder),
                        shards,
                        [],
                        notes,
                        metrics=wanted,
                        samples=manifest.samples,
                        has_score=has_score,
                    )
                else:
                    metrics = read_outputs(self.out(folder), [], [], manifest.metrics, notes)
                    metrics = metrics if scorer else add_sample_means(metrics, samples, [], notes)
                result = Result(folder=folder, seconds=0, cost=0, attempts=0, metrics=metrics, notes=tuple(notes))
                result = self.scored_or_marked(result, scorer, [], samples)
                rows[frozenset(manifest.params.items())] = manifest.model_dump(
                    include={"id", "params", "seconds", "cost", "attempts", "gpu"}
                ) | {
                    "state": "done",
                    "metrics": result.metrics,
                    "dir": f"{folder}/{OUT}",
                    "error": None,
                    "notes": list(result.notes),
                }
        return list(rows.values())

    def checkpoint(self, cell_id: str, params: Mapping[str, str]) -> Path:
        return self.path / CHECKPOINTS / cell_folder(cell_id, dict(sorted(params.items())))

    def drop_checkpoint(self, cell_id: str, params: Mapping[str, str]) -> None:
        shutil.rmtree(self.checkpoint(cell_id, params), ignore_errors=True)

    def keep(self, copy: Path, manifest: Manifest) -> str:
        """Make a verified copy the cell's result, durably. Returns its folder."""
        self.seal({copy: manifest})
        return self.move_into_cells(copy, manifest)

    def seal(self, copies: Mapping[Path, Manifest]) -> None:
        """Give each copy its manifest, and sync it to disk. Syncing is quicker once all the writing is done."""
        with self._writing():
            for copy, manifest in copies.items():
                (copy / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
            for copy in copies:
                fsync_tree(copy)

    def move_into_cells(self, copy: Path, manifest: Manifest) -> str:
        """Make a sealed copy the cell's result, durably. Returns its folder."""
        place = result_place(manifest.id, manifest.params)
        target = self.path / place
        with self._writing():
            if target.exists():
                self._move(target, self.path / REPLACED / f"{target.name}-{secrets.token_hex(3)}")
            if not (target.parent in self._synced and target.parent.is_dir()):
                target.parent.mkdir(parents=True, exist_ok=True)
                fsync(self.path)
                self._synced.add(target.parent)
            copy.rename(target)
            fsync(target.parent)
        self.drop_checkpoint(manifest.id, manifest.params)
        return place

    def retire_shard(self, shard_id: str, params: Mapping[str, str]) -> None:
        """Keep a shard that waits for the rest of its cell from being merged with those of a later run."""
        if (source := self.path / result_place(shard_id, params)).exists():
            with self._writing():
                self._move(source, self.path / REPLACED / f"{source.name}-{secrets.token_hex(3)}")

    def admit(self, folder: str, manifest: Manifest) -> str:
        """Make a copy that was set aside the cell's result. It may be the only copy, so a failure leaves it whole."""
        self.restamp(folder, manifest)
        kept = self.move_into_cells(self.path / folder, manifest)
        with suppress(OSError):
            (self.path / folder).parent.rmdir()
            (self.path / folder).parent.parent.rmdir()
        return kept

    def restamp(self, folder: str, manifest: Manifest) -> None:
        self.write_file(f"{folder}/{MANIFEST}", manifest.model_dump_json(indent=2))

    def set_aside(self, copy: Path, manifest: Manifest, under: str) -> str:
        """Move a copy to failed/ or unverified/. If `seal` gave it a manifest, a later check can make it a result."""
        folder = attempt_folder(cell_folder(manifest.id, manifest.params), manifest.run, manifest.attempts, under)
        with self._writing():
            shutil.rmtree(self.path / folder, ignore_errors=True)
            self._move(copy, self.path / folder)
            # Its pod may be terminated next, so the move must survive a power cut.
            for parent in Path(folder).parents if under == UNVERIFIED else ():
                fsync(self.path / parent)
        return folder

    def keep_halted(self, log: str, cell: str, run: str, attempt: int) -> str:
        folder = attempt_folder(cell, run, attempt)
        with self._writing():
            self.out(folder).mkdir(parents=True, exist_ok=True)
            self.log(folder).write_text(log, encoding="utf-8")
        return folder

    def without_manifest(self, folders: Mapping[int, str]) -> list[int]:
        """The keys of the folders whose manifest can't be seen. Quick enough for a large grid, unlike pathlib."""
        try:
            top = os.open(self.path, os.O_RDONLY)
        except OSError:
            return list(folders)
        try:
            return [key for key, name in folders.items() if not os.access(f"{name}/{MANIFEST}", os.F_OK, dir_fd=top)]
        finally:
            os.close(top)

    def is_deleted(self, folder: str) -> bool:
        """False for a result that merely can't be read just now."""
        try:
            (self.path / folder / MANIFEST).stat()
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def discard(self, folder: str) -> None:
        shutil.rmtree(self.path / folder, ignore_errors=True)

    def manifest(self, folder: str) -> Manifest | None:
        try:
            return Manifest.model_validate_json((self.path / folder / MANIFEST).read_bytes())
        except (OSError, ValidationError):
            return None

    def manifests(self, pattern: str = "cells/*") -> Iterator[tuple[str, Manifest]]:
        for path in sorted(self.path.glob(f"{pattern}/{MANIFEST}")):
            if manifest := self.manifest(folder := path.parent.relative_to(self.path).as_posix()):
                yield folder, manifest

    def set_aside_manifests(self) -> Iterator[tuple[str, Manifest]]:
        for under in (UNVERIFIED, FAILED):
            yield from self.manifests(f"{under}/*/*")

    def is_intact(self, folder: str, manifest: Manifest) -> bool:
        out = self.out(folder)
        try:
            # A name that is not UTF-8 can't be stored in the manifest as it is.
            return all(file.matches(out / name) for name, file in manifest.outputs.items() if "\ufffd" not in name)
        except OSError:
            return False

    def result(self, folder: str, manifest: Manifest, spec: RunSpec, hidden: Sequence[str]) -> Result | None:
        """A stored result, if it is still whole and has the outputs that are asked for now."""
        if not self.is_intact(folder, manifest):
            return None
        notes = list(manifest.notes)
        try:
            had_failed = folder.startswith(f"{FAILED}/")
            metrics = _read_metrics(self.out(folder), manifest, spec, hidden, notes, had_failed=had_failed)
        except (OSError, BadOutput):
            return None
        return Result(
            folder=folder,
            seconds=manifest.seconds,
            cost=manifest.cost,
            attempts=manifest.attempts,
            metrics=metrics or {},
            scored_by=UNMERGED if metrics is None else "",
            gpu=manifest.gpu,
            overlap=manifest.overlap,
            notes=notes_before_scoring(notes, spec),
        )

    def sample_files(self, folder: str, patterns: Sequence[str], shards: int) -> SampleFiles:
        """Where a stored result's samples are. `patterns` is the grid's `samples`."""
        written = self.path / folder / SCORE / OUT
        return SampleFiles(patterns, self.out(folder), shards, written if written.is_dir() else None)

    def scored_or_marked(
        self, result: Result, scorer: Scorer | None, hidden: Sequence[str], samples: SampleFiles
    ) -> Result:
        """For a row that no run is scoring: it gets the stored scores, and a note unless they are `scorer`'s."""
        if not scorer:
            return result
        if not (scored := with_stored_scores(result, self.path, hidden, None, samples)):
            return result.model_copy(update={"notes": unscored_notes(result) or (f"{NOT_SCORED}it has no numbers",)})
        if scored.scored_by != scorer.id:
            return scored.model_copy(update={"notes": (FROM_EARLIER_SCORER, *scored.notes)})
        return scored

    def out(self, folder: str) -> Path:
        place, is_joined, shard = folder.rpartition(f"/{SHARDS}/")
        return self.path / place / OUT / shard if is_joined else self.path / folder / OUT

    def log(self, folder: str) -> Path:
        return self.path / folder / LOG

    def _move(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.require()
            yield
        except OSError as error:
            raise DiskFull(f"can't write to {self.path}: {error.strerror}") from error
