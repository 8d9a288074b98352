"""The one way to change a run, a pod or an attempt."""

from fleetd.daemon.state import events
from fleetd.daemon.state.transitions import transition
from fleetd.store.connection import StoreError


class Reloading(Exception):
    """The run is about to be loaded again from the database, and takes no event until then."""


def apply(*batch: events.Event) -> None:
    """Apply events of one run, commit them together, and wake the tasks that they concern.

    If a transition raises, its changes to the database are rolled back. Those in memory can't be, so the run's tasks
    are cancelled and the manager loads the run again, as after a restart. Other runs are not disturbed.
    """
    if not batch:
        return
    run = batch[0].run
    if run.fatal_error and not isinstance(batch[0], events.CancelRequested):
        raise Reloading
    now = run.runtime.now()
    try:
        with run.store.transaction():
            for event in batch:
                transition(event, now)
            stored = run.store.has_changes
    except StoreError:
        raise
    except Exception as error:
        run.fatal_error = error
        run.scope.cancel()
        raise Reloading from error
    for event in batch:
        if stored or not isinstance(event, events.Routine):
            run.wakeup.set()
            if not isinstance(event, events.RunEvent):
                event.pod.mark_changed()
