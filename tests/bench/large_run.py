"""Commands on a live run of 100,000 cells: first with most of them queued, and then with most of them done."""

import json
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from statistics import median

import psutil

from fleetd.results.folder import MANIFEST, cell_folder
from tests.bench.rig import longest_wait, rig, timed
from tests.waiting import wait_for

CELLS = 100_000
MATRIX = {"model": [f"m{n}" for n in range(100)], "task": [f"t{n}" for n in range(50)], "n": list(range(1, 21))}
SHAPES = {"mostly queued": 0, "mostly done": 98_000}  # how many cells are done


def _mark_done(user, folder, count):
    """Running that many cells would take an hour. Their folders are links to one folder, which is quicker to set up."""
    (folder / "cells").mkdir(exist_ok=True)
    (folder / "example").mkdir()
    (folder / "example" / MANIFEST).touch()
    draw, changes = random.Random(0), []
    with closing(sqlite3.connect(user.home.database)) as db, db:
        untried = "select key, id, params from cell where key not in (select cell_key from attempt) limit ?"
        for key, cell_id, params in db.execute(untried, (count,)).fetchall():
            name = f"cells/{cell_folder(cell_id, json.loads(params))}"
            (folder / name).symlink_to("../example")
            metrics = {"accuracy": draw.random(), "f1": draw.random(), "loss": draw.random(), "samples": 500}
            changes.append((name, draw.uniform(100, 200), json.dumps(metrics), key))
        db.executemany(
            "update cell set state = 'done', attempts = 1, gpu = 'CPU', folder = ?, seconds = ?, metrics = ? "
            "where key = ?",
            changes,
        )


def _table_time(user):
    table = user.results_folder / "results.json"
    return table.exists() and table.stat().st_mtime_ns


@contextmanager
def _large_run(done):
    """Two of its cells are running, and its daemon has been killed."""
    with rig() as user:
        user.grid(run="sleep 3000", matrix=MATRIX, estimate="n", pods={"max": 2}, canary=False)
        user.submit("--detach")
        status = user.until(lambda status: status["cells"]["running"] == 2)
        user.results_folder = user.project / status["results"]
        user.kill_daemon()
        _mark_done(user, user.results_folder, done)
        yield user


def _resume(user):
    """Returns once the new daemon has written the table, which it does in the background."""
    before = _table_time(user)
    user("status")
    wait_for(lambda: _table_time(user) != before)


def _daemon_cpu(user):
    return sum(psutil.Process(user.daemon_pid()).cpu_times()[:2])


def _measure(user, *arguments):
    cpu = _daemon_cpu(user)
    with ThreadPoolExecutor(1) as threads:
        taken = threads.submit(timed, user, *arguments)
        stall = longest_wait(user, taken.done)
    return f"{taken.result():.1f} s, {_daemon_cpu(user) - cpu:.1f} s of the daemon's CPU; longest stall {stall:.0f} ms"


def _time_restart(user):
    """The seconds of a `status` that has to start the daemon, the daemon's CPU time by then, and with its table."""
    before = _table_time(user)
    seconds, cpu = timed(user, "status"), _daemon_cpu(user)
    wait_for(lambda: _table_time(user) != before)
    with_table = _daemon_cpu(user)
    user.kill_daemon()
    return seconds, cpu, with_table


def _stall_in_restart(user):
    """Until the table is written. This has a restart of its own, because the probes cost the daemon CPU time."""
    before = _table_time(user)
    with ThreadPoolExecutor(1) as threads:
        answered = threads.submit(user, "status")
        while not (user.daemon_pid() or answered.done()):
            time.sleep(0.02)
        return longest_wait(user, lambda: answered.done() and _table_time(user) != before)


def restart():
    for shape, done in SHAPES.items():
        with _large_run(done) as user:
            seconds, cpu, with_table = map(median, zip(*(_time_restart(user) for _ in range(3)), strict=True))
            stall = _stall_in_restart(user)
            assert user.status()["cells"]["done"] == done
        yield (
            f"{shape}: {seconds:.1f} s, {cpu:.1f} s of the daemon's CPU, and {with_table:.1f} s with the table; "
            f"longest stall {stall:.0f} ms"
        )


def results():
    for shape, done in SHAPES.items():
        with _large_run(done) as user:
            _resume(user)
            for form in ("table", "csv", "json"):
                yield f"{shape}, {form}: {_measure(user, 'results', '--format', form)}"
            yield f"{shape}, report: {_measure(user, 'report')}"
            yield f"{shape}, logs: {_measure(user, 'logs', 'model=m99', 'task=t49', 'n=1')}"
            assert len(user.results()) == CELLS


def cancel():
    for shape, done in SHAPES.items():
        with _large_run(done) as user:
            _resume(user)
            yield f"{shape}: {_measure(user, 'cancel')}"
            cells = user.status()["cells"]
            assert (cells["done"], cells["cancelled"]) == (done, CELLS - done)
            yield f"{shape}, then retry: {_measure(user, 'retry', '--detach')}"
