"""Turning values into text for people and for shells, safely."""

import difflib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

MASK = "***"
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop whatever could steer a terminal. Of a redrawn line, such as a progress bar, the last stays."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return _CONTROLS.sub("", _ESCAPES.sub("", "\n".join(lines)))


def secret_forms(secrets: Iterable[str]) -> list[str]:
    """What to look for, longest first. A secret of several lines may be printed a line at a time."""
    forms = set()
    for secret in secrets:
        forms |= {secret, *(line for line in secret.splitlines() if len(line) >= 8)}
    # Masking a very short one would mangle everything, and show what it is.
    return sorted((form for form in forms if len(form) >= 4), key=len, reverse=True)


def mask(text: str, secrets: Iterable[str]) -> str:
    for form in secret_forms(secrets):
        text = text.replace(form, MASK)
    return text


def tail(text: str, lines: int = 12) -> str:
    return "\n".join(line[:300] for line in printable(text).strip("\n").splitlines()[-lines:])


def variable_name(axis: str) -> str:
    return axis.replace(".", "_").replace("-", "_")


def exports(variables: Mapping[str, str]) -> str:
    """Shell text that sets the variables. Names that a shell can't hold are left out."""
    return "".join(
        f"export {name}={shlex.quote(value)}\n" for name, value in variables.items() if VARIABLE.fullmatch(name)
    )


def describe(params: Mapping[str, str]) -> str:
    return " ".join(f"{axis}={value}" for axis, value in params.items())


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=likeness)
    return f'; did you mean "{by_lower[close[0]]}"?' if close else ""


def dollars(amount: float) -> str:
    return f"${amount:.4f}" if 0 < amount < 0.01 else f"${amount:,.2f}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m" if minutes else f"{hours}h"
    if minutes:
        return f"{minutes}m{rest:02d}s" if rest else f"{minutes}m"
    return f"{rest}s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
