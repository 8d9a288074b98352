"""What a submission would do: which cells it would run, and on which offers."""

import copy
import errno
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import anyio

from fleetd.cli.client import Client
from fleetd.cli.held_ids import with_ids_of, with_live_recipe
from fleetd.cli.inputs import Progress, inputs_of, upload_to_bucket, why_inputs_do_not_fit
from fleetd.cli.offers import Catalogue, explain_no_offers, fetch_catalogue, fetch_through_daemon
from fleetd.grid.config import load_config
from fleetd.grid.document import Document
from fleetd.grid.load import Flags, Grid, gather_credentials, load_grid, scoring_credentials
from fleetd.grid.providers import has_key, provider_key
from fleetd.grid.schema import GridFile
from fleetd.remote.run_bucket import RunBucket
from fleetd.results.carried import carry
from fleetd.results.folder import CHECKPOINTS, ResultsFolder
from fleetd.results.kept import KeptVersions
from fleetd.results.reshape import matching_cells
from fleetd.results.reuse import Reuse
from fleetd.shared.cards import may_be_named
from fleetd.shared.errors import BucketDown, DiskFull, Unavailable, UserError
from fleetd.shared.home import Home
from fleetd.shared.offers import Offer
from fleetd.shared.origin import Origin
from fleetd.shared.revision import reading_changes
from fleetd.shared.shards import cell_id_of, units_of_work
from fleetd.shared.spec import (
    CELL_PAGE,
    PAGE_CELLS,
    CellSpec,
    Credentials,
    Past,
    ProviderSettings,
    RunSpec,
    Submission,
    fingerprint,
)
from fleetd.shared.text import count, some
from fleetd.store.start_times import with_start_times

_DEFAULT_PAID_PODS = 4
_SECTIONS = ("pods", "limits")


@dataclass(frozen=True)
class Choices:
    """The flags of `plan` and `submit`."""

    flags: Flags = field(default_factory=Flags)
    limit: int | None = None
    rerun: bool = False
    keep_done: bool = False
    where: tuple[str, ...] = ()
    update: bool = False

    def __post_init__(self) -> None:
        if self.rerun and self.keep_done:
            raise UserError("--rerun and --keep-done contradict each other. Give one of them.")


@contextmanager
def lock_results(folder: ResultsFolder) -> Iterator[bool]:
    """Yields whether the folder exists and is now locked. Only then may the caller change it."""
    lock = folder.lock() if folder.path.is_dir() else None
    if not lock:
        # If a live run holds the lock, the daemon will attach to that run or refuse the submission.
        yield False
        return
    try:
        with lock:
            yield True
    except DiskFull as error:
        raise UserError(str(error)) from error


class Proposal:
    """With `strict` off, as for `plan`, a missing key, secret or budget is only a note, and no file is changed."""

    def __init__(self, home: Home, grid: Grid, bundle: str, left_out: Sequence[CellSpec] = (), *, strict: bool) -> None:
        self._home, self.grid, self._bundle, self._strict = home, grid, bundle, strict
        self.spec, self.cells = grid.spec, grid.cells
        self._left_out = left_out  # the grid's cells that are not in this run
        self._live_spec: RunSpec | None = None  # of the run that this updates
        self._states: Mapping[str, str] = {}  # of that run's cells, by id
        self._kept_versions: KeptVersions | None = None
        self.offers: dict[int, list[Offer]] = {}  # by pool
        self.history: list[Past] = []
        self.notes = list(grid.document.notes)
        self.credentials = Credentials()
        self._planned_at = time.time()
        self._all_answered = True  # every provider, and every host
        if not self.spec.score:
            self._require_means_to_rent()
            return
        # Whether there is anything to rent is known only in `prepare`.
        self.credentials = scoring_credentials(self.spec, os.environ)
        with suppress(UserError):
            self.credentials = gather_credentials(self.spec, os.environ)

    def _require_means_to_rent(self) -> None:
        with self._note_errors_unless_strict():
            self.credentials = gather_credentials(self.spec, os.environ, self.grid.document)
        with self._note_errors_unless_strict():
            if self.spec.paid and not self.spec.budget:
                raise self.grid.document.error(
                    ("limits",), 'a paid run needs a budget in dollars: add "limits: {budget: 20}", or pass --budget'
                )

    def _prepare_to_only_score(self) -> None:
        if self.spec.paid and not self.spec.budget:
            self.spec = self.spec.model_copy(update={"budget": 0.0})
        if unset := [name for name in self.spec.secrets if name not in self.credentials.secrets]:
            self.notes.append(f"score runs without {some(unset)}, which this shell does not have")

    @contextmanager
    def _note_errors_unless_strict(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self._strict:
                raise
            self.notes.append(f"submit would refuse this: {error}")

    @property
    def todo(self) -> list[CellSpec]:
        return [cell for cell in self.cells if cell.needs_a_pod]

    @property
    def whole_grid(self) -> list[CellSpec]:
        """With the cells that `--where` or `--limit` leaves out."""
        return [*self.cells, *self._left_out]

    def for_live_run(self, live: RunSpec, states: Mapping[str, str]) -> "Proposal":
        """A copy that updates a run. Cells that the run has, and `--where` or `--limit` leaves out, stay in it."""
        proposal = copy.copy(self)
        proposal._live_spec, proposal._states, proposal.notes = live, states, list(self.notes)
        if (held := with_live_recipe(self.spec, live)) is not self.spec:
            proposal.spec = held
            proposal.cells, proposal._left_out = with_ids_of(held, self.cells), with_ids_of(held, self._left_out)
        if staying := [place for place, cell in enumerate(proposal._left_out) if cell.id in states]:
            proposal.cells = [*proposal.cells, *(proposal._left_out[place] for place in staying)]
            proposal._left_out = [cell for cell in proposal._left_out if cell.id not in states]
            proposal.spec = _selecting_both(proposal.spec, live, is_whole_grid=not proposal._left_out)
            # The grid keeps its own ids, so that a plain `submit` finds that it matches the run.
            proposal.grid = replace(self.grid, cells=[*self.cells, *(self._left_out[place] for place in staying)])
        return proposal

    def _lock(self, folder: ResultsFolder) -> AbstractContextManager[bool]:
        """An update acts under its run's lock, and only on cells that the run is not working on."""
        return nullcontext(True) if self._live_spec else lock_results(folder)

    def _find_results(self, reuse: Reuse, choices: Choices) -> None:
        settled = {None, "done"}
        if self._live_spec and reading_changes(self._live_spec, self.spec):
            settled.add("failed")
        if choices.keep_done:
            settled |= {"queued", "failed", "cancelled"}
        cells = [cell for cell in self.cells if self._states.get(cell.id) in settled] if self._states else self.cells
        found, self.history = reuse.apply(cells, keep_done=choices.keep_done, rerun=choices.rerun)
        if not self._states:
            self.cells = found
            return
        if choices.rerun:
            # The run's own finished cells are outside `--where`, so they are not meant.
            done = [cell for cell in cells if cell.id in self._states]
            found += reuse.apply(done, keep_done=False, rerun=False)[0]
        by_id = {cell.id: cell for cell in found}
        self.cells = [by_id.get(cell.id, cell) for cell in self.cells]

    def prepare(self, choices: Choices, client: Client | None = None) -> None:
        """Finds the results that can be reused, fetches the offers, and sets the largest number of pods.

        With a `client`, a running daemon may fetch the offers of the user's own hosts.
        """
        spec, folder = self.spec, ResultsFolder(Path(self.spec.results))
        self._planned_at = time.time()
        with self._lock(folder) if self._strict else nullcontext(False) as locked:
            reuse = Reuse(folder, spec, self.credentials, acting=locked)
            self._find_results(reuse, choices)
        if spec.score and (self.todo or self._live_spec):
            self._require_means_to_rent()
        elif spec.score:
            self._prepare_to_only_score()
        self.notes += reuse.notes
        self._kept_versions = reuse.kept_versions
        self._carry_earlier_rows(folder, reuse, choices)
        self._note_checkpoints(folder, rerun=choices.rerun)
        with self._note_errors_unless_strict():
            if problem := why_inputs_do_not_fit(spec, self._new_todo(), self._home.path):
                raise self.grid.document.error(("inputs",), problem)
        pool_of, pools = spec.pool_of, spec.pools
        if any(has_key(provider, os.environ) for provider in spec.providers):
            self.offers = {
                pool: self._find_offers(pools[pool], client)
                for pool in sorted({pool_of[cell.variant] for cell in self.todo})
            }
        self._set_max_pods()
        self.spec = with_start_times(self.spec, self._home.database)
        self.notes = list(dict.fromkeys(self.notes))
        if self._strict and self.todo and self.credentials.bucket:
            self._call_bucket(lambda run_bucket: run_bucket.prove(self._home.id))

    def _carry_earlier_rows(self, folder: ResultsFolder, reuse: Reuse, choices: Choices) -> None:
        if not (reuse.manifests or self._left_out):
            return
        is_trial = bool(self._left_out or choices.flags.provider)
        table = folder.stored_rows()
        carried = carry(table, reuse, self.spec, self.cells, self._left_out, is_trial=is_trial)
        self.spec = carried.applied_to(self.spec)
        self.notes += carried.notes

    def remember_kept(self) -> None:
        """So that a later `submit` keeps the same results without `--keep-done`."""
        with self._lock(ResultsFolder(Path(self.spec.results))) as locked:
            if locked and self._kept_versions:
                self._kept_versions.save()

    def _note_checkpoints(self, folder: ResultsFolder, *, rerun: bool) -> None:
        # A checkpoint's name is a label made from the cell's axis values, then its id.
        on_disk = {path.name for path in folder.path.glob(f"{CHECKPOINTS}/*")}
        labels_on_disk = {name.rpartition("-")[0] for name in on_disk}
        units = self._checkpoint_candidates()
        cell_of = {folder.checkpoint(unit.id, unit.params).name: cell_id_of(unit.id) for unit in units}
        resumed = {cell for name, cell in cell_of.items() if name in on_disk}
        if usable := len(resumed):
            action = "start over, ignoring a checkpoint" if rerun else "resume from a checkpoint"
            self.notes.append(f"{count(usable, 'cell')} will {action}")
        had_one = {cell for name, cell in cell_of.items() if name.rpartition("-")[0] in labels_on_disk}
        if stale := len(had_one - resumed):
            self.notes.append(f"{count(stale, 'cell')} will start over: the grid has changed since its checkpoint")

    def _call_bucket(self, work: Callable[[RunBucket], Awaitable[None]]) -> None:
        async def call(run_bucket: RunBucket) -> None:
            try:
                await work(run_bucket)
            finally:
                await run_bucket.bucket.close()

        assert self.credentials.bucket
        try:
            anyio.run(call, RunBucket(self.credentials.bucket))
        except BucketDown as error:
            advice = "Check its name, AWS_REGION, AWS_ENDPOINT_URL, and that the keys may list, get, put and delete"
            raise self.grid.document.error(("bucket",), f"{error}. {advice}") from None

    def upload_inputs(self) -> None:
        """With a bucket, so that no pod bills while this machine uploads."""
        if self.credentials.bucket and inputs_of(self.spec, self.todo):
            self._call_bucket(partial(upload_to_bucket, self.spec, self.todo, self._home.path))

    def _checkpoint_candidates(self) -> list[CellSpec]:
        return self._new_todo() if Path(self.spec.results, CHECKPOINTS).is_dir() else []

    def _new_todo(self) -> list[CellSpec]:
        """With shards in the place of their cells, because each has its own checkpoint."""
        units = units_of_work(self.spec, (cell for cell in self.todo if cell.id not in self._states))
        return [unit for unit in units if unit.result is None]

    def start_over(self) -> None:
        """For `--rerun`: no checkpoint or finished shard from before it may become a part of a new result."""
        folder = ResultsFolder(Path(self.spec.results))
        with self._lock(folder) as locked:
            if locked:
                for cell in self._checkpoint_candidates():
                    folder.drop_checkpoint(cell.id, cell.params)
                for unit in self._new_todo() if self.spec.has_shards else ():
                    if unit.shard is not None:
                        folder.retire_shard(unit.id, unit.params)
            if self.credentials.bucket and (locked or not folder.path.is_dir()):
                ids = {cell.id for cell in self._new_todo()}
                self._call_bucket(lambda run_bucket: run_bucket.drop_checkpoints(ids))

    def _catalogues(self, spec: RunSpec, client: Client | None) -> dict[ProviderSettings, Catalogue]:
        """A provider that is down only adds a note, as long as another answers. A bad key is always an error."""
        catalogues, errors = {}, []
        retry = not spec.other_providers
        for provider in spec.providers:
            if not has_key(provider, os.environ):
                continue
            key = provider_key(provider, os.environ)
            try:
                found = client and fetch_through_daemon(client, provider, spec.needs, self.credentials.ssh_agent)
                catalogues[provider] = found or fetch_catalogue(self._home, provider, key, spec.needs, retry=retry)
            except UserError as error:
                if not isinstance(error.__cause__, Unavailable):
                    raise
                errors.append(error)
        if not catalogues:
            raise errors[0]
        problems = [f"{error.__cause__}; the run asks again" for error in errors]
        problems += [note for catalogue in catalogues.values() for note in catalogue.notes]
        if problems:
            self._all_answered = False
        self.notes += problems
        self.notes += [caution for catalogue in catalogues.values() for caution in catalogue.cautions]
        return catalogues

    def _no_offers_error(self, spec: RunSpec) -> UserError:
        """Points at the line of the grid that rules out every offer."""
        reasons = [
            explain_no_offers(self._home, provider, provider_key(provider, os.environ), spec.needs)
            for provider in spec.providers
        ]
        key = reasons[0].grid_key
        overridden = getattr(spec.needs, key, None) != getattr(self.spec.needs, key, None)
        place = ("overrides",) if overridden else ("pods", key)
        return self.grid.document.error(place, ". ".join(reason.message for reason in reasons))

    def _find_offers(self, spec: RunSpec, client: Client | None) -> list[Offer]:
        catalogues, needs = self._catalogues(spec, client), spec.needs
        offers = [offer for catalogue in catalogues.values() for offer in catalogue.offers]
        offers.sort(key=lambda offer: offer.price)
        # A marketplace lists only what it has now, so a GPU that it usually has is worth waiting for.
        other_gpus = [name for catalogue in catalogues.values() for name in catalogue.other_gpus]
        if needs.gpu:
            may_come_later = any(may_be_named(name, other) for name in needs.gpu for other in other_gpus)
        else:
            may_come_later = bool(other_gpus)
        if not offers and len(catalogues) == len(spec.providers) and not may_come_later:
            raise self._no_offers_error(spec)
        for name in needs.gpu:
            if not any(offer.is_called(name) for offer in offers):
                self.notes.append(f'{spec.provider_names} has no "{name}" that meets the needs under "pods"')
        if spec.paid and not any(offer.in_stock for offer in offers):
            kind = f"{offers[0].label} or other" if offers else "pod"
            self.notes.append(f"no {kind} that fits is in stock; the run waits, at no cost")
        return offers

    def _set_max_pods(self) -> None:
        spec, live = self.spec, self._live_spec
        if live and (not self.todo or _asked_pods(live) == _asked_pods(spec)):
            # The number of free slots is not counted again, because the run itself is using some.
            self.spec = spec.model_copy(update={"max_pods": live.max_pods, "max_paid": live.max_paid})
            return
        free_offers = [offer for offers in self.offers.values() for offer in offers if not offer.paid]
        # Several pools can have the same offer, whose slots must count only once.
        slots: dict[object, int] = {}
        for offer in free_offers:
            slots[offer.id] = max(slots.get(offer.id, 0), offer.slots or 0)
        free_slots = sum(slots.values())
        max_pods, max_paid = spec.max_pods, None
        if spec.paid and not max_pods:
            max_pods, max_paid = free_slots + _DEFAULT_PAID_PODS, _DEFAULT_PAID_PODS
        elif not spec.paid and self._all_answered and not any(offer.elastic for offer in free_offers):
            # No more slots can appear, as they could if a host had not answered.
            max_pods = min(max_pods, free_slots)
        self.spec = spec.model_copy(update={"max_pods": max_pods or free_slots or 1, "max_paid": max_paid})

    @contextmanager
    def cells_file(self) -> Iterator[str]:
        """The path of a file with a page of cells on each line."""
        with NamedTemporaryFile(dir=self._home.folder("bundles"), prefix="draft-") as pages:
            for first in range(0, len(self.cells), PAGE_CELLS):
                pages.write(CELL_PAGE.dump_json(self.cells[first : first + PAGE_CELLS]) + b"\n")
            pages.flush()
            yield pages.name

    def submission(self) -> Submission:
        """The cells are left out, because they are sent in a file."""
        return Submission(
            spec=self.spec,
            history=self.history,
            credentials=self.credentials,
            digest=self.grid.digest,
            planned_at=self._planned_at,
            bundle=self._bundle,
        )


def _asked_pods(spec: RunSpec) -> object:
    origin = spec.origin
    return origin and (origin.max_pods, {key: value for key, value in origin.keys.items() if key.startswith("pods.")})


def _selecting_both(spec: RunSpec, live: RunSpec, *, is_whole_grid: bool) -> RunSpec:
    """So that hints name the cells of the updated run, and not only those that the update chose."""
    assert spec.origin
    where = tuple(dict.fromkeys([*(live.origin.where if live.origin else ()), *spec.origin.where]))
    flags = {"where": (), "limit": None} if is_whole_grid else {"where": where}
    return spec.model_copy(update={"origin": spec.origin.model_copy(update=flags)})


def select_cells(grid: Grid, limit: int | None, where: Sequence[str] = ()) -> tuple[Grid, list[CellSpec]]:
    """The grid of the cells that `--where` and then `--limit` take, and the cells that they leave out."""
    cells = grid.cells
    if where:
        cells = [cells[place] for place in matching_cells([cell.params for cell in cells], where)]
    if limit and limit < len(cells):
        cells = sorted(cells, key=lambda cell: cell.estimate or 0)[:limit]
    if len(cells) == len(grid.cells):
        return grid, []
    chosen = {cell.id for cell in cells}
    left_out = [cell for cell in grid.cells if cell.id not in chosen]
    return replace(grid, cells=[cell for cell in grid.cells if cell.id in chosen]), left_out


def key_digests(document: Document) -> dict[str, str]:
    """Of the grid's values, so that an edit to a comment or to the layout changes none."""
    values: dict[str, object] = {}
    for key, value in document.data.items() if isinstance(document.data, dict) else ():
        if key in _SECTIONS and isinstance(value, dict):
            values |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            values[key] = value
    return {key: fingerprint(value) for key, value in values.items()}


def _origin(document: Document, choices: Choices) -> Origin:
    return Origin(
        file=str(document.folder / document.path.name) if document.on_disk else None,
        keys=key_digests(document),
        files=tuple(document.validate(GridFile).files),
        provider=choices.flags.provider,
        max_pods=choices.flags.max_pods,
        budget=choices.flags.budget,
        limit=choices.limit,
        rerun=choices.rerun,
        keep_done=choices.keep_done,
        keep=choices.flags.keep,
        where=choices.where,
    )


@contextmanager
def _explaining_a_full_home(home: Home) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"can't write to {error.filename or home.path}: {error.strerror}. Make room there. "
            "`fleetd pods` shows what is billing meanwhile, and `fleetd reap --all` ends it."
        ) from error


@contextmanager
def propose(home: Home, document: Document, choices: Choices, *, strict: bool) -> Iterator[Proposal]:
    config = load_config(home.config)
    with _explaining_a_full_home(home), NamedTemporaryFile(dir=home.folder("bundles"), prefix="draft-") as archive:
        grid = load_grid(document, choices.flags, config, os.environ, archive, home.path, Progress("Hashing inputs"))
        archive.flush()
        grid = replace(grid, spec=grid.spec.model_copy(update={"origin": _origin(document, choices)}))
        grid, left_out = select_cells(grid, choices.limit, choices.where)
        yield Proposal(home, grid, archive.name, left_out, strict=strict)
