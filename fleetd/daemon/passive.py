"""A fleet inside one command, for when no daemon runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from typing import Any

from anyio.from_thread import start_blocking_portal
from sqlalchemy.exc import OperationalError

from fleetd.daemon.desk import Desk
from fleetd.daemon.fleet import Fleet
from fleetd.daemon.journal import log_to
from fleetd.daemon.world import real_world
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.shared.tasks import Bell
from fleetd.store.database import Store, StoreError

Call = Callable[[str, dict[str, Any]], Any]


class _Host:
    """Calls run in the fleet's own task, so one that the database cuts short is made again without it."""

    def __init__(self, home: Home, warn: Callable[[str], None]) -> None:
        self._home, self._warn = home, warn
        self._pending: tuple[str, dict[str, Any], Future[Any]] | None = None
        self._bell = Bell()

    def ask(self, verb: str, arguments: dict[str, Any], reply: Future[Any]) -> None:
        self._pending = verb, arguments, reply
        self._bell.ring()

    async def serve(self, locked: bool) -> None:
        blind = True
        if locked:
            try:
                await self._serve_from(Store(self._home.database), blind=False)
            except (StoreError, UserError) as error:
                why = getattr(error, "orig", error)
                self._warn(f"{self._home.database} can't be used ({why}); going on without it")
                # One that is locked, full or too new may well be of use again.
                blind = isinstance(error, OperationalError | UserError)
        await self._serve_from(Store(None), blind=blind)

    async def _serve_from(self, store: Store, *, blind: bool) -> None:
        with closing(store):
            async with Fleet.open(real_world(self._home), store, passive=True) as fleet:
                fleet.blind = blind
                while True:
                    if self._pending:
                        await self._answer(Desk(fleet), *self._pending)
                    await self._bell.wait()

    async def _answer(self, desk: Desk, verb: str, arguments: dict[str, Any], reply: Future[Any]) -> None:
        try:
            reply.set_result(await desk.call(verb, arguments))
        except UserError as error:
            reply.set_exception(error)
        self._pending = None


@contextmanager
def passive_desk(home: Home, warn: Callable[[str], None], *, locked: bool) -> Iterator[Call]:
    """Without the home's lock, the database is left alone."""
    log_to(home.log)
    with start_blocking_portal() as portal:
        host = portal.call(_Host, home, warn)
        serving = portal.start_task_soon(host.serve, locked)

        def call(verb: str, arguments: dict[str, Any]) -> Any:
            reply: Future[Any] = Future()
            portal.call(host.ask, verb, arguments, reply)
            wait([reply, serving], return_when=FIRST_COMPLETED)
            return (reply if reply.done() else serving).result()

        try:
            yield call
        finally:
            serving.cancel()
