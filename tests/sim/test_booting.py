"""From a create call to the first answer on SSH, on a provider whose listings have no addresses."""

import math

import anyio
import pytest

from tests.sim.runs import ran_once

BOOT_TIMEOUT = 120


@pytest.fixture(autouse=True)
def like_runpod(h):
    h.cloud.like_runpod = True


def first_pod_boots(h, after, log):
    def shape(pod):
        if pod is h.cloud.pods[2]:
            pod.up_at, pod.log = pod.created + after, log

    h.cloud.on_create = shape


@pytest.mark.slow
def test_a_healthy_pod_is_not_asked_about_until_its_link_is_lost(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        await anyio.sleep(30)
        before = h.cloud.calls.copy()
        await anyio.sleep(1000)
        assert (h.cloud.calls - before).keys() == {"pods"}
        # It comes back at another port.
        h.cloud.ours[0].restarts_at = h.now() + 1

    h.grid([2000], max_pods=1)
    h.play(script)
    assert (h.state, len(h.cloud.ours), h.cloud.ours[0].boots) == ("done", 1, 1)


def test_a_pod_that_is_still_pulling_its_image_outlives_the_boot_timeout(h):
    first_pod_boots(h, 5 * BOOT_TIMEOUT, lambda: [(str(h.now() // 20), "still fetching image an/image")])

    async def script():
        await anyio.sleep(3 * BOOT_TIMEOUT)
        assert "pulling its image" in h.status()["pods"]["each"][0]["note"]

    h.idle_allowance = 5 * BOOT_TIMEOUT
    h.grid([10])
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 1


def test_a_pull_that_has_stalled_does_not(h):
    first_pod_boots(h, math.inf, lambda: [("12:00", "7197a8f60f79 Downloading [==>   ] 1.2GB/9GB")])
    h.grid([10])
    h.play()
    first = h.cloud.ours[0]
    assert ran_once(h) and BOOT_TIMEOUT < first.ran_until - first.created < BOOT_TIMEOUT + 30


@pytest.mark.slow
def test_a_pull_that_never_ends_is_given_up_after_two_hours(h):
    first_pod_boots(h, math.inf, lambda: [(str(h.now()), "still fetching image an/image")])
    h.idle_allowance = 7200
    h.grid([10])
    h.play()
    first = h.cloud.ours[0]
    assert ran_once(h) and 7200 < first.ran_until - first.created < 7200 + 2 * BOOT_TIMEOUT


def test_a_pod_that_cannot_start_is_ended_at_once(h):
    first_pod_boots(h, math.inf, lambda: [("12:00", "requirement error: unsatisfied condition: cuda>=13.0")])
    h.grid([10], boot_timeout=None)
    h.play()
    first = h.cloud.ours[0]
    assert ran_once(h) and first.ran_until - first.created < 15 and "cuda>=13.0" in h.events


@pytest.mark.slow
def test_an_accounts_limit_caps_the_fleet_and_is_no_outage(h):
    async def script():
        await h.until(lambda: len(h.cloud.runs) >= 6)
        status = h.status()
        assert (status["state"], status["pods"]["live"]) == ("running", 2)
        assert "at its limit of pods" in status["reason"]
        h.cloud.account_limit = 3

    h.grid([300] * 24, max_pods=6, canary=None)
    h.cloud.account_limit = 2
    h.play(script)
    assert ran_once(h) and len(h.cloud.ours) == 3
    assert h.cloud.calls["rent"] < 3 + (h.now() - h.cloud.ours[0].created) / 45
