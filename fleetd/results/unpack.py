"""Unpacks a pod's archive. The pod is not trusted: no file or link may point outside its step's folder."""

import errno
import hashlib
import math
import os
import shutil
import tarfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, cast

from fleetd.shared.errors import BadCopy, DiskFull
from fleetd.shared.text import MASK, secret_forms

LOG = "log.txt"
OUT = "out"
RESERVE_BYTES = 64 * 2**20  # left free, so that the database can still be written
_CHUNK_BYTES = 2**18  # a chunk is copied, hashed and written, which is quicker while it fits the CPU's cache
_MAX_UNHASHED_CHUNKS = 16
_WRITE_BYTES = 2**17  # larger writes take large pages of cache, which are slow to get on a virtual machine
_BLOCK_BYTES = 4096
_HEADER_BYTES = 2**20
# Errors that a bad name in the archive can cause. Any other error is a fault of this machine's disk.
_NAME_ERRORS = {errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL, errno.ENOTDIR}


@dataclass
class Copy:
    """One attempt's folder, as it arrived."""

    folder: Path
    files: dict[str, tuple[int, str]] = field(default_factory=dict)  # path under out/ to size and SHA-256
    digests: Counter[str] = field(default_factory=Counter)  # of every file that was sent, kept or not
    size: int = 0  # of those files together
    dropped: list[str] = field(default_factory=list)  # links that were left out, because they point outside out/


def room_in(folder: Path) -> int:
    """The bytes that results may still take."""
    return shutil.disk_usage(folder).free - RESERVE_BYTES


def has_room(folder: Path, size: int) -> bool:
    return size <= room_in(folder)


def unpack(staging: Path, steps: Sequence[str], secrets: Sequence[str], stream: IO[bytes]) -> dict[str, Copy]:
    try:
        shutil.rmtree(staging, ignore_errors=True)
        for step in steps:
            (staging / step / OUT).mkdir(parents=True)
            (staging / step / LOG).touch()
        return _Unpacker(staging, steps, secrets, stream).read()
    except (tarfile.TarError, EOFError, ValueError, RecursionError) as error:
        raise BadCopy(f"the archive is damaged: {error}") from error
    except OSError as error:
        if error.errno in _NAME_ERRORS:
            raise BadCopy(f"a file in the archive can't be stored here: {error.strerror}") from error
        raise DiskFull(f"can't write to {staging.parent.parent}: {error.strerror}") from error


class _LimitedStream:
    """Presents a stream to tarfile as a file that can only seek forward. Its own stream mode is slow on large files.

    It also limits what is read for one header: tarfile holds a long name or an extended header in memory, at any size.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0
        self._left: float = math.inf

    @contextmanager
    def reading_header(self) -> Iterator[None]:
        self._left = _HEADER_BYTES
        yield
        self._left = math.inf

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._left:
            raise tarfile.ReadError("a header is far too large")
        data = self._stream.read(size)
        self._left -= len(data)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("an entry points backward")
        while self._position < position and self.read(min(_CHUNK_BYTES, position - self._position)):
            pass

    def chunks(self, start: int, size: int) -> Iterator[bytes]:
        self.seek(start)
        while (left := start + size - self._position) > 0:
            if not (chunk := self.read(min(_CHUNK_BYTES, left))):
                raise tarfile.ReadError("unexpected end of data")
            yield chunk


class _Unpacker:
    def __init__(self, staging: Path, steps: Sequence[str], secrets: Sequence[str], stream: IO[bytes]) -> None:
        self._staging, self._stream = staging, _LimitedStream(stream)
        self._copies = {step: Copy(staging / step) for step in steps}
        self._secrets = [form.encode() for form in secret_forms(secrets)]
        self._written: dict[str, tuple[str, int]] = {}  # name in the archive to path and size
        self._links: dict[Path, str] = {}
        self._total_bytes = self._checked_until = 0
        self._folders: set[str] = set()

    def read(self) -> dict[str, Copy]:
        with ExitStack() as opened:
            # Opening an archive reads its first header.
            with self._stream.reading_header():
                tar = opened.enter_context(tarfile.open(fileobj=cast(IO[bytes], self._stream), mode="r:"))
                member = tar.next()
            while member is not None:
                self._unpack_member(tar, member)
                with self._stream.reading_header():
                    member = tar.next()
        # Links are created last, so that no file is written through a link.
        for path, target in self._links.items():
            path.symlink_to(target)
        return self._copies

    def _unpack_member(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        # Plain strings: on small files, pathlib would cost more than the writing.
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        if not parts or parts[0] not in self._copies or ".." in parts or member.name.startswith("/"):
            raise BadCopy("the archive names a path outside the cell's folder")
        copy, inner = self._copies[parts[0]], parts[1:]
        path = f"{self._staging}/{'/'.join(parts)}"
        is_output = len(inner) > 1 and inner[0] == OUT
        self._check_room(_BLOCK_BYTES)
        if is_output:
            self._make_folder(path if member.isdir() else path.rpartition("/")[0])
        if member.issym() and is_output:
            if _stays_inside(member.linkname, depth=len(inner) - 2):
                self._links[Path(path)] = member.linkname
            else:
                copy.dropped.append("/".join(inner[1:]))
        if not (member.isreg() or member.islnk()):
            return

        source, size = None, member.size
        if member.islnk():
            # A hard link becomes a copy of the file that it names.
            if member.linkname not in self._written:
                raise BadCopy("the archive links to a file that is not among the outputs")
            source, size = self._written[member.linkname]
        if size < 0:
            raise BadCopy("the archive is damaged: a file's size is negative")
        self._check_room(size)
        digest = hashlib.sha256()
        hashed = _hashed_in_thread if size > _MAX_UNHASHED_CHUNKS * _CHUNK_BYTES else _hashed
        chunks = hashed(self._contents(tar, member, source), digest)
        if is_output:
            _create(path, 0o666 | member.mode & 0o100, chunks)
        elif inner == [LOG]:
            with Path(path).open("wb") as kept:
                kept.writelines(_masked(chunks, self._secrets))
        else:
            # The file is not kept, but the pod's checksums include it.
            for _chunk in chunks:
                pass
        sha256 = digest.hexdigest()
        copy.digests[sha256] += 1
        copy.size += size
        if is_output:
            self._written[member.name] = path, size
            copy.files["/".join(inner[1:])] = size, sha256

    def _contents(self, tar: tarfile.TarFile, member: tarfile.TarInfo, source: str | None) -> Iterator[bytes]:
        if source or member.issparse():
            with Path(source).open("rb") if source else cast(IO[bytes], tar.extractfile(member)) as file:
                yield from iter(partial(file.read, _CHUNK_BYTES), b"")
        else:
            # `extractfile` would copy each chunk twice more, and takes longer to open a small file than to read it.
            yield from self._stream.chunks(member.offset_data, member.size)

    def _make_folder(self, folder: str) -> None:
        if folder not in self._folders:
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._folders.add(folder)

    def _check_room(self, size: int) -> None:
        """Looks at the free space once every few MiB, not for each small file."""
        self._total_bytes += size
        if self._total_bytes > self._checked_until:
            if not has_room(self._staging, size):
                raise DiskFull(f"the disk that holds {self._staging.parent.parent} is full", self._total_bytes)
            self._checked_until = self._total_bytes + RESERVE_BYTES // 16


def _create(path: str, mode: int, chunks: Iterable[bytes]) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        for chunk in chunks:
            left = memoryview(chunk)
            while left:
                left = left[os.write(file, left[:_WRITE_BYTES]) :]
    finally:
        os.close(file)


def _stays_inside(target: str, depth: int) -> bool:
    """A `..` after a name is refused: that name may itself be a link."""
    path = PurePosixPath(target)
    ups = path.parts.count("..")
    return bool(target) and not path.is_absolute() and ups <= depth and ".." not in path.parts[ups:]


def _hashed_in_thread(chunks: Iterable[bytes], digest: "hashlib._Hash") -> Iterator[bytes]:
    """On a large file, hashing takes about as long as writing."""
    with ThreadPoolExecutor(1) as hasher:
        pending: deque[Future[None]] = deque()
        for chunk in chunks:
            pending.append(hasher.submit(digest.update, chunk))
            yield chunk
            if len(pending) > _MAX_UNHASHED_CHUNKS:
                pending.popleft().result()


def _hashed(chunks: Iterable[bytes], digest: "hashlib._Hash") -> Iterator[bytes]:
    for chunk in chunks:
        digest.update(chunk)
        yield chunk


def _masked(chunks: Iterable[bytes], secrets: Sequence[bytes]) -> Iterator[bytes]:
    # The end of each chunk is held back, in case a secret begins there.
    held, overlap = b"", max(map(len, secrets), default=0)
    for chunk in chunks:
        held += chunk
        for secret in secrets:
            held = held.replace(secret, MASK.encode())
        cut = max(0, len(held) - overlap)
        yield held[:cut]
        held = held[cut:]
    yield held
