"""`shards`, with real pods and commands."""

import json
from pathlib import Path

import pytest

RUN = """echo "$n $FLEETD_SHARD/$FLEETD_SHARDS" | tee -a "$HOME/starts"
[ "$FLEETD_SHARD" != 1 ] || [ -e "$HOME/fixed" ]
echo "{\\"sum\\": $FLEETD_SHARD}" >"$FLEETD_OUT/part.json"
"""
SCORE = """echo "{\\"parts\\": $(find "$FLEETD_OUT" -name part.json | wc -l)}" >"$FLEETD_SCORE/s.json" """
GRID = {"run": RUN, "outputs": ["part.json"], "retries": 0, "overrides": [{"when": {"n": 1}, "shards": 3}]}


def starts(user):
    return sorted(Path(user.env["HOME"], "starts").read_text().splitlines())


@pytest.mark.slow
def test_a_failed_shard_runs_again_alone_and_a_scorer_that_is_added_later_merges_them(user):
    user.grid(**GRID)
    assert "nothing says how to merge" in user.submit(code=1).stderr
    failed, whole = user.results()
    assert (failed["state"], failed["metrics"], whole["metrics"]) == ("failed", {}, {"sum": 0})
    assert starts(user) == ["1 0/3", "1 1/3", "1 2/3", "2 0/1"]
    assert user("logs", "n=1").stdout == "".join(f"--- shard {n}\n1 {n}/3\n" for n in range(3))
    assert user("logs", f"{failed['id']}.2").stdout == "1 2/3\n"
    shown = json.loads(user("show", "n=1", "--json").stdout)
    assert [each["state"] for each in shown["shards"]] == ["done", "failed", "done"]

    Path(user.env["HOME"], "fixed").touch()
    assert "2 shards finished earlier" in user.submit(code=1).stderr
    assert "can't be merged exactly" in user.results()[0]["error"]

    user.grid(**GRID, score=SCORE)
    assert "booting" not in user.submit().stderr
    merged, _ = user.results()
    assert (merged["id"], merged["state"], merged["metrics"]) == (failed["id"], "done", {"parts": 3})
    assert sorted(path.name for path in Path(merged["dir"]).iterdir()) == ["shard-0", "shard-1", "shard-2"]
    assert starts(user) == ["1 0/3", "1 1/3", "1 1/3", "1 2/3", "2 0/1"]
    assert user("logs", "n=1", "shard=1").stdout == "1 1/3\n"


@pytest.mark.slow
def test_a_shard_from_before_a_rerun_is_never_merged_with_those_after_it(user):
    run = """read -r broken version <"$HOME/state"; [ "$FLEETD_SHARD" != "$broken" ]
echo "{\\"id\\": $FLEETD_SHARD, \\"version\\": $version}" >"$FLEETD_OUT/s.jsonl"
"""
    user.grid(cells=1, run=run, shards=2, samples="s.jsonl", retries=0, canary=False)
    for state, flags, code in [("1 1", [], 1), ("0 2", ["--rerun"], 1), ("none 2", [], 0)]:
        Path(user.env["HOME"], "state").write_text(f"{state}\n")
        user.submit(*flags, code=code)
    assert user.results()[0]["metrics"] == {"version": 2}


def test_a_plan_counts_a_cell_once_however_many_of_its_shards_have_checkpoints(user):
    user.grid(cells=1, run="echo $FLEETD_SHARD", shards=3, samples="s.jsonl")
    (user.project / "results/g/checkpoints/1-0123456789abcdef.0").mkdir(parents=True)
    assert "1 cell will start over" in user("plan", "grid.yaml").stdout


@pytest.mark.slow
def test_a_shard_with_no_samples_passes_and_is_reused(user):
    run = """{ [ "$FLEETD_SHARD" = 2 ] || echo "{\\"id\\": $FLEETD_SHARD, \\"ok\\": $FLEETD_SHARD}"; }"""
    user.grid(cells=1, run=f'{run} >"$FLEETD_OUT/s.jsonl"', shards=3, samples="s.jsonl")
    user.submit()
    assert "1 done already" in user.submit().stderr
    assert [(row["state"], row["metrics"], row["notes"]) for row in user.results()] == [("done", {"ok": 0.5}, [])]


@pytest.mark.slow
def test_ssh_goes_to_the_failed_shard_unless_another_is_named(user):
    user.grid(cells=1, pods={"max": 1}, **GRID)
    user.submit("--keep", "5m", code=1)
    variables = 'echo "$FLEETD_CELL $FLEETD_SHARD/$FLEETD_SHARDS"'
    cell = user.results()[0]["id"]
    assert user("ssh", "n=1", variables).stdout == f"{cell} 1/3\n"
    assert user("ssh", cell, "shard=2", variables).stdout == f"{cell} 2/3\n"
    assert "has shards 0 to 2" in user("ssh", "n=1", "shard=3", "true", code=2).stderr
