"""Finds the cell or the pod that the user's words name."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fleetd.daemon.manager import Manager
from fleetd.daemon.state.paging import paced
from fleetd.daemon.state.pod import LivePod
from fleetd.shared.errors import UserError
from fleetd.shared.text import count, describe, suggestion, variable_name
from fleetd.store.pages import parse_column
from fleetd.store.tables import Cell, Pod, Run

_LEAST_POD_WORD = 4  # a shorter word is too often the end of a pod's name by chance
_EXAMPLES = 8
_SHARD = re.compile(r"(?:^|[ ,])shard=([0-9]{1,4})(?=$|[ ,])")


class _Cell(NamedTuple):
    key: int
    id: str
    params: dict[str, str]


def _axes(manager: Manager, row: Run) -> list[str]:
    return list(parse_column(next(manager.store.cell_pages(row.id, ["params"]))["params"])[0])


async def _cells_where(manager: Manager, row: Run, matches: Callable[[_Cell], bool]) -> list[_Cell]:
    found: list[_Cell] = []
    async for page in paced(manager.store.cell_pages(row.id, _Cell._fields)):
        found += filter(matches, map(_Cell, page["key"], page["id"], parse_column(page["params"])))
    return found


async def _matching_cells(manager: Manager, row: Run, words: Sequence[str]) -> list[_Cell]:
    if len(words) == 1 and "=" not in words[0]:
        return await _cells_where(manager, row, lambda cell: cell.id.startswith(words[0])) if words[0] else []
    axes = {variable_name(axis): axis for axis in _axes(manager, row)}

    async def having(pairs: Sequence[str]) -> list[_Cell]:
        wanted = {(axes.get(variable_name(axis)), value) for axis, _, value in (pair.partition("=") for pair in pairs)}
        return await _cells_where(manager, row, lambda cell: wanted <= cell.params.items())

    # A value may itself hold a comma or a space, so the words are first taken as they are.
    return await having(words) or await having(" ".join(words).replace(",", " ").split())


def _split_off_shard(manager: Manager, row: Run, words: Sequence[str]) -> tuple[Sequence[str], int | None]:
    """One shard is named as ID.2, or by shard=2 beside its cell, unless an axis has that name."""
    if len(words) == 1 and (found := re.fullmatch(r"(\w+)\.([0-9]{1,4})", words[0])):
        return [found[1]], int(found[2])
    found = next(filter(None, map(_SHARD.search, words)), None)
    if not found or "shard" in map(variable_name, _axes(manager, row)):
        return words, None
    return list(filter(None, (_SHARD.sub("", word).strip(" ,") for word in words))), int(found[1])


async def cell_in(manager: Manager, row: Run, words: Sequence[str]) -> Cell | None:
    """The cell, or the shard that the words name. Raises if they match several of the run's cells."""
    words, shard = _split_off_shard(manager, row, words)
    cells = await _matching_cells(manager, row, words)
    if len(cells) > 1:
        examples = "".join(f"\n  {cell.id}  {describe(cell.params)}" for cell in cells[:_EXAMPLES])
        raise UserError(f"that matches {count(len(cells), 'cell')} of run {row.id}; name one:{examples}")
    if not cells:
        return None
    cell = manager.store.cells_by_key([cells[0].key])[cells[0].key]
    if shard is None:
        return cell
    if shard >= len(shards := manager.store.shards_of(cell)):
        has = f"has shards 0 to {len(shards) - 1}" if shards else "has no shards"
        raise UserError(f"{cell.label} {has}, in run {row.id}.")
    return shards[shard]


def no_match(manager: Manager, row: Run, words: Sequence[str], wanted: str) -> UserError:
    axes = _axes(manager, row)
    unknown = (axis for axis, _, _ in (word.partition("=") for word in words) if axis not in axes)
    advice = suggestion(next(unknown, ""), axes) or "; give an id from `fleetd results`, or axis=value pairs"
    return UserError(f'no {wanted} matches "{" ".join(words)}"{advice}')


async def find_cell(manager: Manager, runs: Sequence[Run], words: Sequence[str], wanted: str) -> tuple[Run, Cell]:
    """In the first of the runs that has it. `wanted` is for the error, such as "cell or pod"."""
    for row in runs:
        if cell := await cell_in(manager, row, words):
            return row, cell
    raise no_match(manager, runs[0], words, wanted)


def cell_words(manager: Manager, row: Run, words: Sequence[str]) -> Sequence[str]:
    """The words that name a cell, if a command follows them. It may begin with an assignment, such as DEBUG=1."""
    if "=" not in words[0]:
        return words[: 2 if words[1:] and re.fullmatch("shard=[0-9]+", words[1]) else 1]
    given = {variable_name(pair.partition("=")[0]) for pair in re.split("[ ,]", words[0])}
    axes_left = set(map(variable_name, _axes(manager, row))).union(["shard"]) - given
    for index, word in enumerate(words[1:], 1):
        axis = variable_name(word.partition("=")[0])
        if axis not in axes_left:
            return words[:index]
        axes_left.remove(axis)
    return words


def pods_called(manager: Manager, words: Sequence[str]) -> Sequence[Pod]:
    """The pods, gone or not, that the words are more likely to mean than a cell."""
    if len(words) != 1 or not words[0]:
        return []
    pods = manager.store.find_pods(words[0])
    if len(words[0]) >= _LEAST_POD_WORD:
        return pods
    return [pod for pod in pods if pod.provider_id == words[0] and live_pod(manager, pod.name)]


def live_pod(manager: Manager, name: str) -> LivePod | None:
    """A pod that is not gone, in the run that has it now."""
    holders = [run for run in manager.runs.values() if name in run.pods]
    return max(holders, key=lambda run: run.row.number).pods[name] if holders else None
