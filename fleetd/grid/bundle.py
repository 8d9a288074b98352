"""Copies a grid's `files` into the archive that is shipped to each pod."""

import hashlib
import os
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import IO

from fleetd.shared.errors import UserError


class _Reader:
    """Hashes a file as it is read, so the digest is of the very bytes that are shipped."""

    def __init__(self, file: IO[bytes], name: str, keys: Collection[str]) -> None:
        self.digest = hashlib.sha256()
        self._file, self._name, self._tail = file, name, b""
        self._keys = [key.encode() for key in keys]

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.digest.update(data)
        if self._keys:
            window = self._tail + data
            if any(key in window for key in self._keys):
                raise UserError(
                    f'{self._name} holds your provider key, which must never reach a pod. Leave it out of "files".'
                )
            self._tail = window[-max(map(len, self._keys)) :]
        return data


def pack(files: dict[str, Path], archive: IO[bytes], keys: Collection[str]) -> dict[str, str]:
    """Write the archive, with no owners, and return each file's SHA-256."""
    digests = {}
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        # Some tars refuse an archive with nothing in it.
        top = tarfile.TarInfo(".")
        top.type, top.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(top)
        for name, path in files.items():
            try:
                with path.open("rb") as file:
                    status = os.fstat(file.fileno())
                    member = tarfile.TarInfo(name)
                    member.size, member.mtime = status.st_size, int(status.st_mtime)
                    member.mode = 0o755 if status.st_mode & 0o100 else 0o644
                    reader = _Reader(file, name, keys)
                    tar.addfile(member, reader)
            except OSError as error:
                raise UserError(f"can't copy {path} for shipping: {error.strerror or error}") from error
            digests[name] = reader.digest.hexdigest()
    return digests
