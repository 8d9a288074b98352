"""The budget is split again after an update, since the pods that are up hold nearly all of it, or if the planner asks.

A share is cut only once its pod has answered to the shorter timers. A cut that the planner asks for also waits for the
provider to take the earlier stop time; one after an update does not. The planner then hands out what is free.
"""

from fleetd.billing.reserve import DRAIN_MARGINS
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.shared.states import LEAVING

# The least that a cut share pays for, so that a working pod is not drained to fund pods that may never be rented.
_WORKING_MARGINS = 4 * DRAIN_MARGINS


def _paying(run: LiveRun) -> list[LivePod]:
    return [pod for pod in run.pods.values() if pod.state not in LEAVING and pod.restart_rate]


def least_budget(run: LiveRun) -> float:
    """What the run costs if it is drained now."""
    return run.spend + sum(pod.restart_rate * DRAIN_MARGINS * pod.lease.margin for pod in _paying(run)) / 3600


def planned_share(pod: LivePod, now: float) -> float | None:
    """The share that the planner has cut the pod to, if it has."""
    if pod.cut_to is None:
        return None
    return min(pod.lease.share, pod.ledger.spend(now) + pod.cut_to * pod.ledger.rate / 3600)


def smaller_share(pod: LivePod, now: float) -> float | None:
    """The pod's part of what is left, in a fleet of `pods.max`. None if it holds no more than that."""
    run, margin = pod.run, pod.lease.margin
    if not (run.spec.budget and pod in (paying := _paying(run))):
        return None
    left = (run.spec.budget - run.spend - run.unconfirmed_spend) * 3600
    rate = sum(each.restart_rate for each in paying)
    to_come = max(0, run.spec.max_pods - len(paying)) * pod.restart_rate
    seconds = max(left / (rate + to_come), min(left / rate, _WORKING_MARGINS * margin), DRAIN_MARGINS * margin)
    share = pod.ledger.spend(now) + seconds * pod.restart_rate / 3600
    return share if share < pod.lease.share else None
