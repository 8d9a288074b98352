"""Runs as JSON. Keys that begin with `_` are for the command line's own display."""

from pathlib import Path
from typing import Any

from fleetd.daemon.pod import LivePod
from fleetd.daemon.run import LiveRun
from fleetd.planner.forecast import eta
from fleetd.results.folder import ResultsFolder
from fleetd.shared.states import AttemptState, PodState
from fleetd.shared.text import describe
from fleetd.store.database import Store
from fleetd.store.tables import Run

Json = dict[str, Any]


def results(store: Store, row: Run) -> list[Json]:
    folder = ResultsFolder(Path(row.results))
    return [
        {
            "id": cell.id,
            "params": cell.params,
            "state": cell.state,
            "metrics": cell.metrics,
            "dir": str(folder.out(cell.folder)) if cell.folder else None,
            "seconds": cell.seconds,
            "cost": cell.cost,
            "attempts": cell.attempts,
            "error": cell.error,
        }
        for cell in store.cells(row.id)
    ]


def _pod(pod: LivePod) -> Json:
    running = pod.in_state_of(AttemptState.RUNNING)
    return {
        "name": pod.name,
        "state": pod.state,
        "gpu": pod.offer.label,
        "rate": round(pod.row.rate, 6),
        "spend": round(pod.row.spent, 6),
        "cell": describe(running[0].cell.params) if running and pod.state != PodState.PARKED else None,
        "note": pod.note,
    }


def _held_up_by(run: LiveRun) -> str | None:
    if run.disk_full:
        return f"fetching is paused: {run.disk_full}"
    if run.account.error:
        return str(run.account.error)
    stuck = next((pod for pod in run.pods.values() if pod.note and pod.state == PodState.PARKED), None)
    if stuck:
        return f"{stuck.name} is parked: {stuck.note}"
    return run.market.reason if run.queue.cells and not run.row.ending else None


def status(store: Store, row: Run, live: LiveRun | None) -> Json:
    cells = store.count_cells(row.id)
    state, reason, seconds, pods = str(row.state), row.reason, None, []
    if live:
        seconds = eta(live.snapshot(), live.tick())
        spend, reason, pods = live.spend, _held_up_by(live), list(live.pods.values())
        if reason and not row.ending and all(pod.order for pod in pods):
            state = "waiting"
    else:
        spend = sum(pod.spent for pod in store.pods(row.id))
        seconds = 0 if cells["done"] + cells["failed"] == sum(cells.values()) else None
    return {
        "run": row.id,
        "name": row.name,
        "state": state,
        "reason": reason,
        "provider": row.spec["provider"]["name"],
        "results": row.results,
        "cells": {"total": sum(cells.values()), **cells},
        "pods": {
            "live": len(pods),
            "parked": sum(pod.state == PodState.PARKED for pod in pods),
            "each": [_pod(pod) for pod in pods],
        },
        "spend": round(spend, 6),
        "budget": row.spec["budget"],
        "burn_rate": round(sum(pod.row.rate for pod in pods), 6),
        "eta_seconds": None if seconds is None else round(seconds, 1),
        "_live": live is not None,
        "_ending": row.ending,
        "_seconds": (row.ended_at or (live.world.now() if live else row.created_at)) - row.created_at,
        "_paid": row.spec["provider"]["kind"] not in ("local", "ssh"),
    }
