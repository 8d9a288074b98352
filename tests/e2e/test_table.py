"""`results` in its shapes, and the Python interface."""

import asyncio
import csv
import io
import json

import pandas
import pytest

import fleetd
from tests.standins.runpod import KEY
from tests.user import SCORE


@pytest.mark.slow
def test_where_mean_and_pivot_keep_the_holes_in_sight(user):
    run = """[ "$task$model_size$seed" != y23 ]; [ "$task$model_size" != y1 ]
    printf '{"acc": %s, "note": "=1+1"}' "-$((model_size * seed))" >"$FLEETD_OUT/m.json" """
    models = [{"id": "a", "size": 1}, {"id": "=b", "size": 2}]
    user.grid(matrix={"model": models, "task": ["x", "y"], "seed": {"from": 1, "to": 3}}, run=run, retries=0)
    user.submit(code=1)

    def table(*flags):
        return list(csv.reader(io.StringIO(user("results", "--format", "csv", *flags).stdout)))

    header, *rows = table("--where", "acc<=-4", "--where", "seed=1", "--where", "seed=3")
    assert [dict(zip(header, row, strict=True))["gpu"] for row in rows] == ["CPU"]
    assert rows[0][:7] == ["'=b", "2", "x", "3", "done", "-6", "'=1+1"]
    assert [row[:-2] for row in table("--mean-over", "seed", "--where", "task=y")] == [
        ["model_id", "model_size", "task", "state", "n", "cells", "acc", "acc.std"],
        ["a", "1", "y", "failed", "0", "3", "", ""],
        ["'=b", "2", "y", "partial", "2", "3", "-3.0", str(2**0.5)],
    ]
    assert table("--pivot", "model", "--metric", "acc", "--where", "seed=1") == [
        ["task", "seed", "a", "'=b", "missing"],
        ["x", "1", "-1", "-2", ""],
        ["y", "1", "", "-2", "a: failed"],
    ]
    wide = json.loads(user("results", "--mean-over", "seed", "--pivot", "task", "--format", "json").stdout)
    assert (wide[1]["metrics"]["x.acc"], wide[1]["metrics"]["y.n"], wide[1]["missing"]) == (-4, 2, {"y": "partial"})
    assert 'did you mean "seed"' in user("results", "--mean-over", "sed", code=2).stderr


@pytest.mark.slow
def test_a_dict_is_submitted_inside_a_running_event_loop(user, notebook):
    async def cell():
        grid = {"matrix": {"n": range(1, 3), "lr": [1e-5], "fast": True}, "run": SCORE, "verify": "true"}
        return fleetd.submit(grid, max_pods=1).wait()

    run = asyncio.run(cell())
    assert (
        run.status()["state"] == "done"
        and run.rows() == json.loads(user("results", "--format", "json").stdout)
        and fleetd.Run("project").id == run.id
    )
    frame = run.dataframe()
    assert (frame["score"].sum(), list(frame["lr"]), list(frame["fast"])) == (6, ["1e-05"] * 2, ["true"] * 2)
    rows = fleetd.submit({"cells": pandas.DataFrame({"n": [1, 2], "shots": [5, None]}), "run": SCORE}).wait().rows()
    assert [row["params"]["shots"] for row in rows] == ["5", ""]
    with pytest.raises(fleetd.Error, match=r"""grid\['output'\]: unknown key "output"; did you mean"""):
        fleetd.submit({"matrix": {"n": 1}, "run": "x", "output": "a"})


@pytest.mark.slow
def test_a_file_is_submitted_waited_for_and_cancelled(user, notebook):
    user.grid(1, "sleep 600")
    run = fleetd.submit("grid.yaml")
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)
    assert run.cancel().status()["state"] == "cancelled"


@pytest.mark.slow
def test_a_paid_run_needs_a_yes(user, api, notebook, monkeypatch):
    user.configure(runpod={"api_url": api.url})
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    with pytest.raises(fleetd.Error, match="Pass yes=True"):
        fleetd.submit({"matrix": {"n": 1}, "run": "x"}, provider="runpod", budget=1)
    assert api.ours == []


@pytest.mark.slow
def test_the_samples_of_a_sharded_and_scored_run_give_its_scores(user, notebook):
    run = """echo "{\\"id\\": $FLEETD_SHARD, \\"answer\\": $((n * FLEETD_SHARD))}" >"$FLEETD_OUT/s.jsonl" """
    score = """cat "$FLEETD_OUT"/shard-*/s.jsonl | sed s/answer/points/ >"$FLEETD_SCORE/s.jsonl" """
    for name, keys in {"answer": {}, "points": {"score": score}}.items():
        user.grid(run=run, shards=2, samples="s.jsonl", **keys)
        user.submit()
        done = user("results", "--samples", "--format", "csv")
        frame = pandas.read_csv(io.StringIO(done.stdout))
        assert list(frame[name]) == [0, 1, 0, 2] and not done.stderr
        means = fleetd.Run().samples().groupby("n")[name].mean()
        assert list(means) == list(fleetd.Run().dataframe()[name]) == [0.5, 1]
