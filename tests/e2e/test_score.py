"""`score`, with real commands: an edit to the scorer never runs a cell."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.e2e import paid
from tests.e2e.paid import paid_grid, starts
from tests.terminal import Terminal
from tests.user import command_of
from tests.waiting import wait_for

TOP = Path(__file__).parents[2]
COUNTED = """echo "$n" >>"$HOME/starts"; printf '{"raw": %s}' "$n" >"$FLEETD_OUT/m.json" """


def write_scorer(user, factor, first="", name="judge.sh"):
    (user.project / name).write_text(
        f"""{first}\necho "{{\\"score\\": $((n * {factor}))}}" >"$FLEETD_SCORE/s.json"\n"""
    )


def ran(user):
    return sorted(map(int, Path(user.env["HOME"], "starts").read_text().split()))


def table(user, *columns):
    with (user.project / "results/g/results.csv").open() as file:
        return sorted(tuple(line.get(name, "") for name in columns) for line in csv.DictReader(file))


@pytest.mark.slow
def test_the_worked_grid_is_scored_again_after_an_edit(user):
    example, script = TOP / "configs/generate-then-score", user.project / "score.py"
    shutil.copytree(example, user.project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("results"))
    user.submit()
    strict = user.results()
    script.write_text(script.read_text().replace("LENIENT = False", "LENIENT = True"))
    said = user.submit().stderr
    assert "4 stored results will be scored" in said and "booting" not in said
    lenient = user.results()
    assert [row["dir"] for row in strict] == [row["dir"] for row in lenient]
    winners = [max(rows, key=lambda row: row["metrics"]["accuracy"])["params"]["model"] for rows in (strict, lenient)]
    assert winners == ["terse", "chatty"] and not any(row["notes"] for row in lenient)


@pytest.mark.slow
def test_a_paid_grid_is_scored_again_with_no_key_secret_budget_or_question(user, cloud):
    user.env["HF_TOKEN"] = "hf_0123456789"
    write_scorer(user, 10, '[ "$n" = 1 ] || { echo "bad $HF_TOKEN"; exit 3; }')
    paid_grid(user, 2, score="sh judge.sh", secrets=["HF_TOKEN"], retries=3)
    assert "rents nothing" in user.submit(code=1).stderr
    good, bad = user.results()
    assert good["metrics"] == {"score": 10, "run.score": 2} and "renamed" in good["notes"][0]
    assert (bad["state"], bad["attempts"]) == ("failed", 1) and bad["error"].startswith(
        "score exited with status 3\nbad"
    )
    log = Path(bad["dir"]).with_name("failed-score.txt").read_text()
    assert log.startswith("bad") and "hf_0123456789" not in log + bad["error"]

    del user.env["HF_TOKEN"], user.env["RUNPOD_API_KEY"]
    write_scorer(user, 100)
    user("retry")
    assert user.scores() == [100, 200]
    write_scorer(user, 1000)
    user.grid(2, paid.COUNTED, score="sh judge.sh", secrets=["HF_TOKEN"], pods={"provider": "runpod", "gpu": "A40"})
    before = table(user, "score")
    plan = user("plan", "grid.yaml").stdout
    assert "2 stored results will be scored" in plan and "refuse" not in plan and table(user, "score") == before
    user("submit", "grid.yaml")
    assert user.scores() == [1000, 2000] and starts(cloud) == [1, 2] and len(cloud.ours) == 1
    paid_grid(user, 3, score="sh judge.sh")
    assert "RUNPOD_API_KEY is not set" in user.submit(code=2).stderr


@pytest.mark.slow
def test_a_scorer_can_be_added_replaced_and_removed_in_a_folder_that_is_shipped_whole(user):
    write_scorer(user, 10, 'rm "$FLEETD_OUT/m.json"')
    for score, expected in [(None, None), ("sh judge.sh", 10), ("sh other.sh", 20), (None, None)]:
        if score == "sh other.sh":
            write_scorer(user, 20, name="other.sh")
        user.grid(1, COUNTED, files=["."], **({"score": score} if score else {}))
        user.submit()
        (row,) = user.results()
        assert (row["metrics"].get("score"), row["metrics"]["raw"], row["notes"], ran(user)) == (expected, 1, [], [1])


@pytest.mark.slow
def test_rows_that_a_limited_run_leaves_are_marked_and_a_moved_folder_has_its_scores(user):
    write_scorer(user, 10)
    user.grid(2, COUNTED, score="sh judge.sh")
    user.submit()
    write_scorer(user, 100)
    user.submit("--limit", "1")
    expected = [("100", ""), ("20", 'kept: "score" changed after it was scored')]
    assert table(user, "score", "notes") == expected
    shutil.copytree(user.project / "results/g", moved := user.folder / "moved")
    (moved / "results.json").unlink()
    rows = json.loads(user("results", str(moved), "--format", "json").stdout)
    assert sorted((str(row["metrics"]["score"]), "".join(row["notes"])) for row in rows) == expected
    assert "1 stored result will be scored" in user.submit().stderr
    assert table(user, "score", "notes") == [("100", ""), ("200", "")] and ran(user) == [1, 2]


@pytest.mark.slow
def test_an_edit_during_a_run_scores_every_row_with_the_new_version(user):
    wait = '[ "$n" = 1 ] || until [ -e gate ]; do sleep 0.1; done'
    write_scorer(user, 10, wait)
    user.grid(2, COUNTED, score="sh judge.sh")
    with Terminal(user, "submit", "grid.yaml") as terminal:
        terminal.shows("━.* 50% of the work.*score has 1 result to go")
        assert user.scores() == [10, None]
        write_scorer(user, 30, wait)
        (user.project / "gate").touch()
        assert terminal.exit_code() == 0
    assert user.scores() == [30, 60] and ran(user) == [1, 2]


@pytest.mark.slow
def test_a_scorer_dies_with_the_daemon_and_the_next_daemon_scores_its_result(user):
    def scorers():
        return [process for process in user.processes() if "judge.sh" in " ".join(command_of(process))]

    write_scorer(user, 10, "touch begun; until [ -e gate ]; do sleep 0.1; done")
    user.grid(1, COUNTED, score="sh judge.sh")
    user.submit("--detach")
    wait_for((user.project / "begun").exists)
    user.kill_daemon()
    wait_for(lambda: not scorers())
    (user.project / "gate").touch()
    user("wait")
    assert (user.scores(), ran(user)) == ([10], [1])


@pytest.mark.slow
def test_a_scorer_that_writes_bad_json_fails_its_row_and_one_that_writes_nothing_or_changes_its_own_input_ends(user):
    (user.project / "seen.txt").write_text("0\n")
    script = 'sed -i "\\$a $n" seen.txt; case $n in 1) echo 1;; 2) echo {;; esac >"$FLEETD_SCORE/s.json"'
    user.grid(3, COUNTED, score=script)
    assert "score seems to write seen.txt" in user.submit(code=1).stderr
    good, bad, empty = user.results()
    assert good["metrics"] == {"s": 1, "raw": 1} and bad["error"].startswith("""score's output "s.json" is not valid""")
    assert bad["metrics"] == {"raw": 2} and bad["notes"][0].startswith("not scored")
    assert (empty["state"], empty["metrics"]) == ("done", {"raw": 3})
    assert empty["notes"] == ["no score: score wrote nothing to $FLEETD_SCORE"]


@pytest.mark.slow
def test_kept_results_are_scored_with_the_present_env_and_show_has_the_tables_mark(user):
    score = """echo $((n * K)) >"$FLEETD_SCORE/score.json" """
    user.grid(2, COUNTED, score=score, env={"K": "7"})
    user.submit()
    user.grid(2, COUNTED, score=score, env={"K": "100"})
    user.submit("--keep-done", "--where", "n=1")
    assert table(user, "score") == [("100",), ("14",)] and ran(user) == [1, 2]
    assert 'kept: "score" changed' in user("show", "n=2").stdout


@pytest.mark.slow
def test_data_that_pods_had_is_withheld_with_a_hint_and_an_edit_to_it_marks_their_rows(user):
    (data := user.project / "q.txt").write_text("1")
    run = f'cat "$(echo txt.q | rev)"; {COUNTED}'
    user.grid(1, run, files=["q.txt"])
    user.submit()
    data.write_text("2")
    user.grid(2, run, files=["q.txt"], score='cp q.txt "$FLEETD_SCORE/plot.svg"', retries=0)
    assert "Pods do not get q.txt" in user.submit(code=1).stderr
    assert table(user, "state", "notes") == [("done", "kept: q.txt changed after it ran"), ("failed", "")]


@pytest.mark.slow
def test_an_edit_ends_a_scorer_that_hangs(user):
    write_scorer(user, 10, "touch begun; sleep 600")
    user.grid(1, COUNTED, score="sh judge.sh")
    user.submit("--detach")
    wait_for((user.project / "begun").exists)
    assert "--rerun can't be applied" in user.submit("--update", "--rerun", code=2).stderr
    write_scorer(user, 20)
    user("wait")
    assert (user.scores(), ran(user)) == ([20], [1])


@pytest.mark.slow
def test_updates_to_the_scorer_stop_no_cell_and_a_failed_score_can_be_taken_out(user):
    run = f'{COUNTED}; [ "$n" = 1 ] || until [ -e "$HOME/gate" ]; do sleep 0.1; done'
    write_scorer(user, 10)
    user.grid(2, run, files=["."], pods={"max": 2})
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] == status["cells"]["running"] == 1)
    write_scorer(user, 20, '[ "$n" = 2 ] || exit 1')
    user.grid(2, run, files=["."], pods={"max": 2}, score="sh judge.sh")
    assert "Leaves 2 cells undisturbed" in user.submit("--update", "--detach").stderr
    user.until(lambda status: status["cells"]["failed"] == 1)
    assert "Attaching" in user.submit("--detach").stderr
    user.grid(run=run, matrix={"n": [2]}, files=["."], pods={"max": 2}, score="sh judge.sh")
    assert "Cancels 1 cell: n=1" in user.submit("--update", "--detach").stderr
    Path(user.env["HOME"], "gate").touch()
    user("wait")
    assert table(user, "n", "score", "notes") == [("2", "40", "")] and ran(user) == [1, 2]
    assert "1 done already" in user("plan", "grid.yaml").stdout
