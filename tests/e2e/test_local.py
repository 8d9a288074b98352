"""The commands, on local pods."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fleetd.results.folder import ResultsFolder
from tests.standins.box import nvidia_smi
from tests.user import SCORE
from tests.waiting import wait_for


def counted(user, run=SCORE):
    return f'echo "$n" >>{user.folder}/starts; {run}'


def starts(user):
    return sorted(map(int, (user.folder / "starts").read_text().split()))


def gated(user, run=SCORE):
    return f"echo waiting; until [ -e {user.folder}/gate ]; do sleep 0.05; done; {run}"


def test_values_arrive_as_written_and_stay_text(user):
    values = ["1e-5", "3.10", "010", "no", "1:30", "", "a b, c|d", "$(touch pwned)", "'\"\\", "=1+1", "é\nz", "-n"]
    written = ", ".join([*values[:5], *map(json.dumps, values[5:])])
    (user.project / "grid.yaml").write_text(
        f"matrix:\n  optim.lr: [{written}]\n  model: [{{id: a/b, size: 8}}]\n"
        'run: printf "%s|%s|%s|%s" "$optim_lr" "$model_id" "$model_size" "$MINE" >"$FLEETD_OUT/v.txt"\n'
    )
    user.env |= {"MINE": "from my shell", "RUNPOD_API_KEY": "rpa_must_stay_here"}
    user("submit", "grid.yaml")
    rows = user.results()
    assert [row["params"]["optim.lr"] for row in rows] == values
    assert [Path(row["dir"], "v.txt").read_text() for row in rows] == [f"{v}|a/b|8|from my shell" for v in values]
    table = user("results", "--format", "csv").stdout
    assert table == (user.project / "results/project/results.csv").read_text()
    assert [row["optim.lr"] for row in csv.DictReader(io.StringIO(table))][8:10] == [values[8], "'=1+1"]
    assert b"rpa_must_stay_here" not in user.every_byte()
    assert [process.pid for process in user.processes()] == [user.daemon_pid()]


def test_each_kind_of_failure_shows_its_cause_and_the_rest_go_on(user):
    run = f"""
        case $n in
        1) printf 'about to \\033]0;title\\007\\033[31mfail\\n'; exit 3 ;;
        2) exit 0 ;;
        3) : >"$FLEETD_OUT/metrics.json"; exit ;;
        4) echo '{{"score": ' >"$FLEETD_OUT/metrics.json"; exit ;;
        5) [ "$FLEETD_ATTEMPT" = 2 ] ;;
        6) false | cat ;;
        7) echo "$misspelt" ;;
        esac
        {SCORE}"""
    user.grid(8, run, outputs=["metrics.json"])
    done = user.submit(code=1)
    rows = user.results()
    assert [row["state"] == "done" for row in rows] == [False] * 4 + [True, False, False, True]
    assert [row["attempts"] for row in rows] == [2] * 7 + [1]
    assert rows[0]["error"] == "exited with status 3\nabout to fail"
    assert all("metrics.json" in row["error"] for row in rows[1:4])
    assert "misspelt" in rows[6]["error"]
    assert "about to fail" in done.stderr and "\x1b" not in done.stderr
    assert user("logs", rows[0]["id"][:6]).stdout == "about to fail\n"
    status = user.status()
    assert status["state"] == "failed"
    assert status["cells"] == {"total": 8, "queued": 0, "running": 0, "done": 2, "failed": 6, "cancelled": 0}


@pytest.mark.slow
def test_submitting_again_runs_only_what_is_missing(user):
    (user.project / "eval.py").write_text("# one")
    user.grid(2, counted(user), files=["eval.py"])
    user.submit()
    user.grid(3, counted(user), files=["eval.py"])
    user.submit()
    assert starts(user) == [1, 2, 3]
    (user.project / "eval.py").write_text("# two")
    assert "3 finished cells will run again: eval.py changed" in user("plan", "grid.yaml").stdout
    user.submit("--keep-done")
    assert starts(user) == [1, 2, 3]
    user.submit("--rerun", "--limit", "1")
    assert starts(user) == [1, 1, 2, 3]


@pytest.mark.slow
def test_retry_runs_the_failed_cells(user):
    user.grid(2, counted(user, f'[ "$n" = 1 ] || [ -e {user.folder}/fixed ]; {SCORE}'), retries=0)
    user.submit(code=1)
    (user.folder / "fixed").touch()
    user("retry")
    assert (starts(user), user.scores(), len(json.loads(user("runs", "--json").stdout))) == ([1, 2, 2], [2, 4], 1)


@pytest.mark.slow
def test_many_commands_at_once_share_one_daemon_and_one_run(user):
    user.grid(3, counted(user, gated(user)))
    submits = [user.start("submit", "grid.yaml", "--detach") for _ in range(5)]
    assert len({user.finish(submit).stdout for submit in submits}) == 1
    for command in [user.start(*words) for words in [["status"], ["results"], ["pods"], ["runs"]] * 2]:
        user.finish(command)
    assert user.home.log.read_text().count("daemon started") == 1
    user.grid(4)
    assert "fleetd cancel" in user.submit(code=2).stderr
    (user.folder / "gate").touch()
    user("wait", "g")
    assert starts(user) == [1, 2, 3]


@pytest.mark.slow
def test_a_hung_cell_ends_with_its_whole_tree_and_a_quiet_worker_is_spared(user):
    pids = user.folder / "pids"
    run = f"""
        if [ "$n" = 1 ]; then
            (setsid env -i sh -c 'trap "" TERM; echo $$ >>{pids}; while :; do sleep 100; done' &)
            (nohup sh -c 'echo $$ >>{pids}; exec sleep 100' >/dev/null 2>&1 &)
            sleep 100
        fi
        python3 -c 'import time\nend = time.time() + 6\nwhile time.time() < end: pass'
        {SCORE}"""
    user.grid(2, run, retries=0, limits={"stall": "3s"}, pods={"max": 2})
    user.submit(code=1)
    hung, quiet = user.results()
    assert (hung["error"].startswith("stalled"), quiet["state"]) == (True, "done")
    strays = [int(pid) for pid in pids.read_text().split()]
    assert len(strays) == 2
    assert not [pid for pid in strays if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


@pytest.mark.slow
def test_a_kill_spares_the_link_and_others_with_the_same_command_line(user):
    bystander = subprocess.Popen(["sleep", "4321"], env=user.env)
    user.grid(2, f'[ "$n" = 2 ] || sleep 4321; {SCORE}', retries=0, timeout="1s", pods={"max": 1}, estimate="1 / n")
    user.submit(code=1)
    assert [row["error"] for row in user.results()] == ["hit its timeout of 1s", None]
    assert bystander.poll() is None and "link lost" not in user.home.log.read_text()
    bystander.kill()
    bystander.wait()


@pytest.mark.slow
def test_what_a_cell_leaves_running_is_gone_before_the_next_starts(user):
    pid = user.folder / "pid"
    run = f"""if [ -e {pid} ] && grep -qsE '\\) [^Z] ' "/proc/$(cat {pid})/stat"; then exit 9; fi
        setsid sleep 100 & echo $! >{pid}; {SCORE}"""
    user.grid(3, run, retries=0, pods={"max": 1})
    user.submit()
    assert user.scores() == [2, 4, 6]


@pytest.mark.slow
def test_one_pod_for_each_gpu(user):
    os.system(nvidia_smi([("NVIDIA A40", 46068)] * 3, user.folder / "bin"))
    user.env |= {"PATH": f"{user.folder}/bin:{user.env['PATH']}", "CUDA_VISIBLE_DEVICES": "0,2"}
    user.grid(4, gated(user, 'echo "$CUDA_VISIBLE_DEVICES" >"$FLEETD_OUT/card"'))
    user.submit("--detach")
    assert user.until(lambda status: status["cells"]["running"] == 2)["pods"]["live"] == 2
    (user.folder / "gate").touch()
    user("wait")
    assert {Path(row["dir"], "card").read_text() for row in user.results()} == {"0\n", "2\n"}


@pytest.mark.slow
def test_after_a_reboot_nothing_finished_runs_again(user):
    user.grid(
        3,
        counted(user, f'[ "$n" = 3 ] || {{ {gated(user, "true")}; }}; {SCORE}'),
        pods={"max": 1},
        estimate="n",
        retries=0,
    )
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] == 1 and status["cells"]["running"] == 1)
    wait_for(lambda: starts(user) == [2, 3])
    user.leave()
    (user.folder / "gate").touch()
    user("wait")
    assert (starts(user), user.scores()) == ([1, 2, 2, 3], [2, 4, 6])


@pytest.mark.slow
def test_logs_follow_a_running_cell_to_its_end(user):
    user.env["TOKEN"] = "very-secret"
    user.grid(1, gated(user, f'echo "$TOKEN is it"; {SCORE}'), secrets=["TOKEN"])
    user.submit("--detach")
    logs = user.start("logs", "n=1", "-f")
    assert logs.stdout.readline() == "waiting\n"
    (user.folder / "gate").touch()
    assert user.finish(logs).stdout == "*** is it\n"


@pytest.mark.slow
def test_serve_is_alone_in_its_home_and_stop_ends_it(user):
    user.grid()
    user.submit()
    assert "already serves" in user("serve", code=2).stderr
    user("stop")
    serve = user.start("serve")
    user.until(lambda status: status["state"] == "done")
    assert (user.home.path.stat().st_mode & 0o777, user.home.socket.stat().st_mode & 0o777) == (0o700, 0o600)
    user("stop")
    user.finish(serve)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["submit", "missing.yaml"], "missing.yaml: No such file"),
        (["submit", "grid.yaml", "--provider", "runpud"], 'did you mean "runpod"'),
        (["submit", "grid.yaml", "--budget", "nan"], "dollars"),
        (["submit", "grid.yaml", "--max-pods", "0"], "--max-pods"),
        (["submit", "grid.yaml"], "secret UNSET is not set"),
        (["status"], "no runs yet"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_one_message_and_starts_nothing(user, words, advice):
    user.grid(secrets=["UNSET"])
    assert advice in user(*words, code=2).stderr
    assert not user.processes()


@pytest.mark.slow
def test_writing_to_dev_stderr_keeps_the_log(user):
    user.grid(1, f"echo first; echo second >/dev/stderr; echo third | tee /dev/stdout >/dev/null; {SCORE}")
    user.submit()
    assert user("logs", "n=1").stdout.startswith("first\nsecond\n")


@pytest.mark.slow
def test_results_that_were_edited_or_deleted_are_not_counted_as_done(user):
    user.grid(2, counted(user, f'[ "$n" = 1 ] || {{ {gated(user, "true")}; }}; {SCORE}'), pods={"max": 2})
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"])
    shutil.rmtree(user.project / "results/g/cells")
    (user.folder / "gate").touch()
    assert "was deleted" in user("wait", code=1).stderr
    Path(user.results()[1]["dir"], "metrics.json").write_text('{"score": 9}')
    user.submit()
    assert (user.scores(), starts(user)) == ([2, 4], [1, 1, 2, 2])


@pytest.mark.slow
def test_a_cancelled_cell_keeps_its_log_and_a_deleted_home_leaves_no_process(user):
    user.grid(1, gated(user))
    user.submit("--detach")
    wait_for(lambda: user("logs", "n=1").stdout)
    user("cancel")
    assert user("logs", "n=1").stdout == "waiting\n"
    user.submit("--detach")
    wait_for(lambda: "waiting" in user("logs", "n=1").stdout and user.status()["cells"]["running"])
    # The pod may write a file while its folder is being deleted.
    wait_for(lambda: shutil.rmtree(user.home.path, ignore_errors=True) or not user.home.path.exists())
    wait_for(lambda: not user.processes())


@pytest.mark.slow
def test_piped_python_prints_at_once_and_a_grep_in_vain_is_the_cells_own_failure(user):
    waits = f"import os, time\nprint('early')\nwhile not os.path.exists('{user.project}/gate'): time.sleep(0.05)"
    user.grid(1, f'{sys.executable} -c "{waits}" | cat; grep -c nothing /dev/null', retries=0)
    user.submit("--detach")
    wait_for(lambda: "early" in user("logs", "n=1").stdout)
    (user.project / "gate").touch()
    user("wait", code=1)
    assert [(row["attempts"], row["error"].splitlines()[0]) for row in user.results()] == [(1, "exited with status 1")]


@pytest.mark.slow
def test_a_setup_that_crawls_is_ended_at_its_timeout(user):
    user.grid(1, setup="while sleep 0.1; do echo 1 kB/s; done", pods={"setup_timeout": "1s", "max": 1})
    assert "its setup hit its timeout of 1s" in user.submit(code=1).stderr


def test_a_results_folder_that_another_home_holds_is_refused(user):
    user.grid()
    with ResultsFolder(user.project / "results/g").lock():
        assert "another home is writing" in user.submit(code=2).stderr
