"""File helpers: atomic writes, syncing to disk, and locks."""

import fcntl
import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import IO

RESULTS_LOCK = ".fleetd.lock"  # also marks a folder as holding results
_TAIL_BYTES = 2**16


def expand_home(path: str) -> Path:
    """Expand `~`. Unlike Path.expanduser, this leaves a name such as `~data` unchanged if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_tree(top: Path) -> None:
    for folder, _, files in os.walk(top, topdown=False):
        for path in (Path(folder, file) for file in files):
            # A link or an empty file has no data, and its name is synced with its folder.
            if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_size:
                fsync(path)
        fsync(Path(folder))


def walk_files(top: Path) -> list[str]:
    """The files and symbolic links under `top`, as relative paths."""
    return [
        path.relative_to(top).as_posix()
        for folder, folders, files in os.walk(top)
        for path in (Path(folder, name) for name in (*files, *folders))
        if path.is_symlink() or not path.is_dir()
    ]


def read_tail(file: IO[bytes]) -> str:
    """The last 64 KiB of a file, as text."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return file.read().decode(errors="replace")


def write_atomically(path: Path, data: bytes | Iterable[bytes], mode: int = 0o666, *, replace: bool = True) -> None:
    """A crash leaves either the old file or the new file. With `replace=False`, an existing file is kept."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary.replace(path)
        else:
            path.hardlink_to(temporary)
    except FileExistsError:
        pass
    finally:
        temporary.unlink(missing_ok=True)
    fsync(path.parent)


def try_lock(path: Path) -> IO[bytes] | None:
    """None if the file is already locked. The lock lasts until the returned file is closed or the process ends."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
