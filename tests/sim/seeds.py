"""Histories drawn from a seed. `python -m tests.sim.seeds 0 10000` plays many; with one seed it tells the story."""

import math
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from random import Random
from statistics import median
from typing import NamedTuple

import anyio

from fleetd.shared.spec import Needs
from tests.sim import downloads, shards, updates
from tests.sim.cloud import PRICE, Faults
from tests.sim.history import BOTH, new_history
from tests.sim.injection import PLACES
from tests.sim.inputs import draw_inputs
from tests.sim.promises import Broken, require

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
_TROUBLED_KINDS = ("oversized", "oversized", "fills the disk", "fills the results disk", "meets a 503", "has a typo")
_PASS_ALONE = ("needs the whole GPU", "needs all the RAM")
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


def draw(history, seed):
    """Each history has only some kinds of fault, so that rare pairs are not drowned by the rest."""
    random, cloud = history.random, history.cloud
    for field in fields(Faults):
        setattr(history.faults, field.name, getattr(_WORST, field.name) * random.random() * (random.random() < 0.45))
    # Long enough that a budget which binds still leaves each pod its full margins.
    stretch = 25 if seed % 16 == 7 else 1
    providers = BOTH | {"needs": Needs(spot=random.random() < 0.5)} if seed % 4 == 3 else {}
    cells, spec = _draw_grid(random, stretch, most_cells=9)
    history.grid(cells, estimated=random.random() < 0.5, **spec, **providers)
    for name in ("b", "d")[: random.choice([0, 0, 0, 0, 0, 1, 1, 2]) if stretch == 1 else 0]:
        cells, spec = _draw_grid(random, stretch, most_cells=3)
        history.another_grid(name, cells, after=random.uniform(0, 100), **spec)
    history.verify_seconds = random.choice([1, 40, 300])
    cloud.cells_save = random.random() < 0.25 and stretch == 1
    cloud.stock, cloud.bills, cloud.like_runpod = random.randint(1, 4), random.random() < 0.7, seed % 5 in (2, 4)
    cloud.other_stock, cloud.spot_life = random.randint(1, 2), stretch * random.uniform(60, 600)
    mishaps = [
        (stretch * random.uniform(0, 130), random.choice(_MISHAPS), random.random())
        for _ in range(random.randint(0, 3))
    ]
    if random.random() < (0.6 if len(history.specs) > 1 else 0.1):
        mishaps.insert(random.randint(0, len(mishaps)), (random.uniform(0, 100), "bug", random.random()))
    _draw_trouble(history, Random(f"trouble {seed}"), mishaps)
    if stretch == 1:
        _draw_keeping(history, Random(f"keep {seed}"), mishaps, providers)
    _draw_slots(history, Random(f"slots {seed}"))
    shards.draw_shards(history, Random(f"shards {seed}"))
    downloads.draw_downloads(history, Random(f"downloads {seed}"))
    updates.draw_updates(Random(f"update {seed}"), mishaps)
    draw_inputs(history, Random(f"inputs {seed}"), mishaps)
    return mishaps


def _draw_trouble(history, random, mishaps):
    """An outage of a download site, pods whose disks fill up, and cells that are too large for a disk."""
    if random.random() < 0.2:
        mishap = random.choice(["site down", "site down", "site down for long"])
        mishaps.insert(random.randint(0, min(1, len(mishaps))), (random.uniform(20, 200), mishap, random.random()))
    if random.random() < 0.1:
        history.cloud.downloads_per_disk = random.randint(1, 3)
    if random.random() < 0.15:
        for name in random.sample([*history.cells], min(2, len(history.cells))):
            history.cells[name] = history.cells[name][0], random.choice(_TROUBLED_KINDS)


def _draw_slots(history, random):
    """Several cells at once on a pod, of which some may not fit in its memory."""
    if random.random() >= 0.35:
        return
    for name, spec in history.specs.items():
        history.specs[name] = spec.model_copy(update={"parallel": random.choice([1, 2, 3, 8])})
    for name, (seconds, kind) in history.cells.items():
        if kind == "good" and random.random() < 0.15:
            history.cells[name] = seconds, random.choice([*_PASS_ALONE, "needs a larger GPU"])


def _draw_keeping(history, random, mishaps, providers):
    """Runs that keep a pod, and later grids that may adopt it."""
    if random.random() >= 0.2:
        return
    for name, spec in history.specs.items():
        history.specs[name] = spec.model_copy(update={"keep": random.choice([20, 150, 400])})
    for name in ("e", "f")[: random.choice([0, 1, 1, 2])]:
        cells, spec = _draw_grid(random, 1, most_cells=3)
        spec |= {"keep": random.choice([None, 150])}
        history.next_grid(name, cells, pause=random.choice([0, 15, 140]), **spec, **providers)
    mishaps += [
        (random.uniform(50, 300), random.choice(_MISHAPS), random.random()) for _ in range(random.randint(0, 2))
    ]


def _draw_grid(random, stretch, most_cells):
    verify, odd = "check" if random.random() < 0.3 else None, random.choice([0, 0, 0.2])
    kinds = (*_KINDS, "fails verify") if verify else _KINDS
    cells = [
        (stretch * random.uniform(5, 120), random.choice(kinds) if random.random() < odd else "good")
        for _ in range(random.randint(1, most_cells))
    ]
    needed = (sum(seconds for seconds, _ in cells) + 150) * PRICE / 3600
    return cells, {
        "max_pods": random.randint(1, 4),
        "budget": needed * random.choice([0.5, 0.9, 1.5, 100, 100, 100]),
        "canary": random.choice([None, 30, 300]),
        "lease": random.choice([40, 120]),
        "retries": random.randint(0, 2),
        "verify": verify,
    }


async def _befall(history, mishaps):
    cloud = history.cloud
    for pause, mishap, size in mishaps:
        await anyio.sleep(pause)
        now = history.now()
        for grid in history.states if history.manager else ():
            status = history.status(grid)
            low, high = status["eta_interval"] or (0, 0)
            require(0 <= low <= high < math.inf, "the ETA's interval is not one")
            is_buggy = history.bug and history.bug.grid == grid
            require(is_buggy or "hit an error" not in (status["reason"] or ""), "one run's error is shown in another")
        if mishap == "bug":
            random = history.random
            history.inject(random.choice(PLACES), 100 * size, random.choice([*history.specs]), random.choice([0.1, 1]))
        if mishap in ("nap", "kill"):
            getattr(history, mishap)(8 * 3600 * size**4)
        if mishap == "wakes offline":
            history.nap(8 * 3600 * size)
            now, mishap, size = history.now(), "offline", 0.1
        if mishap == "long outage":
            mishap, size = "offline", 4 * size
        if mishap == "outage" and history.spec.other_providers:
            cloud.other_down_until = now + 500 * size
        elif mishap in ("outage", "offline"):
            cloud.down_until = now + 500 * size
        for pod in {"partition": cloud.live[:1], "offline": cloud.live}.get(mishap, []):
            pod.cut_since = pod.cut_since if pod.cut_until > now - 60 else now
            pod.cut_until = max(pod.cut_until, now + 500 * size)
        if mishap == "sold out":
            stock, cloud.stock = cloud.stock, 0
            await anyio.sleep(200 * size)
            cloud.stock = stock
        if mishap.startswith("site down"):
            cloud.site_down_until = now + size * (600 if mishap.endswith("long") else 35)
        if mishap in updates.MISHAPS:
            await updates.befall(history, mishap, size)
        if mishap == "input changes":
            cloud.inputs.change(size)
        if mishap == "cancel":
            history.cancel()


class Ending(NamedTuple):
    state: str
    crashes: int = 0
    trace: tuple = ()  # equal for equal seeds
    over: float = 0  # the seconds of one pod by which the whole bill passed the budget
    parked: bool = False  # and parked disks alone explain that
    features: tuple = ()  # what really happened in it


def play(seed, tell=False):
    with new_history(seed) as history:
        mishaps = draw(history, seed)
        try:
            history.play(lambda: _befall(history, mishaps))
            _check_progress(history, mishaps)
            history.cloud.inputs.check_end()
        finally:
            if tell:
                _tell(history, mishaps)
        over, parked = max(_overspend(history, grid) for grid in history.specs)
        return Ending(
            history.state, history.crashes, (*history.trace, history.events), over, parked, _features(history)
        )


def _overspend(history, grid):
    bills, budget = history.bills_of(history.run_id(grid)).values(), history.specs[grid].budget
    cost = sum(bill.cost for bill in bills)
    return max(0, cost - budget) * 3600 / PRICE, cost - sum(bill.storage for bill in bills) <= budget


def _features(history):
    happened = {
        "several runs": len(history.specs) > 1,
        "verify": history.passed_verify,
        "a resumed cell": history.cloud.resumed,
        "an injected error": history.bug and history.bug.raised,
    }
    return (*(name for name, did in happened.items() if did), *sorted(history.cloud.met))


def _check_progress(history, mishaps):
    """Keeping every promise by doing nothing does not count. A bug excuses only the run that it is in."""
    faults, bug = history.faults, history.bug
    good_hosts = not (faults.never_boots or faults.bad_host or faults.pod_loss or faults.pod_restart)
    for grid, state in history.states.items():
        cells = [history.cells[name] for name in history.cells_of[grid]]
        bill = sum(bill.cost for bill in history.bills_of(history.run_id(grid)).values())
        needed = max(bill, sum(seconds for seconds, _ in cells) * PRICE / 3600)
        easy = (
            good_hosts
            and all(kind in ("good", *_PASS_ALONE) for _, kind in cells)
            and history.specs[grid].budget > 20 * needed
        )
        easy = easy and all(downloads.has_good_download(history, name) for name in history.cells_of[grid])
        cancelled = grid == "sim" and any(mishap.startswith("cancel") for _, mishap, _ in mishaps)
        # Errors that keep coming from a pod's link get the pod replaced, and in the end stop the run.
        stopped = bug and bug.grid == grid and bug.place in ("link", "folder")
        # An outage that outlasts fleetd's limit may fail cells.
        stopped = stopped or any(mishap == "site down for long" for _, mishap, _ in mishaps)
        require(not easy or cancelled or stopped or state == "done", f"a grid that could finish ended as {state}")
    # Only the provider's bill, which may be missing or late, can tell what a pod cost that nobody could see.
    listed = history.query("select name, nonce from pod where provider_id is not null")
    known = {name for name, nonce in listed if nonce or not history.ledger_of(name).guess}
    seen = sum(pod.cost - pod.unguarded for pod in history.cloud.ours if pod.name in known)
    require(history.spend >= 0.98 * seen - 0.01, f"spend is {history.spend:.3f}, the bill {history.ledger:.3f}")


def _tell(history, mishaps):
    print(history.faults, *history.specs.values(), history.cells, mishaps, history.bug, sep="\n")
    for at, pod, kind, text in history.query("select at, pod, kind, text from event"):
        print(f"{at - 1_000_000:9.1f} {(pod or '')[-8:]:8} {kind}: {text}")
    for pod in history.cloud.pods[2:]:
        row = history.query("select state, share, margin from pod join lease on pod = name where name = ?", pod.name)
        parts = (f"{part} {getattr(pod, part):.4f}" for part in ("cost", "storage", "unguarded"))
        print(pod.name, pod.status, ", ".join(parts), f"parks {pod.can_park}", *row)
        for interval in history.ledger_of(pod.name).intervals:
            print("   ", *(f"{each % 1_000_000:.2f}" if isinstance(each, float) else each for each in interval))


def _try(seed):
    try:
        return play(seed)._replace(trace=())
    except (Broken, Exception) as error:
        return Ending(f"FAILED {type(error).__name__}: {error}"[:300])


def main(first, stop=None):
    if stop is None:
        print(play(first, tell=True).state)
        return 0
    endings = []
    with ProcessPoolExecutor() as pool:
        for seed, ending in enumerate(pool.map(_try, range(first, stop), chunksize=20), first):
            endings.append(ending)
            if ending.state.startswith("FAILED"):
                print(f"seed {seed}: {ending.state}", flush=True)
    states = Counter(ending.state.split()[0] for ending in endings)
    print(f"{len(endings)} seeds, {sum(ending.crashes for ending in endings)} crashes: {dict(states)}")
    print("with", dict(Counter(feature for ending in endings for feature in ending.features)))
    for parked, cause in ((True, "parked"), (False, "starting")):
        if over := [ending.over for ending in endings if ending.over and ending.parked == parked]:
            print(
                f"{len(over)} over budget by pods {cause} with the daemon away: median {median(over):.0f} pod-seconds"
            )
    return int("FAILED" in states)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
