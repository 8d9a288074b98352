"""`score` runs off the pods' bill, and nothing that happens to it runs a cell again."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from fleetd.shared.run_spec import Scorer
from fleetd.shared.spec import Credentials
from tests.sim import updates
from tests.sim.cloud import PRICE, Faults
from tests.sim.history import new_history
from tests.sim.runs import ran_once


class SimScorer:
    """Stands in for the command, whose text becomes each row's `scorer`."""

    def __init__(self, h, seconds, cells=6, **spec):
        self.h, self.seconds, self.failing = h, seconds, set()
        self.begun, self.most_at_once, self._at_once = Counter(), 0, 0
        h.grid([30] * cells, **{"max_pods": 1, "score": Scorer(command="first")} | spec)
        runtime, done_cells = h._runtime, h._done_cells
        h._runtime = lambda life: replace(runtime(life), score=lambda *arguments: self._score(life, *arguments))
        # The promises compare a row with what its pod wrote.
        h._done_cells = lambda: [(*cell[:2], _without_score(cell[2]), *cell[3:]) for cell in done_cells()]

    async def _score(self, life, spec, _credentials, manifest, scoring):
        life.step()
        self.begun[cell := manifest.params["cell"]] += 1
        (scoring.out / "metrics.json").write_text("spoilt")
        (scoring.written / "scores.json").write_text('{"scorer": ')
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            await anyio.sleep(self.seconds)
        finally:
            self._at_once -= 1
        life.step()
        (scoring.written / "scores.json").write_text(json.dumps({"scorer": spec.score.command}))
        return "score exited with status 1" if cell in self.failing else None

    @property
    def waiting(self):
        return self.h.query("select count(*) from cell where score_state = 'running'")[0][0]

    @property
    def rows(self):
        rows = json.loads(Path(self.h.spec.results, "results.json").read_text())["rows"]
        return [(row["state"], row["metrics"].get("scorer")) for row in rows]


def _without_score(metrics):
    return json.dumps({name: value for name, value in json.loads(metrics).items() if name != "scorer"})


def seconds_billed_after_boot(h):
    """Boot times are random."""
    return h.ledger * 3600 / PRICE - h.query("select sum(linked_at - created_at) from pod")[0][0]


@pytest.mark.slow
def test_a_slow_scorer_adds_nothing_to_the_bill_and_does_not_hold_up_the_canary(h):
    async def script():
        await h.until(lambda: scorer.waiting == 12 and not h.status()["pods"]["live"])
        status = h.status()
        assert (status["reason"], status["progress"]) == ("score has 12 results to go", 0)
        assert (status["state"], status["cells"]["done"], status["cells"]["running"]) == ("running", 0, 12)

    scorer = SimScorer(h, 3000, cells=12, max_pods=3)
    h.play(script)
    with new_history() as plain:
        plain.grid([30] * 12)
        plain.play()
        assert ran_once(plain) and len(h.cloud.ours) == len(plain.cloud.ours) > 1
        pod_seconds, without_score = map(seconds_billed_after_boot, (h, plain))
    assert ran_once(h) and scorer.rows == [("done", "first")] * 12 and scorer.most_at_once == 4
    assert pod_seconds < without_score + 5


def test_a_daemon_that_is_killed_while_scoring_repeats_only_the_unfinished_scorings(h):
    async def script():
        await h.until(lambda: scorer.waiting == 2 and len(scorer.begun) == 6)
        h.kill()

    scorer = SimScorer(h, 600)
    h.play(script)
    assert ran_once(h) and (h.crashes, len(h.cloud.ours)) == (1, 1)
    assert scorer.rows == [("done", "first")] * 6 and sorted(scorer.begun.values()) == [1, 1, 1, 1, 2, 2]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(3))
def test_a_crash_at_any_step_loses_no_score(seed):
    async def script():
        await h.until(lambda: scorer.waiting == 6 and not h.cloud.live)
        scorer.seconds, h.faults.crash = 1, 0.02
        h.kill()
        await h.until(lambda: not scorer.waiting)
        h.faults.crash = 0

    with new_history(seed, Faults()) as h:
        scorer = SimScorer(h, 600)
        h.play(script)
        assert h.crashes > 2 and ran_once(h) and scorer.rows == [("done", "first")] * 6


def test_a_failing_scorer_costs_no_attempt_and_retry_scores_again_with_no_pod(h):
    async def script():
        await h.until(lambda: h.state != "running" and not h.manager.runs)
        assert (h.state, h.status()["reason"]) == ("failed", "5 cells failed")
        assert scorer.rows == [("done", "first"), *[("failed", None)] * 5]
        scorer.failing.clear()
        keyless = h.submission().credentials.model_copy(update={"key": None, "only_scores": True})
        assert await h.manager.retry(h.manager.store.run(h.run_id()), keyless, None, {}) == 5

    scorer = SimScorer(h, 1)
    scorer.failing = {f"c{n}" for n in range(1, 6)}
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1 and scorer.rows == [("done", "first")] * 6


def test_a_run_that_is_loaded_with_another_scorer_shows_none_of_the_old_scores(h):
    async def script():
        await h.until(lambda: scorer.waiting == 2 and len(scorer.begun) == 6)
        h.kill()
        h.query("update run set spec = json_set(spec, '$.score.command', 'second')")
        await h.until(lambda: h.manager and scorer.waiting == 6)
        await anyio.sleep(10)
        assert scorer.rows == [("running", None)] * 6

    scorer = SimScorer(h, 600)
    h.play(script)
    assert ran_once(h) and scorer.rows == [("done", "second")] * 6


def test_cancel_does_not_wait_for_a_scorer_that_hangs(h):
    async def script():
        await h.until(lambda: scorer.waiting == 6 and not h.status()["pods"]["live"])
        asked = h.now()
        h.cancel()
        await h.until(lambda: h.state != "running" and not h.manager.runs)
        assert h.state == "cancelled" and h.now() - asked < 10 and scorer.rows == [("cancelled", None)] * 6
        scorer.seconds = 1
        await h.manager.retry(h.manager.store.run(h.run_id()), h.submission().credentials, None, {})

    scorer = SimScorer(h, 3000)
    h.play(script)
    assert ran_once(h) and scorer.rows == [("done", "first")] * 6


def test_an_update_with_a_new_scorer_scores_every_result_with_it(h):
    async def script():
        await h.until(lambda: len(scorer.begun) == 3)
        assert await updates.update(h, score=Scorer(command="second"))

    scorer = SimScorer(h, 40)
    h.play(script)
    assert ran_once(h)
    assert scorer.rows == [("done", "second")] * 6


def test_an_update_ends_a_running_scorer_only_if_it_replaces_it(h):
    async def script():
        await h.until(lambda: len(scorer.begun) == 2)
        scorer.seconds, asked = 100, h.now()
        assert await updates.update(h, score=Scorer(command="second"))
        await h.until(lambda: scorer.begun.total() == 4)
        assert h.now() - asked < 10
        assert await updates.update(h, retries=3)

    scorer = SimScorer(h, 3000, cells=2)
    h.play(script)
    assert ran_once(h) and scorer.rows == [("done", "second")] * 2 and scorer.begun.total() == 4


def test_a_failed_score_stays_failed_beside_a_kept_pod_until_a_retry_with_no_key(h):
    async def script():
        await h.until(lambda: h.state == "failed")
        h.kill()
        await anyio.sleep(30)
        assert (h.status()["cells"]["failed"], h.status()["pods"]["kept"]) == (1, 1)
        scorer.failing.clear()
        kept = h.status()["pods"]["each"][0]["kept_until"]
        await h.manager.retry(h.manager.store.run(h.run_id()), Credentials(only_scores=True), None, {})
        await h.until(lambda: h.state == "done")
        assert [pod["kept_until"] for pod in h.status()["pods"]["each"]] == [kept]

    scorer = SimScorer(h, 1, cells=2, keep=600)
    scorer.failing.add("c0")
    h.play(script)
    assert ran_once(h)
