"""Upgrading fleetd under a home that is in use. The tests use only commands, so they hold across migrations."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.e2e.paid import paid_grid, starts
from tests.user import SCORE, command_of
from tests.waiting import wait_for

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
FIRST_RELEASE = "384198844d9a45505ed207eaf554f6ebfbd04ba3"
RESTARTING = "Restarting the daemon"
NEWER = "runs a newer fleetd"
LIVE_CELLS = 5
# Every start of a cell is recorded on its pod. The first goes through, and the Nth waits for the file gateN.
COUNTED_AND_GATED = (
    'echo "$n" >>/fleetd/data/starts; nth=$(wc -l </fleetd/data/starts); '
    f'until [ "$nth" = 1 ] || [ -e "/fleetd/data/gate$nth" ]; do sleep 0.1; done; {SCORE}'
)


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", FIRST_RELEASE], capture_output=True).returncode:
        pytest.fail(f"These tests need commit {FIRST_RELEASE[:7]}. In a shallow clone, run `git fetch --unshallow`.")
    archive = subprocess.run([*git, "archive", FIRST_RELEASE, "fleetd", "migrations"], capture_output=True, check=True)
    folder = tmp_path_factory.mktemp("first-release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    return folder


@pytest.fixture
def next_release(tmp_path):
    """Today's code with one more comment, installed later. Its version number is the same."""
    folder = tmp_path / "next-release"
    for name in ("fleetd", "migrations"):
        shutil.copytree(REPOSITORY / name, folder / name)
    with (folder / "fleetd/daemon/main.py").open("a") as file:
        file.write("# changed\n")
    return folder


def use_install(user, folder):
    user.env["PYTHONPATH"] = str(folder)


def daemon(user):
    (process,) = [each for each in user.processes() if "serve" in command_of(each)]
    return process


def status(user, run):
    return json.loads(user("status", run, "--json").stdout)


def tables(user, run):
    return [user("results", run, "--format", form).stdout for form in ("table", "csv", "md")]


def rows(user, run):
    return json.loads(user("results", run, "--format", "json").stdout)


def keeps(new, old):
    """Later releases may add keys to JSON."""
    return {key: new[key] for key in old} == old


def open_gate(pod, nth):
    (pod.folder / "volume").mkdir(parents=True, exist_ok=True)
    (pod.folder / f"volume/gate{nth}").touch()


def open_gates(pod):
    for nth in range(2, LIVE_CELLS + 1):
        open_gate(pod, nth)


class OldHome:
    """A home of the first release, with an ended run, and a live run that has one cell done and one running."""

    def __init__(self, user, cloud, first_release, lease="10m"):
        self.user, self.cloud = user, cloud
        use_install(user, first_release)
        # The first release finds a pod's address only in the listing.
        cloud.lists_addresses = True
        paid_grid(user, 3, f'[ "$n" != 2 ] && {SCORE}', name="ended", retries=0, canary=False)
        user.submit(code=1)
        self.ended_status, self.ended_rows = status(user, "ended"), rows(user, "ended")
        self.ended_tables = tables(user, "ended")
        assert self.ended_status["spend"] > 0
        assert [row["state"] for row in self.ended_rows] == ["done", "failed", "done"]

        paid_grid(user, LIVE_CELLS, COUNTED_AND_GATED, name="live", canary=False, limits={"lease": lease})
        self.run_id = user.submit("--detach").stdout.strip()
        wait_for(lambda: keeps(status(user, "live")["cells"], {"done": 1, "running": 1}))
        self.ended_pod, self.pod = cloud.ours
        self.live_spend = status(user, "live")["spend"]
        (self.done_row,) = [row for row in rows(user, "live") if row["state"] == "done"]
        assert daemon(user).environ()["PYTHONPATH"] == str(first_release)

    def kill_daemon(self):
        daemon(self.user).kill()
        wait_for(self.user.daemon_is_down)

    def upgrade(self):
        """Returns what the first command of the new install prints on stderr."""
        use_install(self.user, REPOSITORY)
        stderr = self.user("runs").stderr
        self.cloud.lists_addresses = False
        assert daemon(self.user).environ()["PYTHONPATH"] == str(REPOSITORY)
        assert status(self.user, "live")["spend"] >= self.live_spend > 0
        return stderr

    def check_live_run_finishes(self):
        self.user("wait", "live")
        cells, finished = list(range(1, LIVE_CELLS + 1)), rows(self.user, "live")
        assert (starts(self.cloud), self.cloud.live) == (cells, [])
        assert [(row["metrics"]["score"], row["attempts"]) for row in finished] == [(2 * n, 1) for n in cells]
        assert any(keeps(row, self.done_row) for row in finished)
        assert status(self.user, "live")["spend"] == pytest.approx(self.cloud.ledger - self.ended_pod.bill, rel=0.15)

    def check_ended_run_is_unchanged(self):
        assert tables(self.user, "ended") == self.ended_tables
        assert all(keeps(new, old) for new, old in zip(rows(self.user, "ended"), self.ended_rows, strict=True))
        summary = {key: self.ended_status[key] for key in ("run", "state", "cells", "spend", "budget")}
        assert keeps(status(self.user, "ended"), summary)


@pytest.mark.parametrize("old_daemon", ["killed", "running"])
def test_a_home_of_the_first_release_migrates_whole(user, cloud, first_release, old_daemon):
    home = OldHome(user, cloud, first_release)
    if old_daemon == "killed":
        home.kill_daemon()
        # The second cell is let go while no daemon runs.
        open_gate(home.pod, 2)
    assert (RESTARTING in home.upgrade()) == (old_daemon == "running")
    assert user.submit("--detach").stdout.strip() == home.run_id
    open_gates(home.pod)
    home.check_live_run_finishes()
    # No pod was added, so the first release's runner script ran every cell.
    assert cloud.ours == [home.ended_pod, home.pod]
    home.check_ended_run_is_unchanged()


def test_a_pod_that_the_first_release_parked_is_started_and_its_results_are_fetched(user, cloud, first_release):
    home = OldHome(user, cloud, first_release, lease="10s")
    home.kill_daemon()
    open_gates(home.pod)
    wait_for(lambda: home.pod.status == "EXITED")
    assert home.pod.ended_by == "itself" and len(starts(cloud)) > 1
    cloud.on_create = open_gates
    home.upgrade()
    home.check_live_run_finishes()
    home.check_ended_run_is_unchanged()


def test_a_setting_that_the_running_daemon_does_not_know_still_takes_effect(user, cloud, first_release):
    use_install(user, first_release)
    user.start("serve")
    wait_for(user.daemon_pid)
    paid_grid(user, 1, pods={"disk": "50GB", "results_disk": "17GB"})
    assert "results_disk" in user.submit(code=2).stderr

    use_install(user, REPOSITORY)
    assert RESTARTING in user.submit().stderr
    assert [pod.mount["size"] for pod in cloud.ours] == [17]


def test_the_first_release_is_replaced_despite_its_follower_and_is_then_refused(user, first_release):
    use_install(user, first_release)
    serve = user.start("serve")
    wait_for(user.daemon_pid)
    gate = user.folder / "gate"
    user.grid(1, f"until [ -e {gate} ]; do sleep 0.05; done; {SCORE}")
    follower = user.start("submit", "grid.yaml")
    assert any(line.startswith("Run ") for line in follower.stderr)

    use_install(user, REPOSITORY)
    said = user("status").stderr
    assert f"{RESTARTING} (pid {serve.pid})" in said and "the new one runs in the background" in said
    # With status 0, a service manager does not start the old code again.
    user.finish(serve, code=0)
    assert user.finish(follower, code=None).returncode != 0
    new = daemon(user)

    use_install(user, first_release)
    assert NEWER in user("status", code=2).stderr
    use_install(user, REPOSITORY)
    gate.touch()
    assert RESTARTING not in user("wait").stderr
    assert (daemon(user), [row["metrics"]["score"] for row in rows(user, "g")]) == (new, [2])


def test_stop_ends_a_daemon_of_the_first_release_without_restarting_it(user, first_release):
    use_install(user, first_release)
    user.grid(1)
    user.submit()
    use_install(user, REPOSITORY)
    said = user("stop").stderr
    assert "The daemon has stopped" in said and RESTARTING not in said
    assert user.daemon_is_down()


def test_serve_restarts_in_place_for_a_newer_command_and_refuses_an_older_one(user, next_release):
    serve = user.start("serve")
    wait_for(user.daemon_pid)
    gate = user.folder / "gate"
    user.grid(1, f"until [ -e {gate} ]; do sleep 0.05; done; {SCORE}")
    follower = user.start("submit", "grid.yaml")
    assert any(line.startswith("Run ") for line in follower.stderr)
    wait_for(lambda: user.status()["cells"]["running"])

    use_install(user, next_release)
    commands = [user.start("status") for _ in range(3)]
    assert any([RESTARTING in user.finish(command).stderr for command in commands])  # noqa: C419 (finish them all)
    assert "goes on, but the daemon" in user.finish(follower, code=1).stderr

    use_install(user, REPOSITORY)
    assert f"{NEWER} than this command does, from {next_release}" in user("status", code=2).stderr
    use_install(user, next_release)
    gate.touch()
    assert RESTARTING not in user("wait").stderr
    assert (user.daemon_pid(), [row["attempts"] for row in rows(user, "g")]) == (serve.pid, [1])

    use_install(user, REPOSITORY)
    user("stop")
    assert user.finish(serve).stderr.count("Serving") == 2
