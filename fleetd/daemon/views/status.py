"""Runs as JSON. Keys that begin with `_` are for the command line's own display."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from fleetd.daemon.manager import Manager
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.pool import PoolRecord
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.snapshot import look_ahead, part_done
from fleetd.daemon.views.spending import setup_cost
from fleetd.planner.estimates.forecast import Forecast, Range
from fleetd.shared.offers import Status
from fleetd.shared.spec import ProviderSettings
from fleetd.shared.states import AttemptState, PodState, RunState
from fleetd.shared.text import count
from fleetd.store.pods import LeasedPod
from fleetd.store.tables import Run

Json = dict[str, Any]

_LEAST_GPU_SAMPLES = 2


def _running_cell(attempt: LiveAttempt, now: float) -> Json:
    seconds = round(max(0, now - (attempt.row.started_at or now)), 1)
    return {
        "cell": attempt.cell.label,
        "params": attempt.cell.params,
        "progress": attempt.throughput.fraction,
        "cell_seconds": seconds if attempt.pod.link else None,
    }


def _pod(pod: LivePod, now: float) -> Json:
    running = pod.attempts_in(AttemptState.RUNNING)
    cells = [] if pod.state == PodState.PARKED else [_running_cell(attempt, now) for attempt in running]
    return {
        "name": pod.name,
        "state": pod.state,
        "provider": pod.offer.provider,
        "spot": pod.offer.spot,
        "gpu": pod.offer.label,
        "rate": round(pod.ledger.rate, 6),
        "spend": round(pod.ledger.spend(now), 6),
        **(cells[0] if cells else dict.fromkeys(("cell", "params", "progress", "cell_seconds"))),
        "running": cells,
        "gpu_use": pod.gpu_use if running and pod.link else None,
        "note": pod.note or (_preparation(running[0]) if running and running[0].preparing else None),
        "kept_until": pod.lease.kept_until if pod.kept else None,
    }


def _preparation(attempt: LiveAttempt) -> str:
    pod = attempt.pod
    return "downloading" if pod.run.queue.group_key(attempt.place) in pod.downloading else "preparing"


def _held_up_by(run: LiveRun) -> str | None:
    if run.disk_full:
        return f"{'its table waits' if run.finishing else 'fetching is paused'}: {run.disk_full}"
    if run.provider_errors:
        return run.provider_errors
    if stuck := _wont_terminate(run) or _wont_start(run):
        return f"{stuck.name} is {stuck.state}: {stuck.note}"
    if run.unverified and all(pod.kept for pod in run.pods.values()) and not run.queue:
        return f"verify has {count(len(run.unverified), 'result')} to go"
    if run.unscored and all(pod.kept for pod in run.pods.values()) and not run.queue:
        return f"{'score' if run.spec.score else 'the merge'} has {count(len(run.unscored), 'result')} to go"
    given_up = (pool.record.given_up for pool in run.pools.values())
    return None if run.row.ending else run.waiting_for or next(filter(None, given_up), None)


def _wont_terminate(run: LiveRun) -> LivePod | None:
    def is_stuck(pod: LivePod) -> bool:
        return bool(pod.terminating and (pod.terminating.is_failing or pod.terminating.awaits_bucket))

    return next(filter(is_stuck, run.pods.values()), None)


def _wont_start(run: LiveRun) -> LivePod | None:
    return next((pod for pod in run.pods.values() if pod.parked and pod.parked.is_held_up), None)


def _forecast(manager: Manager, run: LiveRun) -> Forecast | None:
    """A run whose planning fails must still have a status, which shows the error."""
    try:
        return look_ahead(run)
    except Exception:
        if run.fatal_error or manager.fleet.error_of(run.id):
            return None
        raise


def _seconds(row: Run, now: float) -> float:
    """Without the pauses before each `retry`."""
    rounds = [*row.rounds, (row.created_at, row.ended_at or now)]
    return float(sum(end - start for start, end in rounds))


def _progress(row: Run, cells: Mapping[str, int]) -> float:
    if (ended := (cells["done"] + cells["failed"]) / sum(cells.values())) == 1 or row.progress is None:
        return ended
    return row.progress


def _failed_on_kept_pod(manager: Manager, pods: Sequence[LivePod]) -> str | None:
    """The id of such a cell."""
    keys = [key for pod in pods if pod.kept for key in pod.lease.streak[-1:]]
    return manager.store.cells_by_key(keys)[keys[0]].id if keys else None


def _gpu_use(row: Run, live: LiveRun | None) -> float | None:
    """The mean use of its paid GPUs while cells ran, from 0 to 1."""
    stored = map(PoolRecord.model_validate, row.pools.values())
    records = [pool.record for pool in live.pools.values()] if live else list(stored)
    samples, total = sum(each.gpu_samples for each in records), sum(each.gpu_use_total for each in records)
    return total / samples if samples >= _LEAST_GPU_SAMPLES else None


def _live_progress(run: LiveRun) -> float:
    return min(part_done(run), 1 - len(run.unscored) / len(run.keys))


def run_status(manager: Manager, row: Run) -> Json:
    store, live, now = manager.store, manager.runs.get(row.id), manager.runtime.now()
    cells, providers = store.count_cells(row.id), [row.spec["provider"], *row.spec.get("other_providers", ())]
    all_pods: Sequence[LeasedPod]
    state, reason, ahead, pods = str(row.state), row.reason, None, []
    if live and live.is_keeping:
        pods, live = list(live.pods.values()), None
    if live:
        pods = list(live.pods.values())
        ahead, spend, reason, all_pods = _forecast(manager, live), live.spend, _held_up_by(live), [*live.gone, *pods]
        has_no_pod = all(pod.order or pod.is_listed(Status.QUEUED) for pod in pods)
        if reason and has_no_pod and not row.ending and (live.queue or not (live.unverified or live.unscored)):
            state = "waiting"
        if _wont_terminate(live) and (row.ending or not cells["queued"] + cells["running"]):
            ahead = None
        if (live.unverified or live.unscored) and all(pod.kept for pod in pods):
            # Nothing says how long `verify` or `score` takes.
            ahead = None
    else:
        all_pods = store.pods(row.id)
        spend = sum(pod.ledger.spend(now) for pod in all_pods)
        if cells["done"] + cells["failed"] == sum(cells.values()):
            ahead = Forecast(Range(0, 0, 0), Range(0, 0, 0))
    reason = manager.fleet.error_of(row.id) or reason
    eta = [round(seconds, 1) for seconds in astuple(ahead.seconds)] if ahead else None
    cost = [round(spend + dollars, 6) for dollars in astuple(ahead.dollars)] if ahead else None
    return {
        "run": row.id,
        "name": row.name,
        "state": state,
        "reason": reason,
        "provider": ",".join(each["name"] for each in providers),
        "results": row.results,
        "cells": {"total": sum(cells.values()), **cells},
        "pods": {
            "live": len(pods),
            "parked": sum(pod.state == PodState.PARKED for pod in pods),
            "kept": sum(pod.state == PodState.KEPT for pod in pods),
            "each": [_pod(pod, now) for pod in pods],
        },
        "progress": round(_live_progress(live) if live else _progress(row, cells), 4),
        "spend": round(spend, 6),
        "budget": row.spec["budget"],
        "burn_rate": round(sum(pod.ledger.rate for pod in pods), 6),
        "eta_seconds": eta and eta[1],
        "eta_interval": eta and eta[::2],
        "projected_cost": cost and cost[1],
        "projected_cost_interval": cost and cost[::2],
        "setup": setup_cost(all_pods),
        "_live": live is not None or row.state == RunState.RUNNING,
        "_failed_on_kept_pod": _failed_on_kept_pod(manager, pods),
        "_gpu_use": _gpu_use(row, live),
        "_ending": row.ending,
        "_unscored": sum(store.count_unscored(row.id).values()),
        "_seconds": _seconds(row, now),
        "_paid": any(ProviderSettings(**each).paid for each in providers),
    }
