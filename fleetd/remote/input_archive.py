"""An input's files as a tar stream. It is read straight from the user's files, so nothing is copied on this machine.

The stream must be seekable, to send it to a bucket in parts. `TarFile` can't do that, so it makes only the headers.
"""

import hashlib
import io
import tarfile
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from fleetd.shared.digest_cache import unreadable
from fleetd.shared.inputs import Input, InputChanged, InputFile


class _Content(NamedTuple):
    name: str
    start: int
    size: int


def checksum_of(sent: Input) -> str:
    """What `print_tree_checksum` in scripts/input_transfer.sh prints for a true copy."""
    lines = sorted(f"{file.sha256}\n" for file in sent.files.values())
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _header(name: str, file: InputFile) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mode = file.size, 0o755 if file.is_executable else 0o644
    # The same on every machine, and different for other content, because some caches go by a file's time.
    member.mtime = 10**9 + int(file.sha256[:7], 16)
    return member.tobuf(tarfile.GNU_FORMAT)


class InputStream(io.RawIOBase):
    """Pieces of bytes and of files, as one seekable file. Reading blocks, and raises InputChanged."""

    def __init__(self, folder: Path, pieces: Iterable[bytes | _Content]) -> None:
        self._folder, self._pieces, self._at = folder, list(pieces), 0
        sizes = (len(piece) if isinstance(piece, bytes) else piece.size for piece in self._pieces)
        self._starts = list(accumulate(sizes, initial=0))
        self.size = self._starts[-1]

    @classmethod
    def archive(cls, folder: Path, sent: Input, names: Iterable[str]) -> "InputStream":
        """The same bytes every time."""
        # Some tars refuse an archive with nothing in it.
        top = tarfile.TarInfo("." if sent.files else sent.path)
        top.type, top.mode, top.mtime = tarfile.DIRTYPE, 0o755, 10**9
        pieces: list[bytes | _Content] = [top.tobuf(tarfile.GNU_FORMAT)]
        for name in names:
            file = sent.files[name]
            pieces += [_header(name, file), _Content(name, 0, file.size), bytes(-file.size % tarfile.BLOCKSIZE)]
        return cls(folder, [*pieces, bytes(2 * tarfile.BLOCKSIZE)])

    @classmethod
    def rest_of(cls, folder: Path, sent: Input, name: str, start: int) -> "InputStream":
        return cls(folder, [_Content(name, start, sent.files[name].size - start)])

    @property
    def names(self) -> list[str]:
        """Of the files that it reads."""
        return [piece.name for piece in self._pieces if isinstance(piece, _Content)]

    def part(self, start: int, size: int) -> "InputStream":
        pieces: list[bytes | _Content] = []
        end = min(self.size, start + size)
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)):
            piece, offset = self._pieces[index], self._starts[index]
            first, last = max(start, offset) - offset, min(end, self._starts[index + 1]) - offset
            if isinstance(piece, bytes):
                pieces.append(piece[first:last])
            else:
                pieces.append(_Content(piece.name, piece.start + first, last - first))
        return InputStream(self._folder, pieces)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self.size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and self._at < self.size:
            index = bisect_right(self._starts, self._at) - 1
            size = min(len(buffer) - filled, self._starts[index + 1] - self._at)
            buffer[filled : filled + size] = self._read(self._pieces[index], self._at - self._starts[index], size)
            filled, self._at = filled + size, self._at + size
        return filled

    def _read(self, piece: bytes | _Content, offset: int, size: int) -> bytes:
        if isinstance(piece, bytes):
            return piece[offset : offset + size]
        try:
            with (self._folder / piece.name).open("rb") as file:
                file.seek(piece.start + offset)
                data = file.read(size)
        except OSError as error:
            raise unreadable(piece.name, error) from error
        if len(data) < size:
            raise InputChanged(f"{piece.name} has changed")
        return data
