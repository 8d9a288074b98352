"""A pod that stays up after its run, and the next run, which adopts it."""

import itertools

import anyio
import pytest

from fleetd.daemon.api.commands import CommandHandler
from fleetd.daemon.controllers import adoption
from fleetd.protocol.pods import Access, Reap
from fleetd.shared.spec import Credentials, Needs, ProviderSettings
from tests.sim.cloud import PRICE
from tests.sim.history import new_history
from tests.sim.pod import Outcome
from tests.sim.promises import Broken
from tests.sim.runs import ran_once

SECOND = PRICE / 3600


def ended_at(h, grid="sim"):
    return h.query("select ended_at from run where name = ?", grid)[0][0]


def has_ended(h, grid="sim"):
    return lambda: h.states.get(grid, "running") != "running"


def pod_of(h, cell):
    return next(pod for name, pod, _ in h.cloud.runs if name == cell)


def test_the_last_pod_to_finish_stays_for_its_time(h):
    async def script():
        await h.until(has_ended(h))
        status = h.status()
        assert (status["state"], status["_live"], status["pods"]["kept"]) == ("done", False, 1)
        assert (h.cloud.live, status["burn_rate"]) == ([pod_of(h, "c0")], pytest.approx(PRICE))
        assert status["pods"]["each"][0]["kept_until"] == pytest.approx(ended_at(h) + 900, abs=2)

    h.grid([400, 100, 100], canary=None, keep=900)
    h.play(script)
    assert len(h.cloud.ours) == 3
    assert pod_of(h, "c0").ran_until == pytest.approx(ended_at(h) + 900, abs=3)
    assert not h.query("select 1 from pod where fault is not null")


def test_the_pod_with_the_latest_failure_is_preferred(h):
    h.grid([300, (600, "fails")], canary=None, retries=0, keep=900)
    h.play()
    assert pod_of(h, "c1").ran_until > ended_at(h) + 890
    assert pod_of(h, "c0").ran_until < ended_at(h)


def test_a_failed_pod_does_not_wait_for_a_long_run(h):
    h.grid([3000, (600, "fails")], canary=None, retries=0, keep=300)
    h.play()
    assert pod_of(h, "c1").cost < 500 * SECOND
    assert pod_of(h, "c0").ran_until > ended_at(h) + 290


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("mistake", ["setup", "has a typo", "fails", "writes nothing"])
def test_no_second_pod_follows_a_failed_canary(h, mistake):
    if mistake == "setup":
        h.cloud.setup = Outcome(5, code=1)
    h.grid([(30, mistake)] * 12, keep=600)
    h.play()
    (pod,) = h.cloud.ours
    assert (h.state, pod.ran_until) == ("failed", pytest.approx(ended_at(h) + 600, abs=3))


def test_three_mistakes_cost_one_pod_and_each_run_pays_its_part(h):
    async def script():
        await h.until(has_ended(h))
        h.cloud.setup = Outcome(5)
        await h.until(has_ended(h, "right"))
        spends = [h.status(grid)["spend"] for grid in h.specs]
        assert sum(spends) == pytest.approx(h.ledger, abs=3 * SECOND)
        assert min(spends) > 60 * SECOND
        assert [h.status(grid)["pods"]["live"] for grid in h.specs] == [0] * 4

    h.cloud.setup = Outcome(5, code=1)
    h.grid([30] * 2, keep=600)
    h.next_grid("typo", [(30, "has a typo")] * 2, pause=200, keep=600)
    h.next_grid("path", [(30, "writes nothing")] * 2, pause=200, keep=600)
    h.next_grid("right", [40] * 2, pause=200)
    h.play(script)
    assert ([*h.states.values()], len(h.cloud.ours)) == (["failed", "failed", "failed", "done"], 1)


def test_the_budget_cuts_the_time_short(h):
    h.grid([30], budget=400 * SECOND, keep=3600)
    h.play()
    assert ran_once(h)
    assert "it is kept for only" in h.events
    assert 300 * SECOND < h.ledger <= h.spec.budget


def test_its_watchdog_ends_it_with_the_daemon_dead(h):
    async def script():
        await h.until(has_ended(h))
        h.kill(away=20_000)

    h.grid([30], keep=1800)
    h.play(script)
    assert h.cloud.ours[0].ran_until == pytest.approx(ended_at(h) + 1800, abs=3)
    assert h.spend == pytest.approx(h.ledger, abs=70 * SECOND)


def test_the_providers_stop_time_comes_after_its_own_end(h):
    async def script():
        await h.until(has_ended(h), step=0.1)
        h.kill(away=80_000)

    h.cloud.like_runpod, h.cloud.on_create = True, lambda pod: setattr(pod, "stop_lag", 0)
    h.grid([30], keep=3600, budget=400 * SECOND)
    h.play(script)
    assert not h.cloud.ours[0].stopped_by_provider
    assert 300 * SECOND < h.ledger <= h.spec.budget


def test_an_adoption_that_the_pod_does_not_hear_of_leaves_its_time_alone(h):
    async def script():
        await h.until(has_ended(h))
        h.cloud.ours[0].cut_until = h.now() + 28

    h.grid([30], keep=3600, lease=600)
    h.next_grid("b", [30], pause=3)
    h.play(script)
    assert pod_of(h, "b0") is not pod_of(h, "c0")
    assert pod_of(h, "c0").ran_until == pytest.approx(ended_at(h) + 3600, abs=3)


def test_the_daemon_ends_one_that_cannot_stop_itself(h):
    async def script():
        await h.until(has_ended(h))
        h.kill(away=100)

    h.grid([30], keep=600)
    h.spec = h.spec.model_copy(update={"provider": ProviderSettings(name="sim", kind="lambda")})
    h.play(script)
    assert h.cloud.ours[0].ran_until == pytest.approx(ended_at(h) + 600, abs=3)


@pytest.mark.parametrize("command", ["reap", "cancel"])
def test_a_command_ends_it_early(h, command):
    async def script():
        await h.until(has_ended(h))
        if command == "reap":
            await CommandHandler(h.manager).call(Reap(Access(), [h.cloud.ours[0].name]))
        else:
            h.cancel()

    h.grid([30], keep=3600)
    h.play(script)
    assert ran_once(h)
    assert h.ledger < 200 * SECOND
    assert not any(h.home.folder("credentials").iterdir())


def test_a_cancelled_run_keeps_no_pod(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cancel()
        await h.until(has_ended(h))
        assert not h.cloud.live

    h.grid([300], keep=3600)
    h.play(script)


def test_only_one_of_two_submits_adopts_it(h):
    async def script():
        await h.until(has_ended(h))
        async with anyio.create_task_group() as tasks:
            for grid in "ab":
                tasks.start_soon(h.manager.submit, h.submission(grid))

    h.grid([30], keep=3600)
    for grid in "ab":
        h.another_grid(grid, [30], after=1e6)
    h.play(script)
    assert sorted(pod_of(h, cell) is pod_of(h, "c0") for cell in ("a0", "b0")) == [False, True]


def test_a_pod_with_another_image_is_not_adopted(h):
    h.grid([30], keep=600)
    h.next_grid("b", [30], pause=10, needs=Needs(image="other"))
    h.play()
    assert pod_of(h, "b0") is not pod_of(h, "c0")
    assert pod_of(h, "c0").ran_until == pytest.approx(ended_at(h) + 600, abs=3)


def test_retry_uses_the_runs_own_kept_pod(h):
    async def script():
        await h.until(has_ended(h))
        await anyio.sleep(100)
        await h.manager.retry(h.manager.store.run(h.run_id()), Credentials(key="key"), None, {})

    h.grid([(30, "flaky")], retries=0, keep=600)
    h.play(script)
    assert (h.state, len(h.cloud.ours)) == ("done", 1)
    assert h.cloud.ours[0].ran_until == pytest.approx(ended_at(h) + 600, abs=3)


def adopt_and_die(steps):
    """The daemon dies so many steps into the second submit, for a night. Returns whether the pod had moved by then."""
    with new_history() as h:
        moved = []

        def countdown(fault):
            if fault == "crash" and len(h.query("select 1 from run")) > 1 and next(ticks) == steps:
                moved.append(len(h.query("select 1 from lease")) > 1)
                h.stay_away(30_000)
                return True
            return False

        ticks = itertools.count()
        h.cloud.hit = countdown
        h.grid([30], keep=20_000)
        h.next_grid("b", [30], pause=10, budget=200 * SECOND)
        h.play()
        return moved[0]


@pytest.mark.slow
def test_both_budgets_hold_wherever_the_daemon_dies_in_an_adoption():
    moved = [adopt_and_die(steps) for steps in range(24)]
    assert not moved[0]
    assert moved[-1]


def test_that_test_fails_if_the_time_is_not_cut_first(monkeypatch):
    monkeypatch.setattr(adoption, "_LEAST_SECONDS", 19_000)
    with pytest.raises(Broken, match="can outlive its new run's share"):
        adopt_and_die(23)
