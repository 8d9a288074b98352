"""Records each live run's spend and forecast for its report, ever less often as it ages."""

from contextlib import suppress

import anyio

from fleetd.daemon.controllers.containment import report_error
from fleetd.daemon.manager import Manager
from fleetd.daemon.state import events
from fleetd.daemon.state.apply import Reloading, apply
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.snapshot import look_ahead
from fleetd.store.connection import StoreError
from fleetd.store.tables import Sample

_POLL_SECONDS = 1
_PART_OF_AGE = 0.02  # so a day's run has about 400 samples


def _sample(run: LiveRun, now: float) -> Sample:
    if not (ahead := look_ahead(run)):
        return Sample(run_id=run.id, at=now, spend=run.spend)
    eta, projected = ahead.seconds, run.spend + ahead.dollars.middle
    return Sample(
        run_id=run.id, at=now, spend=run.spend, eta_low=eta.low, eta=eta.middle, eta_high=eta.high, projected=projected
    )


def _record(manager: Manager, run: LiveRun, now: float) -> None:
    """One task samples every run, so an error in this run's forecast is contained here."""
    try:
        sample = _sample(run, now)
    except StoreError:
        raise
    except Exception as error:
        report_error(manager.fleet, "recording the history of spend", error, [run.id])
        return
    with suppress(Reloading):
        apply(events.Sampled(run, sample))


async def keep_sampling(manager: Manager) -> None:
    due: dict[LiveRun, float] = {}
    while True:
        await anyio.sleep(_POLL_SECONDS)
        now = manager.runtime.now()
        due = {run: due.get(run, now) for run in manager.runs.values() if not run.is_keeping}
        for run in due:
            # After a time away the spend is a guess, until each pod has been heard of.
            is_known = not run.has_slept(now) and not any(pod.unwatched for pod in run.pods.values())
            if now >= due[run] and is_known and not (run.finishing or run.fatal_error):
                _record(manager, run, now)
                # A forecast costs more on a large run.
                due[run] = now + max(_PART_OF_AGE * (now - run.row.created_at), len(run.pods) / 5, len(run.keys) / 5000)
