"""A pod is lent the whole budget while there is no stock, and its share is cut when more pods can be rented."""

import math

import anyio
import pytest

from fleetd.daemon.state import events
from fleetd.daemon.state.apply import apply
from fleetd.shared.errors import DiskFull, Unavailable
from tests.sim.cloud import PRICE, SimProvider

BUDGET = 6


async def lend_it_all(h):
    await h.until(lambda: h.cloud.runs)
    await anyio.sleep(30)
    assert h.query("select share from lease")[0][0] > 0.9 * h.spec.budget
    return h.cloud.ours[0]


@pytest.fixture(autouse=True)
def one_pod_in_stock(h):
    h.cloud.stock = 1


def test_a_cut_pod_that_goes_unseen_is_charged_by_its_new_timers(h):
    async def script():
        first = await lend_it_all(h)
        h.cloud.stock = 99
        await h.until(lambda: len({pod for _, pod, _ in h.cloud.runs}) == 3)
        first.can_park = False
        h.kill(4 * 3600)
        await h.until(lambda: h.query("select 1 from pod where name = ? and state = 'gone'", first.name))
        assert first.cost <= h.ledger_of(first.name).spend(h.now()) < first.cost + 300 * PRICE / 3600

    h.cloud.bills = False
    h.grid([600] * 15, budget=BUDGET, max_pods=3, canary=None)
    h.play(script)


@pytest.mark.parametrize("failing_for", [0, 60])
def test_no_money_is_freed_before_the_provider_has_the_earlier_stop_time(h, monkeypatch, failing_for):
    async def fail(_provider, _pod_id, _moment):
        raise Unavailable("the cloud answered 503")

    async def script():
        first = await lend_it_all(h)
        first.watchdog, h.cloud.stock = False, 99
        if failing_for:
            with monkeypatch.context() as patched:
                patched.setattr(SimProvider, "set_stop_time", fail)
                await anyio.sleep(failing_for)
            assert len(h.cloud.ours) == 1
        await h.until(lambda: len(h.cloud.ours) == 2, step=0.05)
        h.cloud.ours[1].up_at = math.inf
        h.kill(4 * 3600)
        await h.until(lambda: h.crashes, step=0.001)
        assert sum(pod.cost - pod.storage for pod in h.cloud.ours) <= BUDGET

    h.cloud.like_runpod = True
    h.grid([600] * 15, budget=BUDGET, max_pods=2, canary=None)
    h.play(script)


def test_a_pod_whose_stop_time_cannot_be_moved_keeps_its_share(h):
    async def script():
        await lend_it_all(h)
        h.cloud.moves_stop_times, h.cloud.stock = False, 99
        await h.until(lambda: "refused or ignored a stop time" in h.events)
        await anyio.sleep(60)
        assert len(h.cloud.ours) == 1

    h.cloud.like_runpod = True
    h.grid([100] * 6, budget=BUDGET, max_pods=2, canary=None)
    assert h.play(script).state == "done"


def test_a_write_error_that_has_passed_does_not_hold_up_the_cut(h):
    async def script():
        await lend_it_all(h)
        (run,) = h.manager.runs.values()
        apply(events.WriteFailed(run, DiskFull("can't write: Input/output error")))
        await h.until(lambda: not run.disk_full)
        h.cloud.stock = 99
        await anyio.sleep(120)
        assert run.write_errors and len(h.cloud.ours) == 2

    h.grid([600] * 2, budget=3, max_pods=2, canary=None, lease=900)
    assert h.play(script).state == "done"
