"""Prometheus metrics, built at each scrape. Nothing is labelled by pod or cell."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import mean
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fleetd.daemon.manager import Manager
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.tally import CELL_BUCKETS, Tally
from fleetd.daemon.views.spending import spend_by_phase
from fleetd.daemon.views.status import Json, run_status
from fleetd.shared.states import SHOWN_CELL, UNFINISHED_ATTEMPT, AttemptState, PodState
from fleetd.store.pods import LeasedPod
from fleetd.store.tables import Run

_ENDED_RUNS = 5  # the latest stay, so that a burn rate is seen to reach 0
_BOOT_BUCKETS = (5, 15, 30, 60, 120, 300, 600, 1200)
_GAUGES = {
    "run_info": ("1, with the grid's name and the run's state.", "name", "state"),
    "run_start_timestamp_seconds": ("When the run was submitted, or last retried.",),
    "burn_rate_dollars_per_hour": ("What the run's pods cost now, disks included.",),
    "spend_dollars": ("What the run has cost so far.",),
    "phase_spend_dollars": ("The spend, by what it bought.", "phase"),
    "budget_dollars": ("The run's budget.",),
    "projected_cost_dollars": ("What the run will have cost at its end.",),
    "projected_cost_low_dollars": ("The low end of the projected cost's 80% interval.",),
    "projected_cost_high_dollars": ("The high end of the projected cost's 80% interval.",),
    "estimated_completion_timestamp_seconds": ("When the run's last cell will end.",),
    "estimated_completion_earliest_timestamp_seconds": ("The early end of the ETA's 80% interval.",),
    "estimated_completion_latest_timestamp_seconds": ("The late end of the ETA's 80% interval.",),
    "progress_ratio": ("The part of the estimated work that is done.",),
    "cells": ("Cells by state.", "state"),
    "pods": ("Pods that are not gone, by state.", "state"),
    "kept_until_timestamp_seconds": ("When the run's kept pod will be ended.",),
    "gpu_utilization_ratio": ("The mean use of the GPUs that run a cell.", "gpu"),
    "gpu_idle_seconds": ("The longest that a working pod's GPU has now been idle.",),
    "terminating_seconds": ("The longest that a pod has now been asked to terminate.",),
}
_COUNTERS = {
    "attempts": ("Attempts that began and are over, by outcome.", "outcome"),
    "fetched_bytes": ("Outputs and logs fetched from pods.",),
}
_HISTOGRAMS = {
    "boot_duration_seconds": ("From renting a pod to its first answer on SSH.",),
    "cell_duration_seconds": ("The time of each verified cell.",),
}


def _cumulative(bounds: Sequence[float], counts: Counter[int]) -> list[tuple[str, float]]:
    totals = accumulate(counts[place] for place in range(len(bounds) + 1))
    return list(zip([*map(floatToGoString, bounds), "+Inf"], totals, strict=True))


class _Families:
    """The families that are labelled by run."""

    def __init__(self) -> None:
        kinds = ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS), (HistogramMetricFamily, _HISTOGRAMS))
        self.all: dict[str, Any] = {
            name: kind(f"fleetd_{name}", text, labels=["run", "provider", *labels])
            for kind, table in kinds
            for name, (text, *labels) in table.items()
        }
        self._run: list[str] = []

    def _put(self, name: str, value: float | None, *labels: str) -> None:
        if value is not None:
            self.all[name].add_metric([*self._run, *labels], value)

    def _put_histogram(self, name: str, bounds: Sequence[float], counts: Counter[int], total: float) -> None:
        self.all[name].add_metric(self._run, _cumulative(bounds, counts), total)

    def add_status(self, row: Run, status: Json, now: float) -> None:
        self._run = [status["run"], status["provider"]]
        self._put("run_info", 1, status["name"], status["state"])
        self._put("run_start_timestamp_seconds", row.created_at)
        self._put("burn_rate_dollars_per_hour", status["burn_rate"])
        self._put("spend_dollars", status["spend"])
        self._put("budget_dollars", status["budget"])
        self._put("progress_ratio", status["progress"])
        if status["eta_seconds"] is not None:
            costs = [status["projected_cost"], *status["projected_cost_interval"]]
            for bound, dollars in zip(("", "_low", "_high"), costs, strict=True):
                self._put(f"projected_cost{bound}_dollars", dollars)
            times = [status["eta_seconds"], *status["eta_interval"]]
            for bound, seconds in zip(("", "_earliest", "_latest"), times, strict=True):
                self._put(f"estimated_completion{bound}_timestamp_seconds", row.ended_at or now + seconds)
        for state in SHOWN_CELL:
            self._put("cells", status["cells"][state], state)
        self._put(
            "kept_until_timestamp_seconds",
            next(filter(None, (pod["kept_until"] for pod in status["pods"]["each"])), None),
        )
        states = Counter(pod["state"] for pod in status["pods"]["each"])
        for pod_state in PodState:
            if pod_state != PodState.GONE:
                self._put("pods", states[pod_state], pod_state)

    def add_live(self, live: LiveRun, now: float) -> None:
        working = [pod for pod in live.pods.values() if pod.state == PodState.WORKING and pod.link and pod.offer.gpus]
        uses = defaultdict(list)
        for pod in working:
            if pod.gpu_use is not None:
                uses[pod.offer.label].append(pod.gpu_use)
        for label, found in uses.items():
            self._put("gpu_utilization_ratio", mean(found), label)
        self._put("gpu_idle_seconds", max((now - (pod.gpu_idle_since or now) for pod in working), default=0))
        asked_at = [pod.terminating.asked_at or now for pod in live.pods.values() if pod.terminating]
        self._put("terminating_seconds", now - min(asked_at, default=now))

    def add_past(self, pods: Sequence[LeasedPod], tallies: Mapping[str, Tally], now: float) -> None:
        for phase, dollars in spend_by_phase(pods, tallies, now).items():
            self._put("phase_spend_dollars", dollars, phase)
        outcomes: Counter[str] = Counter()
        buckets: Counter[int] = Counter()
        for tally in tallies.values():
            outcomes.update(tally.outcomes)
            buckets.update(tally.buckets)
        for state in AttemptState:
            if state not in UNFINISHED_ATTEMPT:
                self._put("attempts", outcomes[state], state)
        self._put("fetched_bytes", sum(tally.fetched for tally in tallies.values()))
        seconds = sum(tally.cell_seconds for tally in tallies.values())
        self._put_histogram("cell_duration_seconds", CELL_BUCKETS, buckets, seconds)
        boots = [
            max(0, pod.row.linked_at - pod.row.created_at)
            for pod in pods
            if pod.row.linked_at and not pod.lease.adopted_at
        ]
        places = Counter(bisect_left(_BOOT_BUCKETS, seconds) for seconds in boots)
        self._put_histogram("boot_duration_seconds", _BOOT_BUCKETS, places, sum(boots))


class Metrics(Collector):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._ended: dict[tuple[str, float | None], dict[str, Tally]] = {}
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)

    def scrape(self) -> bytes:
        return generate_latest(self._registry)

    def _runs(self) -> list[Run]:
        manager = self._manager
        return [
            *(run.row for run in manager.runs.values()),
            *manager.store.ended_runs(_ENDED_RUNS, besides=manager.runs),
        ]

    def collect(self) -> Iterator[Metric]:
        manager, families, now = self._manager, _Families(), self._manager.runtime.now()
        known, self._ended = self._ended, {}
        for row in self._runs():
            live = manager.runs.get(row.id)
            families.add_status(row, run_status(manager, row), now)
            if live:
                families.add_live(live, now)
                families.add_past([*live.gone, *live.pods.values()], live.tallies, now)
                continue
            pods, key = manager.store.pods(row.id), (row.id, row.ended_at)
            self._ended[key] = known.get(key) or {pod.name: Tally.of(manager.store.begun_attempts(pod)) for pod in pods}
            families.add_past(pods, self._ended[key], now)
        yield from families.all.values()
        yield from self._of_the_daemon(now)

    def _of_the_daemon(self, now: float) -> Iterator[Metric]:
        manager = self._manager
        orphans = {pod.id: pod.rate for account in manager.accounts.values() for pod in account.orphans}
        yield GaugeMetricFamily("fleetd_orphan_pods", "Pods with this home's name and no record.", len(orphans))
        yield GaugeMetricFamily("fleetd_orphan_burn_rate_dollars_per_hour", "What they cost.", sum(orphans.values()))
        tick = min((run.planned_at for run in manager.runs.values()), default=now)
        yield GaugeMetricFamily("fleetd_last_tick_timestamp_seconds", "When every live run was last planned.", tick)
        calls = CounterMetricFamily("fleetd_provider_calls", "Calls to a provider.", labels=["provider", "call"])
        errors = CounterMetricFamily("fleetd_provider_errors", "Calls that failed.", labels=["provider", "reason"])
        for provider, counts in manager.counts.items():
            for family, counter in ((calls, counts.calls), (errors, counts.errors)):
                for label, number in counter.items():
                    family.add_metric([provider, label], number)
        yield from (calls, errors)
