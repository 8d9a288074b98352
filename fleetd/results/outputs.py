"""Checks that a cell's outputs exist and parse, and reads its metrics from them."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from fleetd.shared.spec import Metrics
from fleetd.shared.text import mask, printable

MAX_JSON_BYTES = 128 * 2**20  # a larger file is kept and checksummed, but not read into memory
MAX_METRICS = 2000
MAX_TEXT = 1000
_NO_VALUE = object()


class BadOutput(Exception):
    """The cell ended well, and what it wrote is not a result."""


def read_outputs(out: Path, patterns: Sequence[str], secrets: Sequence[str] = ()) -> Metrics:
    documents = {}
    for path in _matches(out, patterns):
        name = path.relative_to(out)
        try:
            if (value := _parse(path)) is not _NO_VALUE:
                documents[name] = value
        except (ValueError, RecursionError) as error:
            raise BadOutput(f'output "{printable(str(name))}" is not valid JSON: {error}') from None
    stems = Counter(name.stem for name in documents)
    metrics: Metrics = {}
    for name, value in documents.items():
        prefix = name.stem if stems[name.stem] == 1 else str(name.with_suffix(""))
        alone = len(documents) == 1 and isinstance(value, dict)
        for key, leaf in islice(_flatten(() if alone else (prefix,), value), MAX_METRICS - len(metrics)):
            metrics[_text(key, secrets)] = _text(leaf, secrets) if isinstance(leaf, str) else leaf
    return metrics


def _text(text: str, secrets: Sequence[str]) -> str:
    return mask(text, secrets)[:MAX_TEXT].encode(errors="replace").decode()


def _filled(out: Path, pattern: str) -> list[Path]:
    pattern += "/*" if pattern.endswith("**") else ""
    # A name such as `a[1].json` is meant as written; a folder stands for what is in it.
    found = [out / pattern] if (out / pattern).exists() else sorted(out.glob(pattern))
    files = (file for path in found for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    return [file for file in files if file.is_file() and file.stat().st_size]


def _matches(out: Path, patterns: Sequence[str]) -> list[Path]:
    matches = []
    for pattern in patterns or ["."]:
        if not (files := _filled(out, pattern)):
            there = [printable(str(file.relative_to(out))) for file in _filled(out, ".")[:5]]
            if not there:
                raise BadOutput("wrote no non-empty file to $FLEETD_OUT" + f'; expected "{pattern}"' * bool(patterns))
            raise BadOutput(f'output "{pattern}" is missing or empty; $FLEETD_OUT holds {", ".join(there)}')
        matches += files
    return list(dict.fromkeys(matches))


def _parse(path: Path) -> object:
    suffix = path.suffix.lower()
    if suffix == ".json" and path.stat().st_size <= MAX_JSON_BYTES:
        try:
            return json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            # Many tools write JSON Lines under this suffix.
            if error.msg != "Extra data":
                raise
    elif suffix not in (".jsonl", ".ndjson"):
        return _NO_VALUE
    with path.open("rb") as file:
        while (line := file.readline(MAX_JSON_BYTES)) and len(line) < MAX_JSON_BYTES:
            if line.strip():
                json.loads(line)
    return _NO_VALUE


def _flatten(keys: tuple[str, ...], value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        if len(keys) < 20:
            for key, inner in value.items():
                yield from _flatten((*keys, key), inner)
    elif not isinstance(value, list):
        yield ".".join(keys), None if isinstance(value, float) and not math.isfinite(value) else value
