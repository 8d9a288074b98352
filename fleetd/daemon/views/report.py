"""All that the page and the report show of a run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import anyio

from fleetd.daemon.manager import Manager
from fleetd.daemon.state.paging import paced
from fleetd.daemon.state.tally import Tally
from fleetd.daemon.views.spending import seconds_by_phase, spend_by_phase
from fleetd.daemon.views.status import Json, run_status
from fleetd.results.folder import ResultsFolder
from fleetd.results.scores import FAILED_SCORE_LOG
from fleetd.results.table import leading_metrics
from fleetd.shared.log_excerpt import failure_summary
from fleetd.shared.states import UNFINISHED_ATTEMPT, AttemptState, CellState, PodState
from fleetd.shared.text import printable
from fleetd.store.database import Store
from fleetd.store.pages import CellPage, parse_column
from fleetd.store.pods import LeasedPod
from fleetd.store.tables import Cell, Event, Run

_BARS = 1200  # about the most that a timeline has; shorter cells are drawn together
_SLOT_SLACK_SECONDS = 0.05  # by which a cell may seem to start before the one that it followed has ended
_FAILURES = 100
_WARNINGS = 20
_METRICS = 100
_OTHER_RUNS = 30
_CELL_COLUMNS = ("params", "state", "metrics", "seconds", "cost", "notes", "gpu", "id", "error", "attempts")
_KINDS = {AttemptState.DONE: "work"} | dict.fromkeys(UNFINISHED_ATTEMPT, "running")

Span = dict[str, Any]


def _span(kind: str, start: float, end: float, cell: int | None = None, slot: int | None = None) -> Span:
    """With no `slot`, it had the whole pod."""
    times = {"start": round(start, 2), "end": round(max(start, end), 2)}
    return {"kind": kind, **times, "cell": cell, "cells": 1, "slot": slot}


def _take_slot(free_at: list[float], attempt: Any, end: float) -> int | None:
    """The first slot that is free when the attempt starts. `free_at` has the end of each slot's last attempt."""
    if attempt.parallel == 1:
        return None
    is_free = [moment <= attempt.started_at + _SLOT_SLACK_SECONDS for moment in free_at]
    if not any(is_free) and len(free_at) < attempt.parallel:
        free_at.append(end)
        return len(free_at) - 1
    slot = is_free.index(True) if any(is_free) else free_at.index(min(free_at))
    free_at[slot] = end
    return slot


def _busy_spans(pod: LeasedPod, attempts: Sequence[Any], events: Sequence[Event], end: float) -> Iterator[Span]:
    yield _span("boot", pod.began_at, pod.linked_at or end)
    if pod.linked_at:
        yield _span("setup", pod.linked_at, pod.lease.ready_at or end)
    free_at: list[float] = []
    for attempt in attempts:
        start = attempt.started_at
        if attempt.prepared_in:
            yield _span("setup", start - attempt.prepared_in, start)
        finish = end if attempt.seconds is None else start + attempt.seconds
        yield _span(
            _KINDS.get(attempt.state, "wasted"), start, finish, attempt.cell_key, _take_slot(free_at, attempt, finish)
        )
    for event, following in zip(events, [*events[1:], None], strict=False):
        if event.kind == PodState.PARKED:
            yield _span("parked", event.at, following.at if following else end)


def _joined(spans: Iterator[Span], shortest: float) -> list[Span]:
    kept: list[Span] = []
    last_in_slot: dict[int | None, Span] = {}
    for span in spans:
        last = last_in_slot.get(span["slot"])
        brief = last and span["end"] - last["start"] < shortest
        if last and brief and last["cell"] and span["cell"]:
            # A failure among them must stay in sight.
            kind = "wasted" if "wasted" in (last["kind"], span["kind"]) else last["kind"]
            last |= {"kind": kind, "end": span["end"], "cells": last["cells"] + 1}
        else:
            kept.append(span)
            if span["slot"] is None or None in last_in_slot:
                last_in_slot.clear()
            last_in_slot[span["slot"]] = span
    return kept


async def _timeline(
    manager: Manager, row: Run, pods: Sequence[LeasedPod], now: float
) -> tuple[list[Json], Mapping[str, Tally]]:
    store, lanes, tallies = manager.store, [], {}
    moves = store.latest_events(row.id, [PodState.PARKED, PodState.DRAINING], None)
    most_slots = max(each.get("parallel", 1) for each in (row.spec, *row.spec.get("variants", ())))
    shortest = most_slots * sum((pod.row.gone_at or now) - pod.began_at for pod in pods) / _BARS
    for pod in pods:
        attempts, end = store.begun_attempts(pod), pod.row.gone_at or now
        tallies[pod.name] = Tally.of(attempts)
        if pod.row.provider_id:
            events = [event for event in moves if event.pod == pod.name]
            spans = _joined(_busy_spans(pod, attempts, events, end), shortest)
            gpu, spend = pod.row.offer["alias"] or pod.row.offer["gpu"], pod.ledger.spend(now)
            lane = {"name": pod.name, "gpu": gpu, "spend": spend, "start": pod.began_at, "end": end, "spans": spans}
            lanes.append(lane | {"slots": 1 + max(span["slot"] or 0 for span in spans)})
        await anyio.sleep(0)
    for lane in lanes:
        cells = store.cells_by_key(span["cell"] for span in lane["spans"] if span["cell"] and span["cells"] == 1)
        for span in lane["spans"]:
            span["cell"] = cells[span["cell"]].label if span["cell"] in cells else None
    return lanes, tallies


def _failure(subject: str, error: str | None, **log_places: str | None) -> Json:
    text = printable(error or "")
    return {"subject": printable(subject), "text": text, "summary": _summary(text), **log_places}


@lru_cache(_FAILURES * 2)
def _summary(error: str) -> str:
    return failure_summary(printable(error))


def _log_command(row: Run, cell_or_pod: str) -> str:
    return f"fleetd logs {cell_or_pod} --run {row.id}"


def _cell_failure(store: Store, row: Run, cell: Cell, *, may_have_moved: bool) -> Json:
    shown = store.shown_values(cell.key, ["error", "attempts"])
    log, command = None, _log_command(row, cell.id) if shown["attempts"] else None
    if cell.folder and (shown["error"] or "").startswith("score "):
        log, command = Path(row.results, cell.folder, FAILED_SCORE_LOG), None
    elif cell.folder and not may_have_moved:
        log = ResultsFolder(Path(row.results)).log(cell.folder)
    return _failure(cell.label, shown["error"], log=str(log) if log else None, command=command) | {"id": cell.id}


def _failures(manager: Manager, row: Run, pods: Sequence[LeasedPod]) -> list[Json]:
    store = manager.store
    may_have_moved = bool(store.later_runs(row))
    cells = [
        _cell_failure(store, row, cell, may_have_moved=may_have_moved) for cell in store.failed_cells(row.id, _FAILURES)
    ]
    hosts = [(pod.name.rpartition("-")[2], pod.row.reason) for pod in pods if pod.row.fault][-_FAILURES:]
    return [*cells, *(_failure(f"pod {name}", reason, command=_log_command(row, name)) for name, reason in hosts)]


def run_list(store: Store, shown: Run) -> list[Json]:
    """The latest runs, and however old they are, the one that is shown and those that have pods."""
    rows = {each.id: each for each in (*store.runs(_OTHER_RUNS), *store.live_runs(), *store.keeping_runs(), shown)}
    latest_first = sorted(rows.values(), key=lambda each: -each.number)
    return [{"run": each.id, "name": each.name, "state": each.state} for each in latest_first]


def _shift(row: Run, moment: float) -> float:
    """Closes the pauses before each `retry`, by moving what came before them later."""
    starts = [*(start for start, _ in row.rounds[1:]), row.created_at]
    return moment + float(
        sum(after - end for (_, end), after in zip(row.rounds, starts, strict=False) if moment < after)
    )


async def run_overview(manager: Manager, row: Run) -> Json:
    store, now = manager.store, manager.runtime.now()
    pods: Sequence[LeasedPod] = store.pods(row.id)
    lanes, tallies = await _timeline(manager, row, pods, now)
    for stretch in (*lanes, *(span for lane in lanes for span in lane["spans"])):
        stretch |= {key: _shift(row, stretch[key]) for key in ("start", "end")}
    live = manager.runs.get(row.id)
    samples = [
        each.model_dump(exclude={"id", "run_id"}) | {"at": _shift(row, each.at)} for each in store.samples(row.id)
    ]
    warnings = store.latest_events(row.id, ["warning", "retry"], _WARNINGS)
    status = run_status(manager, row)
    if live:
        pods, tallies = [*live.gone, *live.pods.values()], live.tallies
    by_phase = spend_by_phase if status["_paid"] else seconds_by_phase
    return {
        "now": now,
        "began": min([(row.ended_at or now) - status["_seconds"], *(lane["start"] for lane in lanes)]),
        "ended": row.ended_at,
        "status": status,
        "other_rates": manager.other_rates(row.id),
        "phases": by_phase(pods, tallies, manager.runtime.now()),
        "lanes": lanes,
        "samples": samples,
        "failures": _failures(manager, row, pods),
        "failures_left_out": max(0, status["cells"]["failed"] - _FAILURES),
        "warnings": [{"at": event.at, "text": printable(event.text)} for event in warnings],
        "runs": run_list(store, row),
    }


async def _reasons(row: Run, page: CellPage) -> list[Json | None]:
    """Why each failed cell of the page failed, on one line."""
    reasons: list[Json | None] = [None] * len(page["id"])
    async for place in paced(place for place, state in enumerate(page["state"]) if state == CellState.FAILED):
        cell_id = page["id"][place]
        command = _log_command(row, cell_id) if page["attempts"][place] else None
        reasons[place] = {"id": cell_id, "summary": _summary(page["error"][place] or ""), "command": command}
    return reasons


async def cells_json(manager: Manager, row: Run) -> str:
    """The results, as JSON text. It is made a page at a time, so that a large grid does not hold up the loop."""
    pages: list[CellPage] = []
    metrics: dict[str, None] = {}
    async for page in paced(manager.store.cell_pages(row.id, _CELL_COLUMNS, as_shown=True)):
        metrics |= dict.fromkeys(leading_metrics(parse_column(page["metrics"])))
        pages.append(page)
    names, parts = list(metrics)[:_METRICS], []
    async for page in paced(pages):
        values = [[cell.get(name) for name in names] for cell in parse_column(page["metrics"])]
        params, notes = parse_column(page["params"]), parse_column(page["notes"])
        reasons = await _reasons(row, page)
        rows = zip(
            params, page["state"], values, page["seconds"], page["cost"], notes, page["gpu"], reasons, strict=True
        )
        parts.append(json.dumps(list(rows))[1:-1])
    return f'{{"metrics": {json.dumps(names)}, "left_out": {len(metrics) - len(names)}, "rows": [{",".join(parts)}]}}'
