"""`serve` and `stop`."""

import gc
import logging
import os
import sys
from collections.abc import Sequence

from fleetd.cli.client import Client
from fleetd.cli.display import pod_state
from fleetd.cli.errors import DaemonError, NotAnswering
from fleetd.cli.liveness import daemon_or_lock
from fleetd.cli.process import end_daemon, find_lock_holder
from fleetd.cli.terminal import Json, confirm, say
from fleetd.cli.transport import RunningDaemon
from fleetd.protocol.build import this_build
from fleetd.protocol.runs import ListRuns
from fleetd.shared.errors import UserError
from fleetd.shared.files import try_lock
from fleetd.shared.home import Home
from fleetd.shared.text import count, dollars


def serve(lock_fd: int | None, *, foreground: bool) -> int:
    """`lock_fd` is the home's lock, inherited from the command or the older daemon that started this one."""
    this_build()  # read now, in case an upgrade replaces the files later
    home = Home.locate()
    lock = daemon_or_lock(home) if lock_fd is None else os.fdopen(lock_fd, "ab")
    if isinstance(lock, RunningDaemon):
        raise UserError(f"a daemon already serves {home.path} (pid {lock.pid}). `fleetd stop` ends it.")
    os.set_inheritable(lock.fileno(), False)

    # The planner's matrices are small, and idle BLAS threads would spin.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Collect garbage more often than a command does, so that no single collection blocks the event loop.
    gc.set_threshold(10_000, 250, 100)
    import anyio
    import structlog

    from fleetd.daemon.main import Daemon
    from fleetd.daemon.monitoring.log_file import log_to
    from fleetd.grid.config import load_config

    echo = None
    if foreground:
        echo = logging.INFO if sys.stderr.isatty() else logging.WARNING
    log_to(home.log, echo=echo)
    try:
        listen = load_config(home.config).listen
    except UserError as error:
        # A mistake in the config must not stop the daemon from managing pods that are billing.
        if lock_fd is None and not any(home.folder("credentials").iterdir()):
            raise
        listen = None
        structlog.get_logger().warning("metrics are not served", why=str(error))
    if foreground:
        say(f"Serving {home.path}; the log is {home.log}")

    async def run() -> None:
        daemon = Daemon(home, lock, listen, foreground=foreground)
        gc.freeze()  # the imported modules are never freed, so garbage collections can skip them
        await daemon.serve()

    anyio.run(run)
    return 0


def _daemon_and_live_runs(home: Home) -> tuple[int | None, list[Json] | None]:
    """The daemon's pid, if one runs, and the live runs, if they can be listed."""
    try:
        found = daemon_or_lock(home, give_up_early=True)
    except NotAnswering as error:
        if error.daemon_pid is None:
            raise
        say(f"The daemon (pid {error.daemon_pid}) does not answer.")
        return error.daemon_pid, None
    pid = None
    if isinstance(found, RunningDaemon):
        pid = found.pid
        if found.build is None or found.build.digest != this_build().digest:
            say(f"The daemon (pid {pid}) runs another version of fleetd.")
            return pid, None
    else:
        found.close()
    if not home.database.exists():
        return pid, []
    with Client(home, start="never") as client:
        try:
            return pid, client.call(ListRuns(only_live=True))
        except DaemonError as error:
            say(str(error))
            return pid, None


def _is_billing(run: Json) -> bool:
    return bool(run["_paid"] and run["pods"]["live"])


def _say_live_runs(live: Sequence[Json]) -> None:
    for run in live:
        state = "is live" if run["_live"] else "has ended"
        summary = f"{run['name']} (run {run['run']}) {state}, with {count(run['pods']['live'], 'pod')}"
        if not _is_billing(run):
            say(f"{summary}.")
            continue
        say(f"{summary}, billing {dollars(run['burn_rate'])}/h.")
        for pod in run["pods"]["each"]:
            say(f"  {pod['name']}  {pod_state(pod)}  {dollars(pod['rate'])}/h")


def stop(*, yes: bool) -> int:
    from fleetd.daemon.state.credentials import CredentialStore

    home = Home.locate()
    pid, listed = _daemon_and_live_runs(home)
    live = listed or []
    _say_live_runs(live)
    # A run's credentials are kept until its last pod is gone, so they show the runs that could not be listed.
    stored = CredentialStore(home).everything()
    with_keys = {run for run, kept in stored.items() if kept.key or any(key for _, key in kept.accounts)}
    unlisted = with_keys - {run["run"] for run in live}
    if unlisted:
        say(f"Pods of run {', '.join(sorted(unlisted))} may be billing; `fleetd pods` asks the provider.")
    may_bill = bool(unlisted) or any(map(_is_billing, live))
    if may_bill and pid:
        confirm("Stop the daemon, and leave those pods billing?", yes=yes, refusal="the daemon goes on")
    home.stopped.touch()
    _end_any_daemon(home, pid)
    say("The daemon has stopped." if pid else "No daemon was running.")
    if live and not any(run["_live"] for run in live):
        say("`fleetd reap` ends a kept pod now. One that can't stop itself stays up until then.")
    elif live or (listed is None and stored):
        say(
            "Pods finish the cells already sent to them. `fleetd wait` resumes the runs; `fleetd reap --all` ends them."
        )
    elif not unlisted:
        say("No run is live, and nothing is billing for one.")
    return 1 if may_bill else 0


def _end_any_daemon(home: Home, pid: int | None) -> None:
    """The daemon may have been replaced while the user read the question, so its pid is looked up again."""
    if holder := find_lock_holder(home):
        pid = holder.pid if holder.is_daemon else None
    elif lock := try_lock(home.lock):
        lock.close()
        return
    if pid and not end_daemon(home, pid):
        raise DaemonError(f"the daemon (pid {pid}) was killed, but has not exited. It may be waiting for a disk.")
