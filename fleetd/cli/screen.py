"""The live display of a run, which fits 80 columns."""

import textwrap
import time

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fleetd.cli import display
from fleetd.cli.terminal import Json
from fleetd.shared.text import count, dollars, duration, printable

_WIDEST_BAR = 60
_FAILURES = 3
_POD_STYLES = {"working": "green", "parked": "yellow", "draining": "yellow", "terminating": "yellow"}


def _line(*parts: tuple[str, str]) -> Text:
    flat = [(printable(text).replace("\n", " ").replace("\t", " "), style) for text, style in parts]
    return Text.assemble(*flat, no_wrap=True, overflow="ellipsis")


def _cells(status: Json) -> Text:
    cells = status["cells"]
    others = [(state, "red" if state == "failed" else "") for state in ("running", "failed", "cancelled")]
    return _line(
        ("Cells  ", "dim"),
        (f"{cells['done']:,}/{cells['total']:,} done", "bold"),
        *((f", {cells[state]:,} {state}", style) for state, style in others if cells[state]),
    )


def _time(status: Json) -> Text:
    if status["eta_seconds"] is None:
        return _line(("Time   ", "dim"), ("not known yet", ""))
    left = status["eta_seconds"]
    ends = time.strftime("%a %H:%M" if left > 12 * 3600 else "%H:%M", time.localtime(time.time() + left))
    about, interval = display.time_left(status)
    return _line(("Time   ", "dim"), (about, "bold"), (f"{interval}, until {ends}", ""))


def _money(status: Json) -> list[Text]:
    spent = f", {dollars(status['spend'])} spent of {dollars(status['budget'])}"
    pods = f" for {count(status['pods']['live'], 'pod')}"
    lines = [_line(("Paying ", "dim"), (f"{dollars(status['burn_rate'])}/h", "bold"), (pods + spent, ""))]
    if status["projected_cost"] is not None:
        about, interval = display.projected_cost(status)
        over = ", which is over the budget" * (status["projected_cost"] > status["budget"])
        lines.append(_line(("Cost   ", "dim"), (about, "bold"), (interval, ""), (over, "red")))
    return lines


def _pods(status: Json, most: int, width: int) -> list[Text]:
    pods = status["pods"]["each"]
    header, *rows = display.pod_table(status, most if len(pods) <= most else most - 1, "", width).splitlines()
    lines = [_line((header, "dim")), *(_line((row, "")) for row in rows)]
    for line, pod in zip(lines[1:], pods, strict=False):
        if (start := line.plain.find(pod["state"])) >= 0:
            line.stylize(_POD_STYLES.get(pod["state"], "cyan"), start, start + len(pod["state"]))
    return lines


def _failure(text: str, width: int) -> list[Text]:
    gist = display.gist(text)
    cell, failed, cause = gist.partition(" failed: ")
    if len(gist) <= width or not failed:
        return [_line((gist, "red"))]
    return [_line((f"{cell} failed:", "red")), _line((f"  {cause}", ""))]


def render(status: Json, width: int, height: int) -> RenderableType:
    state = f"{status['_ending']}; its pods are going" if status["_ending"] else status["state"]
    about = f" on {status['provider']}: {state}, {duration(round(status['_seconds']))}"
    bar = Table.grid(padding=(0, 1))
    bar.add_row(
        ProgressBar(1, status["progress"], min(width - 18, _WIDEST_BAR), complete_style="blue", finished_style="green"),
        f"{status['progress']:.0%} of the work",
    )
    top: list[RenderableType] = [
        Text(),
        _line((status["name"], "bold"), (about, "")),
        bar,
        _cells(status),
        _time(status),
    ]
    top += _money(status) if status["_paid"] else []
    top += [_line((part, "yellow")) for part in textwrap.wrap(status["reason"] or "", width, max_lines=3)]
    failures = status["_failures"][-_FAILURES:] if status["cells"]["failed"] else []
    bottom = [Text(), *(line for text in failures for line in _failure(text, width))] if failures else []
    room = max(2, height - len(top) - len(bottom) - 3)
    return Group(*top, *([Text(), *_pods(status, room, width)] if status["pods"]["live"] else []), *bottom)
