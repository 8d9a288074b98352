"""Sends requests to the home's daemon. Starts or upgrades the daemon when needed, or works without it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Any, Literal, Self, cast

from fleetd.cli import liveness
from fleetd.cli.errors import DaemonError, NewerDaemon, NoDaemon, OutOfAction
from fleetd.cli.process import end_daemon, find_lock_holder, start_daemon, startup_errors
from fleetd.cli.terminal import say
from fleetd.cli.transport import Exchange, RunningDaemon
from fleetd.protocol.base import RESTART_PATH, Reply, Request, Status
from fleetd.protocol.build import this_build
from fleetd.shared.errors import UserError
from fleetd.shared.home import Home

_RECOVERY_SECONDS = 8  # a daemon that hit an error normally recovers sooner than this
_MAX_STARTS = 3
_MAX_UPGRADES = 3

# Whether to start a daemon when none is running. "Stopped" means that `fleetd stop` ended the last daemon.
StartDaemon = Literal["always", "unless stopped", "never"]


class Client:
    def __init__(self, home: Home, start: StartDaemon = "unless stopped") -> None:
        self.home = home
        self.start = start
        self._stack = ExitStack()
        self._call_in_process: Callable[[Request[Any]], Any] | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._starts = self._upgrades = 0  # during the current call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def in_process(self) -> bool:
        """Whether this process handles the requests itself, in place of a daemon."""
        return self._call_in_process is not None

    def has_daemon(self) -> bool:
        """Whether a daemon is running already."""
        found = liveness.daemon_or_lock(self.home)
        if isinstance(found, RunningDaemon):
            return True
        found.close()
        return False

    def call(self, request: Request[Reply]) -> Reply:
        """If the daemon dies during the call, the request goes to the next daemon."""
        self._starts = self._upgrades = 0
        waited = waited_on_error = 0.0
        # The daemon is pinged first. A request sent to a suspended daemon would be carried out whenever it resumed.
        while daemon := self._connect():
            with suppress(NoDaemon):
                status, reply, _ = liveness.send(self.home, request)
                if status == Status.OK:
                    return cast(Reply, reply)
                if status == Status.REFUSED:
                    raise UserError(reply)
                if status == Status.NOT_READY and reply:
                    waited_on_error += liveness.POLL_SECONDS
                if status == Status.FAILED:
                    raise DaemonError(reply)
                if status == Status.NO_DATABASE or waited_on_error > _RECOVERY_SECONDS:
                    raise OutOfAction(reply, daemon.pid)
            time.sleep(liveness.POLL_SECONDS)
            waited += liveness.POLL_SECONDS
            if waited > liveness.GIVE_UP_SECONDS:
                raise DaemonError(f"the daemon (pid {daemon.pid}) is still not ready; see {self.home.log}")
        assert self._call_in_process
        return cast(Reply, self._call_in_process(request))

    def work_in_process(self, lock: IO[bytes] | None = None) -> None:
        """Handle later requests in this process. Without the home's lock, they can't use the database."""
        from fleetd.daemon.api.passive import passive_commands

        if lock:
            self._stack.enter_context(lock)
        self._call_in_process = self._stack.enter_context(passive_commands(self.home, say, locked=bool(lock)))

    def _connect(self) -> RunningDaemon | None:
        """A daemon of this build that has just answered a ping, or None if this process handles the requests."""
        while not self.in_process:
            found = liveness.daemon_or_lock(self.home, give_up_early=self.start == "never")
            if not isinstance(found, RunningDaemon):
                self._start_daemon_or_take_its_place(found)
            elif this_build().is_newer_than(found.build):
                self._upgrade(found)
            elif found.build and found.build.is_newer_than(this_build()):
                raise NewerDaemon(
                    f"the daemon (pid {found.pid}) runs a newer fleetd than this command does, from "
                    f"{found.build.folder}. Use that install, or end the daemon with `fleetd stop`. "
                    "If you upgraded while this command or Python session was running, start it again."
                )
            else:
                return found
        return None

    def _start_daemon_or_take_its_place(self, lock: IO[bytes]) -> None:
        wanted = self.start == "always" or (self.start == "unless stopped" and not self.home.stopped.exists())
        if not (wanted or self._upgrades):
            self.work_in_process(lock)
            return
        self._starts += 1
        if self._starts > _MAX_STARTS:
            lock.close()
            raise DaemonError(f"the daemon does not start:\n{startup_errors(self.home)}")
        self._children = [child for child in self._children if child.poll() is None]
        self._children.append(start_daemon(self.home, lock))

    def _upgrade(self, daemon: RunningDaemon) -> None:
        self._upgrades += 1
        if self._upgrades > _MAX_UPGRADES:
            raise DaemonError(
                f"the daemon (pid {daemon.pid}) still runs an older fleetd after {_MAX_UPGRADES} restarts. "
                "If a service starts it, point that service at this install."
            )
        if self._upgrades == 1:
            say(f"Restarting the daemon (pid {daemon.pid}), which runs an older fleetd. Live runs go on.")
            if daemon.build:
                self._restart_in_place()
                return
        else:
            # An older command that follows a run has started its own daemon again. It does not do so after a `stop`.
            self.home.stopped.touch()
        holder = find_lock_holder(self.home)
        if holder and holder.pid == daemon.pid and holder.in_foreground:
            say(
                "That daemon was started with `fleetd serve`, and the new one runs in the background. "
                "To return it to your terminal or service, run `fleetd stop`, then start it there."
            )
        end_daemon(self.home, daemon.pid)

    def _restart_in_place(self) -> None:
        """The daemon keeps its pid and its lock, so it stays with its terminal or service manager."""
        install = {"python": sys.executable, "pythonpath": os.environ.get("PYTHONPATH")}
        with suppress(NoDaemon), Exchange(self.home, RESTART_PATH, json.dumps(install).encode()) as exchange:
            exchange.wait(liveness.WARN_SECONDS)
