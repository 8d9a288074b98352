"""Looking at one cell: `show`, `ssh CELL` and `wait --timeout`, at a shell and from Python."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

import fleetd
from tests.e2e.paid import gated, open_gates, paid_grid
from tests.user import SCORE

pytestmark = pytest.mark.usefixtures("own_network")

PROMPT = """it's "$HOME", `id`; a=b\nand a second line"""


@pytest.mark.slow
def test_a_served_grid_is_looked_at_while_it_runs_and_afterwards(user):
    gate = user.folder / "gate"
    user.grid(
        matrix={"n": [1, 2], "prompt": [PROMPT]},
        affinity="n",
        env={"COLOR": "red"},
        overrides=[{"when": {"n": 2}, "env": {"COLOR": "blue"}}],
        prepare='export WEIGHTS="weights-$n"',
        service={"run": "sleep 600"},
        pods={"max": 1},
        run=f"mkdir {user.folder}/first || until [ -e {gate} ]; do sleep 0.1; done; {SCORE}",
    )
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] and status["cells"]["running"])
    first, second = (row["params"]["n"] for row in sorted(user.results(), key=lambda row: row["state"]))
    colors = {"1": "red", "2": "blue"}
    assert "has not ended after 0s, and goes on" in user("wait", "--timeout", "0", code=1).stderr
    assert json.loads(user("show", f"n={second}", "--json").stdout)["state"] == "running"

    look = 'printf "%s|" "$n" "$COLOR" "$WEIGHTS" "$prompt"; echo \'{"score": -1}\' >"$FLEETD_OUT/wrong.json"'
    running = user("ssh", f"n={second}", look)
    assert running.stdout == f"{second}|{colors[second]}|weights-{second}|{PROMPT}|"
    assert "another group" not in running.stderr
    earlier = user("ssh", f"n={first}", "DEBUG=on", "printenv", "DEBUG", "WEIGHTS", "COLOR")
    assert earlier.stdout.split() == ["on", f"weights-{first}", colors[first]]
    assert "now serves another group" in earlier.stderr

    gate.touch()
    user("wait", "--timeout", "1h")
    assert [row["metrics"] for row in user.results()] == [{"score": 2}, {"score": 4}]
    gone = user("ssh", "n=1", "--", "true", code=2).stderr
    assert "is gone" in gone and "--keep" in gone


@pytest.mark.slow
def test_show_has_each_attempt_and_where_a_reused_result_came_from(user):
    user.grid(1, f'[ "$FLEETD_ATTEMPT" = 2 ] || {{ echo "flaky, 100%"; exit 3; }}; {SCORE}')
    user.submit()
    first = json.loads(user("show", "n=1", "--json").stdout)
    failed, passed = first["attempts"]
    assert (failed["state"], passed["state"], passed["error"]) == ("failed", "done", None)
    assert "status 3" in failed["error"] and Path(failed["log"]).read_text() == "flaky, 100%\n"
    assert (first["metrics"], first["files"], first["pod"]) == ({"score": 2}, ["metrics.json"], passed["pod"])

    user.submit()
    text = user("show", first["id"][:6]).stdout
    assert all(part in text for part in (f"reused from run {first['run']}", first["pod"], first["dir"], "score = 2"))
    assert "reused" not in user("show", "n=1", "--run", first["run"]).stdout
    assert 'no cell matches "n=7"' in user("show", "n=7", code=2).stderr


@pytest.mark.slow
def test_a_cells_run_line_is_pasted_over_real_ssh(user, cloud):
    paid_grid(user, matrix={"n": [3], "prompt": [PROMPT]}, run=gated(SCORE))
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    pasted = user("ssh", "n=3", "--", f'{SCORE}; cat "$FLEETD_OUT/metrics.json"; printf %s "$prompt"; exit 5', code=5)
    assert pasted.stdout.endswith('{"score": 6}' + PROMPT)
    open_gates(cloud)
    user("wait")


@pytest.mark.slow
def test_a_timeout_ends_a_wait_whose_daemon_freezes(user):
    user.grid(1, "sleep 600")
    user.submit("--detach")
    pid, waiting = user.daemon_pid(), user.start("wait", "--timeout", "4s")
    assert "Live page" in waiting.stderr.readline()
    os.kill(pid, signal.SIGSTOP)
    assert "Timed out" in user.finish(waiting, code=1).stderr
    os.kill(pid, signal.SIGCONT)
    assert user.status()["state"] == "running"


@pytest.mark.slow
def test_a_notebook_debugs_a_cell_retries_it_and_opens_the_folder(user, notebook):
    gate, fixed = user.folder / "gate", user.folder / "fixed"
    run_line = f'while [ ! -e {gate} ]; do sleep 0.1; done; echo "tried $n"; [ -e {fixed} ]; {SCORE}'

    async def cells():
        run = fleetd.submit({"matrix": {"n": [4], "fast": [True]}, "run": run_line, "retries": 0}, keep=0)
        user.until(lambda status: status["cells"]["running"])
        with pytest.raises(TimeoutError):
            run.wait("0s")
        looked = run.ssh({"n": 4, "fast": True}, 'echo "$n $fast"; exit 3')
        assert (looked.returncode, looked.stdout) == (3, "4 true\n")
        gate.touch()
        assert run.wait().show("n=4 fast=true")["state"] == "failed"
        assert run.logs({"n": 4}) == "tried 4\n"
        fixed.touch()
        assert [each["state"] for each in run.retry().wait().show({"n": 4})["attempts"]] == ["failed", "done"]
        with pytest.raises(fleetd.Error, match="is gone"):
            run.ssh("n=4", ["true"])
        fleetd.reap()
        folder = fleetd.Results(run.status()["results"])
        assert folder.rows() == run.rows() and list(folder.dataframe()["score"]) == [8]

    asyncio.run(cells())


@pytest.mark.parametrize("keep", ["15", "soon", -1, True, float("nan"), [60]])
def test_python_refuses_a_bad_time_to_keep(user, notebook, keep):
    with pytest.raises(fleetd.Error, match=r"^keep"):
        fleetd.submit({"matrix": {"n": 1}, "run": "true"}, keep=keep)
    assert not user.home.database.exists()
