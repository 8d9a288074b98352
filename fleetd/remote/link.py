"""The link to a pod: runner.sh's commands over one SSH connection."""

import io
import re
import secrets
import shlex
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import anyio
import anyio.from_thread
import anyio.to_thread

from fleetd.remote import wire
from fleetd.remote.connection import CHUNK_BYTES, MAX_REPLY_BYTES, Command, Connection, connect
from fleetd.remote.file_update import list_members, update_archive
from fleetd.remote.input_link import SshInputs
from fleetd.remote.install import install_command
from fleetd.remote.shipped import Shipped, read_shipped
from fleetd.remote.survey import parse_survey
from fleetd.remote.switch import Switch
from fleetd.shared import cards
from fleetd.shared.errors import BadCopy, CommandFailed, LinkDown, StillPulling
from fleetd.shared.handover import Handover
from fleetd.shared.home import Home
from fleetd.shared.link import Hello, Job, Link, LogPart, Orders, Report, Sums
from fleetd.shared.offers import Address
from fleetd.shared.saved import Saved
from fleetd.shared.tasks import task_group
from fleetd.shared.text import tail

T = TypeVar("T")

WATCH_SILENCE_SECONDS = 30  # the runner reports every 3 seconds
FETCH_SILENCE_SECONDS = 600  # checksums of large files can end long after the archive
_PULLING = "pulling:"  # printed by an address's `gate` script, before the latest line of an image pull
_MAX_PADDING_READS = 100
_LEAST_TRIMMED_PERCENT = 90  # of the checkpoint in the bucket, for one that lost files to replace it


class _Stream(io.RawIOBase):
    """A command's output, for a worker thread to read."""

    def __init__(self, command: Command) -> None:
        self._command, self._unread = command, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(anyio.from_thread.run(self._command.read))
        chunk, self._unread = unread[: len(buffer)], unread[len(buffer) :]
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _shipped_by(job: Job) -> Shipped:
    return read_shipped(job.bundle, job.scripts.values(), job.digests)


class SshLink:
    def __init__(self, connection: Connection, address: Address) -> None:
        self._connection = connection
        self.inputs = SshInputs(connection, self._runner_command)
        if address.enter:
            self._folder = "."
        elif address.folder.startswith("/"):
            self._folder = shlex.quote(address.folder)
        else:
            self._folder = f"~/{shlex.quote(address.folder)}"

    def _runner_command(self, *words: str) -> str:
        return f"sh {self._folder}/runner.sh {shlex.join(words)}"

    async def hello(self) -> Hello:
        text = await self._connection.run_script(
            f"cd {self._folder} || exit 1\n", install_command(), self._runner_command("hello", secrets.token_hex(8))
        )
        nonce = re.search(r"^nonce (\w{1,32})$", text, re.MULTILINE)
        free = re.search(r"^disk .* ([0-9]{1,15}) +\S+% ", text, re.MULTILINE)
        parked = re.search(r"^parked ([0-9]{1,10})$", text, re.MULTILINE)
        handover = re.search(r"^handover (.{1,200})$", text, re.MULTILINE)
        report = wire.parse_report(text)
        if not nonce:
            raise CommandFailed("the runner's greeting can't be read")
        free_gb = int(free[1]) * 1024 / 1e9 if free else None
        return Hello(nonce[1], report, free_gb, int(parked[1]) if parked else None, handover[1] if handover else None)

    async def cards(self) -> list[cards.Card]:
        probe = cards.probe('${FLEETD_CARDS:+-i "$FLEETD_CARDS"}')
        text = await self._connection.run_script(f"cd {self._folder} && . ./image.env\n{probe}")
        return cards.parse_cards(text)

    async def start(self, job: Job) -> None:
        chunks = wire.file_chunks(job.bundle, CHUNK_BYTES)
        await self._upload(self._runner_command("ship"), chunks, job.bundle.stat().st_size, job)
        archive = await anyio.to_thread.run_sync(lambda: wire.job_archive(job, _shipped_by(job)))
        await self._connection.run(self._runner_command("start"), [archive])

    async def hand_over(self, job: Job, handover: Handover) -> None:
        token, script = secrets.token_hex(8), f"sh {self._folder}/handover.sh"
        reply = await self._connection.run(f"{script} survey {token} {shlex.join(handover.old_secrets)}")
        survey = await anyio.to_thread.run_sync(parse_survey, reply, token)
        if survey.handover == handover.id and survey.report.running:
            return
        switch = await anyio.to_thread.run_sync(lambda: Switch(survey, job, handover, _shipped_by(job)))
        await self._upload(f"{script} switch {token}", switch.archive(CHUNK_BYTES), switch.size, job)

    async def _upload(self, command: str, chunks: Iterable[bytes], size: int, job: Job) -> None:
        def counted_chunks() -> Iterator[bytes]:
            sent = 0
            for chunk in chunks:
                job.on_upload(min(sent, size - 1), size)
                yield chunk
                sent += len(chunk)

        await self._connection.run(command, counted_chunks())
        job.on_upload(size, size)

    async def update_files(self, bundle: Path, names: Sequence[str], version: int) -> None:
        with bundle.open("rb") as file:
            archive = update_archive(file, await anyio.to_thread.run_sync(list_members, file), names, CHUNK_BYTES)
            await self._connection.run(self._runner_command("update", f"{version:010d}"), archive)

    @asynccontextmanager
    async def watch(self) -> AsyncIterator[AsyncIterator[Report]]:
        async with self._connection.open(self._runner_command("watch"), WATCH_SILENCE_SECONDS) as command:
            await command.feed([])
            yield _Reports(command)

    async def send(self, orders: Orders) -> Report:
        reply = await self._connection.run(self._runner_command("orders"), [wire.orders_script(orders).encode()])
        return wire.parse_report(reply.decode(errors="replace"))

    async def fetch(self, steps: Sequence[str], unpack: Callable[[IO[bytes]], T]) -> tuple[T, Sums]:
        return await self._fetch_archive("attempts", steps, unpack)

    async def output_size(self, step: str) -> int:
        # Not `du`: a sparse file, and each hard link, arrives at its full size.
        text = await self._connection.run_script(
            f"find {self._folder}/data/attempts/{shlex.quote(step)} -type f -exec ls -ln {{}} + |"
            """ awk '/^-/ { sum += $5 } END { printf "size %.0f\\n", sum }'"""
        )
        if not (size := re.search(r"^size ([0-9]{1,20})$", text, re.MULTILINE)):
            raise CommandFailed("the size of a result can't be read")
        return int(size[1])

    async def read_service_logs(self, offsets: Mapping[str, int], *, is_final: bool) -> list[LogPart]:
        saved = [f"{name}={offset}" for name, offset in offsets.items()]
        reply = await self._connection.run(self._runner_command("service_log", str(int(is_final)), *saved))
        return wire.parse_log_parts(reply)

    async def saved(self, step: str) -> dict[str, Saved]:
        return wire.parse_saved(
            (await self._connection.run(self._runner_command("saved", step))).decode(errors="replace")
        )

    async def fetch_saved(self, step: str, names: Sequence[str], unpack: Callable[[IO[bytes]], T]) -> tuple[T, Sums]:
        return await self._fetch_archive("checkpoints", [f"{step}/out/{name}" for name in names], unpack)

    async def push_saved(self, step: str, *, is_whole: bool) -> None:
        await self._connection.run(self._runner_command("push", step, "0" if is_whole else str(_LEAST_TRIMMED_PERCENT)))

    async def restore(self, step: str, source: Path) -> None:
        chunks = wire.folder_archive(source, CHUNK_BYTES) if source.is_dir() else wire.file_chunks(source, CHUNK_BYTES)
        await self._connection.run(self._runner_command("restore", step), chunks)

    async def restore_from(self, step: str, addresses: Mapping[str, str]) -> None:
        await self._connection.run(
            f"sh {self._folder}/bucket.sh restore {step}", [wire.address_lines(addresses).encode()]
        )

    async def _fetch_archive(
        self, under: str, paths: Sequence[str], unpack: Callable[[IO[bytes]], T]
    ) -> tuple[T, Sums]:
        errors = b""
        bad_copy: BadCopy | None = None

        async def read_errors() -> None:
            nonlocal errors
            errors = await command.read_errors()

        async with self._connection.open(self._runner_command("fetch", under), FETCH_SILENCE_SECONDS) as command:
            async with task_group() as tasks:
                tasks.start_soon(read_errors)
                # On stdin, so that no login shell reads a name that a cell chose.
                await command.feed([f"{{ set -- {shlex.join(paths)}\n}}".encode()])
                await command.skip_login_noise()
                try:
                    unpacked = await anyio.to_thread.run_sync(unpack, io.BufferedReader(_Stream(command), CHUNK_BYTES))
                except BadCopy as error:
                    bad_copy = error
                # What follows the archive's end is padding.
                for _ in range(_MAX_PADDING_READS):
                    if not await command.read():
                        break
                else:
                    raise bad_copy or BadCopy("the pod kept sending data after the end of the archive")
            # Checked first: if the connection was lost, the pod is not to blame for a truncated archive.
            await command.check(errors)
        if bad_copy:
            raise bad_copy
        return unpacked, wire.parse_sums(errors.decode(errors="replace"))

    async def read_log(self, step: str, offset: int) -> bytes:
        return await self._connection.run(
            self._runner_command("log", step, str(-offset) if offset < 0 else f"+{offset + 1}")
        )


class _Reports:
    """Each report holds the pod's whole state, so when several have arrived only the last is parsed."""

    def __init__(self, command: Command) -> None:
        self._command, self._buffer = command, b""

    def __aiter__(self) -> "_Reports":
        return self

    async def __anext__(self) -> Report:
        while b"\nend\n" not in self._buffer:
            chunk = await self._command.read()
            if not chunk or len(self._buffer) > MAX_REPLY_BYTES:
                raise LinkDown("the pod stopped sending reports")
            self._buffer += chunk
        *_, last, self._buffer = self._buffer.split(b"\nend\n")
        return wire.parse_report(last.decode(errors="replace") + "\nend\n")


class Dialer:
    def __init__(self, home: Home) -> None:
        self._home = home

    @asynccontextmanager
    async def dial(self, address: Address) -> AsyncIterator[Link]:
        async with connect(address, self._home) as connection:
            if address.gate and (reply := (await connection.run_script(address.gate)).strip()) != "ready":
                if reply.startswith(_PULLING):
                    raise StillPulling(tail(reply.removeprefix(_PULLING), 1) or "no progress yet")
                raise LinkDown(tail(reply, 1))
            connection.enter = address.enter
            yield SshLink(connection, address)
