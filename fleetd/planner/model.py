"""What the planner is told, and what it can ask for."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fleetd.planner.estimates.durations import Fit, Timing
from fleetd.planner.estimates.start import boot_guess
from fleetd.planner.inputs import upload_seconds
from fleetd.planner.lineup import Lineup
from fleetd.planner.work import Held, Work
from fleetd.shared.inputs import Input
from fleetd.shared.offers import Offer
from fleetd.shared.spec import RunSpec
from fleetd.shared.states import STARTING, Fault, PodState, RunState


@dataclass(slots=True)
class RunningCell:
    held: Held
    timing: Timing | None = None  # once its `prepare` is over
    left: float = 0  # the seconds that it is expected to go on

    @property
    def work(self) -> Work:
        return self.held.work


@dataclass(slots=True)
class PodView:
    name: str
    state: PodState
    offer: Offer
    location: str = ""
    linked: bool = True
    is_reconnecting: bool = False  # it has had no link for only a moment, as just after the daemon starts
    waiting: Sequence[Held] = ()
    waiting_weight: float = 0  # the sum of their `pod_seconds`
    returns_other_pools_cells: bool = False  # an update moved them to another pool, and they are being taken back
    held_weight: float = 0  # the same of all its cells: waiting, running and unfetched
    running: Sequence[RunningCell] = ()  # in the order that they began; all are of one group
    slowness: float = 1  # beside the run's other pods
    prepared: Collection[int] = ()  # groups
    downloaded: Collection[int] = ()  # the groups whose `download` has passed, and whose cache it still has
    downloading: Mapping[int, float] = field(default_factory=dict)  # by group, the seconds that it has run
    inputs: Collection[int] = ()  # the groups whose large inputs it has, or is being sent
    lacks_only_inputs: Collection[int] = ()  # groups that are not among `prepared` only for that reason
    age: float = 0
    unfetched: int = 0
    oversized: int = 0  # of those, the results that wait for room on this machine
    passed: int = 0
    failed: Sequence[Work] = ()  # since its last pass
    failed_probes: int = 0  # of those, the cells that were chosen for being unlike the others
    failures_name_the_command: bool = False  # all of those do
    excused: Sequence[Work] = ()  # its latest failures, while they are put down to an outage
    paused: bool = False  # it waits for that outage to pass
    rate: float = 0
    spent: float = 0
    share: float = 0
    is_being_cut: bool = False  # it is being sent the timers for a smaller share
    stop_time_must_wait: bool = False  # calls to its provider are failing, so its stop time can't be moved now
    margin: float = 0
    reserve_left: float = -math.inf  # dollars that it may spend on being fetched, even if its share is used up
    time_left: float = math.inf  # for work, before its provider ends it
    stop_time_is_fixed: bool = False  # `time_left` comes from a stop time that its provider refuses to move
    stranded: bool = False  # it leaves its place to another pod: it is replaced, or its provider is down or full
    awaits_boot_log: bool = False  # its boot timeout has passed, and its log has not been read since
    refused_for: float = 0  # seconds for which it has been parked with its starts refused
    replaced: bool = False  # so its cells were queued for other pods
    is_adopted: bool = False  # from an earlier run, which has used its disk and some of its lifetime
    failed_at: float = 0  # the latest failure of a cell or of `setup`
    kept_until: float | None = None
    has_end_time: bool = False  # it is kept, and knows until when
    # Both count only the time in which a fault could not have been ours.
    silent: float = 0
    in_state: float = 0

    @property
    def active(self) -> bool:
        return not self.stranded and (self.state in STARTING or self.state == PodState.WORKING)

    @property
    def ready(self) -> bool:
        return self.state == PodState.WORKING and self.linked

    @property
    def timings(self) -> list[Timing]:
        return [cell.timing for cell in self.running if cell.timing]

    @property
    def busy_for(self) -> float:
        """The seconds until the last of its running cells is expected to end."""
        return max(cell.left for cell in self.running) if self.running else 0

    @property
    def holds_work(self) -> bool:
        return bool(self.waiting or self.running or self.unfetched)

    @property
    def share_can_be_cut(self) -> bool:
        return (
            self.ready and self.active and self.rate > 0 and not (self.stop_time_is_fixed or self.stop_time_must_wait)
        )

    @property
    def is_fresh(self) -> bool:
        """No cell has used its disk."""
        return not (self.holds_work or self.prepared or self.passed or self.failed or self.is_adopted)


@dataclass(frozen=True)
class PastPod:
    """A pod that had a fault, or a failed cell at its end."""

    offer: tuple[str, str]  # its id
    location: str
    fault: Fault | None
    counts: bool = True  # toward giving the pool up


@dataclass(frozen=True)
class Pool:
    """The cells that need the same kind of pod, and the pods of that kind. Without `overrides` there is one."""

    id: int
    spec: RunSpec
    queue: Lineup
    fit: Fit
    pods: Sequence[PodView] = ()  # all that are not gone
    past: Sequence[PastPod] = ()
    offers: Sequence[Offer] = ()
    mixed_env: bool = False
    shopped: bool = False  # whether the provider was asked for offers yet
    may_rent: bool = False  # no provider's answer is worth waiting for
    closed: Collection[str] = ()  # providers whose offers or listing are stale, or where a pause is in force
    all_heard: bool = True  # every provider has had some offer
    spot_loss: float = 0  # the part of spot pods' time that went for nothing
    finished: int = 0
    boot: float | None = None  # measured seconds from renting a pod to its first cell
    prepares: Mapping[int, float] = field(default_factory=dict)  # measured seconds to take up a group
    downloads: Mapping[int, float] = field(default_factory=dict)  # measured seconds of `download`, by group
    inputs: Mapping[int, Sequence[Input]] = field(default_factory=dict)  # the large ones, by group
    group_keys: Sequence[int] = ()  # by group; groups that differ only in their inputs share a key, and a `prepare`
    upload_rate: float | None = None  # measured bytes a second to one pod
    unused: int = 0  # pods that came up and got no cell, since a cell last finished
    strikes: int = 0
    canary_passed: bool = False
    has_passed: bool = False  # some pod of this run has passed one of its cells
    delayed: Collection[int] = ()  # the rows of the cells that wait for an outage to pass
    awaits_outage: bool = False  # so no pod is rented just now
    need_fresh_pod: Collection[int] = ()  # the rows of the cells that failed on a disk which others had filled
    passed_values: Collection[tuple[str, str]] = ()  # each an axis and a value
    too_large: Sequence[Work] = ()  # the cells that filled a fresh pod's disk, or whose result was oversized
    is_former: bool = False  # an update has left it no cells of its own

    @cached_property
    def active(self) -> list[PodView]:
        return [pod for pod in self.pods if pod.active]

    @cached_property
    def unstarted_weight(self) -> float:
        return self.queue.weight + sum(pod.waiting_weight for pod in self.active)

    @property
    def in_canary(self) -> bool:
        return self.spec.canary is not None and not self.canary_passed

    @property
    def boot_seconds(self) -> float:
        return boot_guess(self.spec) if self.boot is None else self.boot

    def sure(self, seconds: float) -> float:
        """Nothing is refused on the user's estimate alone, so this is 0 until a cell has been measured."""
        return seconds if self.fit.measured else 0

    def prepare_seconds(self, group: int | None = None) -> float | None:
        """None until some group has been prepared."""
        if not (self.spec.recipe.prepare or self.spec.recipe.service):
            return 0
        if group is not None and group in self.prepares:
            return self.prepares[group]
        return self._typical_prepare

    def download_seconds(self, group: int | None = None) -> float | None:
        """None until some group's `download` has passed. It is not a part of `prepare_seconds`."""
        if not self.spec.recipe.download:
            return 0
        if group is not None and group in self.downloads:
            return self.downloads[group]
        return sum(self.downloads.values()) / len(self.downloads) if self.downloads else None

    def input_seconds(self, group: int) -> float:
        """What it takes to give a pod the group's inputs."""
        return upload_seconds(self.spec, self.inputs[group], self.upload_rate) if group in self.inputs else 0

    def download_left(self, pod: PodView | None, group: int) -> float:
        """The seconds of the group's `download` that the pod has still to do, as far as is known."""
        if pod is None:
            return self.download_seconds(group) or 0
        if group in pod.downloaded or group in pod.prepared:
            return 0
        return max(0, (self.download_seconds(group) or 0) - pod.downloading.get(group, 0))

    @cached_property
    def _typical_prepare(self) -> float | None:
        return sum(self.prepares.values()) / len(self.prepares) if self.prepares else None

    @property
    def grouped(self) -> bool:
        """Cells whose `env` differs can't share a `prepare` or a service either."""
        return bool(self.spec.affinity or self.inputs) or (
            self.mixed_env and (self.prepare_seconds(), self.download_seconds()) != (0, 0)
        )

    @cached_property
    def unprepared(self) -> int:
        """How many groups with cells left no pod has prepared yet."""
        held = {held.work.group for pod in self.active for held in pod.waiting}
        groups = (self.queue.weight_by_group.keys() | held).difference(*(pod.prepared for pod in self.active))
        if not self.inputs:
            return len(groups)
        return len(
            {self.group_keys[each] for each in groups.difference(*(pod.lacks_only_inputs for pod in self.active))}
        )

    def slowness(self, offer: Offer | None) -> float:
        """A GPU that has not been measured is taken to be as fast as this pool's others."""
        known = self.fit.gpus
        if offer and offer.label in known:
            return known[offer.label]
        others = [known[each.label] for each in self.offers if each.label in known]
        return sum(others) / len(others) if others else 1

    def free_in(self, pod: PodView) -> float:
        """Seconds until the pod can start a cell."""
        if pod.state in STARTING:
            return max(self.boot_seconds - pod.age, min(pod.age, self.boot_seconds) / 10)
        return pod.busy_for


@dataclass(frozen=True)
class Snapshot:
    spec: RunSpec
    pools: Sequence[Pool]
    started_at: float = 0
    spent_on_gone: float = 0
    may_assign: bool = True
    unheard: Collection[str] = ()  # providers on which a pod with no link may have stopped long ago
    ending: RunState | None = None
    kept: Sequence[PodView] = ()  # they are in no pool, and their shares count as spent

    @cached_property
    def pods(self) -> list[PodView]:
        return [pod for pool in self.pools for pod in pool.pods]

    @property
    def has_cut_under_way(self) -> bool:
        """A connected pod has yet to confirm that its share is smaller."""
        return any(pod.is_being_cut and pod.ready for pod in self.pods)


@dataclass(frozen=True)
class Rent:
    pool: int
    offer: Offer
    share: float
    margin: float
    avoid: frozenset[str]


@dataclass(frozen=True)
class RefreshOffers:
    """More pods are wanted, and none can be rented on what is known."""

    pool: int


@dataclass(frozen=True)
class Assign:
    pod: str
    cells: Sequence[Work]
    probe: bool = False


@dataclass(frozen=True)
class TakeBack:
    pod: str
    steps: Sequence[str]


@dataclass(frozen=True)
class Grant:
    pod: str
    share: float


@dataclass(frozen=True)
class Cut:
    """Cut the pod's share to what pays for so many more seconds, once the pod has answered to the shorter timers."""

    pod: str
    seconds: float


@dataclass(frozen=True)
class Rerun:
    """Queue the cells of a parked pod that won't start, and cut its share down to what it may still need."""

    pod: str
    share: float


@dataclass(frozen=True)
class Retire:
    """Fetch what the pod has finished, then terminate it."""

    pod: str
    reason: str
    fault: Fault | None = None


@dataclass(frozen=True)
class Abandon:
    """Terminate the pod, giving up what is on it."""

    pod: str
    reason: str
    fault: Fault | None = None


@dataclass(frozen=True)
class Keep:
    """Set a kept pod's end time."""

    pod: str
    seconds: float
    share: float


@dataclass(frozen=True)
class PassCanary:
    pool: int


@dataclass(frozen=True)
class Finish:
    """No pod is left, except a kept one, and none will be rented."""

    state: RunState
    reason: str | None = None


Action = Rent | RefreshOffers | Assign | TakeBack | Grant | Cut | Rerun | Retire | Abandon | Keep | PassCanary | Finish
