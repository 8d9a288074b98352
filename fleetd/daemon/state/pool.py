"""One kind of pod in a live run, and what the run has learned of it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

from fleetd.daemon.state.market import Market
from fleetd.planner.model import PastPod
from fleetd.planner.outage import Outage, Record
from fleetd.planner.work import Work
from fleetd.shared.spec import RunSpec
from fleetd.store.tables import Run


class PoolRecord(BaseModel):
    """Stored in the run's row: add fields with defaults, and change none."""

    strikes: int = 0  # for the pods that failed since the last verified result
    canary_passed: bool = False
    prepares: dict[int, float] = {}  # the seconds that `prepare` took, by group key
    downloads: dict[int, float] = {}  # the seconds that `download` took, by group key
    halted: dict[int, str] = {}  # why a group's cells are given up, by group key
    given_up: str | None = None  # why no more of its pods are rented, while other pools go on
    outage: Record | None = None
    unwatched_starts: list[str] = []  # pods whose start times include an outage, or time that the daemon was away
    gpu_samples: int = 0  # readings of paid GPUs' use while cells ran
    gpu_use_total: float = 0  # their sum, each from 0 to 1


def pool_key(stored_spec: Mapping[str, Any], variant: int) -> str:
    """From the spec as it is stored, so that a field that a later release adds does not change the key."""
    settings = stored_spec["variants"][variant] if stored_spec.get("variants") else stored_spec
    content = [settings.get(name) for name in ("needs", "boot_timeout", "setup_timeout")]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


class LivePool:
    """`id` is a position in the spec, for the planner. `key` comes from what the pool's pods need, and is stored."""

    def __init__(self, row: Run, number: int, spec: RunSpec, now: Callable[[], float], former_key: str = "") -> None:
        self._row, self.id, self.key, self.spec = row, number, former_key or pool_key(row.spec, number), spec
        self.is_former = bool(former_key)  # an update has left it no cells, so its pods go
        self.record = PoolRecord.model_validate(row.pools.get(self.key, {}))
        self.markets = {each.name: Market(each, now) for each in spec.providers}
        self.boots: list[float] = []  # seconds from renting to ready
        self.unused = 0  # pods that came up and got no cell, since a cell last finished
        self.outage = Outage(self.record.outage)
        self.need_fresh_pod: set[int] = set()  # places; see planner/full_disks.py
        self.too_large: list[Work] = []
        self.input_bytes, self.input_seconds = 0, 0.0  # of the uploads of large inputs
        # Of the pods that are gone:
        self.has_passed = False
        self.past: list[PastPod] = []
        self.outbids = 0
        self.spot_seconds = self.lost_seconds = 0.0

    def save(self) -> None:
        self._row.pools = self._row.pools | {self.key: self.record.model_dump(mode="json")}
