"""Cells, as the planner sees them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Work:
    """A cell that has no result yet."""

    row: int  # its place in the grid
    weight: float  # the seconds that it is expected to take
    rank: float  # the seconds that it may well take; cells start in this order
    params: Mapping[str, str]
    group: int = 0  # its affinity value
    failed_on: str | None = None
    settled: bool = False  # it has been moved so often that it now moves only to an idle pod


@dataclass(frozen=True, slots=True)
class Held:
    """An attempt in a pod's slice."""

    step: str
    work: Work
    recalled: bool = False
