"""Copies a grid's `files` into the archive that is shipped to each pod."""

import glob
import hashlib
import os
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from fleetd.grid.document import Document
from fleetd.shared.errors import UserError
from fleetd.shared.files import RESULTS_LOCK, expand_home
from fleetd.shared.text import suggestion

_CACHES = frozenset(
    {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
)


def select(document: Document, entries: list[str], skip: Collection[Path]) -> dict[str, Path]:
    """Each file by its path on the pod. `skip` and any results folder are left out of folders."""
    base = document.path.parent.resolve()
    skip = [folder for folder in skip if not base.is_relative_to(folder)]
    chosen: dict[str, Path] = {}
    for index, entry in enumerate(entries):
        place = ("files", index)
        if not Path(os.path.normpath(base / expand_home(entry))).is_relative_to(base):
            raise document.error(
                place,
                f'files: "{entry}" is outside the grid file\'s folder; move it in, or link to it from there',
            )
        matches = [entry] if (base / entry).exists() else glob.glob(entry, root_dir=base, recursive=True)  # noqa: PTH207
        if not matches:
            advice = suggestion(entry, (path.name for path in base.iterdir()))
            raise document.error(
                place, f'files: "{entry}" does not exist{advice or "; paths are relative to the grid file"}'
            )
        try:
            for match in matches:
                for path in _walk(Path(os.path.normpath(base / match)), skip, ()):
                    chosen[path.relative_to(base).as_posix()] = path
        except OSError as error:
            raise document.error(place, f"files: can't read {error.filename}: {error.strerror}") from error
    return dict(sorted(chosen.items()))


def _walk(path: Path, skip: Collection[Path], above: tuple[Path, ...]) -> Iterator[Path]:
    real = path.resolve() if path.exists() else None
    if real is None or real in above or _CACHES & {path.name, path.parent.name}:
        return
    if any(real.is_relative_to(skipped) for skipped in skip):
        return
    if path.is_file():
        yield path
    elif path.is_dir() and not (above and (path / RESULTS_LOCK).exists()):
        for child in path.iterdir():
            yield from _walk(child, skip, (*above, real))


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
