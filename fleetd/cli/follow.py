"""Follows a run until it ends, with a live display on a terminal and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from fleetd.cli import display, hints
from fleetd.cli.client import Client
from fleetd.cli.errors import DaemonError, NewerDaemon
from fleetd.cli.notes import say_notes
from fleetd.cli.result_table import result_table
from fleetd.cli.terminal import Json, ask, interactive, say, show
from fleetd.protocol.runs import Cancel, Follow, GetPage, GetResults, GetStatus, RunUpdate
from fleetd.shared.text import count, describe, dollars, duration

_MIN_LINE_SECONDS = 2  # between two progress lines
_MAX_LINE_SECONDS = 60  # a line is printed this often even if no cell has changed state
_SUMMARY_ROWS = 60
_SUMMARY_FAILURES = 5
_SUGGEST_IMAGE_SECONDS = 1  # of setup for each pod
_INTERRUPTED = 130  # the usual exit code after Ctrl-C


class _Reporter(Protocol):
    def event(self, event: Json) -> None: ...

    def update(self, status: Json) -> None: ...


class _PlainLines:
    def __init__(self) -> None:
        self._cells: Json = {}
        self._printed_at = 0.0

    def event(self, event: Json) -> None:
        say(f"{time.strftime('%H:%M:%S', time.localtime(event['at']))} {display.event_line(event)}")

    def update(self, status: Json) -> None:
        interval = _MAX_LINE_SECONDS if status["cells"] == self._cells else _MIN_LINE_SECONDS
        if time.monotonic() - self._printed_at >= interval:
            self._cells, self._printed_at = status["cells"], time.monotonic()
            say(f"{time.strftime('%H:%M:%S')} {display.progress(status)}")


@contextmanager
def _reporter() -> Iterator[_Reporter]:
    if sys.stderr.isatty():
        # Not at the top: a script that needs no display need not wait for it to load.
        from fleetd.cli.screen import LiveScreen

        if (screen := LiveScreen()).is_supported:
            with screen.live:
                yield screen
            return
    yield _PlainLines()


class Follower:
    def __init__(self, client: Client, run: str, after_event: int) -> None:
        self._client, self._run, self._last_event = client, run, after_event
        self.events: list[Json] = []

    def until_end(self) -> RunUpdate:
        """Returns the run's final update. If the daemon dies it is restarted, unless `fleetd stop` ended it."""
        self._client.start = "unless stopped"
        last_error = ""
        with _reporter() as reporter:
            while True:
                try:
                    reply = self._client.call(Follow(self._run, self._last_event))
                except NewerDaemon as error:
                    raise DaemonError(f"run {self._run} goes on, but {error}") from None
                except DaemonError as error:
                    if str(error) != last_error:
                        last_error = str(error)
                        reporter.event({"kind": "warning", "pod": None, "text": last_error, "at": time.time()})
                    time.sleep(1)
                    continue
                for event in reply["events"]:
                    self._last_event = event["id"]
                    self.events.append(event)
                    reporter.event(event)
                if not reply["status"]["_live"]:
                    return reply
                if self._client.in_process:
                    raise DaemonError(f"the daemon was stopped. `fleetd wait {self._run}` resumes the run.")
                reporter.update(reply["status"])

    def _say_page_address(self) -> None:
        page = self._client.call(GetPage())
        if page["url"]:
            say(f"Live page: {page['url']}?run={self._run}")
        elif page["trouble"]:
            say(f"warning: {page['trouble']}.")

    def watch(self) -> int:
        """Like `follow`, but Ctrl-C only stops watching."""
        self._say_page_address()
        try:
            return self._summarise(self.until_end())
        except KeyboardInterrupt:
            return _INTERRUPTED

    def follow(self) -> int:
        """Returns the exit code. Ctrl-C offers to cancel the run or to detach from it."""
        self._say_page_address()
        while True:
            try:
                return self._summarise(self.until_end())
            except KeyboardInterrupt:
                if not interactive():
                    self._say_detached()
                    return _INTERRUPTED
                answer = ask("\n[c]ancel the run, [d]etach and let it go on, or Enter to keep watching?")
            if answer.startswith("d"):
                self._say_detached()
                return 0
            if answer.startswith("c"):
                self._client.call(Cancel(self._run))

    def _say_detached(self) -> None:
        say(f"Run {self._run} goes on. Follow it with `fleetd wait`, or end it with `fleetd cancel`.")

    def _summarise(self, reply: RunUpdate) -> int:
        """Prints the results and the cost, and returns the exit code."""
        status = reply["status"]
        rows = self._client.call(GetResults(self._run))
        table, hidden_metrics = result_table(rows[:_SUMMARY_ROWS])
        show(table)
        say_notes(rows)
        self._say_failures(rows)
        say(f"\n{status['name']}: {status['state']} after {duration(status['_seconds'])}; {display.progress(status)}")
        if status["reason"]:
            say(display.indented(status["reason"]))
        spec = self._client.call(GetStatus(self._run))["_spec"]
        say(hints.table_line(spec, self._run, _not_shown(len(rows) - _SUMMARY_ROWS, hidden_metrics)))
        if status["setup"]["pods"]:
            say(_setup_summary(status, spec))
        for advice in hints.parallel_advice(status, spec):
            say(advice)
        say(billing_summary(status, reply["other_rates"]))
        if status["state"] == "done":
            return 0
        for step in hints.next_steps(status, spec, rows, self.events):
            say(step)
        return 1

    def _say_failures(self, rows: list[Json]) -> None:
        already_shown = {event["text"] for event in self.events}
        failed = [row for row in rows if row["state"] == "failed"]
        for row in failed[:_SUMMARY_FAILURES]:
            failure = f"{describe(row['params'])} failed: {row['error']}"
            say(failure.splitlines()[0] if failure in already_shown else display.indented(failure))


def _not_shown(hidden_rows: int, hidden_metrics: int) -> list[str]:
    hidden = []
    if hidden_rows > 0:
        hidden.append(count(hidden_rows, "more row"))
    if hidden_metrics:
        hidden.append(count(hidden_metrics, "more metric"))
    return hidden


def _setup_summary(status: Json, spec: Json) -> str:
    setup = status["setup"]
    text = f"Setup took {duration(setup['seconds'])} over {count(setup['pods'], 'pod')}"
    text += f", for {dollars(setup['cost'])}." if status["_paid"] else "."
    if setup["upload_seconds"]:
        sent = "`files` and `inputs`" if spec.get("input_axes") else "`files`"
        text += f" Of that, {duration(setup['upload_seconds'])} went on uploading {sent}."
    # An image does not spare the upload.
    per_pod = (setup["seconds"] - setup["upload_seconds"]) / setup["pods"]
    if not status["_paid"] or per_pod < _SUGGEST_IMAGE_SECONDS:
        return text
    if setup["upload_seconds"]:
        return f"{text} Baking `setup` with `fleetd image` would save up to {duration(per_pod)} on each pod."
    return f"{text} Baking it with `fleetd image` would save up to that much, and {duration(per_pod)} on each pod."


def _kept_summary(status: Json, other_rates: list[float]) -> str:
    pod = status["pods"]["each"][0]
    name, lines = display.short_name(pod["name"]), [f"Cost so far: {dollars(status['spend'])}."]
    if pod["kept_until"]:
        left = max(0, pod["kept_until"] - time.time())
        price = f"{dollars(pod['rate'])}/h, or up to {dollars(pod['rate'] * left / 3600)} more" if pod["rate"] else ""
        lines += [
            f"Pod {name} is kept until {display.clock(pod['kept_until'])} ({duration(left)}), at {price or 'no cost'}.",
            f"The next `fleetd submit` adopts it, `fleetd ssh {name}` opens a shell there, and `fleetd reap` ends it.",
        ]
    else:
        lines.append(f"Pod {name} is {pod['state']}, at {dollars(pod['rate'])}/h.")
    if other_rates:
        lines.append(f"fleetd also has {_other_pods(other_rates)}; see `fleetd pods`.")
    return "\n".join(lines)


def _other_pods(rates: list[float]) -> str:
    return f"{count(len(rates), 'other pod')} at {dollars(sum(rates))}/h"


def billing_summary(status: Json, other_rates: list[float]) -> str:
    """What an ended run cost, and whether anything is still billing."""
    if status["pods"]["live"]:
        return _kept_summary(status, other_rates)
    if status["_paid"]:
        providers = status["provider"].split(",")
        verb = "lists" if len(providers) == 1 else "list"
        text = f"Cost: {dollars(status['spend'])}. {' and '.join(providers)} {verb} no pod of this run"
    else:
        text = f"Cost: {dollars(0)}. No pod of this run is left"
    if other_rates:
        return f"{text}, but fleetd has {_other_pods(other_rates)}; see `fleetd pods`."
    if status["_paid"]:
        return f"{text}: nothing is billing."
    return f"{text}, and nothing is billing for it."
