"""Keeps one task's unexpected error from stopping any other task."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import anyio
import structlog

from fleetd.daemon.state import events
from fleetd.daemon.state.apply import Reloading, apply
from fleetd.daemon.state.fleet import Fleet
from fleetd.shared.tasks import Backoff
from fleetd.shared.text import mask, tail
from fleetd.store.connection import StoreError

T = TypeVar("T")
log = structlog.get_logger()

_RETRY_SECONDS = (1, 30)  # at first, and at the most
_HEALTHY_SECONDS = 300  # after running this long, a task starts again from the shortest pause


def report_error(fleet: Fleet, task: str, error: Exception, run_ids: Iterable[str]) -> str:
    """Log the error, and show it in the status and the log of each run. Returns it as one line."""
    hidden = [secret for run in fleet.runs.values() for secret in run.credentials.hidden]
    line = tail(mask(f"{type(error).__name__}: {error}", hidden), 1)
    text = f'fleetd hit an error while {task}, and is trying again: "{line}". See {fleet.runtime.home.log}'
    log.error("unexpected", task=task, exc_info=error)
    for run_id in run_ids:
        fleet.note_error(run_id, text)
        if run := fleet.runs.get(run_id):
            with suppress(Reloading):
                apply(events.WarnedOnce(run, text))
    return line


async def contained(
    fleet: Fleet, task: str, work: Callable[[], Awaitable[T]], run_ids: Callable[[], Iterable[str]]
) -> T:
    """Call `work` until it returns. `task` completes the phrase "an error while ...".

    Only a database error gets through, because it concerns every run.
    """
    pauses = Backoff(*_RETRY_SECONDS)
    while True:
        began = anyio.current_time()
        try:
            return await work()
        except StoreError:
            raise
        except Reloading:
            pass  # the manager reports its cause
        except Exception as error:
            report_error(fleet, task, error, list(run_ids()))
        if anyio.current_time() - began > _HEALTHY_SECONDS:
            pauses.reset()
        await anyio.sleep(pauses.next())
