"""This machine's copy of a cell's $FLEETD_CHECKPOINT."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fleetd.shared.errors import DiskFull
from fleetd.shared.files import fsync, fsync_tree, walk_files
from fleetd.shared.saved import Saved


def held(home: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and time."""
    statuses = ((name, (home / name).lstat()) for name in walk_files(home))
    return {name: (status.st_size, int(status.st_mtime)) for name, status in statuses}


def update(home: Path, arrived: Mapping[Path, Mapping[str, Saved]], gone: Collection[str]) -> None:
    """Move in what has arrived in each folder, and only then drop what is gone from the pod."""
    try:
        moves = [move for folder, listing in arrived.items() for move in _ready(folder, listing)]
        for source, name in moves:
            source.replace(_cleared(home, name))
        for folder in {(home / name).parent for _, name in moves}:
            fsync(folder)
        for name in set(gone).intersection(walk_files(home)):
            (home / name).unlink()
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (home / parent).rmdir()
    except OSError as error:
        raise DiskFull(f"can't write to {home}: {error.strerror}") from error


def _ready(folder: Path, listing: Mapping[str, Saved]) -> Iterator[tuple[Path, str]]:
    fsync_tree(folder)
    # The names are those that were unpacked safely, not those that the pod listed.
    for name in listing.keys() & set(walk_files(folder)):
        os.utime(folder / name, (listing[name].modified,) * 2, follow_symlinks=False)
        yield folder / name, name


def _cleared(home: Path, name: str) -> Path:
    """Nothing is written through a link from an earlier copy."""
    for parent in reversed(Path(name).parents):
        if (home / parent).is_symlink() or (home / parent).is_file():
            (home / parent).unlink()
        (home / parent).mkdir(parents=True, exist_ok=True)
    if (home / name).is_dir() and not (home / name).is_symlink():
        shutil.rmtree(home / name)
    return home / name
