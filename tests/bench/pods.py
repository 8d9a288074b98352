"""Timings with real OpenSSH servers."""

import itertools
import os
import shutil
import sqlite3
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import anyio
import psutil

from fleetd.remote.link import Dialer
from fleetd.results.unpack import unpack
from fleetd.shared.offers import Address
from tests.bench.rig import rig, ssh_command, timed

STAMPED = 'began=$EPOCHREALTIME; {}; echo "$FLEETD_POD $began $EPOCHREALTIME" >"$FLEETD_OUT/times"'
STEP = "0000000001"


def cell_spans(user):
    spans = {}
    for row in user.results():
        pod, began, ended = Path(row["dir"], "times").read_text().split()
        spans.setdefault(pod, []).append((float(began), float(ended)))
    return {pod: sorted(times) for pod, times in spans.items()}


def uneven():
    factors = {"a": [1, 1, 2, 4], "b": [1, 2, 3, 6, 10], "c": [1, 1.5, 2]}
    matrix = {axis: [f"v{value}" for value in range(len(values))] for axis, values in factors.items()}
    cases = " ".join(
        f"v{a}v{b}v{c}) sleep {0.17 * x * y * z:.3f} ;;"
        for (a, x), (b, y), (c, z) in itertools.product(*map(enumerate, factors.values()))
    )
    with rig() as user:
        pods = {"provider": "runpod", "gpu": "A40", "max": 4}
        user.grid(
            run=STAMPED.format(f"case $a$b$c in {cases} esac"),
            matrix=matrix,
            pods=pods,
            canary=False,
            limits={"budget": 5},
        )
        user.submit()
        spans, ours = cell_spans(user), user.cloud.ours
        with closing(sqlite3.connect(user.home.database)) as db:
            boots = [boot for (boot,) in db.execute("select ready_at - created_at from pod join lease on pod = name")]
            ((wall,),) = db.execute("select ended_at - created_at from run")
    cells = [ended - began for times in spans.values() for began, ended in times]
    bound = median(boots) + max(sum(cells) / 4, max(cells))
    billed = sum(pod.ended - pod.created for pod in ours)
    waste = billed / (sum(boots) + sum(cells))
    yield f"{len(cells)} cells in {wall:.1f} s: wall/bound {wall / bound:.3f}, billed/(boots + work) {waste:.3f}"
    yield f"last cell's end to terminate: {max(pod.ended - spans[pod.name][-1][1] for pod in ours):.2f} s at most"


def gap():
    for delay in (0, 0.04):
        with rig(hosts=1, delay=delay) as user:
            user.grid(100, STAMPED.format("sleep 0.1"), pods={"provider": "lab"})
            user.submit()
            (times,) = cell_spans(user).values()
        gaps = [following[0] - last[1] for last, following in itertools.pairwise(times)]
        yield f"{2000 * delay:.0f} ms round trip: median {1000 * median(gaps):.1f} ms"


def _empty_cells():
    with rig(hosts=4) as user:
        user.grid(400, 'echo >"$FLEETD_OUT/result"', pods={"provider": "lab"})
        ours = timed(user.submit)
        logins = ",".join(f"1/{ssh_command(user)} -p {host.port} root@127.0.0.1" for host in user.hosts)
        command = ["parallel", "--will-cite", "-S", logins, "--return", "{}.out", "echo >{}.out", ":::"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "check": True}
        theirs = timed(subprocess.run, [*command, *map(str, range(400))], cwd=user.project, env=user.env, **quiet)
        assert len(list(user.project.glob("*.out"))) == len(user.results()) == 400
    return ours, theirs


def empty_cells():
    ours, theirs = map(median, zip(*(_empty_cells() for _ in range(3)), strict=True))
    yield f"fleetd {ours:.1f} s, GNU parallel {theirs:.1f} s: ratio {ours / theirs:.2f}"


async def _fetch(address, home, into):
    async with Dialer(home).dial(address) as link, anyio.create_task_group() as tasks:
        for _ in range(3):
            await link.hello()
        # Just before the clock starts, as for rsync: a virtual machine is slow to get back memory that has lain idle.
        shutil.rmtree(into, ignore_errors=True)
        began, memory = time.monotonic(), [psutil.Process().memory_info().rss]

        async def watch_memory():
            while True:
                await anyio.sleep(0.05)
                memory.append(psutil.Process().memory_info().rss)

        tasks.start_soon(watch_memory)
        copies, sums = await link.fetch([STEP], partial(unpack, into, [STEP], []))
        assert copies[STEP].digests == sums[STEP]
        tasks.cancel_scope.cancel()
        return time.monotonic() - began, (max(memory) - memory[0]) / 2**20


def fetch():
    for (name, files, size), delay in itertools.product(
        [("512 MiB", 1, 2**29), ("5,000 small files", 5000, 2000)], (0, 0.04)
    ):
        with rig(hosts=1, delay=delay) as user, tempfile.TemporaryDirectory() as folder:
            host, out = user.hosts[0], f"/pod/data/attempts/{STEP}/out"
            host.path(out).mkdir(parents=True)
            for number in range(files):
                host.path(f"{out}/{number}").write_bytes(os.urandom(size))
            ssh = f"{ssh_command(user)} -p {host.port}"
            subprocess.run(
                [*ssh.split(), "root@127.0.0.1", "true"],
                check=True,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            ours, theirs, copy = [], [], Path(folder, "copy")
            for _ in range(1 if delay and files == 1 else 5):
                # In a process of its own, as rsync is: this one relays the traffic.
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    address = Address("127.0.0.1", "/pod", host.port, "root", host.host_key)
                    ours.append(pool.submit(anyio.run, _fetch, address, user.home, copy).result())
                shutil.rmtree(copy)
                theirs.append(
                    timed(subprocess.run, ["rsync", "-r", "-e", ssh, f"root@127.0.0.1:{out}", copy], check=True)
                )
        seconds, rsync = median(each for each, _ in ours), median(theirs)
        yield (
            f"{name}, {2000 * delay:.0f} ms round trip: {seconds:.2f} s, rsync {rsync:.2f} s: "
            f"ratio {seconds / rsync:.2f}; {max(grown for _, grown in ours):.0f} MiB of memory"
        )
