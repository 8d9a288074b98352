"""The daemon's process: the manager, a private socket for commands, and a read-only TCP port."""

import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import IO

import anyio
import structlog
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fleetd.daemon.api.commands import CommandHandler
from fleetd.daemon.api.handshake import Handshake, refuse_other_build, reply
from fleetd.daemon.api.web import Web
from fleetd.daemon.controllers.containment import contained
from fleetd.daemon.manager import Manager
from fleetd.daemon.monitoring.history import keep_sampling
from fleetd.daemon.monitoring.keep_awake import stay_awake
from fleetd.daemon.monitoring.notifications import keep_notifying
from fleetd.daemon.runtime import real_runtime
from fleetd.protocol.base import Status
from fleetd.protocol.decode import decode_request
from fleetd.protocol.runs import GetPage, Page
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home
from fleetd.shared.tasks import task_group
from fleetd.shared.version import __version__
from fleetd.store.connection import StoreError
from fleetd.store.database import Store
from fleetd.store.trouble import explain

log = structlog.get_logger()

_RESTART_SECONDS = 3
_HOME_CHECK_SECONDS = 1
_BIND_AGAIN_SECONDS = 2


async def _watch_for_offline_reaps(manager: Manager) -> None:
    while True:
        await anyio.sleep(_HOME_CHECK_SECONDS)
        manager.cancel_marked_runs()


_CHORES = {
    "looking for runs that `reap` has cancelled": _watch_for_offline_reaps,
    "keeping this machine awake": stay_awake,
    "recording the history of spend": keep_sampling,
    "sending notifications": keep_notifying,
}


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class Daemon:
    def __init__(self, home: Home, lock: IO[bytes], listen: tuple[str, int] | None, *, foreground: bool) -> None:
        self._home, self._lock = home, lock
        self._handshake = Handshake(lock, foreground=foreground)
        self._web = Web(listen, lambda: self._manager) if listen else None
        self._runtime = real_runtime(home)
        self._manager: Manager | None = None
        self._trouble: str | None = None
        self._requests: set[anyio.CancelScope] = set()
        self._broken = anyio.Event()

    async def serve(self) -> None:
        with suppress(ValueError, OSError):
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(10240, most) if most > 0 else 10240, most))
        # The loop must not wait long behind a thread that unpacks or parses results.
        sys.setswitchinterval(0.0005)
        self._home.stopped.unlink(missing_ok=True)
        log.info("daemon started", pid=os.getpid(), version=__version__)
        commands = [*self._handshake.routes(), Route("/{name}", self._command, methods=["POST"])]
        async with task_group() as tasks:
            tasks.start_soon(self._keep_manager)
            tasks.start_soon(self._watch_home)
            tasks.start_soon(self._host, commands, self._private_socket())
            if self._web:
                tasks.start_soon(self._host_web, self._web)
            with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
                async for _signal in signals:
                    self._exit("it was told to stop")

    def _exit(self, why: str) -> None:
        # Crash-only: there is nothing to wind down, and the next start is the same either way.
        log.info("daemon stopped", why=why)
        os._exit(0)

    def _private_socket(self) -> socket.socket:
        path = self._home.socket
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        path.chmod(0o600)
        return listener

    async def _host_web(self, web: Web) -> None:
        if not (listener := web.bind()):
            log.warning(web.trouble)
        while not listener:
            await anyio.sleep(_BIND_AGAIN_SECONDS)
            listener = web.bind()
        await self._host(web.routes(), listener)

    async def _host(self, routes: list[Route], listener: socket.socket) -> None:
        config = uvicorn.Config(Starlette(routes=routes), log_config=None, access_log=False, lifespan="off", ws="none")
        await _Server(config).serve([listener])

    async def _watch_home(self) -> None:
        """A daemon whose home was deleted holds a lock that no longer keeps out a second one."""
        with suppress(FileNotFoundError):
            while os.path.samestat(os.fstat(self._lock.fileno()), self._home.lock.stat()):
                await anyio.sleep(_HOME_CHECK_SECONDS)
        self._exit("its home was deleted")

    async def _keep_manager(self) -> None:
        """After a database error nothing in memory is trusted, so the manager is built again from the database."""
        while True:
            try:
                with closing(Store(self._home.database)) as store:
                    async with Manager.open(self._runtime, store) as manager:
                        self._manager, self._trouble = manager, None
                        self._broken = anyio.Event()
                        async with task_group() as tasks:
                            for task, chore in _CHORES.items():
                                work = partial(chore, manager)
                                tasks.start_soon(contained, manager.fleet, task, work, manager.runs.keys)
                            await self._broken.wait()
                            tasks.cancel_scope.cancel()
            except Exception as error:
                self._note_trouble(error)
            self._manager = None
            for request in self._requests:
                request.cancel()
            await anyio.sleep(_RESTART_SECONDS)

    def _note_trouble(self, error: Exception) -> None:
        if isinstance(error, StoreError):
            trouble = explain(error, self._home)
        elif isinstance(error, UserError):
            trouble = str(error)
        else:
            trouble = f"the daemon hit an error, and is starting over; see {self._home.log}"
        if trouble != self._trouble:
            log.error("fleet failed", exc_info=error)
        self._manager, self._trouble = None, trouble

    async def _command(self, http: Request) -> Response:
        if refusal := refuse_other_build(http):
            return refusal
        try:
            request = decode_request(http.path_params["name"], await http.body())
        except UserError as error:
            return reply(str(error), Status.REFUSED)
        except ClientDisconnect:
            return reply(None, Status.REFUSED)
        if isinstance(request, GetPage) and self._web:
            return reply(Page(url=self._web.url, trouble=self._web.trouble))
        if manager := self._manager:
            with anyio.CancelScope() as scope:
                self._requests.add(scope)
                try:
                    return reply(await CommandHandler(manager).call(request))
                except UserError as error:
                    return reply(str(error), Status.REFUSED)
                except StoreError as error:
                    self._note_trouble(error)
                    self._broken.set()
                    return reply(self._trouble, Status.NO_DATABASE)
                except Exception:
                    log.exception("command failed", request=type(request).__name__)
                    return reply(f"the daemon hit an error; see {self._home.log}", Status.FAILED)
                finally:
                    self._requests.remove(scope)
        return reply(self._trouble, Status.NOT_READY)
