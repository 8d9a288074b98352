"""What the metrics and the notices say of runs that take hours."""

import anyio
import pytest

from fleetd.daemon.monitoring.metrics import Metrics
from fleetd.daemon.views.report import run_overview
from tests.sim.cloud import PRICE


def notices(h):
    return [kind for (kind,) in h.query("select kind from notice")]


def test_a_pod_that_wont_terminate_is_told_of_once(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.down_until = h.now() + 3600
        await anyio.sleep(50)
        assert notices(h) == []
        await anyio.sleep(1000)
        assert (
            b'fleetd_terminating_seconds{provider="sim",run="%s"} 10' % h.status()["run"].encode()
            in Metrics(h.manager).scrape()
        )
        assert h.status()["eta_seconds"] is None and h.status()["reason"]
        h.kill()

    h.grid([10], lease=7200)
    h.play(script)
    assert notices(h) == ["stuck", "ended"]


def test_the_projected_cost_is_the_whole_runs_and_has_an_interval(h):
    halfway = {}

    async def script():
        await h.until(lambda: h.count("done") >= 15)
        halfway.update(h.status())

    h.grid([100] * 30, canary=None)
    h.play(script)
    low, high = halfway["projected_cost_interval"]
    assert halfway["spend"] < low < halfway["projected_cost"] < high
    assert halfway["projected_cost"] == pytest.approx(h.ledger, rel=0.1)


def test_running_out_of_budget_is_told(h):
    h.grid([100] * 20, budget=1)
    assert notices(h.play()) == ["over_budget"]


@pytest.mark.slow
def test_spend_is_split_by_what_it_bought_and_progress_goes_by_work(h):
    seen = {}

    async def script():
        await h.until(lambda: h.count("done") == 5)
        seen["progress"] = h.status()["progress"]
        ((seen["done_seconds"],),) = h.query("select sum(seconds) from cell where state = 'done'")
        await h.until(lambda: h.state != "running")
        seen.update(await run_overview(h.manager, h.manager.store.runs()[0]))

    h.grid([2000, (1000, "flaky"), *[10] * 5], max_pods=1)
    h.play(script)
    pod = h.cloud.ours[0]
    seconds = {phase: dollars * 3600 / PRICE for phase, dollars in seen["phases"].items()}
    expected = {"boot": pod.up_at - pod.created, "setup": 10, "work": 3050, "wasted": 100, "idle": 0}
    assert seconds == pytest.approx(expected, abs=8)
    assert seen["progress"] == pytest.approx(seen["done_seconds"] / 3050, abs=0.01) != 5 / 7
    assert [span["kind"] for span in seen["lanes"][0]["spans"]].count("wasted") == 1


def test_the_pause_before_a_retry_is_not_part_of_a_runs_time(h):
    seen = {}

    async def script():
        await h.until(lambda: h.state != "running")
        await anyio.sleep(9000)
        await h.manager.retry(row := h.manager.store.runs()[0], h.submission().credentials, None, {})
        await h.until(lambda: h.state != "running")
        seen.update(await run_overview(h.manager, row))

    h.grid([(100, "flaky")], retries=0)
    h.play(script)
    alive = sum(pod.ran_until - pod.created for pod in h.cloud.ours)
    assert seen["status"]["_seconds"] == pytest.approx(seen["ended"] - seen["began"]) == pytest.approx(alive, abs=20)
    assert seen["lanes"][1]["start"] - seen["lanes"][0]["end"] == pytest.approx(0, abs=10)


@pytest.mark.slow
def test_series_stay_bounded_as_runs_pile_up(h):
    lines = []

    async def script():
        for number in range(8):
            await h.until(lambda: not h.manager.runs)
            lines.append(len(Metrics(h.manager).scrape().splitlines()))
            if number < 7:
                spec = h.spec.model_copy(update={"results": f"{h.spec.results}{number}"})
                await h.manager.submit(h.submission().model_copy(update={"spec": spec}))

    h.check_commit = h.check_start = lambda *_: None
    h.grid([(5, "fails")], retries=0)
    h.play(script)
    assert lines[0] < lines[4] == lines[7]
