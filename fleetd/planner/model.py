"""What the planner is told, and what it can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fleetd.shared.offers import Offer
from fleetd.shared.spec import RunSpec
from fleetd.shared.states import STARTING, Fault, PodState, RunState


@dataclass(frozen=True, slots=True)
class Work:
    """A cell that has no result yet."""

    key: int
    weight: float  # the user's estimate, or 1
    params: Mapping[str, str] = field(default_factory=dict)
    failed_on: str | None = None


@dataclass(frozen=True, slots=True)
class Held:
    """An attempt in a pod's slice."""

    step: str
    work: Work
    started_at: float | None = None
    recalled: bool = False


@dataclass(frozen=True)
class PodView:
    name: str
    state: PodState
    offer: Offer
    location: str = ""
    linked: bool = True
    waiting: Sequence[Held] = ()
    running: Held | None = None
    unfetched: int = 0
    passed: int = 0
    failed: Sequence[Work] = ()  # since its last pass
    rate: float = 0
    spent: float = 0
    share: float = 0
    margin: float = 0
    rescued: bool = False
    overdrawn: bool = False  # it was found past its share, after a time away
    # Both count only the time in which a fault could not have been ours.
    silent: float = 0
    in_state: float = 0

    @property
    def active(self) -> bool:
        return self.state in STARTING or self.state == PodState.WORKING

    @property
    def ready(self) -> bool:
        return self.state == PodState.WORKING and self.linked

    @property
    def holds_work(self) -> bool:
        return bool(self.waiting or self.running or self.unfetched)


@dataclass(frozen=True)
class PastPod:
    """A pod that had a fault, or a failed cell at its end."""

    offer: str
    location: str
    fault: Fault | None


@dataclass(frozen=True)
class Snapshot:
    spec: RunSpec
    queue: Sequence[Work]  # longest first
    queued_weight: float
    pods: Sequence[PodView] = ()  # all that are not gone
    past: Sequence[PastPod] = ()
    spent_on_gone: float = 0
    offers: Sequence[Offer] = ()
    may_rent: bool = False  # the offers and the listing are fresh, and no pause is in force
    may_assign: bool = True
    estimated: bool = False  # whether the weights are the user's seconds
    finished: int = 0
    pace: float | None = None  # measured seconds for a unit of weight
    boot: float | None = None  # measured seconds from renting a pod to its first cell
    strikes: int = 0
    canary_passed: bool = False
    ending: RunState | None = None

    @property
    def in_canary(self) -> bool:
        return self.spec.canary is not None and not self.canary_passed

    def seconds(self, work: Work) -> float:
        """Nothing is refused on the user's estimate alone, so this is 0 until a cell has finished."""
        return work.weight * (self.pace or 0)

    def seconds_left(self, held: Held | None, now: float) -> float:
        if held is None:
            return 0
        return max(0, self.seconds(held.work) - (0 if held.started_at is None else now - held.started_at))


@dataclass(frozen=True)
class Rent:
    offer: Offer
    share: float
    margin: float
    avoid: frozenset[str]


@dataclass(frozen=True)
class Shop:
    """More pods are wanted, and none can be rented on what is known."""


@dataclass(frozen=True)
class Assign:
    pod: str
    cells: Sequence[Work]


@dataclass(frozen=True)
class TakeBack:
    pod: str
    steps: Sequence[str]


@dataclass(frozen=True)
class Grant:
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
class PassCanary:
    pass


@dataclass(frozen=True)
class Finish:
    """No pod is left, and none will be rented."""

    state: RunState
    reason: str | None = None


Action = Rent | Shop | Assign | TakeBack | Grant | Retire | Abandon | PassCanary | Finish
