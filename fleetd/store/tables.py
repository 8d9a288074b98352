"""The tables. Times are seconds since the epoch, money is dollars. A change here needs a migration."""

from typing import Any

from sqlalchemy import JSON, Index, text
from sqlmodel import Field, SQLModel, String

from fleetd.billing.ledger import Basis
from fleetd.shared.states import AttemptState, CellState, Fault, NoticeKind, PodState, RunState
from fleetd.shared.text import describe


class _Table(SQLModel):
    def __setattr__(self, name: str, value: Any) -> None:
        """Only SQLAlchemy needs to see a field change. SQLModel also passes it through pydantic, which is slow."""
        if name in self.__pydantic_fields__:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


class Run(_Table, table=True):
    id: str = Field(primary_key=True)
    number: int = Field(unique=True)  # the order of submission, whatever the clock did
    name: str
    results: str
    digest: str
    spec: dict[str, Any] = Field(sa_type=JSON)
    state: RunState = Field(default=RunState.RUNNING, sa_type=String)
    ending: RunState | None = Field(default=None, sa_type=String)  # the state once the last pod is gone
    reason: str | None = None
    created_at: float  # of its latest round
    ended_at: float | None = None
    round: int = 0  # one more at each `retry`, which forgives earlier faults
    rounds: list[Any] = Field(default_factory=list, sa_type=JSON)  # the start and end of each earlier one
    progress: float | None = None  # by estimated work, when it ended
    pools: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)  # each pool's `PoolRecord`, by the pool's key
    history: list[Any] = Field(default_factory=list, sa_type=JSON)  # `Past` cells, until the run is done
    revision: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # its `Revision`, once it was updated


class Cell(_Table, table=True):
    """A cell, or one shard of a cell. Only shards of a sharded cell are queued, and only its own row is shown."""

    __table_args__ = (
        Index("ix_cell_run_state", "run_id", "state"),
        Index("ix_cell_sharded", "sharded_cell", "run_id", sqlite_where=text("sharded_cell IS NOT NULL")),
    )

    key: int = Field(default=None, primary_key=True)
    run_id: str = Field(foreign_key="run.id")
    id: str
    params: dict[str, str] = Field(sa_type=JSON)
    estimate: float | None = None
    variant: int = 0
    state: CellState = Field(default=CellState.QUEUED, sa_type=String)
    attempts: int = 0
    failures: int = 0  # its own, which use up `retries`
    losses: int = 0  # its pods' failures
    failed_on: str | None = None
    runs_alone: bool = Field(default=False, sa_column_kwargs={"server_default": "0"})  # whatever `parallel` says
    error: str | None = None
    folder: str | None = None  # of the last attempt that was fetched, relative to the results folder
    seconds: float | None = None
    overlap: float = Field(default=1, sa_column_kwargs={"server_default": "1"})  # its result's
    cost: float = 0
    gpu: str = ""  # of its result, or else of its last failure
    pod: str = ""
    metrics: dict[str, Any] = Field(default_factory=dict, sa_type=JSON)
    notes: list[str] = Field(default_factory=list, sa_type=JSON)  # its result's
    scored_by: str = ""  # the id of the scorer whose numbers are among `metrics`
    score_state: CellState | None = Field(default=None, sa_type=String)  # shown for a done cell that lacks its scores
    sharded_cell: str | None = None  # the id of a sharded cell, in its own row and in those of its shards
    shard: int | None = None

    @property
    def has_shards(self) -> bool:
        return self.sharded_cell == self.id

    @property
    def label(self) -> str:
        """For messages."""
        return describe(self.params) + ("" if self.shard is None else f" (shard {self.shard})")


class Pod(_Table, table=True):
    """A pod belongs to the home. `Lease` has its part in a run, and `BillingInterval` its cost."""

    name: str = Field(primary_key=True)
    provider_id: str | None = None
    offer: dict[str, Any] = Field(sa_type=JSON)
    needs: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # what it was rented with
    idle_limit: float | None = None  # the `limits.lease` that it was rented with, which its watchdog keeps
    location: str
    driver: str = ""
    cuda: str | None = None  # the newest that its driver supports
    state: PodState = Field(default=PodState.REQUESTED, sa_type=String)
    fault: Fault | None = Field(default=None, sa_type=String)
    reason: str | None = None  # why it was ended
    nonce: str | None = None  # from its first answer on SSH; a new one shows that its disk was wiped
    was_parked: bool = False  # and was asked to start again, to be fetched
    rate: float  # dollars an hour while it works, disk included
    stops_at: float | None = None  # the latest moment at which it was told to stop its own bill
    created_at: float
    seen_at: float | None = None  # when it was last known to exist
    linked_at: float | None = None  # the end of its boot
    gone_at: float | None = None


class Lease(_Table, table=True):
    """A pod's work for one run."""

    id: int = Field(default=None, primary_key=True)
    pod: str = Field(foreign_key="pod.name", index=True)
    run_id: str = Field(foreign_key="run.id", index=True)
    pool: str  # the pool's key
    round: int
    slots: int = 1  # not used: each attempt has its own `parallel`
    share: float = 0  # the most that it may cost
    margin: float = 0  # seconds; see billing/reserve.py
    ready_at: float | None = None
    prepared: list[int] = Field(default_factory=list, sa_type=JSON)  # the keys of groups, the latest last
    passed: int = 0
    streak: list[int] = Field(default_factory=list, sa_type=JSON)  # the keys of cells that failed since the last pass
    setup_seconds: float = 0
    upload_seconds: float = 0  # for the run's files
    lost_seconds: float = 0  # its start and its unsaved work, if it was outbid
    failed_at: float | None = None  # the latest failure of a cell or of `setup`
    kept_until: float | None = None  # while the pod is kept, and afterwards
    adopted_at: float | None = None  # if this run got the pod from an earlier lease
    adopted_from: str | None = None  # that lease's run
    handover: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # a `Handover` that is under way
    ended_at: float | None = None  # if a later run adopted the pod


class BillingInterval(_Table, table=True):
    """One `Interval` of billing/ledger.py, with the run that pays for it."""

    __tablename__ = "billing_interval"

    id: int = Field(default=None, primary_key=True)
    pod: str = Field(foreign_key="pod.name", index=True)
    run_id: str = Field(foreign_key="run.id", index=True)
    rate: float
    start: float
    latest_start: float | None
    earliest_end: float
    latest_end: float | None
    running: bool
    basis: Basis = Field(sa_type=String)
    unattended_from: float | None
    noticed_at: float | None


class Attempt(_Table, table=True):
    __table_args__ = (Index("ix_attempt_pod_state", "pod", "state"),)

    id: int = Field(default=None, primary_key=True)
    cell_key: int = Field(foreign_key="cell.key")
    pod: str = Field(foreign_key="pod.name")
    number: int
    state: AttemptState = Field(default=AttemptState.WAITING, sa_type=String)
    started_at: float | None = None
    seconds: float | None = None
    prepared_in: float = 0  # the seconds that `prepare` and the service took, before `started_at`
    fetched: int = 0  # bytes
    parallel: int = 1  # the most cells that may run at once while it does
    pod_seconds: float | None = None  # its part of the pod's time, if `parallel` is over 1; otherwise see `seconds`


class Event(_Table, table=True):
    id: int = Field(default=None, primary_key=True)
    run_id: str = Field(foreign_key="run.id", index=True)
    at: float
    kind: str  # a pod's new state, `failure` or `warning`
    pod: str | None = None
    text: str


class Sample(_Table, table=True):
    """A run's spend and forecast at one moment. `eta` is the seconds left."""

    id: int = Field(default=None, primary_key=True)
    run_id: str = Field(foreign_key="run.id", index=True)
    at: float
    spend: float
    eta: float | None = None
    eta_low: float | None = None
    eta_high: float | None = None
    projected: float | None = None


class Notice(_Table, table=True):
    """Committed with what it tells of, so that a crash can't lose it."""

    id: int = Field(default=None, primary_key=True)
    run_id: str = Field(foreign_key="run.id")
    at: float
    kind: NoticeKind = Field(sa_type=String)
    pod: str | None = None
    text: str
    sent: bool = Field(default=False, index=True)
