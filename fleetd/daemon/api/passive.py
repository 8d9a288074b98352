"""Handles requests inside the command's own process, for when no daemon runs or answers."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from typing import Any

from anyio.from_thread import start_blocking_portal
from sqlalchemy.exc import OperationalError

from fleetd.daemon.api.commands import CommandHandler
from fleetd.daemon.manager import Manager
from fleetd.daemon.monitoring.log_file import log_to
from fleetd.daemon.runtime import real_runtime
from fleetd.protocol.base import JsonText, Request
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.shared.tasks import Wakeup
from fleetd.store.connection import StoreError
from fleetd.store.database import Store
from fleetd.store.trouble import is_unwritable

Call = Callable[[Request[Any]], Any]


class _PassiveServer:
    """If the database fails during a request, the request is handled again with a copy of it, or without it."""

    def __init__(self, home: Home, warn: Callable[[str], None]) -> None:
        self._home, self._warn = home, warn
        self._pending: tuple[Request[Any], Future[Any]] | None = None
        self._wakeup = Wakeup()

    def ask(self, request: Request[Any], reply: Future[Any]) -> None:
        self._pending = request, reply
        self._wakeup.set()

    async def serve(self, locked: bool) -> None:
        database_unreadable = True
        if locked:
            try:
                await self._serve_from(Store(self._home.database), database_unreadable=False)
            except (StoreError, UserError) as error:
                why = getattr(error, "orig", error)
                if isinstance(error, StoreError) and is_unwritable(error):
                    await self._serve_from_a_copy(str(why))
                self._warn(f"{self._home.database} can't be used ({why}); going on without it")
                # A database that is locked, full or too new may be usable later, so its runs may go on.
                database_unreadable = isinstance(error, OperationalError | UserError)
        await self._serve_from(Store(None), database_unreadable=database_unreadable)

    async def _serve_from_a_copy(self, why: str) -> None:
        """With the runs known, their results can go to their own folders. Returns only if that fails too."""
        with suppress(StoreError, UserError):
            store = Store(self._home.database, copy=True)
            self._warn(f"{self._home.database} can't be written ({why}); going on without it, from a copy in memory")
            await self._serve_from(store, database_unreadable=True)

    async def _serve_from(self, store: Store, *, database_unreadable: bool) -> None:
        with closing(store):
            async with Manager.open(
                real_runtime(self._home), store, passive=True, database_unreadable=database_unreadable
            ) as manager:
                while True:
                    if self._pending:
                        await self._answer(CommandHandler(manager), *self._pending)
                    await self._wakeup.wait()

    async def _answer(self, handler: CommandHandler, request: Request[Any], reply: Future[Any]) -> None:
        try:
            result = await handler.call(request)
            reply.set_result(json.loads(result.text) if isinstance(result, JsonText) else result)
        except UserError as error:
            reply.set_exception(error)
        self._pending = None


@contextmanager
def passive_commands(home: Home, warn: Callable[[str], None], *, locked: bool) -> Iterator[Call]:
    """Without the home's lock, the database is left alone."""
    log_to(home.log)
    with start_blocking_portal() as portal:
        server = portal.call(_PassiveServer, home, warn)
        serving = portal.start_task_soon(server.serve, locked)

        def call(request: Request[Any]) -> Any:
            reply: Future[Any] = Future()
            portal.call(server.ask, request, reply)
            wait([reply, serving], return_when=FIRST_COMPLETED)
            return (reply if reply.done() else serving).result()

        try:
            yield call
        finally:
            serving.cancel()
