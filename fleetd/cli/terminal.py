"""Data goes to stdout and talk to stderr. Nothing that came from a user or a pod can steer the terminal."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from fleetd.shared.errors import UserError
from fleetd.shared.text import printable

Json = dict[str, Any]


def say(text: str = "") -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(printable(text), flush=True)


def show_json(data: object) -> None:
    print(json.dumps(data, indent=2), flush=True)


def public(data: Json) -> Json:
    return {key: value for key, value in data.items() if not key.startswith("_")}


def ask(question: str) -> str:
    print(f"{question} ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower()


def interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(question: str, *, yes: bool, refusal: str) -> None:
    """`refusal` says what did not happen."""
    if yes:
        return
    if not interactive():
        raise UserError(f"{refusal}: there is no terminal to ask on. Add --yes to go ahead.")
    if ask(f"{question} [y/N]") not in ("y", "yes"):
        raise UserError(f"{refusal}.")


def columns(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> str:
    lines = [[" ".join(printable(text).split()) for text in line] for line in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = (
        [text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)] for line in lines
    )
    return "\n".join(indent + "  ".join(line).rstrip() for line in padded)
