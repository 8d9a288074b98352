"""What a halted cell leaves in its checkpoint folder."""

from contextlib import suppress

import psutil
import pytest

from tests.waiting import wait_for

LARGE = "head -c 9000 /dev/zero"
OLD = "touch -t 202001010000"
# Each save, and what is left of it.
SAVES = {
    "closed files": ("echo 1 >step; echo 2 >new; mv new state", "whole", ["state", "step"]),
    "an open file of lines": ("exec 4>answers.jsonl; echo 1 >&4", "whole", ["answers.jsonl"]),
    "an open temporary file": ("echo 1 >state; exec 4>state.tmp", "trimmed", ["state"]),
    "half of a pair": (f"echo 1 >config; {OLD} config; echo 1 >model; exec 4>optimizer", "trimmed", ["config"]),
    "an open subfolder": ("mkdir 1 2; echo >1/a; echo >2/a; exec 4>2/b", "trimmed", ["1"]),
    "nothing whole": ("exec 4>state", "", []),
    "a save on TERM": ("trap 'echo saving; echo 1 >state; exit' TERM", "whole", ["state"]),
    "a save that outlasts TERM": ("trap 'echo 1 >state; while :; do sleep 1 || true; done' TERM", "", []),
}


def begin(pod, save):
    pod.start()
    step = pod.stage(f'cd "$FLEETD_CHECKPOINT"; {save}; touch "$FLEETD_OUT/saved"; sleep 100 & wait')
    wait_for((pod.out(step) / "saved").exists)
    return step


def halt(pod, step):
    marker = pod.send(halt=True).markers[step]
    assert marker.cause == "halt"
    assert pod.send(halt=True).markers[step] == marker
    wait_for(lambda: not pod.processes())
    return marker.last_checkpoint, sorted(path.name for path in pod.folder.glob(f"data/checkpoints/{step}/out/*"))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("save", "state", "left"), SAVES.values(), ids=SAVES)
def test_only_what_is_whole_is_left(new_pod, save, state, left):
    pod = new_pod()
    assert halt(pod, begin(pod, save)) == (state, left)


def test_the_newest_large_file_of_a_cell_that_died_unseen_is_not_trusted(new_pod):
    pod = new_pod()
    step = begin(pod, f"{LARGE} >earlier; {OLD} earlier; {LARGE} >latest")
    # The runner first, so that it does not see the cell end.
    for process in sorted(pod.processes(), key=lambda process: process.pid):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert halt(pod, step) == ("trimmed", ["earlier"])
