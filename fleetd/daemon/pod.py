"""A pod that is not gone, and its open attempts: their rows, and what is known only in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from fleetd.planner.model import Held, PodView, Work
from fleetd.shared.link import Link, Marker
from fleetd.shared.offers import Listed, Offer, Order
from fleetd.shared.states import AttemptState, PodState
from fleetd.shared.tasks import Bell
from fleetd.store.tables import Attempt, Cell, Pod


@dataclass(eq=False)
class LiveAttempt:
    step: str
    row: Attempt
    cell: Cell
    work: Work
    recalled: bool = False
    marker: Marker | None = None  # once it has ended
    bad_fetches: int = 0


@dataclass
class Doubt:
    """A stretch in which the pod stopped billing, at a moment that nobody saw."""

    since: float
    rate: float
    charged: float  # dollars, for now


@dataclass(eq=False)
class LivePod:
    row: Pod
    offer: Offer
    heard_at: float  # the last proof that it was billing
    attempts: dict[str, LiveAttempt] = field(default_factory=dict)  # in the order that they run
    failed: list[Work] = field(default_factory=list)  # the row's streak
    order: Order | None = None  # until the create call has returned
    listed: Listed | None = None
    link: Link | None = None
    note: str | None = None  # what holds it up
    unwatched: bool = False  # nothing was heard of it since the daemon started or woke
    doubt: Doubt | None = None
    settled_at: float = 0  # before this, a listing without it proves nothing
    absences: int = 0
    missed_at: float = 0  # when the last listing that lacked it began
    released_at: float | None = None  # when the provider confirmed a terminate
    overdrawn: bool = False
    forced: bool = False
    vanished: bool = False  # seen gone; its supervisor closes the row
    supervised: bool = False
    troubles: int = 0
    silent: float = 0
    in_state: float = 0
    bell: Bell = field(default_factory=Bell)  # there is something to do or to send
    _scope: anyio.CancelScope | None = None

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def state(self) -> PodState:
        return self.row.state

    def in_state_of(self, state: AttemptState) -> list[LiveAttempt]:
        return [attempt for attempt in self.attempts.values() if attempt.row.state == state]

    def hear(self, now: float) -> None:
        self.overdrawn |= self.unwatched and self.row.spent > self.row.share
        self.heard_at, self.unwatched = max(self.heard_at, now), False

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        with anyio.CancelScope() as self._scope:
            yield

    def interrupt(self) -> None:
        """Drop the link, and have the supervisor look again."""
        if self._scope:
            self._scope.cancel()
        self.link = None
        self.bell.ring()

    def view(self) -> PodView:
        row, waiting, running, unfetched = self.row, [], None, 0
        for attempt in self.attempts.values():
            state = attempt.row.state
            if state == AttemptState.WAITING:
                waiting.append(Held(attempt.step, attempt.work, recalled=attempt.recalled))
            elif state == AttemptState.RUNNING:
                running = Held(attempt.step, attempt.work, attempt.row.started_at)
            else:
                unfetched += 1
        return PodView(
            name=row.name,
            state=row.state,
            offer=self.offer,
            location=row.location,
            linked=self.link is not None,
            waiting=waiting,
            running=running,
            unfetched=unfetched,
            passed=row.passed,
            failed=self.failed,
            rate=row.rate,
            spent=row.spent,
            share=row.share,
            margin=row.margin,
            rescued=row.rescued,
            overdrawn=self.overdrawn,
            silent=self.silent,
            in_state=self.in_state,
        )
