"""`samples` and the merge of shards, through the commands. No edit to how results are read runs a cell again."""

import json
from pathlib import Path

import pytest

from tests.unit.test_merge import FIXTURES, whole

# Ten samples, of which those below 3 * n are correct.
WRITE = """echo "$n" >>"$HOME/starts"
for i in $(seq "$FLEETD_SHARD" "$FLEETD_SHARDS" 9); do
  echo "{\\"id\\": $i, \\"correct\\": $((i < 3 * n))}"
done >"$FLEETD_OUT/answers.jsonl"
"""
MEANS = [{"correct": 0.3}, {"correct": 0.6}]


def starts(user):
    return len(Path(user.env["HOME"], "starts").read_text().split())


def metrics(rows):
    assert not any(row["notes"] for row in rows)
    return [row["metrics"] for row in sorted(rows, key=lambda row: row["params"]["n"])]


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_samples_are_read_again_after_each_edit(user, shards):
    user.grid(run=WRITE, shards=shards)
    user.submit()
    assert [row["metrics"] for row in user.results()] == [{}, {}]

    user.grid(run=WRITE, shards=shards, samples="answer.jsonl")
    user.submit(code=1)
    assert all("holds answers.jsonl" in row["error"] for row in user.results())
    assert user.status()["cells"]["failed"] == 2

    user.grid(run=WRITE, shards=shards, samples="*.jsonl")
    user.submit()
    assert metrics(user.results()) == MEANS
    (user.project / "results/g/results.json").unlink()
    assert metrics(json.loads(user("results", "results/g", "--format", "json").stdout)) == MEANS

    score = 'find "$FLEETD_OUT" -type f -exec sed s/correct/right/ {} + >"$FLEETD_SCORE/scored.jsonl"'
    user.grid(run=WRITE, shards=shards, samples="*.jsonl", score=score)
    for _ in ("scored", "reused"):
        user.submit()
        assert metrics(user.results()) == [{"right": 0.3}, {"right": 0.6}]
    assert starts(user) == 2 * shards


@pytest.mark.slow
def test_a_cell_whose_samples_are_broken_is_tried_again(user):
    once = 'if mkdir "$HOME/tried"; then echo "{" >>"$FLEETD_OUT/answers.jsonl"; fi'
    user.grid(cells=1, run=WRITE + once, samples="answers.jsonl")
    user.submit()
    assert metrics(user.results()) == MEANS[:1] and starts(user) == 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["lm-eval/suite", "inspect/epochs"])
def test_a_harnesss_shards_give_the_row_of_a_whole_run(user, source):
    run = f'parts=(a b c); cp "{FIXTURES / source}/${{parts[FLEETD_SHARD]}}"/* "$FLEETD_OUT"'
    user.grid(cells=1, run=run, shards=3, metrics=source.split("/")[0])
    user.submit()
    assert metrics(user.results()) == [pytest.approx(whole(source)[0])]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"run": "lm-eval run --num_fewshot 5", "metrics": "lm-eval"}, "few-shot examples change with the split"),
        ({"run": "lm-eval run --num_fewshot 0", "metrics": "lm-eval"}, None),
        ({"run": "date", "metrics": "m.csv", "samples": "s.jsonl"}, "can't be merged exactly"),
        ({"run": "date", "metrics": "m.csv", "samples": "s.jsonl", "score": "true"}, None),
    ],
)
def test_the_plan_warns_of_a_merge_that_is_not_exact(user, keys, warning):
    run = keys["run"] + ' "$n" "$FLEETD_SHARD" "$FLEETD_SHARDS" "$FLEETD_OUT"'
    user.grid(**keys | {"run": run}, overrides=[{"when": {"n": 1}, "shards": 2}])
    notes = [note for note in json.loads(user("plan", "grid.yaml", "--json").stdout)["notes"] if "exact" in note]
    assert len(notes) == bool(warning) and all(warning in note for note in notes)
