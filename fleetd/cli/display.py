"""A run's status and its results, for people."""

import shutil
import sys
from collections.abc import Sequence
from typing import Any

from fleetd.cli.terminal import Json, columns
from fleetd.results.table import as_text, tabulate
from fleetd.shared.text import count, dollars, duration

_MOST_METRICS = 8
_LONGEST_VALUE = 48


def short(pod: str) -> str:
    return pod.rpartition("-")[2]


def _rounded(seconds: float) -> float:
    return round(seconds / 60) * 60 if seconds > 600 else max(1, round(seconds))


def _doing(pod: Json) -> str:
    part = "" if pod["progress"] is None else f"{pod['progress']:.0%}"
    return " ".join(filter(None, (part, pod["note"], pod["cell"])))


def progress(status: Json) -> str:
    cells = status["cells"]
    parts = [f"{cells['done']}/{cells['total']} done"]
    parts += [f"{cells[state]} {state}" for state in ("running", "failed", "cancelled") if cells[state]]
    if status["_live"]:
        parts.append(count(status["pods"]["live"], "pod"))
    if status["_paid"]:
        parts.append(f"{dollars(status['spend'])} of {dollars(status['budget'])}")
        parts += [f"{dollars(status['burn_rate'])}/h"] * status["_live"]
    if status["_live"] and status["eta_seconds"]:
        low, middle, high = (
            duration(_rounded(each)) for each in sorted([status["eta_seconds"], *status["eta_interval"]])
        )
        parts.append(f"about {middle} left" + f" ({low} to {high})" * (low != high))
        if status["_paid"]:
            low, high = map(dollars, status["projected_cost_interval"])
            parts.append(f"about {dollars(status['projected_cost'])} in all" + f" ({low} to {high})" * (low != high))
    return ", ".join(parts)


def pod_table(status: Json, most: int | None = None) -> str:
    pods = status["pods"]["each"]
    rows = [
        [
            short(pod["name"]),
            pod["gpu"],
            f"{dollars(pod['rate'])}/h",
            pod["state"],
            _doing(pod),
        ]
        for pod in pods[:most]
    ]
    text = columns(["POD", "GPU", "PRICE", "STATE", "CELL"], rows, "  ")
    return text + f"\n  and {len(pods) - len(rows)} more" * (len(pods) > len(rows))


def indented(text: str) -> str:
    return text.replace("\n", "\n    ")


def status_text(status: Json) -> str:
    state = status["state"] + (
        f" ({status['_ending']}; its pods are going)" if status["_live"] and status["_ending"] else ""
    )
    lines = [
        f"{status['name']} (run {status['run']}) on {status['provider']}: {state}",
        f"  {progress(status)}",
    ]
    if status["reason"]:
        lines.append(f"  {indented(status['reason'])}")
    if status["pods"]["live"]:
        lines.append(pod_table(status))
    if status["cells"]["failed"]:
        lines += [f"  {failure.splitlines()[0]}" for failure in status["_failures"]]
    return "\n".join(lines)


def _brief(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else as_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _leading_metrics(rows: Sequence[Json]) -> list[str]:
    """Fractions first, then other numbers, each in the order that its own file has: that finds the scores."""
    ranks: dict[str, tuple[int, int]] = {}
    for row in rows:
        for position, (name, value) in enumerate(row["metrics"].items()):
            rank = ({float: 0, int: 1}.get(type(value), 2), position)
            ranks[name] = min(rank, ranks.get(name, rank))
    return sorted(ranks, key=lambda name: ranks[name])


def result_table(rows: Sequence[Json]) -> tuple[str, int]:
    """The table, and the number of metrics that did not fit in it."""
    names = _leading_metrics(rows)
    rows = [row | {"cost": dollars(row["cost"]) if row["cost"] >= 0.0001 else None} for row in rows]
    order = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    hidden = {"attempts", "id", "error"} | (set() if any(row["cost"] for row in rows) else {"cost"})
    for shown in range(min(len(names), _MOST_METRICS), -1, -1):
        header, body = tabulate(rows, sorted(names[:shown], key=order.index))
        kept = [index for index, name in enumerate(header) if name not in hidden]
        text = columns([header[index] for index in kept], [[_brief(line[index]) for index in kept] for line in body])
        if shown <= 1 or max(map(len, text.splitlines())) <= width:
            break
    return text, len(names) - shown
