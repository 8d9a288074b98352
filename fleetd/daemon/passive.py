"""A fleet inside one command, for when no daemon runs."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any

from anyio.from_thread import start_blocking_portal
from sqlalchemy.exc import OperationalError

from fleetd.daemon.desk import Desk
from fleetd.daemon.fleet import Fleet
from fleetd.daemon.journal import log_to
from fleetd.daemon.world import real_world
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.store.database import Store, StoreError


def _readable_store(home: Home, warn: Callable[[str], None], *, locked: bool) -> tuple[Store, bool]:
    """The store, and whether it stands in for one that may well be read again later."""
    if not locked:
        return Store(None), True
    try:
        store = Store(home.database)
        store.live_runs()
    except (StoreError, UserError) as error:
        warn(f"{home.database} can't be read ({getattr(error, 'orig', error)}); going on without it")
        return Store(None), isinstance(error, OperationalError | UserError)
    return store, False


@asynccontextmanager
async def _desk(home: Home, warn: Callable[[str], None], *, locked: bool) -> AsyncIterator[Desk]:
    store, blind = _readable_store(home, warn, locked=locked)
    with closing(store):
        async with Fleet.open(real_world(home), store, passive=True) as fleet:
            fleet.blind = blind
            yield Desk(fleet)


@contextmanager
def passive_desk(
    home: Home, warn: Callable[[str], None], *, locked: bool
) -> Iterator[Callable[[str, dict[str, Any]], Any]]:
    """Without the home's lock, the database is left alone."""
    log_to(home.log)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(_desk(home, warn, locked=locked)) as desk:
        yield lambda verb, arguments: portal.call(desk.call, verb, arguments)
