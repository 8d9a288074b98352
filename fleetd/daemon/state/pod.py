"""A pod of a live run, and its attempts: their rows, and what is known only in memory."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio

from fleetd.billing.reserve import fetch_seconds, left_for_fetching
from fleetd.billing.sharing import Span, seconds_covered
from fleetd.billing.unseen import likely_overcharge
from fleetd.daemon.state.account import Account
from fleetd.daemon.state.market import Market
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.tally import pod_seconds
from fleetd.planner.estimates.progress import Throughput
from fleetd.planner.inputs import MOST_FRUITLESS_UPLOADS
from fleetd.planner.model import PodView
from fleetd.planner.work import Held
from fleetd.shared.handover import Handover
from fleetd.shared.inputs import Input
from fleetd.shared.link import Link, Marker
from fleetd.shared.offers import Address, Listed, Offer, Order, Status
from fleetd.shared.states import LEAVING, WITHDRAWN_CELL, AttemptState, PodState
from fleetd.shared.tasks import Backoff, Wakeup
from fleetd.store.pods import LeasedPod
from fleetd.store.tables import Attempt, Cell

if TYPE_CHECKING:
    from fleetd.daemon.state.run import LiveRun


@dataclass
class Oversized:
    """A result that waits on its pod, because it does not fit on this disk."""

    size: int  # bytes
    wait_until: float


@dataclass(eq=False)
class LiveAttempt:
    pod: "LivePod" = field(repr=False)
    step: str  # its name on the pod
    row: Attempt
    cell: Cell
    place: int  # the cell's position in the grid
    probe: bool = False  # it was chosen for being unlike the cells that failed on its pod
    recalled: bool = False  # the pod is to give it back, unless it has begun
    preparing: bool | None = None  # None until its marker is seen
    throughput: Throughput = field(default_factory=Throughput)
    marker: Marker | None = None  # once it has ended
    had_neighbours: bool = False  # other cells ran beside it; known once it has ended
    bad_fetches: int = 0
    oversized: Oversized | None = None
    saved_at: float = 0  # the time of its latest checkpoint that is safe
    pushes: bool = False  # it has a checkpoint that goes to the bucket
    cached_view: Held | None = None  # see snapshot.py

    @property
    def is_withdrawn(self) -> bool:
        """Its cell was cancelled, or has left the grid."""
        return self.cell.state in WITHDRAWN_CELL

    @property
    def inputs(self) -> list[Input]:
        spec = self.pod.run.variants[self.cell.variant]
        return spec.inputs_of(self.cell.params) if spec.sent_inputs else []


@dataclass
class PodInputs:
    """Inputs are named by their digests."""

    digests: frozenset[str] = frozenset()  # those that the pod has, in part or whole
    undeletable: frozenset[str] = frozenset()  # the pod has refused to delete them, so they go only for lack of room
    furthest: tuple[str, int] = ("", 0)  # the input that is being sent, and the most bytes of it that have arrived
    fruitless: int = 0  # its uploads in a row that got no further

    @property
    def is_stuck(self) -> bool:
        return self.fruitless >= MOST_FRUITLESS_UPLOADS


@dataclass
class Booting:
    pull_progress: str = ""  # the latest line of its image pull
    log_read_at: float = 0  # when its boot log was last read
    log_read_after: float = 0  # the pod's `in_state` at that moment


@dataclass
class Parked:
    is_held_up: bool = False  # a start was refused, or must wait for budget or for room on this disk
    start_accepted: bool = False
    starting_until: float = 0  # ignore a "stopped" status until then, because listings lag after a start
    first_refusal: float | None = None
    refused_for: float = 0  # the seconds from its first refused start to its latest
    replaced: bool = False  # it won't start, so its cells were queued for other pods
    last_chance_from: float | None = None  # `refused_for` when all of its cells had failed on other pods


@dataclass
class Kept:
    told_until: float | None = None  # the end time that the pod has confirmed


@dataclass(frozen=True)
class Terms:
    """On which a run adopts a kept pod."""

    pool: str  # the pool's key
    share: float
    margin: float
    handover: Handover


@dataclass
class Terminating:
    asked_at: float | None = None  # the first terminate call, whatever its answer
    confirmed_at: float | None = None
    is_failing: bool = False  # the latest call failed
    failures: int = 0
    awaits_bucket: bool = False  # it is gone, and the bucket with its results does not answer
    forced: bool = False  # by `reap --force`


Details = Booting | Parked | Kept | Terminating


def details_for(state: PodState) -> Details | None:
    kinds: dict[PodState, type[Details]] = {
        PodState.BOOTING: Booting,
        PodState.PARKED: Parked,
        PodState.KEPT: Kept,
        PodState.TERMINATING: Terminating,
    }
    return kinds[state]() if state in kinds else None


@dataclass(eq=False)
class AddressLookup:
    """For a provider whose listings have no addresses."""

    address: Address | None = None  # the last that it gave
    due_at: float = -math.inf  # until it was first asked
    pauses: Backoff = field(default_factory=lambda: Backoff(1, 10))


@dataclass
class StopTime:
    """When the pod's provider will stop it, unless the daemon moves the time."""

    at: float | None = None
    is_fixed: bool = False  # the provider refuses to move it
    retry_at: float = 0


@dataclass(eq=False)
class LivePod(LeasedPod):
    run: "LiveRun" = field(repr=False)
    offer: Offer
    pool: LivePool
    details: Details | None = None  # what exists only in its present state
    controlled: bool = False  # it is to have a controller; a command that only lists gives it none
    was_reaped: bool = False  # so it is not kept
    note: str | None = None  # what holds it up, for display only
    in_state: float = 0  # seconds in its state, without the time in which a fault could have been ours

    cut_to: float | None = None  # the seconds that its share is being cut to; None once the cut is confirmed

    # What its provider says.
    order: Order | None = None  # until the create call has returned
    listed: Listed | None = None
    listed_by: float = 0  # before this, a listing that lacks a new pod proves nothing
    absences: int = 0  # listings in a row that lacked it
    missed_at: float = 0  # when the last of those began
    vanished: bool = False  # seen gone; its controller closes the row
    ends_at: float = math.inf  # when its provider will end it
    stop_time: StopTime = field(default_factory=StopTime)
    address_lookup: AddressLookup = field(default_factory=AddressLookup)

    # What the pod itself says.
    link: Link | None = None
    heard_at: float = 0  # the last proof that it was billing
    link_lost_at: float = 0
    unwatched: bool = False  # nothing was heard of it since the daemon started or woke
    silent: float = 0  # seconds without a link, counted as `in_state` is
    errors: int = 0  # failures of our own commands on it, since its last result
    gpu_use: float | None = None  # from 0 to 1, while a cell runs
    gpu_idle_since: float | None = None
    downloaded: frozenset[int] = frozenset()  # group keys
    downloading: dict[int, float] = field(default_factory=dict)  # by group key, when its `download` began

    # Its cells.
    attempts: dict[str, LiveAttempt] = field(default_factory=dict)  # by step, in the order that they run
    # The same attempts in two parts, so that finding the few that have begun does not read a thousand rows.
    _waiting: dict[str, LiveAttempt] = field(default_factory=dict)
    _begun: dict[str, LiveAttempt] = field(default_factory=dict)
    inputs: PodInputs = field(default_factory=PodInputs)
    shared_until: float = 0  # its time up to here has been shared out among the cells that ran at once
    failed_probes: int = 0
    command_errors: dict[int, str] = field(default_factory=dict)  # by cell key, for the failures that name the command
    last_passed_attempt: int | None = None  # its id
    failed_prepares: Counter[int] = field(default_factory=Counter)  # in a row, by group key

    wakeup: Wakeup = field(default_factory=Wakeup)  # for its controller
    fetch_wakeup: Wakeup = field(default_factory=Wakeup)
    cached_view: tuple[object, PodView, list[LiveAttempt]] | None = None  # see snapshot.py
    _scope: anyio.CancelScope | None = None

    @property
    def state(self) -> PodState:
        return self.row.state

    @property
    def booting(self) -> Booting | None:
        return self.details if isinstance(self.details, Booting) else None

    @property
    def parked(self) -> Parked | None:
        return self.details if isinstance(self.details, Parked) else None

    @property
    def kept(self) -> Kept | None:
        return self.details if isinstance(self.details, Kept) else None

    @property
    def has_end_time(self) -> bool:
        """It is kept, and has confirmed until when."""
        return bool(self.kept and self.kept.told_until and self.kept.told_until == self.lease.kept_until)

    @property
    def terminating(self) -> Terminating | None:
        return self.details if isinstance(self.details, Terminating) else None

    @property
    def is_replaced(self) -> bool:
        return bool(self.parked and self.parked.replaced)

    @property
    def account(self) -> Account:
        return self.run.accounts[self.offer.provider]

    @property
    def market(self) -> Market:
        return self.pool.markets[self.offer.provider]

    @property
    def is_typical(self) -> bool:
        """In a run that can rent pods, a free host's boot or failure says nothing of those pods, or of the grid."""
        return self.offer.paid == self.run.spec.paid

    @property
    def is_in_live_check(self) -> bool:
        """Whether the checks of `doctor --live` have taken the pod over."""
        return self.run.spec.drill and self.lease.passed > 0 and self.state not in LEAVING

    def is_listed(self, status: Status) -> bool:
        return self.listed is not None and self.listed.status == status

    @property
    def address(self) -> Address | None:
        return (self.listed.address or self.address_lookup.address) if self.listed else None

    @property
    def awaits_address(self) -> bool:
        """Its address has not been asked for yet, so its silence says nothing about it."""
        return bool(self.listed and self.listed.ask_for_address) and self.address_lookup.due_at == -math.inf

    @property
    def awaits_boot_log(self) -> bool:
        """Its boot timeout has passed, and its log may yet show that it is pulling its image."""
        if not (self.booting and self.listed and self.listed.ask_for_log):
            return False
        return self.booting.log_read_after <= self.boot_timeout < self.in_state

    @property
    def boot_seconds(self) -> float:
        return (self.row.linked_at or self.row.created_at) - self.row.created_at

    @property
    def idle_limit(self) -> float:
        """How long it idles before it stops itself. An adopted pod's watchdog may have a longer lease than its run."""
        return max(self.pool.spec.lease, self.row.idle_limit or 0)

    def cold_start_seconds(self, ready_at: float) -> float:
        """What a new pod like this one takes from its create call to its first cell."""
        if self.lease.adopted_at is None:
            return ready_at - self.row.created_at
        leases = [self.lease, *(each.lease for each in self.run.store.earlier_leases(self))]
        return self.boot_seconds + max(lease.setup_seconds + lease.upload_seconds for lease in leases)

    @property
    def boot_timeout(self) -> float:
        return self.pool.spec.boot_timeout_on(self.offer.provider)

    @property
    def restart_rate(self) -> float:
        """What it costs an hour if it is started from parking."""
        return max(self.row.rate, self.offer.rate)

    @property
    def restarts_unwatched(self) -> bool:
        """Whether the pod is being started from parking, and no listing has shown it since we last heard of it.

        That time must not use up the reserve while its cost is a guess, which only the pod's own answer can correct.
        """
        if not (self.row.was_parked and self.ledger.is_running and self.ledger.guess):
            return False
        awaits_listing = self.parked is not None and self.account.asked_at < self.heard_at
        return self.unwatched or awaits_listing or self.account.last_failure_at >= self.heard_at

    def left_for_work(self, now: float) -> float:
        """In dollars."""
        return self.lease.share - self.ledger.spend(now)

    def left_for_fetching(self, now: float) -> float:
        """In dollars."""
        overcharge = 0.0
        if (guess := self.ledger.guess) and self.run.queue.fit.scaled:
            overcharge = likely_overcharge(guess, self.held_seconds, self.idle_limit)
        reserve = self.restart_rate * fetch_seconds(self.lease.margin, self.boot_seconds) / 3600
        ledger = self.ledger.mark_unattended(self.heard_at, now) if self.restarts_unwatched else self.ledger
        return left_for_fetching(ledger, now, share=self.lease.share, reserve=reserve, overcharge=overcharge)

    @property
    def held_seconds(self) -> float:
        """How long all of its cells are expected to take a pod, from the first start to the last end."""
        cells = [self.run.queue.work(each.place) for each in self.attempts.values()]
        # The longest cell may be the last to start, and then runs on beside empty slots.
        tail = max((work.weight - work.pod_seconds for work in cells), default=0)
        return sum(work.pod_seconds for work in cells) + tail

    def attempts_in(self, state: AttemptState) -> list[LiveAttempt]:
        if state == AttemptState.WAITING:
            return list(self._waiting.values())
        found = (attempt for attempt in self._begun.values() if attempt.row.state == state)
        return sorted(found, key=lambda attempt: attempt.row.id or 0)

    def add_attempt(self, attempt: LiveAttempt) -> None:
        part = self._waiting if attempt.row.state == AttemptState.WAITING else self._begun
        self.attempts[attempt.step] = part[attempt.step] = attempt

    def note_begun(self, attempt: LiveAttempt) -> None:
        self._begun[attempt.step] = self._waiting.pop(attempt.step)

    def remove_attempt(self, attempt: LiveAttempt) -> None:
        del self.attempts[attempt.step]
        del (self._waiting if attempt.step in self._waiting else self._begun)[attempt.step]

    def cost_with(self, attempt: LiveAttempt) -> float:
        """What the attempt's cell has cost, this attempt included."""
        return round(attempt.cell.cost + pod_seconds(attempt.row) * self.row.rate / 3600, 6)

    def open_seconds(self, now: float) -> tuple[float, float]:
        """The pod's time that its open attempts have spent so far on work, and on preparing."""
        worked = prepared = 0.0
        working: list[Span] = []
        preparing: list[Span] = []
        until = now if self.link else self.heard_at
        for attempt in self._begun.values():
            row = attempt.row
            if row.started_at is None:
                continue
            if attempt.preparing:
                preparing.append((row.started_at, until if row.seconds is None else row.started_at + row.seconds))
                continue
            worked += pod_seconds(row)
            prepared += row.prepared_in
            if row.seconds is None:
                working.append((max(row.started_at, self.shared_until), until))
        return worked + seconds_covered(working), prepared + seconds_covered(preparing)

    def unsaved_seconds(self, now: float) -> float:
        """What must be paid for again if it goes now: its start, and its work since the last checkpoint."""
        seconds = (self.lease.ready_at or now) - self.began_at
        unsaved: list[Span] = []
        for attempt in self.attempts.values():
            if (began := attempt.row.started_at) is not None:
                ended = self.heard_at if attempt.row.seconds is None else began + attempt.row.seconds
                seconds += attempt.row.prepared_in
                unsaved.append((max(began, attempt.saved_at), ended))
        return seconds + seconds_covered(unsaved)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block of its controller that ends early when the pod's link must be dropped."""
        with anyio.CancelScope() as self._scope:
            yield

    def interrupt(self) -> None:
        """For transitions: drop the link, and have the controller look at the pod again."""
        if self._scope:
            self._scope.cancel()
        self.link = None
        self.wakeup.set()

    def mark_changed(self) -> None:
        """`apply` does this for an event's own pod. A transition does it for any other pod that it changes."""
        self.cached_view = None
        self.wakeup.set()
        self.fetch_wakeup.set()
