"""The live display of a run, which fits 80 columns."""

import textwrap
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fleetd.cli import display
from fleetd.cli.terminal import Json
from fleetd.shared.log_excerpt import failure_summary
from fleetd.shared.text import count, dollars, duration, printable

_MAX_BAR_WIDTH = 60
_FAILURES_SHOWN = 3
_EVENT_STYLES = {"failure": "red", "warning": "yellow", "waiting": "yellow", "retry": "yellow", "canary": "green"}
_POD_STYLES = {"working": "green", "parked": "yellow", "draining": "yellow", "terminating": "yellow"}


def _line(*parts: tuple[str, str]) -> Text:
    """One line from (text, style) pairs, cut off at the terminal's edge."""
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
        over = ", which is over the budget" if status["projected_cost"] > status["budget"] else ""
        lines.append(_line(("Cost   ", "dim"), (about, "bold"), (interval, ""), (over, "red")))
    return lines


def _pods(status: Json, max_rows: int, width: int) -> list[Text]:
    pods = status["pods"]["each"]
    # If some pods don't fit, the last row says how many.
    max_pods = max_rows if len(pods) <= max_rows else max_rows - 1
    header, *rows = display.pod_table(status, max_pods, indent="", width=width).splitlines()
    lines = [_line((header, "dim")), *(_line((row, "")) for row in rows)]
    for line, pod in zip(lines[1:], pods, strict=False):
        if (start := line.plain.find(pod["state"])) >= 0:
            line.stylize(_POD_STYLES.get(pod["state"], "cyan"), start, start + len(pod["state"]))
    return lines


def _failure(text: str, width: int) -> list[Text]:
    summary = failure_summary(text)
    cell, failed, cause = summary.partition(" failed: ")
    if len(summary) <= width or not failed:
        return [_line((summary, "red"))]
    return [_line((f"{cell} failed:", "red")), _line((f"  {cause}", ""))]


def render(status: Json, width: int, height: int) -> RenderableType:
    state = f"{status['_ending']}; releasing its pods" if status["_ending"] else status["state"]
    about = f" on {status['provider']}: {state}, {duration(round(status['_seconds']))}"
    bar = Table.grid(padding=(0, 1))
    bar.add_row(
        ProgressBar(
            1, status["progress"], min(width - 18, _MAX_BAR_WIDTH), complete_style="blue", finished_style="green"
        ),
        f"{status['progress']:.0%} of the work",
    )
    top: list[RenderableType] = [
        Text(),
        _line((status["name"], "bold"), (about, "")),
        bar,
        _cells(status),
        _time(status),
    ]
    if status["_paid"]:
        top += _money(status)
    top += [_line((part, "yellow")) for part in textwrap.wrap(status["reason"] or "", width, max_lines=3)]

    failures = []
    if status["cells"]["failed"] and status["_failures"]:
        failures.append(Text())
        for text in status["_failures"][-_FAILURES_SHOWN:]:
            failures += _failure(text, width)

    pods = []
    if status["pods"]["live"]:
        free_rows = max(2, height - len(top) - len(failures) - 3)
        pods = [Text(), *_pods(status, free_rows, width)]
    return Group(*top, *pods, *failures)


class LiveScreen:
    """Prints a run's events, and keeps its status below them for as long as `live` is entered."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self.is_supported = not self._console.is_dumb_terminal
        self.live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)

    def event(self, event: Json) -> None:
        self._console.print(Text(display.event_line(event), _EVENT_STYLES.get(event["kind"], "dim")))

    def update(self, status: Json) -> None:
        self.live.update(render(status, *self._console.size), refresh=True)
