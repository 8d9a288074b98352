"""Matches a new version of a grid with a live run's cells. This does no I/O, and runs in a thread.

A cell keeps its row and its place for as long as its run exists. One that leaves the grid only becomes `removed`,
which no table or count shows. A new cell is stored as `removed` too, until the update is committed.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fleetd.shared.revision import reading_changes
from fleetd.shared.shards import stored_rows
from fleetd.shared.spec import CellSpec, Result, RunSpec, Submission, filled_values
from fleetd.shared.states import CellState
from fleetd.store.cells import Outline

COLUMNS = ("key", "id", "score_state", *Outline._fields)
Columns = dict[str, list[Any]]


@dataclass
class Match:
    """Cells are named by their keys, in order."""

    new: list[CellSpec] = field(default_factory=list)
    revived: list[int] = field(default_factory=list)  # they had been removed, and a pod still holds them
    gone: list[int] = field(default_factory=list)
    # A finished row stays in the table if it would be the same in the new version.
    gone_unless_done: dict[int, str] = field(default_factory=dict)  # with their ids
    removed: int = 0  # how many leave the table
    again: list[int] = field(default_factory=list)
    split_again: list[int] = field(default_factory=list)  # sharded cells, some of whose shards run again
    read_again: dict[int, Result] = field(default_factory=dict)
    not_read_again: list[int] = field(default_factory=list)  # they had no result when the command looked
    variants: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by their new number
    params: dict[int, dict[str, str]] = field(default_factory=dict)
    estimates: dict[int, float | None] = field(default_factory=dict)


def _values(params: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(filled_values(params).items())


def match_cells(
    stored: Columns, old: RunSpec, submission: Submission, again: Collection[str], held: Collection[int]
) -> Match:
    """`held` has the keys of the cells that pods hold. `stored` is changed to what the new queue is built from."""
    match, new = Match(), submission.spec
    wanted = {cell.id: cell for cell in stored_rows(new, submission.cells)}
    joined = {
        cell_id
        for cell_id, sharded, state in zip(stored["id"], stored["sharded_cell"], stored["state"], strict=True)
        if cell_id == sharded and state == CellState.DONE
    }
    is_read_anew, unwanted = bool(reading_changes(old, new)), []
    for place, (key, cell_id, state) in enumerate(zip(stored["key"], stored["id"], stored["state"], strict=True)):
        cell = wanted.get(cell_id)
        if state == CellState.REMOVED:
            if cell and key in held and not cell.result:
                match.revived.append(key)
                _keep(match, stored, place, wanted.pop(cell_id))
        elif not cell:
            unwanted.append(place)
        elif cell.shard is not None and cell.sharded_cell in again:
            _keep(match, stored, place, wanted.pop(cell_id))
            if cell.result:
                match.read_again[key] = cell.result
            else:
                match.again.append(key)
        elif cell.shard is not None and cell.sharded_cell in joined:
            _keep(match, stored, place, wanted.pop(cell_id))
        elif cell.result and state != CellState.DONE and not (is_read_anew and state == CellState.FAILED):
            # `--keep-done` has found a result. A new row takes it, so a pod that holds the cell is simply told to stop.
            match.gone.append(key)
            stored["state"][place] = CellState.REMOVED
        else:
            _keep(match, stored, place, wanted.pop(cell_id))
            if cell_id in again:
                (match.split_again if cell.sharded_cell else match.again).append(key)
            elif is_read_anew and cell.result:
                match.read_again[key] = cell.result
            elif is_read_anew and (cell.shard is None or old.verify != new.verify):  # the merge reads shards anew
                match.not_read_again.append(key)
    match.new = list(wanted.values())
    if unwanted:
        _drop(match, stored, unwanted, old, submission)
    return match


def _keep(match: Match, stored: Columns, place: int, cell: CellSpec) -> None:
    key, params = stored["key"][place], stored["params"][place]
    if params != cell.params:
        # Only empty values can differ. The order of the others names the cell's folders, so it stays.
        params = {axis: value for axis, value in params.items() if axis in cell.params} | cell.params
        match.params[key] = stored["params"][place] = params
    if stored["variant"][place] != cell.variant:
        match.variants[cell.variant].append(key)
    if stored["estimate"][place] != cell.estimate:
        match.estimates[key] = cell.estimate
    stored["variant"][place], stored["estimate"][place] = cell.variant, cell.estimate
    if stored["state"][place] == CellState.REMOVED:
        stored["state"][place] = CellState.QUEUED


def _drop(match: Match, stored: Columns, places: Sequence[int], old: RunSpec, submission: Submission) -> None:
    recipes = [] if reading_changes(old, submission.spec) else [each.recipe_for({}) for each in submission.spec.specs]
    before = (each.recipe_for({}) for each in old.specs)
    same_recipe = {number: recipes.index(recipe) for number, recipe in enumerate(before) if recipe in recipes}
    staying = {
        stored["id"][place]
        for place in places
        if stored["state"][place] == CellState.DONE and stored["score_state"][place] != CellState.FAILED
    }
    axes, replaced = submission.cells[0].params.keys(), {_values(cell.params) for cell in match.new}
    for place in places:
        key, params, variant = (stored[name][place] for name in ("key", "params", "variant"))
        may_stay = variant in same_recipe and params.keys() == axes and _values(params) not in replaced
        if sharded := stored["sharded_cell"][place]:
            # A cell and its shards stay or go together, whichever of them finish before the update is committed.
            may_stay = may_stay and sharded in staying
        if may_stay:
            match.gone_unless_done[key] = stored["id"][place]
            if same_recipe[variant] != variant:
                match.variants[same_recipe[variant]].append(key)
                stored["variant"][place] = same_recipe[variant]
            if stored["state"][place] == CellState.DONE:
                if stored["score_state"][place] != CellState.FAILED:
                    continue
                match.gone.append(key)
        else:
            match.gone.append(key)
        stored["state"][place] = CellState.REMOVED
        if stored["shard"][place] is None:
            match.removed += 1


def outline_after(stored: Columns, new: Sequence[CellSpec]) -> Outline:
    added = Outline.of(new)._asdict()
    return Outline(**{name: [*stored[name], *column] for name, column in added.items()})
