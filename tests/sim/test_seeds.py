import subprocess
import sys

import pytest

from tests.sim.seeds import play

SEEDS, AT_ONCE = 300, 10


@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_the_promises_hold(first):
    for seed in range(first, first + AT_ONCE):
        print(f"replay with: python -m tests.sim.seeds {seed}")
        assert play(seed)[0] in ("done", "failed", "cancelled", "over_budget")


def test_a_pod_that_parks_again_and_again_unseen_is_not_given_up_on_a_guess():
    assert "ran out before" not in play(4046)[2][-1]


def test_a_seed_replays_in_another_process():
    seed = next(seed for seed in range(SEEDS) if play(seed)[1] > 2)
    command = [sys.executable, "-c", f"from tests.sim.seeds import play; print(play({seed}))"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{play(seed)}\n"
