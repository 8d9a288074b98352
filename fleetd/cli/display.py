"""A run's status and its results, for people."""

import math
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from fleetd.cli.terminal import Json, columns
from fleetd.results.table import Row, as_text, leading_metrics, tabulate
from fleetd.shared.text import count, dollars, duration

_MOST_METRICS = 8
_LONGEST_VALUE = 48


def short(pod: str) -> str:
    return pod.rpartition("-")[2]


def _rounded(seconds: float) -> float:
    return round(seconds / 60) * 60 if seconds > 600 else max(1, round(seconds))


def time_left(status: Json) -> tuple[str, str]:
    """The ETA, and its interval."""
    low, middle, high = (duration(_rounded(each)) for each in sorted([status["eta_seconds"], *status["eta_interval"]]))
    return f"about {middle} left", f" ({low} to {high})" * (low != high)


def projected_cost(status: Json) -> tuple[str, str]:
    low, high = map(dollars, status["projected_cost_interval"])
    return f"about {dollars(status['projected_cost'])} in all", f" ({low} to {high})" * (low != high)


def gist(failure: str) -> str:
    """Its cause, and the last line of its log."""
    first, *log = failure.splitlines()
    return "; ".join([first, *log[-1:]])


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
        parts.append("".join(time_left(status)))
        if status["_paid"]:
            parts.append("".join(projected_cost(status)))
    return ", ".join(parts)


def _pod_row(pod: Json, *, terse: bool) -> dict[str, str]:
    cell = (
        " ".join(value.rpartition("/")[2] or value for value in (pod["params"] or {}).values())
        if terse
        else pod["cell"]
    )
    elapsed = "" if pod["cell_seconds"] is None else duration(round(pod["cell_seconds"]))
    return {
        "POD": short(pod["name"]),
        "GPU": pod["gpu"].removeprefix("NVIDIA ").removeprefix("GeForce "),
        "PRICE": f"{dollars(pod['rate'])}/h" if pod["rate"] else "",
        "STATE": pod["state"],
        "USE": "" if pod["gpu_use"] is None else f"{pod['gpu_use']:.0%}",
        "AT": elapsed if pod["progress"] is None else f"{pod['progress']:.0%}",
        "CELL": ": ".join(filter(None, (pod["note"], cell))),
    }


def pod_table(status: Json, most: int | None = None, indent: str = "  ", width: float = math.inf) -> str:
    """Where it is wider than `width`, cells are shown by their values alone."""
    pods = status["pods"]["each"]
    for terse in (False, True):
        rows = [_pod_row(pod, terse=terse) for pod in pods[:most]]
        names = [name for name in rows[0] if any(row[name] for row in rows)]
        text = columns(names, [[row[name] for name in names] for row in rows], indent)
        if max(map(len, text.splitlines())) <= width:
            break
    return text + f"\n{indent}and {len(pods) - len(rows)} more" * (len(pods) > len(rows))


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
        lines += [f"  {gist(failure)}" for failure in status["_failures"]]
    return "\n".join(lines)


def brief(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else as_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def result_table(rows: Sequence[Row]) -> tuple[str, int]:
    """The table, and the number of metrics that did not fit in it."""
    names = leading_metrics(row["metrics"] for row in rows)
    rows = [{**row, "cost": dollars(row["cost"]) if row["cost"] >= 0.0001 else None} for row in rows]
    order = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    hidden = {"attempts", "id", "error"} | (set() if any(row["cost"] for row in rows) else {"cost"})
    cards = any(row["gpu"] not in (None, "CPU") for row in rows)
    for shown in range(min(len(names), _MOST_METRICS), -1, -1):
        header, body = tabulate(rows, sorted(names[:shown], key=order.index))
        kept = [index for index, name in enumerate(header if cards else header[:-1]) if name not in hidden]
        text = columns([header[index] for index in kept], [[brief(line[index]) for index in kept] for line in body])
        if shown <= 1 or max(map(len, text.splitlines())) <= width:
            break
    return text, len(names) - shown
