"""A run's cells that no pod holds, longest first, and the pace of those that have finished."""

from bisect import insort
from collections.abc import Iterable
from typing import Any

from fleetd.planner.model import Work

_LEAST_WEIGHT = 0.001


def as_work(cell: Any) -> Work:
    weight = 1 if cell.estimate is None else max(_LEAST_WEIGHT, cell.estimate)
    return Work(cell.key, weight, cell.params, cell.failed_on)


def _order(work: Work) -> tuple[float, int]:
    return -work.weight, work.key


class Queue:
    def __init__(self, cells: Iterable[Work]) -> None:
        self.cells = sorted(cells, key=_order)
        self.weight = sum(work.weight for work in self.cells)
        self.finished = 0
        self._finished_weight = self._finished_seconds = 0.0

    @property
    def pace(self) -> float | None:
        return self._finished_seconds / self._finished_weight if self.finished else None

    def put(self, work: Work) -> None:
        insort(self.cells, work, key=_order)
        self.weight += work.weight

    def take(self, cells: Iterable[Work]) -> None:
        taken = {work.key: work.weight for work in cells}
        self.cells = [work for work in self.cells if work.key not in taken]
        self.weight = self.weight - sum(taken.values()) if self.cells else 0

    def learn(self, work: Work, seconds: float) -> None:
        self.finished += 1
        self._finished_weight += work.weight
        self._finished_seconds += seconds
