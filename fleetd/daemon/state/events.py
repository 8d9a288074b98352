"""What the other layers can report. `apply` hands each event to its function in `transitions/`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetd.daemon.state.account import Account
from fleetd.daemon.state.market import Market
from fleetd.daemon.state.matching import Match
from fleetd.daemon.state.pod import LiveAttempt, LivePod, Terms
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.run import LiveRun
from fleetd.planner.host_check import Verdict
from fleetd.planner.model import Action, Finish
from fleetd.planner.queue import Queue
from fleetd.results.folder import Manifest
from fleetd.shared import offers
from fleetd.shared.boot_log import BootProgress
from fleetd.shared.errors import DiskFull, ProviderError
from fleetd.shared.inputs import HeldInputs, Input
from fleetd.shared.link import Hello, Link, Report
from fleetd.shared.offers import Address, Offer
from fleetd.shared.run_spec import Scorer
from fleetd.shared.spec import Credentials, Result, Submission
from fleetd.store.tables import Run, Sample


class Routine:
    """Marks a frequent event, which wakes other tasks only if it changed the database."""


@dataclass
class RunEvent:
    run: LiveRun


@dataclass
class PodEvent:
    pod: LivePod

    @property
    def run(self) -> LiveRun:
        return self.pod.run


@dataclass
class AttemptEvent:
    attempt: LiveAttempt

    @property
    def pod(self) -> LivePod:
        return self.attempt.pod

    @property
    def run(self) -> LiveRun:
        return self.attempt.pod.run


Event = RunEvent | PodEvent | AttemptEvent


# A run's clock, plans and end.


class Ticked(RunEvent, Routine):
    """Time has passed. If it was much, the machine has slept."""


class RefitDue(RunEvent, Routine):
    """The model of durations may have something to learn."""


class PlanDue(RunEvent, Routine):
    """The planner is about to be asked."""


@dataclass
class Planned(RunEvent):
    actions: Sequence[Action]


class PlanningFailed(RunEvent, Routine):
    pass


class PlanningRecovered(RunEvent):
    pass


@dataclass
class PoolGivenUp(RunEvent):
    pool: LivePool
    cells: int
    why: str


@dataclass
class Logged(RunEvent, Routine):
    """A line for the run's log, which `submit` shows."""

    kind: str
    text: str
    about: LivePod | None = None


@dataclass
class WarnedOnce(RunEvent, Routine):
    text: str


@dataclass
class Sampled(RunEvent):
    sample: Sample


@dataclass
class WriteFailed(RunEvent):
    error: DiskFull
    about: LivePod | None = None


@dataclass
class DiskRecovered(RunEvent):
    is_certain: bool


class CancelRequested(RunEvent):
    pass


@dataclass
class RetryRequested(RunEvent):
    budget: float | None
    failed: Sequence[int]  # the cells' keys


@dataclass
class CellsCancelled(RunEvent):
    keys: Sequence[int]
    where: Sequence[str]


@dataclass
class Updated(RunEvent):
    submission: Submission
    files: Sequence[str]  # those that are new, changed or deleted
    match: Match
    revived: Sequence[LiveAttempt]
    keys: list[int]  # the new cells' come last
    queue: Queue


@dataclass
class FilesSent(PodEvent):
    version: int


@dataclass
class ShareCut(PodEvent):
    """The pod's timers now fit this smaller share."""

    share: float
    stop_in: float | None  # by those timers, if it has any


class CutGivenUp(PodEvent):
    """The pod keeps its share, because its provider did not confirm an earlier stop time."""


@dataclass
class CredentialsChanged(RunEvent):
    credentials: Credentials
    accounts: Mapping[str, Account]  # those that change


@dataclass
class FinishBegan(RunEvent):
    finish: Finish


@dataclass
class QueueClosed(RunEvent):
    """Those of the cells that are still queued will not run."""

    keys: Sequence[int]


@dataclass
class ResultsDeleted(RunEvent):
    keys: Sequence[int]


class Ended(RunEvent):
    pass


# Renting.


@dataclass
class OffersRequested(RunEvent, Routine):
    market: Market


@dataclass
class OffersReceived(RunEvent):
    market: Market
    answer: Sequence[Offer] | ProviderError
    rent_interval: float


@dataclass
class Created(PodEvent):
    listed: offers.Listed


@dataclass
class CreateUnclear(PodEvent):
    error: ProviderError


@dataclass
class CreateFailed(PodEvent):
    """It is certain that there is no pod."""

    error: ProviderError


# What the provider says of a pod.


@dataclass
class Listed(PodEvent, Routine):
    listed: offers.Listed
    asked_at: float


@dataclass
class Missing(PodEvent, Routine):
    """A whole listing lacks the pod."""

    asked_at: float
    was_terminated: bool  # the provider had confirmed a terminate when the listing began


@dataclass
class Reappeared(PodEvent):
    """A listing has a pod that was thought gone."""

    listed: offers.Listed


@dataclass
class AddressLookedUp(PodEvent, Routine):
    address: Address | None


@dataclass
class BootLogRead(PodEvent, Routine):
    progress: BootProgress


@dataclass
class BillRead(PodEvent):
    dollars: float
    asked_at: float  # this machine may have slept since


@dataclass
class StopTimeSet(PodEvent, Routine):
    at: float


@dataclass
class StopTimeNotSet(PodEvent, Routine):
    error: ProviderError


# The link to a pod.


@dataclass
class StillPulling(PodEvent, Routine):
    line: str


@dataclass
class Connected(PodEvent):
    link: Link
    hello: Hello
    is_fresh: bool  # False if this machine may have slept since the pod spoke


@dataclass
class Reported(PodEvent, Routine):
    report: Report
    is_fresh: bool


class Disconnected(PodEvent):
    """The daemon itself has closed the link."""


@dataclass
class LinkLost(PodEvent):
    had_lasted: bool


@dataclass
class NoteChanged(PodEvent, Routine):
    """What holds the pod up, for display."""

    text: str


@dataclass
class ErrorOnPod(PodEvent):
    text: str
    in_fleetd: bool  # a bug of ours, and not a command that failed on the pod


@dataclass
class HostChecked(PodEvent):
    driver: str
    cuda: str | None
    verdict: Verdict


@dataclass
class SetupEnded(PodEvent):
    ended_at: float  # long ago, if the daemon was away
    seconds: float
    failure: str | None


@dataclass
class TimersChosen(PodEvent, Routine):
    """Stored before the timers are sent, so that the pod never bills past what the database says."""

    stop_in: float  # seconds


@dataclass
class WaitingGivenBack(PodEvent):
    """Some of a halted pod's attempts that never began. `Halted` follows, and gives back the rest."""

    attempts: Sequence[LiveAttempt]


class Halted(PodEvent):
    """The pod has ended its running cell, and will start no other."""


# Parking, and the end of a pod.


@dataclass
class StartPostponed(PodEvent, Routine):
    reason: str


@dataclass
class StartRequested(PodEvent):
    at: float


@dataclass
class StartAnswered(PodEvent):
    requested_at: float
    error: ProviderError | None


class ControlRequested(PodEvent):
    """The pod is to have a controller, even with no daemon."""


@dataclass
class RetireRequested(PodEvent):
    """Fetch what the pod has finished, then terminate it."""

    reason: str


class Drained(PodEvent):
    pass


class Forced(PodEvent):
    """`reap --force`: terminate the pod whatever it holds."""


@dataclass
class BootLogSaved(PodEvent):
    last_lines: str


@dataclass
class TerminateAnswered(PodEvent):
    answer: bool | ProviderError  # True if the provider knew the pod
    asked_at: float


class FoundGone(PodEvent):
    """The pod's cost is settled. What it left in the bucket is fetched next."""


@dataclass
class WorkFoundInBucket(PodEvent):
    """The bucket has the results of all its cells."""

    ended_at: float


@dataclass
class BucketUnreachable(PodEvent):
    note: str


class Closed(PodEvent):
    """Nothing more will come from the pod."""


# Keeping a pod, and adopting it.


@dataclass
class EndTimeTaken(PodEvent):
    """The kept pod's watchdog will end it then, if it has one."""

    until: float


@dataclass
class EndTimeMoved(PodEvent):
    until: float


@dataclass
class HandedOver(PodEvent):
    to: Run  # stored, and not yet admitted
    terms: Terms


@dataclass
class Adopted(PodEvent):
    """The run that has adopted the pod is loaded."""

    before: LivePod


# Attempts and their results.


class DidNotStart(AttemptEvent):
    pass


@dataclass
class CheckpointSaved(AttemptEvent, Routine):
    at: float


@dataclass
class HaltedLogSaved(AttemptEvent):
    folder: str


@dataclass
class Fetched(AttemptEvent):
    """The result is on this disk, and has its outputs. If the grid has `verify`, that is still to come."""

    result: Result
    size: int = 0  # the bytes that were transferred


@dataclass
class CellFailed(AttemptEvent):
    error: str
    folder: str
    size: int = 0


@dataclass
class FetchFailed(AttemptEvent):
    why: str
    size: int = 0


@dataclass
class ResultOversized(AttemptEvent):
    """It does not fit on this disk, which has room for other results. Sizes are bytes."""

    size: int
    room: int


@dataclass
class OversizedGivenUp(AttemptEvent):
    folder: str | None  # has its log


class Superseded(AttemptEvent):
    """Its cell has a verified result from another pod."""


@dataclass
class Verified(AttemptEvent):
    result: Result


@dataclass
class VerifyFailed(AttemptEvent):
    error: str
    folder: str


@dataclass
class VerifySkipped(AttemptEvent):
    """The run was cancelled. The copy stays, and the next `submit` or `retry` verifies it."""

    folder: str


# Scoring. A `key` is a done cell's.


@dataclass
class ScoresWanted(RunEvent):
    keys: list[int]


@dataclass
class ScorerEdited(RunEvent):
    """Its files have changed while the run is live."""

    scorer: Scorer
    changed: list[str]


@dataclass
class Scored(RunEvent):
    key: int
    result: Result


@dataclass
class ScoreFailed(RunEvent):
    key: int
    error: str
    result: Result | None  # without scores; None if it can't be read
    is_news: bool = True  # worth a line in the run's log


@dataclass
class ShardsJoined(RunEvent):
    key: int
    folder: str
    manifest: Manifest


@dataclass
class MergeDropped(RunEvent):
    """The cell lost its place in the run, or one of its shards, while it waited for its merge."""

    key: int


@dataclass
class ShardsDamaged(RunEvent):
    """These shards of the cell are no longer whole on this disk, so it can't be merged."""

    key: int
    shards: list[int]  # their keys


class ScoresSkipped(RunEvent):
    """The run was cancelled. The next `submit` or `retry` scores the rest."""


# Uploads.


@dataclass
class UploadEnded(PodEvent):
    """The pod has the run's files, or their upload broke off."""

    seconds: float


@dataclass
class InputsListed(PodEvent):
    held: HeldInputs


@dataclass
class InputsDropped(PodEvent):
    refused: frozenset[str]  # the digests of those that the pod kept


@dataclass
class InputUploadBegan(PodEvent):
    input: Input
    arrived: int  # the bytes of it that the pod has already


@dataclass
class InputStalled(PodEvent):
    input: Input


@dataclass
class InputSent(PodEvent):
    input: Input
    sent: int  # bytes
    seconds: float


@dataclass
class InputLost(PodEvent):
    """It has changed on this machine since it was submitted."""

    input: Input
    change: str


@dataclass
class InputDoesNotFit(PodEvent):
    input: Input
    free: int  # bytes
