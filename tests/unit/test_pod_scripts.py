"""The pod's scripts, installed in a folder and driven as the daemon drives them."""

import io
import subprocess
from pathlib import Path

import pytest

from fleetd.remote import script, wire
from fleetd.remote.connection import SENTINEL
from fleetd.results.unpack import unpack
from fleetd.shared.link import Staged, step_name
from tests.conftest import lacking
from tests.pods import install
from tests.waiting import wait_for

FIRST_RELEASE = "384198844d9a45505ed207eaf554f6ebfbd04ba3"
NO_ROOM = "trap '' XFSZ; ulimit -f 1\n"


def test_older_scripts_are_replaced(shell, tmp_path):
    (tmp_path / "runner.sh").write_text("older")
    assert install(shell, tmp_path).returncode == 0
    assert (tmp_path / "runner.sh").read_text() == script("runner.sh")
    assert not list(tmp_path.glob(".new*"))


def test_a_pod_with_no_room_keeps_its_older_scripts(shell, tmp_path):
    (tmp_path / "runner.sh").write_text("older")
    assert install(shell, tmp_path, NO_ROOM).returncode == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"runner.sh": "older"}


def test_a_new_pod_with_no_room_fails(shell, tmp_path):
    assert install(shell, tmp_path, NO_ROOM).returncode == 1


def test_a_users_variables_may_have_the_names_of_the_runners(pod):
    names = ["root", "data", "step", "step_folder", "group", "nonce", "spool_file", "shell", "wrapper", "launch_tag"]
    run = f'echo {" ".join(f"${name}" for name in names)} "$from_setup" "$n" >"$FLEETD_OUT/seen"'
    step = step_name(1)
    install(pod.shell, pod.folder)
    pod.start(run, setup="export from_setup=kept", env=dict.fromkeys(names, "mine"))
    pod.send(stage={step: Staged({"n": "7"})})
    wait_for(lambda: pod.report().ended == [step])
    assert (pod.folder / f"data/attempts/{step}/out/seen").read_text().split() == [*["mine"] * len(names), "kept", "7"]


def test_only_the_next_few_attempts_have_folders_and_every_attempt_gets_them(pod):
    gate = pod.folder / "gate"
    steps = [step_name(number) for number in range(1, 61)]
    install(pod.shell, pod.folder)
    pod.start(f'until [ -f {gate} ]; do sleep 0.05; done; echo >"$FLEETD_OUT/a"; echo >"$FLEETD_CHECKPOINT/b"')
    pod.send(stage=dict.fromkeys(steps, Staged({})))
    wait_for(lambda: steps[0] in pod.report().markers)
    assert [pod.out(step).exists() for step in (steps[1], steps[-1])] == [True, False]
    gate.touch()
    pod.ended(steps[-1])
    markers = pod.report().markers
    assert all(markers[step].passed and (pod.out(step) / "a").exists() for step in steps)


def test_a_report_has_every_marker_even_if_grep_fails(pod):
    install(pod.shell, pod.folder)
    pod.start()
    passed, failed = pod.stage("true"), pod.stage("exit 3")
    pod.ended(failed)
    whole = pod.report().markers
    assert (whole[passed].code, whole[failed].code) == (0, 3)
    (broken := pod.folder / "broken").mkdir()
    (broken / "grep").write_text('#!/bin/sh\necho >"$0.ran"; exit 2\n')
    (broken / "grep").chmod(0o755)
    (pod.folder / "image.env").write_text(f"PATH={broken}:$PATH\n")
    assert pod.report().markers == whole
    # Busybox's shell runs its own grep.
    assert (broken / "grep.ran").exists() or "busybox" in str(pod.shell)


def test_a_burst_of_changes_is_not_answered_with_a_report_for_each(pod):
    install(pod.shell, pod.folder)
    pod.start()
    pod.ended("check")
    with subprocess.Popen(pod.command("watch"), stdout=subprocess.PIPE, text=True, env=pod.env) as watcher:
        assert "end\n" in watcher.stdout
        (pipe,) = pod.folder.glob("news.*")
        pipe.write_text("\n" * 200 + "quit\n")
        watcher.wait()
        pod.release()
        assert list(watcher.stdout).count("end\n") < 10


def install_first_release(folder):
    for name in ("common.sh", "steps.sh", "monitor.sh", "bucket.sh", "runner.sh"):
        show = ["git", "-C", Path(__file__).parent, "show", f"{FIRST_RELEASE}:fleetd/remote/{name}"]
        shown = subprocess.run(show, capture_output=True)
        lacking(f"this checkout lacks commit {FIRST_RELEASE[:7]}" if shown.returncode else None)
        (folder / name).write_bytes(shown.stdout)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("has_room", [True, False], ids=["scripts replaced", "scripts kept"])
def test_a_runner_of_the_first_release_is_taken_over_in_the_middle_of_a_cell(pod, has_room):
    under_way, timed_out, withdrawn, halted = map(step_name, range(1, 5))
    install_first_release(pod.folder)
    pod.start('echo "$n" >>starts; until [ -e "gate$n" ]; do sleep 0.05; done; echo "$n" >"$FLEETD_OUT/n"')
    pod.send(stage={under_way: Staged({"n": "1"})})
    starts = pod.folder / "work/starts"
    wait_for(starts.exists)

    assert install(pod.shell, pod.folder, "" if has_room else NO_ROOM).returncode == 0
    assert ((pod.folder / "runner.sh").read_text() == script("runner.sh")) == has_room
    assert wire.parse_report(pod.run("hello", pod.nonce).stdout.decode()).running
    queued = {timed_out: Staged({"n": "2"}, timeout=1), withdrawn: Staged({"n": "3"}), halted: Staged({"n": "4"})}
    pod.send(stage=queued)
    assert pod.send(take_back=[under_way, withdrawn]).taken_back == {withdrawn}

    with subprocess.Popen(pod.command("watch"), stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert any(line.startswith(f"progress {under_way}") for line in watcher.stdout)
            (pod.folder / "work/gate1").touch()
            marker = f"markers/{halted}:" if has_room else f"marker {halted} "
            assert any(line.startswith(marker) for line in watcher.stdout)
        finally:
            watcher.terminate()
    wait_for(lambda: starts.read_text().split() == ["1", "2", "4"])
    final = pod.send(halt=True)
    assert not final.running and final.markers[under_way].passed
    assert [final.markers[step].cause for step in (timed_out, halted)] == ["timeout", "halt"]

    fetched = pod.run("fetch", "attempts", stdin=f"{{ set -- {under_way}; }}".encode())
    stream = io.BytesIO(fetched.stdout.removeprefix(SENTINEL))
    copy = unpack(pod.folder / "fetched", [under_way], [], stream)[under_way]
    assert (copy.folder / "out/n").read_text() == "1\n"
    assert copy.digests == wire.parse_sums(fetched.stderr.decode())[under_way]
    pod.run("release")
    wait_for(lambda: not pod.processes())
