"""A pod whose disks fill up, on real small file systems."""

import subprocess
import time

import pytest

from fleetd.shared.link import Staged, Timers, step_name
from tests.waiting import wait_for

SMALL = "size=8m,nr_inodes=400"
RESULT = 'echo 1 >"$FLEETD_OUT/result"'
# As a large write that fails does on ext4.
LEAVES_ROOM = 'head -c 1000000 /dev/zero >spare; cat /dev/zero >"$FLEETD_OUT/junk" || rm spare'


def with_bytes(folder):
    return f'cat /dev/zero >"{folder}/junk"'


def with_files(folder):
    return f'n=0; while true >"{folder}/junk$n"; do n=$((n + 1)); done; false'


@pytest.fixture
def pod(small_disk, new_pod, tmp_path):
    """Its results and its working folder share one small disk."""
    small_disk(tmp_path / "pod", SMALL)
    return new_pod()


def fill(folder, how):
    subprocess.run(["sh", "-c", how(folder)], capture_output=True)


def assert_goes_on(pod, failed):
    following = pod.stage(RESULT)
    pod.send(forget=[failed])
    assert pod.ended(following).passed
    assert (pod.out(following) / "result").read_text() == "1\n"


@pytest.mark.parametrize(
    "cell",
    [
        with_bytes("$FLEETD_OUT"),
        with_bytes("$FLEETD_OUT") + " || true",
        with_bytes("$FLEETD_CHECKPOINT"),
        with_files("$FLEETD_OUT"),
        "yes",
        LEAVES_ROOM + "; exit 1",
        LEAVES_ROOM + "; sleep 0.2",
    ],
    ids=[
        "outputs",
        "outputs, and exits 0",
        "checkpoint",
        "inodes",
        "log",
        "a little is left",
        "a little is left, and exits 0",
    ],
)
def test_a_cell_that_fills_the_results_disk_fails_alone(pod, cell):
    pod.start()
    step = pod.stage(f'echo begun; until [ -s "$FLEETD_OUT/../log.txt" ]; do sleep 0.01; done; {cell}')
    marker = pod.ended(step)
    assert (marker.disk_full, marker.passed) == ("results", False)
    assert not list(pod.out(step).iterdir()) and not list(pod.folder.glob("data/checkpoints/*/out/*"))
    assert "this attempt filled the disk" in pod.log(step).splitlines()[-1] and len(pod.log(step)) < 200_000
    assert ("begun" in pod.log(step)) == (cell != "yes")
    assert_goes_on(pod, step)


def test_earlier_results_that_fill_the_disk_are_kept_and_hold_up_the_next_cell(pod):
    pod.start()
    earlier = pod.stage('head -c 6000000 /dev/zero >"$FLEETD_OUT/large"')
    cut_short = pod.stage('head -c 3000000 /dev/zero >"$FLEETD_OUT/large" || true')
    held = pod.stage('head -c 3000000 /dev/zero >"$FLEETD_OUT/large"')
    marker = pod.ended(cut_short)
    assert (marker.code, marker.disk_full, marker.passed) == (0, "work", False)
    assert (pod.out(earlier) / "large").stat().st_size == 6_000_000
    wait_for(lambda: (pod.folder / "busy").read_text().startswith("\n"))
    assert held not in pod.report().markers
    pod.send(forget=[earlier, cut_short])
    assert pod.ended(held).passed


@pytest.mark.parametrize("phase", ["setup", "prepare", "service", "run"])
def test_downloads_that_fill_the_disk_are_told_without_our_own_errors(pod, phase):
    pod.start(**{"run": "true", "ready": "false", phase: with_bytes(".")})
    step = "setup" if phase == "setup" else pod.stage()
    assert pod.ended(step).disk_full == "work"
    assert "export" not in pod.log(step) and "was full" in pod.log(step).splitlines()[-1]


def test_a_prepare_that_takes_the_last_byte_runs_again_once_there_is_room(pod):
    pod.start(prepare=f"export MODEL=m; [ -e once ] || {{ touch once; {with_bytes('.')} || true; }}")
    step = pod.stage()
    assert (pod.ended(step).cause, pod.ended(step).disk_full) == ("prepare", "work")
    (pod.folder / "work/junk").unlink()
    assert_goes_on(pod, step)


@pytest.mark.parametrize("how", [with_bytes, with_files])
def test_a_full_cache_on_another_disk_leaves_the_outputs(new_pod, small_disk, tmp_path, how):
    cache, pod = small_disk(tmp_path / "cache", SMALL), new_pod()
    pod.start(setup=f"export HF_HOME={cache}")
    step = pod.stage(f"{RESULT}; exec 2>/dev/null; {how(cache)}")
    assert pod.ended(step).disk_full == "work"
    assert pod.log(step) == f"fleetd: the disk that holds {cache} is full\n"
    assert (pod.out(step) / "result").exists()
    assert_goes_on(pod, step)


def test_only_a_failure_for_lack_of_disk_space_is_called_one(pod):
    pod.start()
    cells = {
        "exit 3": "",
        "echo 'unable to write to file </torch_1_2>: No space left on device'; exit 1": "",
        f"{with_bytes('.')} || {{ rm junk; exit 1; }}": "work",
    }
    assert {cell: pod.ended(pod.stage(cell)).disk_full for cell in cells} == cells


@pytest.mark.parametrize("how", [with_bytes, with_files])
def test_orders_get_through_while_a_cell_keeps_the_disk_full(pod, how):
    pod.start()
    running, queued, late = pod.stage("touch begun; sleep 100"), pod.stage(), step_name(9)
    pod.send(timers=Timers(10, 10, 10))
    wait_for((pod.folder / "work/begun").exists)
    fill(pod.folder / "work", how)

    report = pod.send(timers=Timers(500, 500, 500), stage={late: Staged({})}, take_back=[queued])
    assert report.deferred == {queued, late}
    assert not (pod.folder / f"data/claims/{queued}").exists()
    deadlines = (pod.folder / "timers").read_text().split()
    assert len(deadlines) == 3 and all(int(deadline) > time.time() + 400 for deadline in deadlines)
    with subprocess.Popen(pod.command("watch"), stdout=subprocess.PIPE, text=True, env=pod.env) as watcher:
        assert any(line.startswith(f"markers/{running}:") for line in watcher.stdout)
        watcher.terminate()
    assert pod.send(halt=True).markers[running].cause == "halt"


@pytest.mark.parametrize("how", [with_bytes, with_files])
def test_a_step_that_finds_the_disk_full_is_marked_and_not_run(small_disk, new_pod, tmp_path, how):
    results, pod = small_disk(tmp_path / "pod/data", SMALL), new_pod()
    pod.start()
    blocker, refused = pod.stage("touch begun; until [ -e open ]; do sleep 0.05; done"), pod.stage("touch refused")
    wait_for((pod.folder / "work/begun").exists)
    fill(results, how)
    (pod.folder / "work/open").touch()
    assert pod.ended(blocker).disk_full == "work"
    wait_for(lambda: (pod.folder / "busy").read_text().startswith("\n"))
    # Another program takes all the room that the step's end and its forgetting make.
    fill(results, lambda folder: how(folder).replace("junk", "junk-more"))
    (results / f"markers/{blocker}").rename(results / "taken")
    assert pod.ended(refused).disk_full == "work" and not (pod.folder / "work/refused").exists()
    for junk in results.glob("junk*"):
        junk.unlink()
    assert_goes_on(pod, refused)
