"""Prometheus metrics, built at each scrape. Nothing is labelled by pod or cell."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fleetd.daemon import views
from fleetd.daemon.fleet import Fleet
from fleetd.shared.states import CellState, PodState

_ENDED_RUNS = 5  # the latest stay, so that a burn rate is seen to reach 0
_RUN = ["run", "provider"]


class _Gauges(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        fleet = self._fleet

        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"fleetd_{name}", text, labels=[*_RUN, *labels])

        burn = gauge("burn_rate_dollars_per_hour", "What the run's pods cost now, disks included.")
        spend = gauge("spend_dollars", "What the run has cost so far.")
        budget = gauge("budget_dollars", "The run's budget.")
        projected = gauge("projected_cost_dollars", "What the run will have cost at its end.")
        ends = gauge("estimated_completion_timestamp_seconds", "When the run's last cell will end.")
        cells = gauge("cells", "Cells by state.", "state")
        pods = gauge("pods", "Pods that are not gone, by state.", "state")
        runs = fleet.store.runs()
        for row in [row for index, row in enumerate(runs) if index < _ENDED_RUNS or row.id in fleet.runs]:
            status = views.status(fleet.store, row, fleet.runs.get(row.id))
            labels, eta = [row.id, status["provider"]], status["eta_seconds"]
            burn.add_metric(labels, status["burn_rate"])
            spend.add_metric(labels, status["spend"])
            if status["budget"]:
                budget.add_metric(labels, status["budget"])
            if eta is not None:
                projected.add_metric(labels, status["projected_cost"])
                ends.add_metric(labels, row.ended_at or fleet.world.now() + eta)
            for state in CellState:
                cells.add_metric([*labels, state], status["cells"][state])
            states = Counter(pod["state"] for pod in status["pods"]["each"])
            for pod_state in PodState:
                if pod_state != PodState.GONE:
                    pods.add_metric([*labels, pod_state], states[pod_state])
        orphans = {pod.id for account in fleet.accounts.values() for pod in account.orphans}
        yield from (burn, spend, budget, projected, ends, cells, pods)
        yield GaugeMetricFamily("fleetd_orphan_pods", "Pods with this home's name and no record.", len(orphans))


def scrape(fleet: Fleet) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Gauges(fleet))
    return generate_latest(registry)
