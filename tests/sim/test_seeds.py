import re
import subprocess
import sys

import pytest

from tests.sim.seeds import play

SEEDS, AT_ONCE = 300, 5
# Histories of many hours take ten times as long to play, so only the first few are among them.
CHOSEN = [seed for seed in range(2 * SEEDS) if seed % 16 != 7 or seed < 48]


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_the_promises_hold(first):
    for seed in CHOSEN[first : first + AT_ONCE]:
        print(f"replay with: python -m tests.sim.seeds {seed}")
        assert play(seed).state in ("done", "failed", "cancelled", "over_budget")


def without_this_machine(story):
    """A message may name the temporary results folder, and the room on its real disk."""
    return re.sub(r"fleetd-sim-\w+|has room for [\d.,]+ \w+", "", story)


@pytest.mark.slow
def test_a_seed_replays_in_another_process():
    seed = next(seed for seed in range(SEEDS) if play(seed).crashes > 2)
    command = [sys.executable, "-c", f"from tests.sim.seeds import play; print(play({seed}))"]
    replayed = subprocess.run(command, capture_output=True, text=True).stdout
    assert without_this_machine(replayed) == without_this_machine(f"{play(seed)}\n")
