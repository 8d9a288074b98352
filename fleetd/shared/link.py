"""What the daemon can ask of a pod. Any call may raise LinkDown or CommandFailed, and is safe to repeat."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeVar

from fleetd.shared.cards import Card
from fleetd.shared.handover import CommandVersion, Handover
from fleetd.shared.inputs import HeldInputs, Input
from fleetd.shared.offers import Address
from fleetd.shared.saved import Saved

T = TypeVar("T")
Sums = dict[str, Counter[str]]  # for each step, how many of its files have each SHA-256

PREPARATION = ("setup", "check")  # the steps that run before a pod's first cell


def step_name(attempt_id: int) -> str:
    # Zero-padded, because the runner takes the steps in its spool (its queue folder) in alphabetical order.
    return f"{attempt_id:010d}"


@dataclass(frozen=True)
class Marker:
    """The pod's record of one step: `setup`, `check` or an attempt. Times are on the pod's clock."""

    began: float
    ended: float | None = None
    code: int = 0
    # Or timeout, stall, halt, cancel, restart, download, prepare, service (it did not start) or outage (it died).
    cause: str = "exit"
    gpu_idle: bool = False
    preparing: bool = False  # `prepare` is running or the service is starting; `began` is reset when they finish
    prepared_in: float = 0  # seconds that `prepare` and the service's start took; only on the attempt that waited
    download_wait: float = 0  # the part of `prepared_in` in which it waited for `download`
    # "results": the step's own files filled the disk of $FLEETD_OUT or $FLEETD_CHECKPOINT. "work": a disk that it uses
    # was full for any other reason. A step that exits 0 has one only if the results disk was full, which may have cut
    # its outputs short. "ahead": the download for the pod's next group had taken the room, and was deleted.
    disk_full: str = ""
    taken_port: int | None = None  # a server that is not its service was on this port; 0 if the port is not known
    saw_changed_files: bool = False  # an earlier cell changed a shipped file, which could not be restored
    saw_restored_files: bool = False  # an earlier change to a shipped file was undone
    saw_shared_files: bool = False  # a shipped file was changed while it ran beside other cells
    # Of a halted cell whose $FLEETD_CHECKPOINT is worth a last copy: "whole", or "trimmed" of half-written files.
    last_checkpoint: str = ""
    out_of_memory: bool = False  # it failed, and the kernel killed one of its processes, or its service, for memory

    @property
    def passed(self) -> bool:
        return self.ended is not None and self.code == 0 and self.cause == "exit" and not self.disk_full


class Cache(NamedTuple):
    """A group's $FLEETD_CACHE on a pod, and its `download`."""

    state: str  # running, passed, no_room (so it does not run ahead of time) or deleted
    seconds: float = 0  # that the download has run, or took. 0 if none has passed


class Note(NamedTuple):
    """Something that a pod has noticed, for the user."""

    # restored or changed (shipped files), folder (the working folder was deleted), waits (for a port), or fetching
    kind: str
    subject: str = ""  # the files, the port, or the input that a cell waits for


class Progress(NamedTuple):
    """What a running cell has to show so far."""

    reported: str = ""  # the end of its $FLEETD_PROGRESS
    log: str = ""  # the end of its log
    saving: bool = False  # its $FLEETD_CHECKPOINT is not empty
    pushing: bool = False  # as `saving`, when checkpoints go to the bucket


@dataclass(frozen=True)
class Report:
    """A pod's state at one moment."""

    now: float
    running: bool  # whether the runner is alive
    markers: Mapping[str, Marker]
    taken_back: frozenset[str] = frozenset()  # steps that were removed from the spool before they began
    periodic: bool = False  # only periodic reports fill the fields below
    progress: Mapping[str, Progress] = field(default_factory=dict)  # by step, for each cell that is running
    gpu_use: float | None = None  # from 0 to 1, across the pod's cards
    deferred: frozenset[str] = (
        frozenset()
    )  # in a reply to orders: steps that a full disk left unstaged or not taken back
    notes: Sequence[Note] = ()
    caches: Mapping[int, Cache] = field(default_factory=dict)  # by group

    @property
    def ended(self) -> list[str]:
        """The steps of the attempts that have ended."""
        return [step for step, marker in self.markers.items() if marker.ended is not None and step not in PREPARATION]


@dataclass(frozen=True)
class Hello:
    """What a pod answers first on a new connection."""

    nonce: str  # changes when the pod's spool is wiped
    report: Report
    free_gb: float | None = None
    parked_ago: float | None = None  # seconds since it last stopped itself
    handover: str | None = None  # the id of the last handover that it completed


@dataclass(frozen=True)
class Job:
    """What a pod needs before its first cell."""

    bundle: Path
    scripts: Mapping[str, str]  # setup, check and run; download, prepare, service and ready if the grid has them
    env: Mapping[str, str] = field(repr=False)
    setup_timeout: float
    stall: float
    # Told the bytes of the bundle that were sent, and its size. The two are equal only once the pod has it all.
    on_upload: Callable[[int, int], None] = field(default=lambda _sent, _total: None, repr=False, compare=False)
    # The rest is for telling, at a handover, what has changed.
    commands: Mapping[str, CommandVersion] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 of shipped files; others are read
    inputs: Sequence[str] = ()  # the digests of the grid's inputs; the pod deletes any others
    secrets: Sequence[str] = ()  # names in `env`
    inherited: Mapping[str, str] | None = field(
        default=None, repr=False
    )  # for a pod that has the submitter's variables


@dataclass(frozen=True)
class Staged:
    """An attempt, as it is put in a pod's spool."""

    variables: Mapping[str, str]
    group: int = 0
    shared: Mapping[str, str] = field(default_factory=dict)  # the variables that `prepare` and the service see too
    timeout: float | None = None
    addresses: Mapping[str, str] = field(default_factory=dict, repr=False)  # the URLs that bucket.sh needs
    group_name: str = ""  # for the heading of the service's log
    inputs: Sequence[str] = ()  # their digests
    parallel: int = 1  # the most cells that may run at once while this one does


class LogPart(NamedTuple):
    """A piece of the log of one start of the service."""

    log: str  # its name, which no other start on that pod has
    group_name: str
    start: int
    data: bytes
    is_last: bool  # no more is to be waited for


class Timers(NamedTuple):
    """When the pod's watchdog acts, in seconds from now."""

    lease: float  # an idle pod that has not heard from the daemon stops
    stop_in: float  # the pod has spent its share of the budget
    park: float  # replaces `stop_in` for a pod that holds results and can park


@dataclass(frozen=True)
class Orders:
    """Changes to a pod's spool and timers, sent in one round trip."""

    stage: Mapping[str, Staged] = field(default_factory=dict)
    take_back: Sequence[str] = ()
    stop: Sequence[str] = ()  # running steps to end; the runner goes on with the next
    forget: Sequence[str] = ()  # steps that were fetched, whose files can be deleted
    timers: Timers | None = None
    halt: bool = False  # end the running steps and start no other; the reply is then final


class Source(Protocol):
    async def fetch(self, steps: Sequence[str], unpack: Callable[[IO[bytes]], T]) -> tuple[T, Sums]:
        """Give `unpack` a tar stream of the steps' folders. Return its result and the pod's checksums."""

    async def output_size(self, step: str) -> int:
        """The bytes that fetching the step would write."""

    async def read_log(self, step: str, offset: int) -> bytes:
        """Up to a MiB. A negative offset counts from the end."""


class Inputs(Protocol):
    async def held(self) -> HeldInputs: ...

    async def begin(self, sent: Input) -> int:
        """How many of its bytes the pod has. A copy that was changed there is deleted first."""

    async def send(self, sent: Input, folder: Path, home: Path, on_progress: Callable[[int], None]) -> None:
        """Upload what the pod lacks of it, and have the pod check it. Raises InputChanged, or BadCopy."""

    async def offer(self, sent: Input, addresses: Mapping[str, str]) -> None:
        """The pod then fetches it from the bucket by itself, when a cell is about to need it."""

    async def drop(self, digests: Sequence[str]) -> None:
        """Delete them, except those that a staged attempt needs."""


class Link(Source, Protocol):
    @property
    def inputs(self) -> Inputs: ...

    async def hello(self) -> Hello: ...

    async def cards(self) -> list[Card]: ...

    async def start(self, job: Job) -> None:
        """Upload the job and start the runner, which begins with `setup`."""

    async def hand_over(self, job: Job, handover: Handover) -> None:
        """As `start`, on an idle pod that has an earlier run's job. What has not changed is left as it is."""

    async def update_files(self, bundle: Path, names: Sequence[str], version: int) -> None:
        """Give the pod these files before its next cell. Those that the bundle lacks are deleted there."""

    def watch(self) -> AbstractAsyncContextManager[AsyncIterator[Report]]:
        """A report whenever a marker changes, and a periodic report every few seconds."""

    async def send(self, orders: Orders) -> Report: ...

    async def read_service_logs(self, offsets: Mapping[str, int], *, is_final: bool) -> list[LogPart]:
        """What follows these offsets. Of a huge log, that is its start, and its end once it is over or `is_final`."""

    async def saved(self, step: str) -> dict[str, Saved]:
        """The files in the step's $FLEETD_CHECKPOINT."""

    async def fetch_saved(self, step: str, names: Sequence[str], unpack: Callable[[IO[bytes]], T]) -> tuple[T, Sums]:
        """As `fetch`, for these checkpoint files instead of the step's outputs."""

    async def push_saved(self, step: str, *, is_whole: bool) -> None:
        """Have the pod upload a halted step's checkpoint to the bucket. If that fails, `saved` lists its files."""

    async def restore(self, step: str, source: Path) -> None:
        """Fill the step's $FLEETD_CHECKPOINT from a folder or a tar file, unless the step is already staged."""

    async def restore_from(self, step: str, addresses: Mapping[str, str]) -> None:
        """As `restore`, from the bucket."""


class Dial(Protocol):
    def __call__(self, address: Address, /) -> AbstractAsyncContextManager[Link]: ...


class Shell(Protocol):
    async def run_script(self, address: Address, script: str, /) -> str:
        """Run a POSIX shell script on a host, and return what it printed."""

    async def close(self) -> None: ...
