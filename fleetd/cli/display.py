"""A run's status as text."""

import math
import time

from fleetd.cli.terminal import Json, columns
from fleetd.shared.log_excerpt import failure_summary
from fleetd.shared.text import count, dollars, duration, printable

_KINDS_WITH_LABEL = ("booting", "draining", "parked", "terminating", "warning")


def short_name(pod: str) -> str:
    return pod.rpartition("-")[2]


def clock(moment: float) -> str:
    """On this machine's clock, with the day if it is far off."""
    return time.strftime("%a %H:%M" if moment - time.time() > 12 * 3600 else "%H:%M", time.localtime(moment))


def pod_state(pod: Json) -> str:
    return f"kept until {clock(pod['kept_until'])}" if pod["kept_until"] else str(pod["state"])


def _rough_duration(seconds: float) -> str:
    """In whole minutes above ten minutes, and otherwise in whole seconds."""
    return duration(round(seconds / 60) * 60 if seconds > 600 else max(1, round(seconds)))


def _interval(low: str, high: str) -> str:
    return "" if low == high else f" ({low} to {high})"


def time_left(status: Json) -> tuple[str, str]:
    """The ETA and its interval, separately, so that they can be styled differently."""
    low, middle, high = map(_rough_duration, sorted([status["eta_seconds"], *status["eta_interval"]]))
    return f"about {middle} left", _interval(low, high)


def projected_cost(status: Json) -> tuple[str, str]:
    low, high = map(dollars, status["projected_cost_interval"])
    return f"about {dollars(status['projected_cost'])} in all", _interval(low, high)


def progress(status: Json) -> str:
    cells = status["cells"]
    parts = [f"{cells['done']}/{cells['total']} done"]
    parts += [f"{cells[state]} {state}" for state in ("running", "failed", "cancelled") if cells[state]]
    if status["_live"]:
        parts.append(count(status["pods"]["live"], "pod"))
    if status["_paid"]:
        parts.append(f"{dollars(status['spend'])} of {dollars(status['budget'])}")
        if status["_live"]:
            parts.append(f"{dollars(status['burn_rate'])}/h")
    if status["_live"] and status["eta_seconds"]:
        parts.append("".join(time_left(status)))
        if status["_paid"]:
            parts.append("".join(projected_cost(status)))
    return ", ".join(parts)


def _pod_row(pod: Json, *, compact: bool) -> dict[str, str]:
    cell = pod["cell"]
    if compact:
        cell = " ".join(value.rpartition("/")[2] or value for value in (pod["params"] or {}).values())
    if len(pod["running"]) > 1:
        cell += f" and {len(pod['running']) - 1} more"
    elapsed = "" if pod["cell_seconds"] is None else duration(round(pod["cell_seconds"]))
    return {
        "POD": short_name(pod["name"]),
        "GPU": pod["gpu"].removeprefix("NVIDIA ").removeprefix("GeForce "),
        "PRICE": f"{dollars(pod['rate'])}/h" if pod["rate"] else "",
        "STATE": pod_state(pod),
        "USE": "" if pod["gpu_use"] is None else f"{pod['gpu_use']:.0%}",
        "AT": elapsed if pod["progress"] is None else f"{pod['progress']:.0%}",
        "CELL": ": ".join(part for part in (pod["note"], cell) if part),
    }


def _pod_columns(pods: list[Json], indent: str, *, compact: bool) -> str:
    rows = [_pod_row(pod, compact=compact) for pod in pods]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return columns(header, [[row[name] for name in header] for row in rows], indent)


def pod_table(status: Json, max_pods: int | None = None, indent: str = "  ", width: float = math.inf) -> str:
    """If the table would be wider than `width`, cells are shown by their values, without the axis names."""
    pods = status["pods"]["each"]
    shown = pods[:max_pods]
    text = _pod_columns(shown, indent, compact=False)
    if max(map(len, text.splitlines())) > width:
        text = _pod_columns(shown, indent, compact=True)
    if len(shown) < len(pods):
        text += f"\n{indent}and {len(pods) - len(shown)} more"
    return text


def indented(text: str) -> str:
    """Indents every line but the first."""
    return text.replace("\n", "\n    ")


def kept_elsewhere(status: Json) -> list[str]:
    return [f"Run {run} has a kept pod; `fleetd reap` ends it." for run in status["_others_keeping"]]


def status_text(status: Json) -> str:
    state = status["state"]
    if status["_live"] and status["_ending"]:
        state += f" ({status['_ending']}; releasing its pods)"
    lines = [
        f"{status['name']} (run {status['run']}) on {status['provider']}: {state}",
        f"  {progress(status)}",
    ]
    if status["reason"]:
        lines.append(f"  {indented(status['reason'])}")
    if status["pods"]["live"]:
        lines.append(pod_table(status))
    if status["cells"]["failed"]:
        lines += [f"  {failure_summary(failure)}" for failure in status["_failures"]]
    return "\n".join([*lines, *kept_elsewhere(status)])


def event_line(event: Json) -> str:
    pod = f"pod {short_name(event['pod'])}: " if event["pod"] and event["kind"] != "canary" else ""
    label = f"{event['kind']}: " if event["kind"] in _KINDS_WITH_LABEL else ""
    return printable(indented(f"{pod}{label}{event['text']}"))
