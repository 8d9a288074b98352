"""The archive that brings a working pod's shipped files up to date. scripts/update.sh reads it.

`TarFile.addfile` can't pause inside a file, so only the headers come from `tarfile`, and the content goes in chunks.
"""

import shlex
import tarfile
from collections.abc import Iterator, Sequence
from typing import IO

from fleetd.remote.shipped import Shipped, guard_files


def list_members(bundle: IO[bytes]) -> dict[str, tarfile.TarInfo]:
    """Reads the whole archive's headers, so it belongs in a thread."""
    with tarfile.open(fileobj=bundle, mode="r:") as tar:
        return {member.name: member for member in tar if member.isfile()}


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _header(name: str, size: int, mode: int = 0o644, mtime: float = 10**9) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = size, mode, mtime
    return member.tobuf(tarfile.GNU_FORMAT)


def update_archive(
    bundle: IO[bytes], members: dict[str, tarfile.TarInfo], names: Sequence[str], chunk_bytes: int
) -> Iterator[bytes]:
    """The named files are copied from the bundle. Those that it lacks are deleted on the pod."""
    sent = [members[name] for name in names if name in members]
    for member in sent:
        yield _header(f"files/{member.name}", member.size, member.mode, member.mtime)
        bundle.seek(member.offset_data)
        for start in range(0, member.size, chunk_bytes):
            yield bundle.read(min(chunk_bytes, member.size - start))
        if padding := _padding(member.size):
            yield padding
    calls = [f"drop_file {shlex.quote(f'./{name}')}" for name in names if name not in members]
    calls += [f"put_file {shlex.quote(f'./{member.name}')}" for member in sent]
    guard = guard_files(Shipped({name: member.size for name, member in members.items()}))
    # The last member shows that the archive arrived whole.
    for name, text in (guard | {"calls": "".join(f"{call} || return\n" for call in calls), "whole": ""}).items():
        content = text.encode(errors="surrogateescape")
        yield _header(name, len(content)) + content + _padding(len(content))
    yield bytes(2 * tarfile.BLOCKSIZE)
