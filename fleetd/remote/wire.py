"""The text that goes to runner.sh, and the text that comes back. Nothing from a pod is trusted."""

import io
import math
import os
import re
import shlex
import tarfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from fleetd.remote.record import reuse_files
from fleetd.remote.search_paths import with_defaults
from fleetd.remote.service_ports import port_files
from fleetd.remote.shipped import Shipped, guard_files
from fleetd.shared.errors import CommandFailed
from fleetd.shared.files import walk_files
from fleetd.shared.link import Cache, Job, LogPart, Marker, Note, Orders, Progress, Report, Staged, Sums
from fleetd.shared.saved import Saved
from fleetd.shared.text import exports, printable

_STEP = r"setup|check|[0-9]{10}"
_NUMBER = r"([0-9]{1,15})"
_REPORT_HEADER = re.compile(rf"^report {_NUMBER} ([01])$", re.MULTILINE | re.ASCII)
_CAUSE = "exit|timeout|stall|halt|cancel|restart|download|prepare|service|outage"
# A pod whose disk is full keeps an earlier release's scripts, which print "marker STEP MARKER".
_MARKER = re.compile(
    rf"^(?:markers/|marker )({_STEP})[: ]"
    rf"(?:back|{_NUMBER} (?:{_NUMBER}|-)(?: {_NUMBER} {_NUMBER} ({_CAUSE}) (\w+)([ \w=]*))?)$",
    re.MULTILINE | re.ASCII,
)
_DISK_FULL = re.compile(r" disk=(work|results|ahead)\b")
_LAST_CHECKPOINT = re.compile(r" checkpoint=(whole|trimmed)\b")
_TAKEN_PORT = re.compile(r" port=([0-9]{1,5})\b")
_NOTE = re.compile(r"^note (restored|changed|folder|waits|fetching) ?(.{0,500})", re.MULTILINE)
_CACHE = re.compile(rf"^cache ([0-9]{{1,30}}) (running|passed|no_room|deleted) {_NUMBER}$", re.MULTILINE)
_WAITED = re.compile(rf"^waited ([0-9]{{10}}) {_NUMBER}$", re.MULTILINE)
_DEFERRED = re.compile(rf"^deferred ({_STEP})$", re.MULTILINE)
_PROGRESS = re.compile(r"^(?:(saving|pushing)\n)?progress ([0-9]{10}) (.*)\nlog (.*)$", re.MULTILINE)
_GPU_USE = re.compile(r"^gpu((?: [0-9]{1,3})+) ?$", re.MULTILINE)
_SUM = re.compile(rf"^\\?([0-9a-f]{{64}}) [ *]({_STEP})/", re.MULTILINE)
_SAVED = re.compile(rf"^file {_NUMBER} {_NUMBER} ([0-9]+)\|([^|\n]*)\|([^|\n]*)\|\./(.+)/$", re.MULTILINE)
_LOG_PART = re.compile(rb"part ([0-9.]{1,40}) ([0-9]{1,15}) ([0-9]{1,15}) ([01]) (.*)\n")
_STEPS_PER_FORGET = 100  # their paths must fit in one command line
_PIPE_BYTES = 2**16
_LENIENT_COMMANDS = ("setup", "download", "prepare")  # scripts/launch.sh runs these without `set -u`


def parse_report(text: str) -> Report:
    header = _REPORT_HEADER.search(text)
    if not header or not text.endswith("end\n"):
        raise CommandFailed("the runner's report can't be read")
    markers, taken_back = _parse_markers(text)
    progress = {
        step: Progress(reported, log, saving=checkpoint == "saving", pushing=checkpoint == "pushing")
        for checkpoint, step, reported, log in _PROGRESS.findall(text.replace("\f", "\t"))
    }
    now, running = int(header[1]) / 100, header[2] == "1"
    is_heartbeat = "\nbeat\n" in text
    gpu_use, deferred = _parse_gpu_use(text), frozenset(_DEFERRED.findall(text))
    notes = tuple(Note(kind, printable(subject)) for kind, subject in _NOTE.findall(text))
    caches = _parse_caches(text, now)
    return Report(now, running, markers, taken_back, is_heartbeat, progress, gpu_use, deferred, notes, caches)


def _parse_markers(text: str) -> tuple[dict[str, Marker], frozenset[str]]:
    """The steps that have begun, and the attempts that were withdrawn. scripts/spool.sh describes a marker."""
    markers, taken_back = {}, set()
    for step, began, prepare_time, ended, code, cause, gpu, words in sorted(_MARKER.findall(text)):
        prepared_in = int(prepare_time or 0) / 100
        if not began:
            taken_back.add(step)
        elif not ended:
            markers[step] = Marker(int(began) / 100, preparing=not prepare_time, prepared_in=prepared_in)
        else:
            times = int(began) / 100, int(ended) / 100
            disk, port, checkpoint = (fact.search(words) for fact in (_DISK_FULL, _TAKEN_PORT, _LAST_CHECKPOINT))
            markers[step] = Marker(
                *times,
                int(code),
                cause,
                gpu == "idle",
                prepared_in=prepared_in,
                disk_full=disk[1] if disk else "",
                taken_port=int(port[1]) if port else None,
                saw_changed_files=" files=changed" in words,
                saw_restored_files=" files=restored" in words,
                saw_shared_files=" files=shared" in words,
                last_checkpoint=checkpoint[1] if checkpoint else "",
                out_of_memory=" memory=out" in words,
            )
    for step, waited in _WAITED.findall(text):
        if step in markers:
            markers[step] = replace(markers[step], download_wait=int(waited) / 100)
    return markers, frozenset(taken_back)


def _parse_caches(text: str, now: float) -> dict[int, Cache]:
    caches = {}
    for group, state, value in _CACHE.findall(text):
        seconds = int(value) / 100
        caches[int(group)] = Cache(state, max(0, now - seconds) if state == "running" else seconds)
    return caches


def _parse_gpu_use(text: str) -> float | None:
    """The mean over the pod's cards, from 0 to 1."""
    if not (line := _GPU_USE.search(text)):
        return None
    percents = [min(100, int(percent)) for percent in line[1].split()]
    return sum(percents) / len(percents) / 100


def parse_sums(text: str) -> Sums:
    sums: Sums = defaultdict(Counter)
    for digest, step in _SUM.findall(text):
        sums[step][digest] += 1
    return sums


def parse_saved(text: str) -> dict[str, Saved]:
    """A checkpoint's files. A name that is not UTF-8, or that holds a line break, is left out."""
    writing = {line.partition("/out/")[2] for line in re.findall(r"^open .*/checkpoints/(.*)$", text, re.MULTILINE)}
    return {
        name: Saved(int(size), int(modified), f"{inode} {written}", changed > written, name in writing)
        for size, modified, inode, written, changed, name in _SAVED.findall(text)
        if "\ufffd" not in name
    }


def parse_log_parts(reply: bytes) -> list[LogPart]:
    parts, at = [], 0
    while header := _LOG_PART.match(reply, at):
        at = header.end() + int(header[3])
        group_name = printable(header[5][:300].decode(errors="replace"))
        parts.append(
            LogPart(header[1].decode(), group_name, int(header[2]), reply[header.end() : at], header[4] == b"1")
        )
    return parts


def file_chunks(path: Path, chunk_bytes: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, chunk_bytes), b"")


def folder_archive(folder: Path, chunk_bytes: int) -> Iterator[bytes]:
    """A tar stream that uses little memory: a thread writes it into a pipe, as fast as the caller reads."""
    read_end, write_end = os.pipe()
    written: Future[None] = Future()

    def write() -> None:
        try:
            with os.fdopen(write_end, "wb") as pipe:
                _write_folder(folder, pipe)
        except Exception as error:
            written.set_exception(error)
        else:
            written.set_result(None)

    # If the caller stops early, closing the pipe ends the thread.
    with os.fdopen(read_end, "rb") as pipe:
        threading.Thread(target=write, daemon=True).start()
        yield from iter(partial(pipe.read, chunk_bytes), b"")
    written.result()


def _write_folder(folder: Path, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT, bufsize=_PIPE_BYTES) as tar:
        for name in walk_files(folder):
            path, member = folder / name, tarfile.TarInfo(name)
            status = path.lstat()
            member.mode, member.mtime = status.st_mode & 0o755, int(status.st_mtime)
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
                tar.addfile(member)
            else:
                member.size = status.st_size
                with path.open("rb") as file:
                    tar.addfile(member, file)


def _spool_file(staged: Staged) -> str:
    header = f"# {staged.group} {math.ceil((staged.timeout or 0) * 100)}\n"
    header += f"# {' '.join(printable(staged.group_name).split())}\n"
    # On a line of its own, which the runners of earlier releases do not read.
    header += f"# parallel {staged.parallel}\n"
    return f'{header}{exports(staged.shared)}[ "$FLEETD_PHASE" = run ] || return 0\n{exports(staged.variables)}'


def address_lines(addresses: Mapping[str, str]) -> str:
    return "".join(f"{name} {address}\n" for name, address in addresses.items())


def orders_script(orders: Orders) -> str:
    """Calls to the functions in scripts/orders.sh."""
    lines = []
    if orders.timers:
        lease, share, park = orders.timers
        lines.append(f"timers {math.ceil(lease)} {math.floor(share)} {math.floor(park)}")
    for start in range(0, len(orders.forget), _STEPS_PER_FORGET):
        lines.append(f"forget {shlex.join(orders.forget[start : start + _STEPS_PER_FORGET])}")
    if orders.take_back:
        lines.append(f"take_back {shlex.join(orders.take_back)}")
    if orders.stop:
        lines.append(f"stop {shlex.join(orders.stop)}")
    allowed = {step: staged.addresses for step, staged in orders.stage.items() if staged.addresses}
    lines += [f"allow {step} {shlex.quote(address_lines(addresses))}" for step, addresses in allowed.items()]
    lines += [f"needs {step} {shlex.join(staged.inputs)}" for step, staged in orders.stage.items() if staged.inputs]
    lines += [f"stage {step} {shlex.quote(_spool_file(staged))}" for step, staged in orders.stage.items()]
    if orders.stage:
        lines.append("commit")
    if orders.halt:
        lines.append("halt")
    return "{\n" + "".join(f"{line}\n" for line in lines) + "true\n}\n"


def job_files(job: Job, shipped: Shipped) -> dict[str, str]:
    """The job's commands and variables. They travel on stdin, so no secret is ever in a command line."""
    limits = (job.setup_timeout, job.stall)
    return {
        **{
            name: with_defaults(text, shipped, is_strict=name not in _LENIENT_COMMANDS) + "\n"
            for name, text in job.scripts.items()
        },
        **port_files(job.scripts, job.env, shipped),
        **guard_files(shipped),
        **reuse_files(job, shipped),
        "env": exports(job.env),
        "exports": "",
        "input_digests": "".join(f"{digest}\n" for digest in job.inputs),
        "limits": " ".join(str(math.ceil(seconds * 100)) for seconds in limits) + "\n",
    }


def job_archive(job: Job, shipped: Shipped) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, text in job_files(job, shipped).items():
            content = text.encode(errors="surrogateescape")
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(content), 0o600, 10**9
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
