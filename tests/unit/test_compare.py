"""`fleetd compare` on results folders: which cells meet, by which method, and what is said about them."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import fleetd
from fleetd.cli.compare import compare
from fleetd.shared.errors import UserError
from tests.folders import Folder
from tests.unit.test_merge import FIXTURES

KEYS = ["params", "metric", "baseline", "value", "difference", "interval", "p", "n", "paired", "verdict"]


def answers(wrong=(), count=200, first=0, **fields):
    return [{"id": number, "acc": number not in wrong} | fields for number in range(first, first + count)]


@pytest.fixture
def second(tmp_path):
    return Folder(tmp_path / "two")


@pytest.fixture
def run(capsys):
    """Runs the command for JSON and for the table."""

    def run(*folders, over="model", baseline="a", metrics=(), where=(), mean_over=(), max_drop=None):
        names = list(map(str, folders))
        form = (names, over, baseline) if len(folders) == 1 else (names, None, None)
        flags = {"metrics": metrics, "where": where, "mean_over": mean_over, "max_drop": max_drop}
        code = compare(*form, **flags, as_json=True)
        as_json = capsys.readouterr()
        assert compare(*form, **flags, as_json=False) == code
        rows = json.loads(as_json.out, parse_constant=pytest.fail)
        assert all(list(row) == KEYS for row in rows)
        return SimpleNamespace(code=code, rows=rows, said=as_json.err, table=capsys.readouterr().out)

    return run


def assert_agrees(row, reference):
    assert row["p"] == pytest.approx(reference.pvalue)
    assert row["interval"] == pytest.approx(list(reference.confidence_interval()))


def test_samples_are_paired_by_id_whatever_their_order(folder, run):
    before, after = answers(range(40)), answers(range(25, 45))
    folder.done({"model": "a"}, samples=before)
    folder.done({"model": "b"}, samples=[line | {"id": str(line["id"])} for line in reversed(after)])
    result = run(folder)
    [row] = result.rows
    assert_agrees(row, stats.ttest_rel(*([float(line["acc"]) for line in side] for side in (after, before))))
    expected = {"params": {"model": "b"}, "metric": "acc", "n": 200, "paired": True, "verdict": "higher"}
    assert row.items() >= expected.items()
    assert [row["baseline"], row["value"], row["difference"]] == pytest.approx([0.8, 0.9, 0.1])
    assert "25 up, 5 down" in result.table
    assert result.said == "Method: paired by sample.\n"


def test_repeats_of_a_question_add_no_certainty(folder, second, run):
    for model, wrong in (("a", range(20)), ("b", range(10, 24))):
        folder.done({"model": model}, samples=answers(wrong))
        second.done({"model": model}, samples=[line for repeat in range(8) for line in answers(wrong, repeat=repeat)])
    once, repeated = run(folder), run(second)
    assert repeated.rows == once.rows
    assert (once.rows[0]["n"], once.rows[0]["verdict"]) == (200, "unclear")
    assert "detectable" in once.table


def test_seeds_are_repeats_of_the_same_questions(folder, run):
    scores = np.random.default_rng(0).random((2, 3, 50))
    for model, seeds in zip("ab", scores, strict=True):
        for seed, values in enumerate(seeds):
            folder.done({"model": model, "seed": seed}, samples=[{"id": i, "f1": v} for i, v in enumerate(values)])
    [row] = run(folder, mean_over=["seed"]).rows
    assert (row["params"], row["n"]) == ({"model": "b"}, 50)
    assert_agrees(row, stats.ttest_rel(scores[1].mean(0), scores[0].mean(0)))


def test_tasks_of_different_sizes_count_the_same_as_in_results(folder, run):
    for model, wrong in (("a", range(10)), ("b", ())):
        for task, count in (("small", 20), ("large", 200)):
            folder.done({"model": model, "task": task}, samples=answers(wrong, count, task=task))
    [row] = run(folder, mean_over=["task"]).rows
    assert (row["baseline"], row["value"], row["n"]) == pytest.approx(((0.5 + 0.95) / 2, 1, 220))


def test_equal_ids_in_different_tasks_are_different_questions(folder, run):
    wrong = {("a", "arc"): range(20), ("b", "arc"): (), ("a", "mmlu"): (), ("b", "mmlu"): range(15)}
    for (model, task), its_wrong in wrong.items():
        folder.done({"model": model, "task": task}, samples=answers(its_wrong))
    result = run(folder, mean_over=["task"])
    assert_agrees(result.rows[0], stats.ttest_1samp([1] * 20 + [-1] * 15 + [0] * 365, 0))
    assert result.rows[0]["n"] == 400 and "20 up, 15 down" in result.table


def test_a_seed_with_few_questions_does_not_outweigh_the_rest(folder, run):
    scores = np.random.default_rng(0).random((2, 2, 100))
    scores[:, 1, 5:] = np.nan
    for model, seeds in zip("ab", scores, strict=True):
        for seed, values in enumerate(seeds):
            folder.done({"model": model, "seed": seed}, samples=[{"id": i, "f1": v} for i, v in enumerate(values)])
    [row] = run(folder, mean_over=["seed"]).rows
    assert_agrees(row, stats.ttest_rel(np.nanmean(scores[1], 0), np.nanmean(scores[0], 0)))


def test_without_samples_cells_are_paired_by_the_averaged_axis(folder, run):
    scores = {"a": [0.5, 0.7, 0.3, 0.6], "b": [0.52, 0.73, 0.32, 0.61]}
    for model, values in scores.items():
        for seed, value in enumerate(values):
            folder.done({"model": model, "seed": seed}, {"acc": value, "acc_stderr": 0.1})
    result = run(folder, mean_over=["seed"])
    [row] = result.rows
    assert_agrees(row, stats.ttest_rel(scores["b"], scores["a"]))
    assert (row["n"], row["paired"], row["verdict"]) == (4, True, "higher")
    assert "paired by seed" in result.said


@pytest.mark.parametrize(("drop", "verdict"), [(0.2, "lower"), (0.01, "unclear")])
def test_the_same_drop_in_every_seed_is_held_against_the_seeds_spread(folder, run, drop, verdict):
    scores = np.array([0.5, 0.52, 0.51, 0.54])
    for seed, score in enumerate(scores):
        folder.done({"model": "a", "seed": seed}, {"acc": score})
        folder.done({"model": "b", "seed": seed}, {"acc": score - drop})
    [row] = run(folder, mean_over=["seed"]).rows
    assert row["verdict"] == verdict
    if verdict == "lower":
        assert_agrees(row, stats.ttest_ind(scores - drop, scores, equal_var=False))


def test_sides_with_different_seeds_are_not_paired(folder, run):
    scores = {"a": [0.5, 0.7, 0.3], "b": [0.52, 0.9, 0.6, 0.8]}
    for model, values in scores.items():
        for seed, value in enumerate(values):
            folder.done({"model": model, "seed": f"{model}{seed}"}, {"acc": value})
    [row] = run(folder, mean_over=["seed"]).rows
    assert_agrees(row, stats.ttest_ind(scores["b"], scores["a"], equal_var=False))
    assert not row["paired"]


@pytest.mark.parametrize(
    ("metric", "error", "samples"),
    [
        ("acc", "acc_stderr", "samples"),
        ("arc.exact_match,strict", "arc.exact_match_stderr,strict", "arc.samples"),
        ("acc", "stderr", "n"),
        ("acc", "acc_stderr", "num_samples"),
        ("match.accuracy", "match.stderr", "samples"),
    ],
)
@pytest.mark.parametrize("seeds", [1, 9])
def test_the_harnesss_errors_come_last_and_identical_seeds_dont_shrink_them(folder, run, metric, error, samples, seeds):
    for seed in range(seeds):
        folder.done({"model": "a", "seed": seed}, {metric: 0.5, error: 0.03, samples: 400})
        folder.done({"model": "b", "seed": seed}, {metric: 0.58, error: 0.04, samples: 400})
    result = run(folder, mean_over=["seed"])
    [row] = result.rows
    assert row["p"] == pytest.approx(stats.ttest_ind_from_stats(0.5, 0.6, 400, 0.58, 0.8, 400, equal_var=False).pvalue)
    assert (row["metric"], row["n"], row["paired"], row["verdict"]) == (metric, 400, False, "unclear")
    assert "Method: standard errors" in result.said


@pytest.mark.parametrize(
    ("extra", "verdict"),
    [
        ({}, "unclear"),
        ({"acc_stderr": 0}, "unclear"),
        ({"acc_stderr": "N/A"}, "unclear"),
        ({"acc_stderr": 0, "samples": 3}, "unclear"),
        ({"acc_stderr": 0, "samples": 500}, "lower"),
    ],
)
def test_all_right_against_all_wrong_needs_enough_samples(folder, run, extra, verdict):
    folder.done({"model": "a"}, {"acc": 1.0} | extra)
    folder.done({"model": "b"}, {"acc": 0.0} | extra)
    result = run(folder, max_drop=0.1)
    [row] = result.rows
    assert (row["difference"], row["verdict"], result.code) == (-1, verdict, int(verdict == "lower"))
    if verdict == "unclear":
        assert row["p"] is row["interval"] is None
        assert "could not be tested" in result.said and "fell by more than 0.1" in result.said


def test_a_finding_that_the_correction_removes_is_explained(folder, run):
    folder.done({"model": "a"}, samples=answers(range(20)))
    folder.done({"model": "b"}, samples=answers(range(20, 29)))
    for model in "cdef":
        folder.done({"model": model}, samples=answers(range(10, 30)))
    [alone], together = run(folder, where=["model=b"]).rows, run(folder)
    assert alone["verdict"] == "higher"
    assert together.rows[0] == alone | {"p": pytest.approx(5 * alone["p"]), "verdict": "unclear"}
    assert "among 5 comparisons that can be chance [model=b]" in together.said
    assert "corrected for 5 comparisons" in together.table


def test_a_failed_cell_has_a_row_is_named_and_fails_the_check(folder, run):
    for context in (1, 2):
        folder.done({"model": "a", "context": context}, samples=answers(range(20)))
    folder.done({"model": "b", "context": 1}, samples=answers(range(20)))
    folder.failed({"model": "b", "context": 2})
    result = run(folder, max_drop=0.5)
    blank = dict.fromkeys(KEYS) | {"n": 0, "paired": False, "verdict": "unclear", "metric": "acc", "baseline": 0.9}
    assert result.rows[1] == blank | {"params": {"model": "b", "context": "2"}}
    assert "failed: model=b context=2 (CUDA out of memory)" in result.said
    assert (result.code, run(folder).code, run(folder, max_drop=0.5, where=["context=1"]).code) == (1, 0, 0)


@pytest.mark.parametrize("failing", "ab")
def test_a_failure_on_the_hard_task_does_not_raise_a_mean(folder, run, failing):
    for model in "ab":
        folder.done({"model": model, "task": "easy"}, samples=answers(range(20)))
        if model == failing:
            folder.failed({"model": model, "task": "hard"})
        else:
            folder.done({"model": model, "task": "hard"}, samples=answers(range(180)))
    result = run(folder, mean_over=["task"], max_drop=0.1)
    assert (result.rows[0]["difference"], result.code) == (0, 1)
    assert f"failed: model={failing} task=hard" in result.said
    assert result.table.splitlines()[1].endswith("failed")


def test_a_run_in_which_everything_failed_fails_the_check(folder, run):
    folder.failed({"model": "a"})
    folder.failed({"model": "b"}, None, "cancelled")
    result = run(folder, max_drop=0.1)
    assert result.code == 1
    assert "failed: model=a" in result.said and "cancelled: model=b" in result.said


@pytest.mark.parametrize("metrics", [{"acc": float("nan")}, {"acc": "n/a"}, {"other": 1.0}])
def test_a_cell_that_lost_its_score_fails_the_check(folder, run, metrics):
    folder.done({"model": "a"}, {"acc": 0.5})
    folder.done({"model": "b"}, metrics)
    result = run(folder, max_drop=0.1, metrics=["acc"])
    assert result.code == 1
    assert "no score: model=b has no number for acc" in result.said


@pytest.mark.parametrize(("max_drop", "code"), [(None, 0), (0, 1), (0.099, 1), (0.1, 0)])
def test_max_drop_fails_only_for_a_real_drop_that_is_larger(folder, second, run, max_drop, code):
    folder.done({"task": "arc"}, samples=answers(range(40)))
    second.done({"task": "arc"}, samples=answers(range(60)))
    result = run(folder, second, max_drop=max_drop)
    assert (result.rows[0]["verdict"], result.code) == ("lower", code)
    assert run(second, folder, max_drop=max_drop).code == 0


def test_two_runs_meet_by_values_and_what_else_differs_is_said(folder, second, run):
    folder.done({"task": "arc", "k": 1}, samples=answers(range(40)))
    folder.done({"task": "gone", "k": 1}, samples=answers())
    notes = ("kept: eval.py changed after it ran", "partial: only 150 samples")
    second.done({"k": 1, "task": "arc"}, samples=answers(count=150, first=20), gpu="H100", code="2", notes=notes)
    second.done({"k": 1, "task": "new"}, samples=answers())
    result = run(folder, second)
    assert [(row["params"]["task"], row["n"]) for row in result.rows] == [("arc", 150), ("new", 0), ("gone", 0)]
    assert result.rows[0]["baseline"] == pytest.approx(130 / 150)
    for text in (
        "different GPUs: the baseline ran on A40, and the other side on H100",
        "different code: the two sides differ in eval.py",
        "leaves out 50 of the baseline's 200 and 0 of the other's 150",
        "kept: k=1 task=arc in the second run",
        "partial: k=1 task=arc in the second run",
        "no partner: task=gone k=1 in the first run",
    ):
        assert text in result.said


def test_two_runs_of_one_model_each_can_be_compared(folder, second, run):
    folder.done({"model": "a", "task": "arc"}, samples=answers(range(40)))
    second.done({"model": "b", "task": "arc"}, samples=answers())
    result = run(folder, second)
    assert [(row["params"], row["verdict"]) for row in result.rows] == [({"model": "b", "task": "arc"}, "higher")]
    assert "different values: model is a in the first run, and b in the second" in result.said


def test_an_axis_that_only_one_run_has_can_be_averaged(folder, second, run):
    folder.done({"task": "arc"}, samples=answers(range(40)))
    for seed in (1, 2):
        second.done({"task": "arc", "seed": seed}, samples=answers(range(20 * seed)))
    with pytest.raises(UserError, match=r"the second has task, seed\. Give --mean-over"):
        run(folder, second)
    assert run(folder, second, mean_over=["seed"]).rows[0]["difference"] == pytest.approx(0.05)


def test_a_check_of_every_metric_says_how_to_choose_one(folder, run):
    folder.done({"model": "a"}, samples=answers(tokens=90))
    folder.done({"model": "b"}, samples=answers(tokens=60))
    every, chosen = run(folder, max_drop=0.1), run(folder, max_drop=0.1, metrics=["acc"])
    assert (every.code, chosen.code) == (1, 0)
    assert "tokens fell by 30" in every.said and "Choose with --metric" in every.said


def test_a_number_finds_its_baseline_however_it_is_written(folder):
    for position, value in enumerate(["1e-4", "0.10", "3.1", "3.10", "true"]):
        folder.done({"x": value}, samples=answers(range(20 * position)))
    results = fleetd.Results(folder.path)
    baselines = [results.compare(value, over="x")[0]["baseline"] for value in (1e-4, 0.1, "3.1", "3.10", True)]
    assert baselines == [1, 0.9, 0.8, 0.7, 0.6]
    with pytest.raises(fleetd.Error, match=r"fits 3\.1.* 3\.10"):
        results.compare("3.100", over="x")
    with pytest.raises(fleetd.Error, match=r'no value "0\.001"; it has 1e-4'):
        results.compare(1e-3, over="x")


def test_samples_with_no_id_in_common_are_not_paired(folder, run):
    folder.done({"model": "a"}, samples=answers(range(40)))
    folder.done({"model": "b"}, samples=answers(range(500, 520), first=500))
    result = run(folder)
    assert_agrees(result.rows[0], stats.ttest_ind([0] * 20 + [1] * 180, [0] * 40 + [1] * 160, equal_var=False))
    assert "no sample in common" in result.said


@pytest.mark.parametrize("text", ["{", '{"id": 1, "acc": 0}\n{"id": 2, "acc": 0}', None])
def test_samples_that_have_changed_on_disk_are_not_used(folder, run, text):
    folder.done({"model": "a"}, samples=answers(range(40)))
    out = folder.done({"model": "b"}, samples=answers())
    if text:
        (out / "samples.jsonl").write_text(text)
    else:
        shutil.rmtree(out.parent)
    result = run(folder)
    assert (result.rows[0]["value"], result.rows[0]["p"]) == (1, None)
    assert "samples not used: model=b" in result.said


def test_a_records_fields_go_with_it_and_each_task_has_its_own_metrics(folder, run):
    for name, size in (("a", "1B"), ("b", "7B")):
        folder.done({"model_name": name, "model_size": size, "task": "arc"}, {"acc": 0.5, "name": "text"})
        folder.done({"model_name": name, "model_size": size, "task": "squad"}, {"f1": 0.5})
    result = run(folder, max_drop=0)
    assert [(row["params"]["model_size"], row["metric"]) for row in result.rows] == [("7B", "acc"), ("7B", "f1")]
    assert (result.code, run(folder, baseline="1B").rows) == (0, result.rows)


@pytest.mark.parametrize(
    ("reader", "outputs"), [("lm-eval", "lm-eval/suite/whole"), ("inspect", "inspect/epochs/whole")]
)
def test_the_real_harnesses_files_are_paired_by_sample(folder, run, reader, outputs):
    for model in "ab":
        folder.done({"model": model}, outputs=FIXTURES / outputs, reader=(reader,))
    result = run(folder)
    paired = [row for row in result.rows if row["paired"]]
    [scores, _] = (row["metrics"] for row in json.loads((folder.path / "results.json").read_text())["rows"])
    assert paired and "Warning" not in result.said
    assert [row["value"] for row in paired] == pytest.approx([scores[row["metric"]] for row in paired])
    assert not any("stderr" in row["metric"] or "samples" in row["metric"] for row in result.rows)


def test_scores_near_the_largest_float_get_no_verdict(folder, run):
    for seed in (1, 2, 3):
        folder.done({"model": "a", "seed": seed}, {"loss": 1.0 * seed})
        folder.done({"model": "b", "seed": seed}, {"loss": 1e200 * seed})
    [row] = run(folder, mean_over=["seed"]).rows
    assert (row["verdict"], row["p"]) == ("unclear", None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"over": "modle"}, 'there is no "modle".*model'),
        ({"over": None}, "say what to compare"),
        ({"baseline": "z"}, 'model has no value "z"; it has a, b'),
        ({"metrics": ["ac"]}, 'there is no "ac"'),
        ({"metrics": ["name"]}, "no cell has a number for name"),
        ({"mean_over": ["model"]}, "both name model"),
        ({"where": ["model=z"]}, "No cell matches"),
        ({"where": ["model=a"]}, "nothing to compare"),
        ({"max_drop": -0.1}, "0 or more"),
        ({"max_drop": float("nan")}, "0 or more"),
    ],
)
def test_a_mistake_is_an_error_and_not_an_empty_answer(folder, run, flags, message):
    for model in "ab":
        folder.done({"model": model}, {"acc": 0.5, "name": "text"})
    with pytest.raises(UserError, match=message):
        run(folder, **flags)


def test_python_gives_the_commands_rows_and_issues_its_warnings(folder, run):
    folder.done({"size": 1, "seed": 0}, samples=answers(range(40)))
    folder.done({"size": 2, "seed": 0}, samples=answers(range(25, 45)))
    folder.failed({"size": 2, "seed": 1})
    [expected] = run(folder, over="size", baseline="1", mean_over=["seed"]).rows
    with pytest.warns(UserWarning) as issued:
        [row] = fleetd.Results(folder.path).compare(1, over="size", metric="acc", mean_over="seed")
    assert str(issued[0].message) == row["warnings"][0] == "failed: size=2 seed=1 (CUDA out of memory)"
    assert row.items() >= (expected | {"method": "paired by sample", "flips": (25, 5)}).items()


def test_python_compares_two_folders_and_raises_on_a_drop(folder, second):
    folder.done({"task": "arc"}, samples=answers(range(40)))
    second.done({"task": "arc"}, samples=answers(range(60)))
    before, after = (fleetd.Results(each.path) for each in (folder, second))
    assert after.compare(before, where={"task": "arc"}, max_drop=0.2)[0]["verdict"] == "lower"
    with pytest.raises(fleetd.Error, match=r"task=arc acc fell by 0\.1,"):
        after.compare(before, max_drop=0.05)
    with pytest.raises(fleetd.Error, match="a value and its axis"):
        after.compare("results/before")


@pytest.mark.slow
def test_other_commands_dont_load_scipy():
    code = "import sys, fleetd.cli.main, fleetd.cli.results, fleetd.daemon.main; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
