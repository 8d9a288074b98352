"""Several cells at once, from the grid to the results."""

from pathlib import Path

import pytest

from tests.user import SCORE
from tests.waiting import wait_for

pytestmark = pytest.mark.usefixtures("own_network")


@pytest.mark.slow
def test_cells_share_a_service_and_each_goes_on_from_its_own_checkpoint(user, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    service = {"run": f"echo >>{notes}/services; exec sleep 600", "ready": f"test -s {notes}/services"}
    run = f"""
        if [ ! -f "$FLEETD_CHECKPOINT/state" ]; then
            echo "saved by $n" >"$FLEETD_CHECKPOINT/state"; touch {notes}/began$n; sleep 600
        fi
        cat "$FLEETD_CHECKPOINT/state"; {SCORE}
    """
    user.grid(3, run, parallel=3, service=service, pods={"provider": "local", "max": 1})
    user.submit("--detach")
    wait_for(lambda: len(list(notes.glob("began*"))) == 3)
    # While they run, each checkpoint is copied to this machine.
    wait_for(lambda: len(list(user.project.rglob("state"))) == 3)
    assert (notes / "services").read_text() == "\n"
    user("cancel")
    user.until(lambda status: status["state"] == "cancelled")

    user.submit()
    assert user.scores() == [2, 4, 6]
    logs = [(Path(row["dir"]).parent / "log.txt").read_text() for row in user.results()]
    assert logs == ["saved by 1\n", "saved by 2\n", "saved by 3\n"]


@pytest.mark.slow
def test_cells_with_different_inputs_run_at_once_on_one_pod(user, tmp_path):
    (began := tmp_path / "began").mkdir()
    (user.project / "data").mkdir()
    for number in (1, 2):
        (user.project / f"data/{number}.txt").write_text(f"{number}\n")
    run = f"""
        touch "{began}/$FLEETD_CELL"; until [ "$(ls {began} | wc -l)" -eq 4 ]; do sleep 0.1; done
        n=$((n * 10 + $(cat "$data"))); {SCORE}
    """
    matrix = {"data": ["data/1.txt", "data/2.txt"], "n": [1, 2]}
    user.grid(run=run, matrix=matrix, inputs=["data"], parallel=4, pods={"provider": "local", "max": 1})
    user.submit()
    assert user.scores() == [22, 42, 24, 44]
