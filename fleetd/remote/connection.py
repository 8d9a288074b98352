"""One SSH connection. Every wait has a timeout. A lost link raises LinkDown, and a failed command CommandFailed."""

import math
import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast

import anyio

from fleetd.remote.authenticate import as_link_down, log_in
from fleetd.remote.local_connection import LocalConnection
from fleetd.shared.errors import CommandFailed, LinkDown
from fleetd.shared.home import Home
from fleetd.shared.offers import Address
from fleetd.shared.ssh import asyncssh
from fleetd.shared.text import printable

T = TypeVar("T")

SENTINEL = b"--fleetd--\n"
COMMAND_SECONDS = 60
MAX_CHANNELS = 6  # sshd refuses more than 10 at once, and frees them late
MAX_REPLY_BYTES = 64 * 2**20
CHUNK_BYTES = 2**20
# A distant pod needs a large SSH window to use the whole bandwidth. On a nearby pod that costs sshd many times the CPU.
_NEARBY_WINDOW_BYTES = 2 * 2**20
_DISTANT_WINDOW_BYTES = 16 * 2**20
_DISTANT_SECONDS = 0.06  # a pod is distant if opening a channel always takes longer


async def _with_timeout(seconds: float, call: Awaitable[T]) -> T:
    with as_link_down(), anyio.fail_after(seconds):
        return await call


class Command:
    """A running command. `timeout` limits each read or write, not the whole command, so a large transfer can finish."""

    def __init__(self, process: asyncssh.SSHClientProcess[bytes], timeout: float, *, direct: bool) -> None:
        self._process, self._timeout = process, timeout
        # With the address's `enter` wrapper, a failure before the sentinel line is the wrapper's, and so the link's.
        self._reached_pod = direct

    async def feed(self, chunks: Iterable[bytes] | AsyncIterable[bytes]) -> None:
        try:
            if isinstance(chunks, AsyncIterable):
                async for chunk in chunks:
                    await self._write(chunk)
            else:
                for chunk in chunks:
                    await self._write(chunk)
            self._process.stdin.write_eof()
        except (BrokenPipeError, LinkDown) as error:
            # If the command exited without reading all its input, `check` reports its exit status.
            if self._process.exit_status is None:
                raise LinkDown("the connection was lost") from error

    async def _write(self, chunk: bytes) -> None:
        self._process.stdin.write(chunk)
        await _with_timeout(self._timeout, self._process.stdin.drain())

    async def read(self) -> bytes:
        # Take all that has arrived: any read makes asyncssh accept more, so unread data would pile up in memory.
        return await _with_timeout(self._timeout, self._process.stdout.read(4 * _DISTANT_WINDOW_BYTES))

    async def skip_login_noise(self) -> None:
        for _ in range(1000):
            line = await _with_timeout(self._timeout, self._process.stdout.readline())
            if not line:
                return
            if line.endswith(SENTINEL):
                self._reached_pod = True
                return
        raise CommandFailed("the login shell printed 1,000 lines or more before it ran the command")

    async def read_errors(self) -> bytes:
        """All of stderr. It shares the SSH window with stdout, so read both at the same time."""
        kept = bytearray()
        with as_link_down():
            while chunk := await self._process.stderr.read(CHUNK_BYTES):
                kept += chunk[: max(0, 4 * MAX_REPLY_BYTES - len(kept))]
        return bytes(kept)

    async def check(self, errors: bytes) -> None:
        await _with_timeout(self._timeout, self._process.wait_closed())
        if self._process.exit_status is None:
            raise LinkDown("the connection was lost")
        if self._process.exit_status != 0:
            lines = printable(errors[-4096:].decode(errors="replace")).splitlines()
            message = "; ".join([line for line in lines if not re.match(r"\\?[0-9a-f]{64} ", line)][-3:])
            error_class = CommandFailed if self._reached_pod else LinkDown
            raise error_class(message or f"a command ended with status {self._process.exit_status}")


class Connection:
    def __init__(self, ssh: asyncssh.SSHClientConnection) -> None:
        self._ssh = ssh
        self.enter: str | None = None
        self._quickest_open_seconds = math.inf  # two round trips
        self._channels = anyio.Semaphore(MAX_CHANNELS)

    @property
    def closed(self) -> bool:
        return self._ssh.is_closed()

    @asynccontextmanager
    async def open(self, command: str, timeout: float = COMMAND_SECONDS) -> AsyncIterator[Command]:
        async with self._channels:
            began, command = anyio.current_time(), f"{self.enter} {command}" if self.enter else command
            window = _DISTANT_WINDOW_BYTES if self._quickest_open_seconds > _DISTANT_SECONDS else _NEARBY_WINDOW_BYTES
            process: asyncssh.SSHClientProcess[Any] = await _with_timeout(
                COMMAND_SECONDS, self._ssh.create_process(command, encoding=None, window=window)
            )
            self._quickest_open_seconds = min(self._quickest_open_seconds, anyio.current_time() - began)
            try:
                yield Command(process, timeout, direct=not self.enter)
            finally:
                process.close()

    async def run(self, command: str, stdin: Iterable[bytes] | AsyncIterable[bytes] = ()) -> bytes:
        """What the command printed after the sentinel line."""
        async with self.open(command) as running:
            await running.feed(stdin)
            await running.skip_login_noise()
            output = bytearray()
            while chunk := await running.read():
                output += chunk
                if len(output) > MAX_REPLY_BYTES:
                    raise CommandFailed(f"a command printed more than {MAX_REPLY_BYTES // 2**20} MiB")
            await running.check(await _with_timeout(COMMAND_SECONDS, running.read_errors()))
        return bytes(output)

    async def run_script(self, *parts: str) -> str:
        """The parts are not joined, so that no copy of a long one stays in memory while the script runs."""
        # Sent on stdin, so that any login shell works. In braces, so that a truncated script does not run.
        texts = (f"{{\nprintf %s '{SENTINEL.decode()}'\n", *parts, "\n} </dev/null\n")
        output = await self.run("sh", (text.encode(errors="surrogateescape") for text in texts))
        return output.decode(errors="replace")


@asynccontextmanager
async def connect(address: Address, home: Home) -> AsyncIterator[Connection]:
    if not address.host:
        yield Connection(cast(asyncssh.SSHClientConnection, LocalConnection()))
        return
    async with log_in(address, home) as ssh:
        yield Connection(ssh)
