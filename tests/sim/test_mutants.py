"""The simulation can fail: each promise is broken on purpose, and some seed must catch it."""

import inspect
import sys
import textwrap

import pytest

from fleetd.billing.escrow import Escrow
from fleetd.billing.sharing import split_evenly
from fleetd.daemon.controllers.connection import ConnectionController
from fleetd.daemon.controllers.pod import PodController
from fleetd.daemon.state.transitions import ending, listings, pods
from fleetd.daemon.transfer.fetch import ResultFetcher
from fleetd.results import outputs
from fleetd.store.database import Store
from tests.sim.promises import Broken
from tests.sim.seeds import play

# Each has the promise that it breaks, a function, a piece of that function's source, and what replaces the piece.
MUTANTS = {
    "no commit before the create call": (
        1,
        Store.transaction.__wrapped__,
        "if self.has_changes:",
        """if self.has_changes and not self._plain_rows("SELECT 1 FROM pod WHERE state = 'requested'"):""",
    ),
    "an unclear create is taken as refused": (2, PodController._create, "except Unclear", "except ()"),
    "one listing without a new pod closes it": (2, listings._missing, "asked_at >= pod.listed_by", "True"),
    "a failed terminate is taken as done": (
        2,
        ending._note_failed_terminate,
        "terminating.failures += 1",
        "pod.vanished = True",
    ),
    "checksums are not compared": (
        3,
        ResultFetcher._download,
        "copies[attempt.step].digests == sums.get(attempt.step)",
        "True",
    ),
    "exit 0 is enough": (3, outputs._matches, "(out, pattern)):", "(out, pattern)) and False:"),
    "a retired pod is not drained": (4, pods.retire, "if not pod.attempts:", "if True:"),
    "unfetched results are forgotten": (
        4,
        ConnectionController._orders,
        "self._on_pod - pod.attempts.keys()",
        "self._on_pod",
    ),
    "pods are not told their share": (5, ConnectionController._timers, "lease, stop_in, park)", "lease, 1e6, 1e6)"),
    "shares are not held in escrow": (5, Escrow.__init__, "max(pod.share, pod.spent)", "0"),
    "cells that run at once each pay for the whole pod": (7, split_evenly, "previous) / running", "previous)"),
}
# Seeds that are known to catch them, to save the search.
FIRST_TRY = {
    "cells that run at once each pay for the whole pod": 98,
    "one listing without a new pod closes it": 8,
    "a retired pod is not drained": 242,
    "an unclear create is taken as refused": 3,
    "checksums are not compared": 34,
    "exit 0 is enough": 4,
    "pods are not told their share": 22,
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_promise_is_caught(name, monkeypatch):
    promise, function, old, new = MUTANTS[name]
    source = textwrap.dedent(inspect.getsource(function))
    source = source[source.index("async def " if inspect.iscoroutinefunction(function) else "def ") :]  # no decorator
    assert old in source
    scope = {}
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
    for seed in (FIRST_TRY.get(name, 0), *range(1000)):
        try:
            play(seed)
        except Broken as broken:
            if f"promise {promise}" in str(broken):
                print(f"seed {seed}: {broken}")
                return
    pytest.fail("no seed caught it")
