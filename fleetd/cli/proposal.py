"""What a submission would do: its cells, less those already done, and its offers, time and cost."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from fleetd.cli import shop
from fleetd.cli.terminal import Json, columns
from fleetd.grid.config import load_config, provider_key
from fleetd.grid.load import Flags, Grid, gather_credentials, load_grid
from fleetd.planner.forecast import finish_time, slices
from fleetd.planner.model import Work
from fleetd.results.folder import ResultsFolder
from fleetd.results.reuse import reuse
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.shared.offers import Offer
from fleetd.shared.spec import CellSpec, Credentials, Submission
from fleetd.shared.text import count, dollars, duration

_BOOT_GUESS = {True: 120, False: 1}  # seconds, for a paid pod and a free one
_OFFERS_SHOWN = 4


@dataclass(frozen=True)
class Choices:
    flags: Flags = field(default_factory=Flags)
    limit: int | None = None
    rerun: bool = False
    keep_done: bool = False


class Proposal:
    """With `strict` off, a missing key, secret or budget is a note and not an error."""

    def __init__(self, home: Home, grid: Grid, bundle: str, *, strict: bool) -> None:
        self._home, self.grid, self._bundle, self._strict = home, grid, bundle, strict
        self.spec, self.cells = grid.spec, grid.cells
        self.offers: list[Offer] = []
        self.notes: list[str] = []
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

    @property
    def pods(self) -> int:
        return min(self.spec.max_pods, len(self.todo))

    @property
    def best(self) -> Offer | None:
        return next((offer for offer in self.offers if offer.in_stock), self.offers[0] if self.offers else None)

    def work_out(self, choices: Choices) -> None:
        spec = self.spec
        self._planned_at = time.time()
        if not choices.rerun:
            folder = ResultsFolder(Path(spec.results))
            self.cells, notes = reuse(folder, spec, self.cells, self.credentials.hidden, keep_done=choices.keep_done)
            self.notes += notes
        has_key = not spec.provider.paid or os.environ.get(spec.provider.key_variable or "", "").strip()
        if self.todo and has_key:
            self._shop(provider_key(spec.provider, os.environ))
        self.spec = self.spec.model_copy(update={"max_pods": self.spec.max_pods or 1})

    def _shop(self, key: str | None) -> None:
        spec = self.spec
        shelf = shop.look(self._home, spec.provider, key, spec.needs)
        self.offers, self.notes = shelf.offers, self.notes + shelf.notes
        if not self.offers:
            culprit, message = shop.why_nothing(self._home, spec.provider, key, spec.needs)
            raise self.grid.document.error(("pods", culprit), message)
        if not spec.provider.paid:
            slots = sum(offer.slots or 0 for offer in self.offers)
            # A host that is silent now may join later.
            room = (
                spec.max_pods
                if shelf.notes or any(offer.elastic for offer in self.offers)
                else min(spec.max_pods, slots)
            )
            self.spec = spec.model_copy(update={"max_pods": room or slots})
        elif not any(offer.in_stock for offer in self.offers):
            self.notes.append("nothing that would do is in stock now; the run waits for stock, at no cost")

    def submission(self) -> Submission:
        return Submission(
            spec=self.spec,
            cells=self.cells,
            credentials=self.credentials,
            digest=self.grid.digest,
            planned_at=self._planned_at,
            bundle=self._bundle,
        )

    def _fleets(self) -> list[Json]:
        seconds = sorted((cell.estimate for cell in self.todo if cell.estimate is not None), reverse=True)
        rate, boot = self.best.rate if self.best else None, _BOOT_GUESS[self.spec.provider.paid]
        fleets = []
        for pods in sorted({min(2**power, self.pods) for power in range(self.pods.bit_length() + 1)} - {0}):
            wall = cost = None
            if seconds:
                wait = boot + min(seconds[-1], self.spec.canary) if self.spec.canary else 0
                wall = round(finish_time(seconds, sum(seconds), [boot] + [wait + boot] * (pods - 1)), 1)
                cost = None if rate is None else round((sum(seconds) + pods * boot) * rate / 3600, 4)
            fleets.append({"pods": pods, "rate": rate and round(rate * pods, 4), "seconds": wall, "cost": cost})
        return fleets

    def _slices(self) -> list[list[str]]:
        todo = self.todo
        work = [Work(index, 1 if cell.estimate is None else cell.estimate) for index, cell in enumerate(todo)]
        work.sort(key=lambda each: -each.weight)
        return [[todo[each.key].id for each in slice_] for slice_ in slices(work, max(1, self.pods))]

    def json(self) -> Json:
        return {
            "name": self.spec.name,
            "provider": self.spec.provider.name,
            "results": self.spec.results,
            "cells": [
                {
                    "id": cell.id,
                    "params": cell.params,
                    "estimate_seconds": cell.estimate,
                    "done": cell.result is not None,
                }
                for cell in self.cells
            ],
            "slices": self._slices(),
            "offers": [shop.offer_json(offer) for offer in self.offers],
            "fleets": self._fleets(),
            "notes": self.notes,
        }

    def text(self) -> str:
        spec, todo = self.spec, self.todo
        head = f"{spec.name}: {count(len(self.cells), 'cell')}"
        if len(todo) < len(self.cells):
            head += f", {len(self.cells) - len(todo)} done already, {len(todo)} to run"
        if todo and todo[0].estimate is not None:
            head += f", about {duration(sum(cell.estimate or 0 for cell in todo))} of work"
        lines = [head + (f", in {count(len(self._slices()), 'slice')}" if todo else "")]
        if todo:
            lines += self._paid_lines() if spec.provider.paid else self._free_lines()
        return "\n".join([*lines, f"  Results: {spec.results}", *(f"  Note: {note}" for note in self.notes)])

    def _free_lines(self) -> list[str]:
        kinds = ", ".join(dict.fromkeys(offer.label for offer in self.offers))
        wall = self._fleets()[-1]["seconds"]
        time_ = f", about {duration(wall)}" if wall else ""
        return [f"  {count(self.pods, 'pod')} on {self.spec.provider.name} ({kinds}), {dollars(0)}/h{time_}"]

    def _paid_lines(self) -> list[str]:
        spec, fleets = self.spec, self._fleets()
        first = ", one canary first" if spec.canary and self.pods > 1 else ""
        budget = f", within a budget of {dollars(spec.budget)}" if spec.budget else ""
        lines = [f"  Up to {count(self.pods, 'pod')} on {spec.provider.name}{first}{budget}"]
        if not self.offers:
            return lines
        offers = sorted(self.offers, key=lambda offer: not offer.in_stock)[:_OFFERS_SHOWN]
        rows = [
            [
                offer.label,
                f"{offer.vram:.0f} GB",
                f"{dollars(offer.price)}/h",
                f"{dollars(offer.disk_price)}/h",
                offer.stock,
            ]
            for offer in offers
        ]
        lines.append(columns(["OFFER", "MEMORY", "PRICE", "DISK", "STOCK"], rows, "    "))
        if fleets[-1]["seconds"] is None:
            lines.append(
                f'  {dollars(fleets[-1]["rate"])}/h in all. With no "estimate", time and cost are not known yet'
            )
        else:
            rows = [
                [str(fleet["pods"]), f"{dollars(fleet['rate'])}/h", duration(fleet["seconds"]), dollars(fleet["cost"])]
                for fleet in fleets
            ]
            lines.append(f"  By your estimate, and a guess of {duration(_BOOT_GUESS[True])} to boot:")
            lines.append(columns(["PODS", "RATE", "TIME", "COST"], rows, "    "))
            if spec.budget and fleets[-1]["cost"] > spec.budget:
                lines.append("  That is over the budget, so the run may end before every cell is done")
        lines.append(
            f"  While this machine is away, an idle pod stops itself after {duration(spec.lease)}. One that never\n"
            f"  started, or that {spec.provider.name} does not let stop itself, bills until fleetd is back."
        )
        return lines


@contextmanager
def propose(home: Home, path: Path, choices: Choices, *, strict: bool) -> Iterator[Proposal]:
    config = load_config(home.config)
    with NamedTemporaryFile(dir=home.folder("bundles"), prefix="draft-") as archive:
        grid = load_grid(path, choices.flags, config, os.environ, archive, home.path)
        archive.flush()
        if choices.limit:
            shortest = {cell.id for cell in sorted(grid.cells, key=lambda cell: cell.estimate or 0)[: choices.limit]}
            grid = replace(grid, cells=[cell for cell in grid.cells if cell.id in shortest])
        yield Proposal(home, grid, archive.name, strict=strict)
