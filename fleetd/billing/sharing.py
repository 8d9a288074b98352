"""Shares a pod's time among the cells that run on it at once."""

from collections.abc import Sequence

Span = tuple[float, float]  # a start and an end


def split_evenly(spans: Sequence[Span]) -> list[float]:
    """The seconds that fall to each span, if each moment is split evenly among the spans that cover it."""
    changes = [(start, 1) for start, end in spans if start < end] + [(end, -1) for start, end in spans if start < end]
    # For each moment, what a span would have got by then if it had been running all along.
    got_by: dict[float, float] = {}
    got, running, previous = 0.0, 0, 0.0
    for moment, change in sorted(changes):
        if running:
            got += (moment - previous) / running
        got_by[moment], previous = got, moment
        running += change
    return [got_by[end] - got_by[start] if start < end else 0 for start, end in spans]


def seconds_covered(spans: Sequence[Span]) -> float:
    """With no moment counted twice."""
    return sum(split_evenly(spans))
