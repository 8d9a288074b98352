"""Histories drawn from a seed. `python -m tests.sim.seeds 0 10000` plays many; with one seed it tells the story."""

import math
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields

import anyio

from tests.sim.cloud import PRICE, Faults
from tests.sim.history import Broken, new_history, require

_WORST = Faults(
    crash=0.006,
    api_error=0.2,
    lost_reply=0.2,
    lagging_listing=0.7,
    link_drop=0.02,
    corrupt=0.25,
    pod_loss=0.4,
    pod_restart=0.4,
    never_boots=0.2,
    bad_host=0.2,
    no_mount=0.5,
    wont_start=0.6,
    markup=0.5,
)
_KINDS = ("flaky", "fails", "writes nothing", "poison")
_MISHAPS = (
    "nap",
    "nap",
    "kill",
    "kill",
    "outage",
    "partition",
    "offline",
    "sold out",
    "cancel",
    "wakes offline",
    "long outage",
)


def draw(history):
    """Each history has only some kinds of fault, so that rare pairs are not drowned by the rest."""
    random = history.random
    for field in fields(Faults):
        setattr(history.faults, field.name, getattr(_WORST, field.name) * random.random() * (random.random() < 0.45))
    odd = random.choice([0, 0, 0.2])
    cells = [
        (random.uniform(5, 120), random.choice(_KINDS) if random.random() < odd else "good")
        for _ in range(random.randint(1, 9))
    ]
    needed = (sum(seconds for seconds, _ in cells) + 150) * PRICE / 3600
    history.grid(
        cells,
        estimated=random.random() < 0.5,
        max_pods=random.randint(1, 4),
        budget=needed * random.choice([0.5, 0.9, 1.5, 100, 100, 100]),
        canary=random.choice([None, 30, 300]),
        lease=random.choice([40, 120]),
        retries=random.randint(0, 2),
    )
    history.cloud.stock, history.cloud.bills = random.randint(1, 4), random.random() < 0.7
    return [(random.uniform(0, 130), random.choice(_MISHAPS), random.random()) for _ in range(random.randint(0, 3))]


async def _befall(history, mishaps):
    cloud = history.cloud
    for pause, mishap, size in mishaps:
        await anyio.sleep(pause)
        now = history.now()
        if history.fleet and history.fleet.runs:
            low, high = history.status()["eta_interval"] or (0, 0)
            require(0 <= low <= high < math.inf, "the ETA's interval is not one")
        if mishap in ("nap", "kill"):
            getattr(history, mishap)(8 * 3600 * size**4)
        if mishap == "wakes offline":
            history.nap(8 * 3600 * size)
            now, mishap, size = history.now(), "offline", 0.1
        if mishap == "long outage":
            mishap, size = "offline", 4 * size
        if mishap in ("outage", "offline"):
            cloud.down_until = now + 500 * size
        for pod in {"partition": cloud.live[:1], "offline": cloud.live}.get(mishap, []):
            pod.cut_since = pod.cut_since if pod.cut_until > now - 60 else now
            pod.cut_until = max(pod.cut_until, now + 500 * size)
        if mishap == "sold out":
            stock, cloud.stock = cloud.stock, 0
            await anyio.sleep(200 * size)
            cloud.stock = stock
        if mishap == "cancel" and history.fleet:
            crash, history.faults.crash = history.faults.crash, 0
            for run in list(history.fleet.runs.values()) if not history._life.dead else ():
                history.fleet.cancel(run)
            history.faults.crash = crash


def play(seed, tell=False):
    """Returns how the run ended, and a trace that is equal for equal seeds."""
    with new_history(seed) as history:
        mishaps = draw(history)
        try:
            history.play(lambda: _befall(history, mishaps))
            _check_progress(history, mishaps)
        finally:
            if tell:
                _tell(history, mishaps)
        return history.state, history.crashes, [*history.trace, history.events]


def _check_progress(history, mishaps):
    """Keeping every promise by doing nothing does not count."""
    faults = history.faults
    easy = not (faults.never_boots or faults.bad_host or faults.pod_loss or faults.pod_restart)
    easy &= all(kind == "good" for _, kind in history.cells.values()) and history.spec.budget > 20 * history.ledger
    if easy and not any(mishap == "cancel" for _, mishap, _ in mishaps):
        require(history.state == "done", f"a grid that could finish ended as {history.state}")
    require(
        history.spend >= 0.98 * history.ledger - 0.01, f"spend is {history.spend:.3f}, the bill {history.ledger:.3f}"
    )


def _tell(history, mishaps):
    print(history.faults, history.spec, history.cells, mishaps, sep="\n")
    for at, pod, kind, text in history.query("select at, pod, kind, text from event"):
        print(f"{at - 1_000_000:9.1f} {(pod or '')[-8:]:8} {kind}: {text}")
    for pod in history.cloud.pods[2:]:
        row = history.query("select state, spent, share, margin from pod where name = ?", pod.name)
        print(pod.name, pod.status, f"cost {pod.cost:.4f}, excused {pod.excused}, parks {pod.can_park}", *row)


def _try(seed):
    try:
        return seed, *play(seed)[:2]
    except (Broken, Exception) as error:
        return seed, f"FAILED {type(error).__name__}: {error}"[:300], 0


def main(first, stop=None):
    if stop is None:
        print(play(first, tell=True)[0])
        return 0
    endings, crashes = Counter(), 0
    with ProcessPoolExecutor() as pool:
        for seed, state, crashed in pool.map(_try, range(first, stop), chunksize=20):
            endings[state.split()[0]] += 1
            crashes += crashed
            if state.startswith("FAILED"):
                print(f"seed {seed}: {state}", flush=True)
    print(f"{stop - first} seeds, {crashes} crashes: {dict(endings)}")
    return int("FAILED" in endings)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
