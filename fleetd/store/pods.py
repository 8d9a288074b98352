"""The queries about pods, with their leases, ledgers and attempts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Row, delete, insert
from sqlmodel import col, select

from fleetd.billing.ledger import Interval, Ledger
from fleetd.shared.states import UNFINISHED_ATTEMPT, PodState
from fleetd.store.connection import Connection
from fleetd.store.tables import Attempt, BillingInterval, Cell, Lease, Pod


@dataclass(eq=False)
class LeasedPod:
    """A pod with its lease to one run, and what it has cost that run."""

    row: Pod
    lease: Lease
    ledger: Ledger

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def began_at(self) -> float:
        """When its run rented or adopted it."""
        return self.lease.adopted_at or self.row.created_at

    @property
    def linked_at(self) -> float | None:
        """The end of its boot, which an adopted pod is spared."""
        return self.lease.adopted_at or self.row.linked_at


def former_row(row: Pod, adopted_at: float) -> Pod:
    """The pod as a run sees it after another run has adopted it. This copy is never stored."""
    gone: dict[str, Any] = {"state": PodState.GONE, "gone_at": adopted_at, "fault": None, "reason": None}
    return Pod(**{name: getattr(row, name) for name in Pod.model_fields} | gone)


def _of_lease(pod: LeasedPod) -> ColumnElement[bool]:
    """The pod's attempts for the run of its lease."""
    on_pod = col(Attempt.pod) == pod.name
    if not (pod.lease.adopted_at or pod.lease.ended_at):
        return on_pod
    return on_pod & select(Cell.key).where(Cell.key == Attempt.cell_key, Cell.run_id == pod.lease.run_id).exists()


class PodQueries(Connection):
    def pod(self, name: str) -> Pod | None:
        return self._session.get(Pod, name)

    def pods(self, run_id: str) -> list[LeasedPod]:
        """The oldest first."""
        return self._leased_pods(col(Lease.run_id) == run_id)

    def leased_pod(self, name: str) -> LeasedPod | None:
        """With its latest lease."""
        return max(self._leased_pods(col(Lease.pod) == name), key=lambda pod: pod.lease.id, default=None)

    def earlier_leases(self, pod: LeasedPod) -> list[LeasedPod]:
        """Those of the runs that had an adopted pod before, the oldest first."""
        if pod.lease.adopted_at is None:
            return []
        return self._leased_pods((col(Lease.pod) == pod.name) & (col(Lease.id) < pod.lease.id))

    def never_listed_pods(self, since: float) -> list[LeasedPod]:
        """Those created since then whose create call had no clear answer, and that no listing has had."""
        pods = self._leased_pods(col(Pod.provider_id).is_(None) & (col(Pod.created_at) > since))
        return [pod for pod in pods if pod.ledger.intervals]

    def _leased_pods(self, condition: ColumnElement[bool]) -> list[LeasedPod]:
        leased = select(Pod, Lease).join(Lease).where(condition)
        pairs = self._session.exec(leased.order_by(col(Pod.created_at), col(Lease.id))).all()
        same_lease = (col(BillingInterval.pod) == Lease.pod) & (col(BillingInterval.run_id) == Lease.run_id)
        columns = (getattr(BillingInterval, name) for name in Interval._fields)
        billed = leased.join(BillingInterval, same_lease).with_only_columns(col(Lease.id), *columns)
        intervals = defaultdict(list)
        for lease_id, *values in self._session.connection().execute(billed.order_by(col(BillingInterval.id))):
            intervals[lease_id].append(Interval(*values))
        return [
            LeasedPod(
                former_row(row, lease.ended_at) if lease.ended_at else row, lease, Ledger(tuple(intervals[lease.id]))
            )
            for row, lease in pairs
        ]

    def save_ledger(self, pod: LeasedPod) -> None:
        connection, owner = self._session.connection(), {"pod": pod.name, "run_id": pod.lease.run_id}
        connection.execute(delete(BillingInterval).filter_by(**owner))
        if pod.ledger.intervals:
            connection.execute(insert(BillingInterval), [each._asdict() | owner for each in pod.ledger.intervals])

    def find_pods(self, word: str) -> Sequence[Pod]:
        match = (col(Pod.provider_id) == word) | col(Pod.name).endswith(word, autoescape=True)
        return self._session.exec(select(Pod).where(match)).all()

    def unfinished_attempts(self, pod: LeasedPod) -> Sequence[Attempt]:
        query = select(Attempt).where(_of_lease(pod), col(Attempt.state).in_(UNFINISHED_ATTEMPT))
        return self._session.exec(query.order_by(col(Attempt.id))).all()

    def attempts_of(self, cell_key: int) -> Sequence[Attempt]:
        return self._session.exec(select(Attempt).where(Attempt.cell_key == cell_key).order_by(col(Attempt.id))).all()

    def begun_attempts(self, pod: LeasedPod) -> Sequence[Row[Any]]:
        """Plain rows, in the order that they ran."""
        self._session.flush()
        query = Attempt.metadata.tables["attempt"].select().order_by(col(Attempt.started_at))
        begun = query.where(_of_lease(pod), col(Attempt.started_at).is_not(None))
        return self._session.connection().execute(begun).all()
