"""A pod that is handed to another run keeps what has not changed, and nothing else of the earlier run."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import anyio
import psutil
import pytest

from fleetd.daemon.controllers.jobs import make_job
from fleetd.daemon.controllers.service_log import ServiceLog
from fleetd.remote.connection import SENTINEL
from fleetd.remote.file_update import list_members, update_archive
from fleetd.remote.link import SshLink
from fleetd.results.folder import ResultsFolder
from fleetd.shared.errors import CommandFailed
from fleetd.shared.handover import plan_handover
from fleetd.shared.link import Staged, step_name
from fleetd.shared.offers import Address
from fleetd.shared.states import PodState
from fleetd.shared.text import exports
from tests.user import command_of
from tests.waiting import wait_for

slow = pytest.mark.slow
on_dash = pytest.mark.parametrize("new_pod", ["dash"], indirect=True)
SERVICE = {"run": "sh serve.sh $FLEETD_PORT", "ready": "test -f up"}
SERVED = {"setup": "cat requirements.txt", "prepare": "export MODEL=small", "service": SERVICE}
FILES = {"requirements.txt": "numpy\n", "serve.sh": "echo serving; touch up; exec sleep 600\n", "eval.sh": "echo one\n"}
EVERYTHING = ["setup", "check", "prepare", "service"]


class Shell:
    """A connection with no SSH in it."""

    def __init__(self, pod):
        self._pod, self.sent_bytes, self.cut_at = pod, 0, None

    async def run(self, command, stdin=()):
        data = b"".join(stdin)[: self.cut_at]
        self.sent_bytes += len(data)
        done = subprocess.run(["sh", "-c", command], input=data, capture_output=True, env=self._pod.env)
        if done.returncode:
            raise CommandFailed(done.stderr.decode())
        return done.stdout.partition(SENTINEL)[2]

    async def run_script(self, *parts):
        return (await self.run("sh", [b"echo --fleetd--\n", "".join(parts).encode()])).decode()


class Runs:
    """Runs that follow each other on one pod. Each command notes in a file that it ran."""

    def __init__(self, pod, load, folder):
        self.pod, self._load, self._folder, self._last = pod, load, folder, None
        self.shell, self.work, self._notes = Shell(pod), pod.folder / "work", folder / "ran"
        self.link = SshLink(self.shell, Address("", str(pod.folder)))
        pod.run("hello", pod.nonce)

    def plan(self, files=FILES, secret=None, inherited=None, **keys):
        grid = {"matrix": {"cell": ["true"]}, "run": 'eval "$cell"', "check": "true", "files": sorted(files)} | keys
        for key in {"setup", "check", "download", "prepare"} & grid.keys():
            grid[key] = f"echo {key} >>{self._notes}; {grid[key]}"
        if service := grid.get("service"):
            grid["service"] = service | {"run": f"echo service >>{self._notes}; {service['run']}"}
        secret, bundle = secret or {}, self._folder / "bundle.tar"
        inherited = self.pod.env | (inherited or {}) | secret
        for name in files:
            if (path := self._folder / name).is_dir():
                shutil.rmtree(path)
            elif path.parent.is_file():
                path.parent.unlink()
        with bundle.open("wb") as archive:
            spec = self.spec = self._load(json.dumps(grid | {"secrets": list(secret)}), files, inherited, archive).spec
        self.job = make_job(spec, bundle, {"FLEETD_PORT": "23456"}, secret, inherited)
        last, self._last = self._last, (spec, secret)
        self.handover = last and plan_handover(secrets.token_hex(4), "last", last, self._last, was_set_up=True)

    def submit(self, **grid):
        """The commands that ran, up to the end of a first cell."""
        self.plan(**grid)
        return self.send()

    def send(self):
        self._notes.write_text("")
        if self.handover:
            anyio.run(self.link.hand_over, self.job, self.handover)
        else:
            (self.pod.folder / "image.env").write_text(exports(self.job.inherited))
            anyio.run(self.link.start, self.job)
        if self.pod.ended("setup").passed and self.pod.ended("check").passed:
            self.cell("true")
        return self._notes.read_text().split()

    def cell(self, command):
        step = self.pod.stage(command)
        assert self.pod.ended(step).passed, self.pod.log(step)
        log = self.pod.log(step)
        self.pod.send(forget=[step])
        return log.strip()

    def files(self):
        return sorted(str(path.relative_to(self.work)) for path in self.work.rglob("*"))

    def places_that_hold(self, value):
        paths = [path for path in self.pod.folder.rglob("*") if path.is_file() and value.encode() in path.read_bytes()]
        return paths + [each for each in self.pod.processes() if value in str(each.info["environ"])]


@pytest.fixture
def runs(new_pod, load, tmp_path):
    return Runs(new_pod(), load, tmp_path)


def test_an_edit_to_the_cells_script_sends_that_file_and_runs_only_check(runs):
    files = FILES | {"weights": "w" * 2**20}
    assert runs.submit(files=files, **SERVED) == EVERYTHING
    before = runs.cell("echo $MODEL $FLEETD_PORT $FLEETD_SERVER")
    (runs.pod.folder / "timers").write_text("1 2\n3\n")
    runs.shell.sent_bytes = 0

    assert runs.submit(files=files | {"eval.sh": "echo two\n"}, **SERVED) == ["check"]
    assert runs.shell.sent_bytes < 2**16
    assert runs.cell("sh eval.sh; echo $MODEL $FLEETD_PORT $FLEETD_SERVER") == f"two\n{before}"
    assert anyio.run(runs.link.hello).handover == runs.handover.id
    assert (runs.pod.folder / "timers").read_text() == "1 2\n3\n"
    holds = [word for each in runs.pod.processes() for word in command_of(each) if word.startswith("fleetd-port-")]
    assert [word.split("-")[3] for word in holds] == [before.split()[1]]


@slow
def test_slots_end_with_their_run_and_the_service_that_one_of_them_started_stays(runs):
    def two_at_once():
        meet = "echo >>../met; until [ $(($(wc -l <../met) % 2)) = 0 ]; do sleep 0.05; done; cat ../service"
        steps = [runs.pod.stage(meet, group=1, parallel=2) for _ in range(2)]
        assert all(runs.pod.ended(step).passed for step in steps)
        return {runs.pod.log(step) for step in steps}

    def runners_processes():
        return {each.pid for each in runs.pod.processes() if each.info["environ"]["FLEETD_TAG"].endswith("runner")}

    runs.submit(**SERVED)
    servers, earlier = two_at_once(), runners_processes()
    runs.plan(files=FILES | {"eval.sh": "echo two\n"}, **SERVED)
    anyio.run(runs.link.hand_over, runs.job, runs.handover)
    assert two_at_once() == servers and len(servers) == 1
    assert earlier and not earlier & runners_processes()


@on_dash
def test_a_file_that_an_update_changed_is_sent_again(runs):
    runs.submit()
    with runs.pod._bundle({"eval.sh": "echo two\n"}).open("rb") as bundle:
        archive = b"".join(update_archive(bundle, list_members(bundle), ["eval.sh"], 1000))
    runs.pod.run("update", "0000000001", stdin=archive)
    assert runs.cell("sh eval.sh") == "two"
    runs.submit()
    assert runs.cell("sh eval.sh") == "one"


def test_a_file_that_a_command_wrote_a_secret_to_is_deleted(runs):
    grid = {"setup": "mkdir -p notes; env >notes/setup.txt", "prepare": "echo plain >made.txt"}
    runs.submit(secret={"TOKEN": "the-first-token"}, **grid)
    assert "setup" in runs.submit(**grid)
    assert runs.places_that_hold("the-first-token") == []
    assert {"notes/setup.txt", "made.txt"} <= set(runs.files())


@slow
def test_each_command_runs_again_for_its_own_changes_and_for_those_of_what_it_is_given(runs):
    grid = SERVED | {"files": FILES | {"serve.sh": "cat model.txt; touch up; exec sleep 600\n"}}
    grid["prepare"] = "echo a >model.txt"
    runs.submit(**grid)
    for change, expected in [
        ({"files": grid["files"] | {"requirements.txt": "scipy\n"}}, ["setup", "check"]),
        ({"service": SERVICE | {"ready": "test -e up"}}, ["check"]),
        ({"prepare": "echo a >model.txt; true"}, ["check", "prepare"]),
        ({"prepare": "echo b >model.txt"}, ["check", "prepare", "service"]),
        ({"prepare": "echo b >model.txt; export SIZE=1"}, ["check", "prepare", "service"]),
        ({"setup": "export PATH=/opt/x:$PATH"}, EVERYTHING),
        ({"setup": "export PATH=/opt/x:$PATH; true"}, ["setup", "check"]),
        ({"service": SERVICE | {"run": "sh ./serve.sh $FLEETD_PORT"}}, ["check", "service"]),
        ({"env": {"SEED": "1"}}, EVERYTHING),
    ]:
        grid |= change
        assert (change, runs.submit(**grid)) == (change, expected)
    assert runs.cell("echo $PATH").count("/opt/x") == 1


def test_shipped_files_end_up_as_submitted_and_nothing_else_is_left(runs, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "a").write_text("the user's own")
    first = dict.fromkeys(["edited", "deleted", "gone/deep/x.py", "file", "folder/a", "linked/a", "lib/m.py"], "1")
    runs.submit(files=first, setup="mkdir venv; touch venv/package lib/built.so")
    runs.cell("mkdir new lib/__pycache__; touch answers.json lib/cache new/cache lib/__pycache__/m.pyc")
    by_hand = f"printf 2 >edited; rm deleted; rm -r linked; ln -s {outside} linked; mkdir ro; touch ro/x; chmod 500 ro"
    subprocess.run(["sh", "-ec", by_hand], cwd=runs.work, check=True)

    second = dict.fromkeys(["edited", "deleted", "file/it's b", "folder", "linked/a", "new/a"], "1") | {"lib/m.py": "2"}
    assert runs.submit(files=second, setup="mkdir venv; touch venv/package lib/built.so") == ["check"]
    assert runs.files() == sorted([*second, "file", "linked", "new", "lib", "lib/built.so", "venv", "venv/package"])
    assert {name: (runs.work / name).read_text() for name in second} == second
    assert (outside / "a").read_text() == "the user's own"
    copies = runs.pod.folder / "shipped/copies"
    assert {str(path.relative_to(copies)): path.read_text() for path in copies.rglob("*") if path.is_file()} == second


@slow
@on_dash
def test_a_patch_of_a_shipped_file_is_applied_exactly_once(runs):
    grid = {"setup": 'echo setup >>"$(echo nf | tr n a)"', "prepare": 'echo prepare >>"$(echo nf | tr n b)"'}
    files = {"af": "a\n", "bf": "b\n", "cf": "c\n"}
    runs.submit(files=files, **grid)
    for change, expected in [({"cf": "C\n"}, []), ({"af": "A\n"}, ["setup"]), ({"bf": "B\n"}, ["prepare"])]:
        files |= change
        assert [name for name in runs.submit(files=files, **grid) if name != "check"] == expected
        assert runs.cell("cat af bf") == f"{files['af']}setup\n{files['bf']}prepare"
    runs.submit(files=files)
    assert runs.cell("cat af bf") == "A\nB"


def test_a_removed_secret_is_in_no_file_and_no_process(runs):
    grid = SERVED | {
        "files": FILES | {"serve.sh": "env; touch up; exec sleep 600\n"},
        "setup": "env; export KEPT='a\nb'",
    }
    runs.submit(secret={"TOKEN": "first-token"}, inherited={"MINE": "first-shell"}, **grid)
    assert runs.places_that_hold("first-token") and runs.places_that_hold("first-shell")

    assert runs.submit(inherited={"OTHER": "second"}, **grid) == ["check", "service"]
    assert runs.places_that_hold("first-token") == runs.places_that_hold("first-shell") == []
    assert runs.cell('echo "${TOKEN-none} $OTHER $MODEL $KEPT"') == "none second small a\nb"
    assert "first-token" not in runs.handover.model_dump_json()


@slow
@pytest.mark.parametrize("setup", ["sleep 600 &", 'export URL="x:$(env | grep ^TOK)"', 'echo "$TOKEN" >>token'])
@on_dash
def test_a_setup_that_may_hold_a_changed_secret_runs_again(runs, setup):
    runs.submit(secret={"TOKEN": "first-token"}, setup=setup)
    assert runs.submit(secret={"TOKEN": "first-token"}, setup=setup) == ["check"]
    assert runs.submit(secret={"TOKEN": "second-token"}, setup=setup) == ["setup", "check"]
    assert runs.places_that_hold("first-token") == []


@slow
@on_dash
def test_what_setup_left_running_stays_until_a_grid_has_no_such_commands(runs):
    def lasting():
        tags = [each.info["environ"]["FLEETD_TAG"].partition("/")[2] for each in runs.pod.processes()]
        return {tag for tag in tags if tag in ("service", "step/setup")}

    grid = SERVED | {"setup": "export VENV=1; mkdir venv; while sleep 0.1; do echo tick; done &"}
    runs.submit(**grid)
    assert runs.submit(**grid) == ["check"]
    wait_for(lambda: runs.pod.log("setup").count("tick") > 1)
    assert lasting() == {"service", "step/setup"}

    assert runs.submit() == ["check"]
    assert lasting() == set()
    assert runs.cell("echo ${VENV-no} ${MODEL-no}") == "no no"
    assert runs.files() == sorted(FILES)


@slow
def test_a_setup_that_failed_is_run_again_and_may_make_its_folder_again(runs):
    assert runs.submit(setup="mkdir clone; false") == ["setup"]
    assert runs.submit(setup="mkdir clone", check="false") == ["setup", "setup", "check"]
    assert runs.submit(setup="mkdir clone") == ["check"]
    assert "clone" in runs.files()


def kill_all(pod):
    for process in pod.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@slow
@on_dash
def test_a_halted_pod_keeps_its_setup_and_a_restarted_one_does_not(runs):
    runs.submit(**SERVED)
    runs.pod.send(halt=True)
    assert runs.submit(**SERVED) == ["check", "service"]
    kill_all(runs.pod)
    wait_for(lambda: not runs.pod.report().running)
    assert runs.submit(**SERVED) == EVERYTHING

    kill_all(runs.pod)
    wait_for(lambda: not runs.pod.report().running)
    runs.handover = None
    assert runs.send() == EVERYTHING


@slow
def test_a_handover_that_was_cut_off_or_has_ended_can_be_repeated(runs):
    runs.submit(**SERVED)
    runs.plan(files=FILES | {"eval.sh": "echo two\n"}, **SERVED)
    for runs.shell.cut_at in (0, 1024, 5000):
        with pytest.raises(CommandFailed):
            anyio.run(runs.link.hand_over, runs.job, runs.handover)
        assert runs.cell("sh eval.sh") == "one"
    runs.shell.cut_at = None
    assert anyio.run(runs.link.hello).handover is None
    assert runs.send() == ["check"]
    assert runs.send() == []
    # As if it was cut off after the new runner had started.
    (runs.pod.folder / "data/handover").unlink()
    assert runs.send() == ["check"]
    assert runs.cell("sh eval.sh") == "two"


def copy_service_log(runs, results, *, is_final=True):
    """As a new link does. Returns the pod's log so far."""
    results.mkdir(exist_ok=True)
    run = SimpleNamespace(
        folder=ResultsFolder(results),
        runtime=SimpleNamespace(offload=anyio.to_thread.run_sync),
        credentials=SimpleNamespace(hidden=["a-token"]),
    )
    pool, lease = SimpleNamespace(spec=runs.spec), SimpleNamespace(ready_at=1)
    pod = SimpleNamespace(name="pod", run=run, state=PodState.WORKING, pool=pool, lease=lease)
    anyio.run(lambda: ServiceLog(pod, runs.link).copy(is_final=is_final))
    return run.folder.pod_log("pod").read_text() if run.folder.pod_log("pod").exists() else ""


def test_each_start_of_the_service_is_saved_once_and_for_its_own_run(runs, tmp_path):
    os.mkfifo(said := tmp_path / "said")
    grid = {"files": {"serve.sh": f"echo ${{model-none}} a-token; touch up; exec cat <>{said}"}, "service": SERVICE}
    grid["service"] = SERVICE | {"ready": "rm up"}
    runs.submit(**grid)
    runs.pod.send(stage={step_name(99): Staged({"cell": "true"}, 7, {"model": "b"}, group_name="model=b")})
    assert runs.pod.ended(step_name(99)).passed
    expected = "--- service\nnone ***\n--- service for model=b\nb ***\n"
    wait_for(lambda: copy_service_log(runs, tmp_path / "first") == expected)
    assert copy_service_log(runs, tmp_path / "first") == expected

    runs.plan(**grid)
    anyio.run(runs.link.hand_over, runs.job, runs.handover)
    said.write_text("later\nhalf of a-to")
    wait_for(lambda: copy_service_log(runs, tmp_path / "second", is_final=False) == "--- service for model=b\nlater\n")
    said.write_text("ken")
    wait_for(lambda: (runs.pod.folder / "service.log").read_text().endswith("ken"))
    assert copy_service_log(runs, tmp_path / "second") == "--- service for model=b\nlater\nhalf of ***\n"


@slow
def test_of_a_huge_log_the_start_and_the_end_are_saved(runs, tmp_path):
    runs.submit(files={"serve.sh": "seq 2000000; touch up; exec sleep 600"}, service=SERVICE)
    wait_for(lambda: (runs.pod.folder / "service.log").read_text().endswith("\n2000000\n"))
    assert "2000000" not in copy_service_log(runs, tmp_path / "results", is_final=False)
    lines = copy_service_log(runs, tmp_path / "results").splitlines()
    gap = next(at for at, line in enumerate(lines) if line.endswith("of this log are left out here"))
    assert lines[1:gap] == list(map(str, range(1, gap)))
    assert lines[gap + 1 :] == list(map(str, range(int(lines[gap + 1]), 2000001)))
    assert 8 * 2**20 < sum(map(len, lines)) + len(lines) < 10 * 2**20


FETCHED = SERVED | {"download": 'sh fetch.sh >>"$FLEETD_CACHE/weights"; export WEIGHTS=$FLEETD_CACHE/weights'}
FETCH_FILES = FILES | {"fetch.sh": "echo first\n"}


@slow
def test_a_download_runs_again_only_after_a_change_to_it_and_then_from_nothing(runs):
    assert runs.submit(files=FETCH_FILES, **FETCHED) == ["setup", "check", "download", "prepare", "service"]
    other_changes = FETCHED | {"setup": "true", "prepare": "export MODEL=small; true"}
    assert runs.submit(files=FETCH_FILES | {"eval.sh": "echo two\n"}, **other_changes) == ["setup", "check", "prepare"]
    assert runs.cell('cat "$WEIGHTS"') == "first"

    edited = FETCH_FILES | {"fetch.sh": "echo second\n"}
    assert runs.submit(files=edited, **other_changes) == ["check", "download", "prepare", "service"]
    assert runs.handover.runs_again["download"] == "fetch.sh has changed"
    assert runs.cell('cat "$WEIGHTS"') == "second"

    assert runs.submit(files=edited, **other_changes | {"download": "true"})[1] == "download"
    assert runs.cell('ls "$FLEETD_CACHE"; echo "${WEIGHTS-unset}"') == "unset"


@slow
@on_dash
def test_a_download_runs_again_if_setup_now_exports_something_else(runs):
    download = 'echo "$REVISION" >"$FLEETD_CACHE/revision"'
    runs.submit(setup="export REVISION=1", download=download)
    assert runs.submit(setup="export REVISION=2", download=download) == ["setup", "check", "download"]
    assert runs.cell('cat "$FLEETD_CACHE/revision"') == "2"


@slow
@on_dash
def test_a_cache_that_holds_an_earlier_secret_is_deleted(runs):
    download = 'printenv | grep ^HF_ >"$FLEETD_CACHE/token" || true'
    runs.submit(secret={"HF_TOKEN": "hf_0123456789"}, download=download)
    assert runs.places_that_hold("hf_0123456789")
    assert runs.submit(download=download) == ["check", "download"]
    assert not runs.places_that_hold("hf_0123456789")


@slow
@on_dash
def test_what_a_cell_made_during_a_download_ahead_does_not_reach_the_next_run(runs):
    download = 'if [ -n "${is_next-}" ]; then touch ../began; until [ -e answers ]; do sleep 0.05; done; fi'
    runs.submit(download=download)
    runs.pod.stage("until [ -e ../began ]; do sleep 0.05; done; touch answers")
    assert runs.pod.ended(runs.pod.stage(group=1, is_next="yes")).passed
    runs.submit(download=download)
    assert "answers" not in runs.files()
