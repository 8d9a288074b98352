"""Expands `matrix` and `exclude` into each cell's values."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from fleetd.grid.document import Document, Place, Value
from fleetd.shared.text import VARIABLE, count, suggestion, variable_name

Params = dict[str, str]

MAX_CELLS = 1_000_000
MAX_VALUE_BYTES = 100_000  # Linux refuses to start a program with a variable over 128 KiB
# Variables that the shell, the loader or fleetd itself depends on.
_RESERVED = re.compile(
    r"(FLEETD|LD|DYLD|BASH|LC)_.*|PATH|HOME|USER|LOGNAME|SHELL|PWD|OLDPWD|IFS|ENV|LANG|TMPDIR|CDPATH|PS[1-4]|_"
    r"|BASH|BASHOPTS|BASHPID|SHELLOPTS|SHLVL|UID|EUID|PPID|GROUPS|RANDOM|SRANDOM|SECONDS|LINENO|OPTIND|FUNCNAME"
    r"|EPOCHSECONDS|EPOCHREALTIME|PIPESTATUS|HISTCMD|DIRSTACK|PYTHON(PATH|HOME|UNBUFFERED)|CUDA_VISIBLE_DEVICES"
)


def expand(document: Document, matrix: Value, exclude: list[dict[str, Value]]) -> list[Params]:
    if isinstance(matrix, list):
        raise document.error(
            ("matrix",),
            'a list of matrices is not supported by this version of fleetd; write "axis: [a, b]" lines',
        )
    if not isinstance(matrix, dict) or not matrix:
        raise document.error(("matrix",), 'matrix needs at least one axis, such as "seed: [1, 2, 3]"')
    axes = {axis: _axis(document, axis, values) for axis, values in matrix.items()}
    _check_names(document, axes)
    total = math.prod(map(len, axes.values()))
    if total > MAX_CELLS:
        raise document.error(("matrix",), f"{count(total, 'cell')} is over the limit of {MAX_CELLS:,}; split it")
    cells = [
        {name: text for value in combination for name, text in value.items()}
        for combination in itertools.product(*axes.values())
    ]
    return _excluding(document, cells, exclude)


def _axis(document: Document, axis: str, values: Value) -> list[Params]:
    place = ("matrix", axis)
    if isinstance(values, dict):
        raise document.error(
            place,
            f'axis "{axis}": ranges and file sources are not supported by this version; list the values',
        )
    if not values:
        raise document.error(place, f'axis "{axis}" has no values; list some, as in [a, b]')
    if isinstance(values, str):
        raise document.error(place, f'axis "{axis}" must be a list; write [{values}]')
    partial = [dict(_flatten(document, (*place, index), axis, value)) for index, value in enumerate(values)]
    names = dict.fromkeys(name for fields in partial for name in fields)
    full = [{name: fields.get(name, "") for name in names} for fields in partial]
    seen: set[tuple[str, ...]] = set()
    for index, fields in enumerate(full):
        if (texts := tuple(fields.values())) in seen:
            raise document.error((*place, index), f'axis "{axis}" lists "{", ".join(texts)}" twice; remove one')
        seen.add(texts)
    return full


def _flatten(document: Document, place: Place, name: str, value: Value) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        if len(value.encode()) > MAX_VALUE_BYTES:
            raise document.error(place, f'a value of "{name}" is too long for a variable; ship it in "files"')
        yield name, value
    elif isinstance(value, dict) and value:
        for field, inner in value.items():
            if isinstance(inner, dict):
                raise document.error(place, f'field "{field}" of "{name}" must be text; put it in quotes')
            yield from _flatten(document, (*place, field), f"{name}_{field}", inner)
    else:
        raise document.error(
            place,
            f'a value of "{name}" must be text or a record such as {{id: a, size: 8}}; put it in quotes',
        )


def _check_names(document: Document, axes: dict[str, list[Params]]) -> None:
    owners: dict[str, str] = {}
    for axis, values in axes.items():
        for name in values[0]:
            variable = variable_name(name)
            if not VARIABLE.fullmatch(variable):
                problem = "can't be a shell variable; use letters, digits, _ . and -, and start with a letter"
            elif _RESERVED.fullmatch(variable):
                problem = f"would overwrite ${variable}, which is reserved; rename it"
            elif variable in owners:
                problem = f'and "{owners[variable]}" would both be ${variable}; rename one'
            else:
                owners[variable] = name
                continue
            raise document.error(("matrix", axis), f'axis "{name}" {problem}')


def matching(document: Document, place: Place, rule: dict[str, Value], cells: list[Params], key: str) -> set[int]:
    """The cells that a rule under `key` names. It compares text, and must match some."""
    wanted = dict(_conditions(document, place, rule, {variable_name(name): name for name in cells[0]}, key))
    if not wanted:
        raise document.error(place, f"this {key} rule is empty; name an axis and a value")
    for name, texts in wanted.items():
        present = {cell[name] for cell in cells}
        for text in texts - present:
            advice = suggestion(text, present) or "; values are compared as written"
            raise document.error(place, f'{key} matches no cell: "{name}" is never "{text}"{advice}')
    matched = {i for i, cell in enumerate(cells) if all(cell[name] in wanted[name] for name in wanted)}
    if not matched:
        raise document.error(place, f"this {key} rule matches no cell; correct or remove it")
    return matched


def affinity_names(document: Document, matrix: dict[str, Any], axes: list[str], cells: list[Params]) -> tuple[str, ...]:
    """The values that `affinity` names. A record's axis, or one of its fields, brings each field that goes with it."""
    names: dict[str, None] = {}
    for axis in axes:
        known = {variable_name(name): name for name in [*cells[0], *matrix]}
        if (name := known.get(variable_name(axis.removeprefix("$")))) is None:
            advice = suggestion(axis, known) or f"; the axes are {', '.join(matrix)}"
            raise document.error(("affinity",), f'affinity names "{axis}", which is not an axis{advice}')
        for owner, values in matrix.items():
            records = _axis(document, owner, values)
            if name == owner or name in records[0]:
                kinds = len({record.get(name) for record in records})
                along = (field for field in records[0] if len({(r.get(name), r[field]) for r in records}) == kinds)
                names |= dict.fromkeys(records[0] if name == owner else along)
    return tuple(names)


def _excluding(document: Document, cells: list[Params], rules: list[dict[str, Value]]) -> list[Params]:
    dropped: set[int] = set()
    for number, rule in enumerate(rules):
        dropped |= matching(document, ("exclude", number), rule, cells, "exclude")
    if len(dropped) == len(cells):
        raise document.error(("exclude",), "exclude removes every cell; loosen it")
    return [cell for index, cell in enumerate(cells) if index not in dropped]


def _conditions(
    document: Document, place: Place, rule: dict[str, Value], names: dict[str, str], under: str, prefix: str = ""
) -> Iterator[tuple[str, set[str]]]:
    for key, value in rule.items():
        name = prefix + key
        if isinstance(value, dict):
            yield from _conditions(document, (*place, key), value, names, under, f"{name}_")
            continue
        if variable_name(name) not in names:
            advice = suggestion(name, names.values()) or f"; the axes are {', '.join(names.values())}"
            raise document.error((*place, key), f'{under} names "{name}", which is not an axis{advice}')
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise document.error((*place, key), f'{under}: "{name}" must be a value or a list of values')
        yield names[variable_name(name)], set(map(str, texts))
