"""A fleet inside one command, for when no daemon runs. The caller holds the home's lock."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any

import structlog
from anyio.from_thread import start_blocking_portal

from fleetd.daemon.desk import Desk
from fleetd.daemon.fleet import Fleet
from fleetd.daemon.journal import log_to
from fleetd.daemon.world import real_world
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.store.database import Store, StoreError

log = structlog.get_logger()


def _readable_store(home: Home, warn: Callable[[str], None]) -> Store:
    try:
        store = Store(home.database)
        store.live_runs()
    except (StoreError, UserError) as error:
        warn(f"{home.database} can't be read ({getattr(error, 'orig', error)}); going on without it")
        return Store(None)
    return store


@asynccontextmanager
async def _desk(home: Home, warn: Callable[[str], None]) -> AsyncIterator[Desk]:
    with closing(_readable_store(home, warn)) as store:
        async with Fleet.open(real_world(home), store, passive=True) as fleet:
            yield Desk(fleet)


@contextmanager
def passive_desk(home: Home, warn: Callable[[str], None]) -> Iterator[Callable[[str, dict[str, Any]], Any]]:
    log_to(home.log)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(_desk(home, warn)) as desk:
        yield lambda verb, arguments: portal.call(desk.call, verb, arguments)
