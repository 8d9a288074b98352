"""Works through a run's cells a page at a time, so that a large grid does not hold up the loop."""

from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, TypeVar

import anyio

T = TypeVar("T")

# A request takes several turns of the loop. `sleep(0)` would give it only one turn for each page.
PAUSE_SECONDS = 0.001


class Pace(NamedTuple):
    work_seconds: float  # between two pauses
    pause_seconds: float


FOREGROUND = Pace(0.02, PAUSE_SECONDS)
BACKGROUND = Pace(0.01, 0.02)  # for work that nobody waits for, so that pods and commands come first


async def paced(pages: Iterable[T], pace: Pace = FOREGROUND) -> AsyncIterator[T]:
    """Lets other tasks run between pages, whenever the caller has worked for a while. A small run never waits."""
    resumed_at = anyio.current_time()
    for page in pages:
        if anyio.current_time() - resumed_at >= pace.work_seconds:
            await anyio.sleep(pace.pause_seconds)
            resumed_at = anyio.current_time()
        yield page
