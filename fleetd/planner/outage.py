"""Waiting out a passing outage, such as a download site's rate limit, without charging the cells that it fails.

A failure is taken for an outage if its log names a server, or if several different cells in a row fail alike on pods
that used to pass. The cell and its pod then back off. Each cell, each pod and the pool as a whole has a time limit,
after which failures count again.
"""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetd.planner import symptoms
from fleetd.planner.work import Work

LIMIT_SECONDS = 360  # covers a five-minute quota window
SHORT_LIMIT_SECONDS = 40  # when the grid is the likelier cause: nothing has worked yet, or one cell fails among passes
_PAUSE_SECONDS = (2, 60)
_ALIKE_FAILURES = 4  # cells in a row that make an outage, when their logs name no server
_BROKEN_VALUES = 2  # so many values of one axis, none of which has ever passed, explain a row of failures
_RENEWALS = 2  # further outages that are waited out with no pass in between
_REMEMBERED_FAILURES = 20
_SETUP = -1  # in place of a cell's row


class Failure(NamedTuple):
    work: Work
    pod: str
    error: str
    began_at: float
    follows_a_pass: bool  # its pod has passed a cell, and none since this attempt began
    is_retry: bool  # the cell has already been charged a failure

    @property
    def summary(self) -> str:
        return self.error.partition("\n")[0]


@dataclass
class _Wait:
    since: float
    until: float = 0

    def extend(self, now: float, deadline: float) -> None:
        """Each pause is as long as the outage so far, so the pauses double."""
        least, most = _PAUSE_SECONDS
        self.until = min(deadline, now + min(most, max(least, now - self.since)))


@dataclass
class _PodWait(_Wait):
    failed: list[Work] = field(default_factory=list)


class Record(NamedTuple):
    """What is stored of an outage, so that a restart of the daemon neither extends nor forgets it."""

    since: float  # the first excused failure since the pool's last pass
    limit: float
    summary: str | None = None  # of the failures that were taken for an outage without naming a server
    renewals: int = 0


class History(NamedTuple):
    """What has worked in the pool so far."""

    has_worked: bool  # a cell has passed, or the canary has
    passed_values: Set[tuple[str, str]]  # each an axis and a value


def _is_explained(failures: Sequence[Failure], history: History) -> bool:
    """Whether the cells are those of one or two models, say, that have never worked."""
    for axis in failures[0].work.params:
        values = {(axis, failure.work.params.get(axis, "")) for failure in failures}
        if len(values) <= _BROKEN_VALUES and history.passed_values.isdisjoint(values):
            return True
    return False


class Outage:
    """One pool's recent failures."""

    def __init__(self, record: Record | None = None) -> None:
        self.record = record
        self._cells: dict[int, _Wait] = {}
        self._pods: dict[str, _PodWait] = {}
        self._in_a_row: dict[int, Failure] = {}  # charged since the last pass, by row
        self._last_failure_at = math.inf  # of those that looked like an outage
        self._last_began_at = self._last_pass_at = -math.inf

    # What happened.

    def note_pass(self, work: Work, pod: str, began_at: float, now: float) -> None:
        """A cell that began before the failures may have had its downloads by then, so it does not end an outage."""
        if began_at >= self._last_began_at or not self._is_within_limit(now):
            self.record = None
        self._last_pass_at = now
        self._in_a_row = {row: failure for row, failure in self._in_a_row.items() if failure.began_at > began_at}
        self._pods.pop(pod, None)
        if work.row in self._cells:
            # The outage was real, and is over.
            self._cells.clear()
            for wait in self._pods.values():
                wait.until = 0

    def note_setup_passed(self) -> None:
        self._cells.pop(_SETUP, None)

    def forget_pod(self, pod: str) -> None:
        self._pods.pop(pod, None)

    def is_alike(self, error: str) -> bool:
        """Whether the error looks like an outage by itself, or like those that were taken for the present one."""
        summary = self.record.summary if self.record else None
        return symptoms.names_a_server(error) or error.partition("\n")[0] == summary

    def excuse(self, failure: Failure, now: float, history: History) -> list[Failure]:
        """The failures that are put down to an outage: none, or earlier ones that were charged and then this one."""
        failures = [failure] if self.is_alike(failure.error) else self._add_to_row(failure, history)
        if not failures:
            return []
        self._renew_after_quiet(now)
        is_likely = history.has_worked and not self._looks_like_its_own(failure, now, history)
        if (deadline := self._deadline(failure.work.row, failure.began_at, now, is_likely=is_likely)) is None:
            return []
        if len(failures) > 1 and self.record:
            self.record = self.record._replace(summary=failure.summary)
            self._in_a_row.clear()
        for each in failures:
            self._cells.setdefault(each.work.row, _Wait(now)).extend(now, deadline)
            pod = self._pods.setdefault(each.pod, _PodWait(now))
            pod.failed = [*pod.failed, each.work][-_REMEMBERED_FAILURES:]
            if len(pod.failed) > 1:
                pod.extend(now, deadline)
        return failures

    def excuse_setup(self, error: str, tried_at: float, now: float, history: History) -> bool:
        """Whether a failed `setup` is put down to an outage. If so, the next try backs off."""
        if not symptoms.names_a_server(error):
            return False
        if (deadline := self._deadline(_SETUP, tried_at, now, is_likely=history.has_worked)) is None:
            return False
        self._cells.setdefault(_SETUP, _Wait(now)).extend(now, deadline)
        return True

    def _renew_after_quiet(self, now: float) -> None:
        """Long cells can meet a second outage before any has passed. Cells that always fail late must still stop."""
        if self.record and now - self._last_failure_at > LIMIT_SECONDS and self.record.renewals < _RENEWALS:
            self.record = self.record._replace(since=now, renewals=self.record.renewals + 1)
            self._cells.clear()
            self._pods.clear()
        self._last_failure_at = now

    def _looks_like_its_own(self, failure: Failure, now: float, history: History) -> bool:
        """It fails alone while other cells pass, or shows a mistake and has no value that ever passed."""
        work = failure.work
        if symptoms.names_the_command(failure.error) and history.passed_values.isdisjoint(work.params.items()):
            return True
        others_fail = any(row != work.row and now - wait.since <= LIMIT_SECONDS for row, wait in self._cells.items())
        return not others_fail and work.row in self._cells and self._cells[work.row].since <= self._last_pass_at

    def _deadline(self, row: int, began_at: float, now: float, *, is_likely: bool) -> float | None:
        """None if the cell or the pool had waited long enough when the failed try began."""
        limit = LIMIT_SECONDS if is_likely else SHORT_LIMIT_SECONDS
        record = self.record or Record(now, limit)
        deadline = min(record.since + max(record.limit, limit), self._cells.get(row, _Wait(now)).since + limit)
        if began_at >= deadline:
            return None
        self.record = record._replace(limit=max(record.limit, limit))
        self._last_began_at = max(self._last_began_at, began_at)
        return deadline

    def _add_to_row(self, failure: Failure, history: History) -> list[Failure]:
        """The failures in a row, once they are enough to be taken for an outage."""
        row = failure.work.row
        failed_before_a_pass = row in self._cells or (failure.is_retry and row not in self._in_a_row)
        if failed_before_a_pass or not failure.follows_a_pass or symptoms.names_the_machine(failure.error):
            return []
        self._in_a_row.pop(row, None)
        self._in_a_row[row] = failure
        if len(self._in_a_row) > _REMEMBERED_FAILURES:
            del self._in_a_row[next(iter(self._in_a_row))]
        alike = [each for each in self._in_a_row.values() if each.summary == failure.summary]
        if len(alike) < _ALIKE_FAILURES or _is_explained(alike, history):
            return []
        return alike

    # What follows from it.

    def _is_within_limit(self, now: float) -> bool:
        return self.record is not None and now - self.record.since < self.record.limit

    def is_on(self, now: float) -> bool:
        return self._is_within_limit(now) or bool(self.delayed_cells(now))

    def delayed_cells(self, now: float) -> frozenset[int]:
        return frozenset(row for row, wait in self._cells.items() if now < wait.until and row != _SETUP)

    def failing_pods(self, now: float) -> Mapping[str, Sequence[Work]]:
        """The pods that get one cell at a time until one passes, each with its latest failures."""
        pods = self._pods.items()
        return {name: pod.failed for name, pod in pods if len(pod.failed) > 1 and now - pod.since < LIMIT_SECONDS}

    def is_paused(self, pod: str, now: float) -> bool:
        return pod in self._pods and now < self._pods[pod].until

    def holds_up_setup(self, now: float) -> bool:
        return _SETUP in self._cells and now < self._cells[_SETUP].until

    def is_the_hosts_own(self, pod: str, now: float) -> bool:
        """The pod has been failing for the whole limit, in which others have passed."""
        wait = self._pods.get(pod)
        if not wait or len(wait.failed) < _ALIKE_FAILURES:
            return False
        return now - wait.since >= LIMIT_SECONDS and self._last_pass_at > wait.since

    def holds_up_renting(self, now: float, *, a_pod_is_starting: bool) -> bool:
        """New pods would only wait too. While `setup` fails, they are tried one at a time."""
        setup = self._cells.get(_SETUP)
        if setup and now - setup.since < LIMIT_SECONDS and (now < setup.until or a_pod_is_starting):
            return True
        return self._is_within_limit(now) and bool(self.failing_pods(now))
