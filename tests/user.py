"""A user at a shell: a project folder, a home of their own, and the real `fleetd` command."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from fleetd.cli.errors import NoDaemon
from fleetd.cli.transport import Exchange, start_ping
from fleetd.protocol.runs import GetPage, GetResults, GetStatus
from fleetd.shared.files import try_lock
from fleetd.shared.home import Home
from tests.waiting import wait_for

# Nothing listens here, so a test that forgets its stand-in can't reach the real address.
_NOWHERE = "http://127.0.0.1:9/v2"
_REPLY_SECONDS = 90
_STATUS_POLL_SECONDS = 0.15  # each status takes about 10 ms of CPU from the run that the test is waiting for
SCORE = """printf '{"score": %s}' "$((n * 2))" >"$FLEETD_OUT/metrics.json" """


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []  # a cell's short-lived child


class User:
    def __init__(self, folder):
        self.folder, self.project = folder, folder / "project"
        self.home = Home(folder / "home", folder / "home/config.yaml")
        self.project.mkdir(parents=True)
        (folder / "user").mkdir()
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder / "user"), "FLEETD_HOME": str(self.home.path)}
        self.env["MODAL_SERVER_URL"] = _NOWHERE
        self.config = {"listen": "127.0.0.1:0", "providers": {"runpod": {"api_url": _NOWHERE}}}
        self.command = [sys.executable, "-m", "fleetd"]
        self._children = []
        self.configure()

    def configure(self, **providers):
        self.config["providers"] |= providers
        self.home.path.mkdir(exist_ok=True)
        self.home.config.write_text(json.dumps(self.config))

    def grid(self, cells=2, run=SCORE, **keys):
        grid = {"name": "g", "matrix": {"n": list(range(1, cells + 1))}, "run": run} | keys
        (self.project / "grid.yaml").write_text(json.dumps(grid, indent=1))

    def start(self, *arguments, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        child = subprocess.Popen([*self.command, *arguments], cwd=self.project, env=self.env, text=True, **streams)
        self._children.append(child)
        return child

    def finish(self, child, code=0):
        out, err = child.communicate(timeout=200)
        assert "Traceback" not in err, err
        assert code is None or child.returncode == code, f"{out}\n{err}"
        return subprocess.CompletedProcess(child.args, child.returncode, out, err)

    def __call__(self, *arguments, code=0):
        return self.finish(self.start(*arguments), code)

    def submit(self, *flags, code=0):
        return self("submit", "grid.yaml", "--yes", *flags, code=code)

    def status(self):
        return json.loads(self("status", "--json").stdout)

    def ping(self):
        with suppress(NoDaemon), start_ping(self.home) as exchange:
            return exchange.wait(_REPLY_SECONDS)

    def ask(self, request):
        """The running daemon's reply, or None. It costs far less than a command, and starts no daemon."""
        if pong := self.ping():
            with suppress(NoDaemon), Exchange.of(self.home, request, pong.build) as exchange:
                response = exchange.wait(_REPLY_SECONDS)
                return response.body if response and response.status == 200 else None
        return None

    def results(self):
        return self.ask(GetResults(None)) or json.loads(self("results", "--format", "json").stdout)

    def scores(self):
        return [row["metrics"].get("score") for row in self.results()]

    def until(self, condition):
        """Waits for a status."""

        def look():
            status = self.ask(GetStatus(None))
            return status and condition(status) and status

        return wait_for(look, pause=_STATUS_POLL_SECONDS)

    def page(self):
        """The daemon's TCP port."""
        return wait_for(lambda: (page := self.ask(GetPage())) and page["url"])

    def daemon_pid(self):
        pong = self.ping()
        return pong.body if pong else None

    def kill_daemon(self):
        pid = wait_for(self.daemon_pid)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: self.daemon_pid() != pid)

    def daemon_is_down(self):
        lock = try_lock(self.home.lock)
        return lock is not None and not lock.close()

    def every_byte(self):
        return b"".join(path.read_bytes() for path in self.folder.rglob("*") if path.is_file())

    def processes(self):
        """All that came of this user's commands."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.status() != "zombie" and f"{self.folder}/" in f"{process.environ()}{process.cmdline()}":
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def leave(self):
        def none_left():
            for process in (left := self.processes()):
                with suppress(psutil.Error):
                    process.kill()
            return not left

        wait_for(none_left)
        for child in self._children:
            child.communicate()
