"""The plan's warnings, as `plan` and `submit` show them."""

import json

import pytest


@pytest.mark.slow
def test_warnings_come_first_and_do_not_stop_a_run(user):
    user.grid(run='export CUDA_VISIBLE_DEVICES=0; echo 1 >"$FLEETD_OUT/a"')
    [note] = json.loads(user("plan", "grid.yaml", "--json").stdout)["notes"]
    assert "run sets CUDA_VISIBLE_DEVICES=0" in note
    warning = "  Warning: " + note.replace("warning: ", "")
    assert user("plan", "grid.yaml").stdout.splitlines()[1] == warning
    assert user("submit", "grid.yaml").stderr.splitlines()[1] == warning
    assert [row["state"] for row in user.results()] == ["done", "done"]
