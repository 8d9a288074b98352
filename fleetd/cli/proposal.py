"""What a submission would do: its cells, less those already done, and its offers, time and cost."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from fleetd.cli import shop
from fleetd.grid.config import load_config, provider_key
from fleetd.grid.document import Document
from fleetd.grid.load import Flags, Grid, gather_credentials, load_grid
from fleetd.results.folder import CHECKPOINTS, ResultsFolder
from fleetd.results.reuse import Reuse
from fleetd.shared.cards import is_named
from fleetd.shared.errors import DiskFull, UserError
from fleetd.shared.home import Home
from fleetd.shared.offers import Offer
from fleetd.shared.spec import CellSpec, Credentials, Past, RunSpec, Submission
from fleetd.shared.text import count


@dataclass(frozen=True)
class Choices:
    flags: Flags = field(default_factory=Flags)
    limit: int | None = None
    rerun: bool = False
    keep_done: bool = False

    def __post_init__(self) -> None:
        if self.rerun and self.keep_done:
            raise UserError("--rerun and --keep-done contradict each other. Give one of them.")


@contextmanager
def held(folder: ResultsFolder, *, wanted: bool) -> Iterator[bool]:
    """Whether the folder may be changed meanwhile."""
    if not (lock := wanted and folder.path.is_dir() and folder.lock()):
        # If a run holds it, the daemon attaches to that one or refuses.
        yield False
        return
    try:
        with lock:
            yield True
    except DiskFull as error:
        raise UserError(str(error)) from error


class Proposal:
    """With `strict` off, a missing key, secret or budget is a note and not an error."""

    def __init__(self, home: Home, grid: Grid, bundle: str, *, strict: bool) -> None:
        self._home, self.grid, self._bundle, self._strict = home, grid, bundle, strict
        self.spec, self.cells = grid.spec, grid.cells
        self.offers: dict[int, list[Offer]] = {}  # by pool
        self.history: list[Past] = []
        self.notes = list(grid.document.notes)
        self.credentials = Credentials()
        self._planned_at = time.time()
        with self._needed():
            self.credentials = gather_credentials(self.spec, os.environ, grid.document)
        with self._needed():
            if self.spec.provider.paid and not self.spec.budget:
                raise grid.document.error(
                    ("limits",), 'a paid run needs a budget in dollars: add "limits: {budget: 20}", or pass --budget'
                )

    @contextmanager
    def _needed(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self._strict:
                raise
            self.notes.append(f"submit would refuse this: {error}")

    @property
    def todo(self) -> list[CellSpec]:
        return [cell for cell in self.cells if cell.result is None]

    def work_out(self, choices: Choices) -> None:
        spec, folder = self.spec, ResultsFolder(Path(self.spec.results))
        self._planned_at = time.time()
        with held(folder, wanted=self._strict) as acting:
            reuse = Reuse(folder, spec, self.credentials, acting=acting)
            self.cells, self.history = reuse.apply(self.cells, keep_done=choices.keep_done, rerun=choices.rerun)
        self.notes += reuse.notes
        if saved := sum(folder.checkpoint(cell.id, cell.params).is_dir() for cell in self._with_checkpoints()):
            then = "start over, without" if choices.rerun else "go on from"
            self.notes.append(f"{count(saved, 'cell')} will {then} a checkpoint")
        if not spec.provider.paid or os.environ.get(spec.provider.key_variable or "", "").strip():
            pool_of, pools, key = spec.pool_of, spec.pools, provider_key(spec.provider, os.environ)
            shelves = {
                pool: self._shop(pools[pool], key) for pool in sorted({pool_of[cell.variant] for cell in self.todo})
            }
            self.offers = {pool: shelf.offers for pool, shelf in shelves.items()}
            self.notes += dict.fromkeys(note for shelf in shelves.values() for note in shelf.notes)
            if not spec.provider.paid:
                self._fit_to_slots(all_heard=not any(shelf.notes for shelf in shelves.values()))
        self.spec = self.spec.model_copy(update={"max_pods": self.spec.max_pods or 1})

    def _with_checkpoints(self) -> list[CellSpec]:
        return self.todo if Path(self.spec.results, CHECKPOINTS).is_dir() else []

    def drop_checkpoints(self) -> None:
        with held(folder := ResultsFolder(Path(self.spec.results)), wanted=True) as ours:
            for cell in self._with_checkpoints() if ours else ():
                folder.drop_checkpoint(cell.id, cell.params)

    def _shop(self, spec: RunSpec, key: str | None) -> shop.Shelf:
        shelf = shop.look(self._home, spec.provider, key, spec.needs)
        if not shelf.offers:
            culprit, message = shop.why_nothing(self._home, spec.provider, key, spec.needs)
            overridden = getattr(spec.needs, culprit, None) != getattr(self.spec.needs, culprit, None)
            raise self.grid.document.error(("overrides",) if overridden else ("pods", culprit), message)
        for name in spec.needs.gpu:
            if not any(is_named(name, offer.gpu, offer.alias) for offer in shelf.offers):
                self.notes.append(f'{spec.provider.name} has no "{name}" that meets the needs under "pods"')
        if spec.provider.paid and not any(offer.in_stock for offer in shelf.offers):
            self.notes.append(
                f"no {shelf.offers[0].label} or other that would do is in stock; the run waits, at no cost"
            )
        return shelf

    def _fit_to_slots(self, *, all_heard: bool) -> None:
        slots: dict[str, int] = {}
        offers = [offer for found in self.offers.values() for offer in found]
        for offer in offers:
            slots[offer.key] = max(slots.get(offer.key, 0), offer.slots or 0)
        most, total = self.spec.max_pods, sum(slots.values())
        # A host that is silent now may join later.
        if all_heard and not any(offer.elastic for offer in offers):
            most = min(most, total)
        self.spec = self.spec.model_copy(update={"max_pods": most or total})

    def submission(self) -> Submission:
        return Submission(
            spec=self.spec,
            cells=self.cells,
            history=self.history,
            credentials=self.credentials,
            digest=self.grid.digest,
            planned_at=self._planned_at,
            bundle=self._bundle,
        )


@contextmanager
def propose(home: Home, document: Document, choices: Choices, *, strict: bool) -> Iterator[Proposal]:
    config = load_config(home.config)
    with NamedTemporaryFile(dir=home.folder("bundles"), prefix="draft-") as archive:
        grid = load_grid(document, choices.flags, config, os.environ, archive, home.path)
        archive.flush()
        if choices.limit and choices.limit < len(grid.cells):
            shortest = {cell.id for cell in sorted(grid.cells, key=lambda cell: cell.estimate or 0)[: choices.limit]}
            spec = grid.spec.model_copy(update={"partial": True})
            grid = replace(grid, spec=spec, cells=[cell for cell in grid.cells if cell.id in shortest])
        yield Proposal(home, grid, archive.name, strict=strict)
