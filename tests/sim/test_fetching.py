"""Results that cannot be brought home."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from fleetd.daemon.api.commands import CommandHandler
from fleetd.protocol.pods import Access, Reap
from fleetd.results import unpack
from tests.sim.cloud import PRICE
from tests.sim.runs import ran_once


@pytest.mark.slow
def test_a_full_disk_pauses_fetching_and_loses_nothing(h, monkeypatch):
    room = [True]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40 if room[0] else 0))

    async def script():
        await h.until(lambda: h.count("done"))
        room[0] = False
        await anyio.sleep(3000)
        assert "is full" in h.status()["reason"]
        assert {pod.status for pod in h.cloud.live} == {"stopped"}
        room[0] = True

    h.grid([30] * 6, max_pods=1)
    h.play(script)
    assert ran_once(h)


def test_a_result_that_seems_to_fit_and_does_not_is_not_downloaded_for_ever(h, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    monkeypatch.setattr(unpack, "has_room", lambda *_: False)
    h.grid([30])
    h.play()
    assert "was given up, because it does not fit" in h.events


def test_force_gives_up_results_and_says_which(h):
    async def script():
        await h.until(lambda: h.cloud.runs)
        pod = h.cloud.ours[0]
        h.faults.corrupt = 1
        await h.until(lambda: h.corrupted, step=0.1)
        h.faults.corrupt, pod.cut_until = 0, math.inf
        await anyio.sleep(30)
        assert "--force" in (await CommandHandler(h.manager).call(Reap(Access(), [pod.name])))[0]
        assert pod.status == "running"
        await CommandHandler(h.manager).call(Reap(Access(), [pod.name], force=True))

    h.grid([10], lease=3600)
    h.play(script)
    assert "1 unfetched result given up, because it was reaped with --force: cell=c0" in h.events


@pytest.mark.slow
def test_a_results_folder_that_cannot_be_written_does_not_keep_pods_billing(h):
    async def script():
        blocker = Path(h.spec.results, "cells")
        blocker.touch()
        await anyio.sleep(3000)
        assert h.ledger < 1500 * PRICE / 3600
        blocker.unlink()

    h.grid([60])
    h.play(script)
    assert ran_once(h)
