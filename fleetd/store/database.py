"""The daemon's one way into its database, and the queries about runs and their messages."""

from collections.abc import Iterable, Sequence

from sqlalchemy import delete
from sqlmodel import col, func, select

from fleetd.shared.states import PodState, RunState
from fleetd.store.cells import CellQueries
from fleetd.store.changes import ChangeQueries
from fleetd.store.pages import PageQueries
from fleetd.store.pods import PodQueries
from fleetd.store.tables import Cell, Event, Lease, Notice, Pod, Run, Sample


class Store(CellQueries, ChangeQueries, PageQueries, PodQueries):
    def run(self, run_id: str) -> Run | None:
        return self._session.get(Run, run_id)

    def runs(self, limit: int | None = None) -> Sequence[Run]:
        """The latest first."""
        query = select(Run).where(Run.state != RunState.ARRIVING)
        return self._session.exec(query.order_by(col(Run.number).desc()).limit(limit)).all()

    def later_runs(self, row: Run) -> list[str]:
        """The ids of the runs that have used this run's results folder since, the latest first."""
        query = select(Run.id).where(
            Run.results == row.results, Run.number > row.number, Run.state != RunState.ARRIVING
        )
        return list(self._session.exec(query.order_by(col(Run.number).desc())))

    def drop_arrivals(self) -> list[str]:
        """Delete the runs that were not taken in whole, and return their ids."""
        rows = self._session.exec(select(Run).where(Run.state == RunState.ARRIVING)).all()
        for row in rows:
            self._session.exec(delete(Cell).where(col(Cell.run_id) == row.id))
            self._session.delete(row)
        return [row.id for row in rows]

    def live_runs(self) -> Sequence[Run]:
        return self._session.exec(select(Run).where(Run.state == RunState.RUNNING).order_by(col(Run.number))).all()

    def keeping_runs(self) -> Sequence[Run]:
        """The runs that have ended, and still have a pod."""
        with_pod = select(Lease.run_id).join(Pod).where(Pod.state != PodState.GONE, col(Lease.ended_at).is_(None))
        query = select(Run).where(Run.state != RunState.RUNNING, col(Run.id).in_(with_pod))
        return self._session.exec(query.order_by(col(Run.number))).all()

    def ended_runs(self, limit: int, besides: Iterable[str]) -> Sequence[Run]:
        """Those that ended last."""
        query = select(Run).where(col(Run.ended_at).is_not(None), col(Run.id).not_in(list(besides)))
        return self._session.exec(query.order_by(col(Run.ended_at).desc()).limit(limit)).all()

    def next_run_number(self) -> int:
        return (self._session.exec(select(func.max(Run.number))).one() or 0) + 1

    def samples(self, run_id: str) -> Sequence[Sample]:
        return self._session.exec(select(Sample).where(Sample.run_id == run_id).order_by(col(Sample.id))).all()

    def unsent_notices(self) -> Sequence[Notice]:
        return self._session.exec(select(Notice).where(col(Notice.sent).is_(False)).order_by(col(Notice.id))).all()

    def has_notice(self, pod: str) -> bool:
        return self._session.exec(select(Notice.id).where(Notice.pod == pod)).first() is not None

    def events(self, run_id: str, after: int) -> Sequence[Event]:
        query = select(Event).where(Event.run_id == run_id, Event.id > after)
        return self._session.exec(query.order_by(col(Event.id))).all()

    def events_starting(self, run_id: str, start: str) -> Sequence[Event]:
        query = select(Event).where(Event.run_id == run_id, func.instr(Event.text, start) == 1)
        return self._session.exec(query.order_by(col(Event.id))).all()

    def last_event(self) -> int:
        return self._session.exec(select(func.max(Event.id))).one() or 0

    def latest_events(self, run_id: str, kinds: Sequence[str], limit: int | None) -> Sequence[Event]:
        query = select(Event).where(Event.run_id == run_id, col(Event.kind).in_(kinds))
        return self._session.exec(query.order_by(col(Event.id).desc()).limit(limit)).all()[::-1]
