"""A live run: its rows in memory, and the moves of its pods."""

from dataclasses import asdict
from pathlib import Path
from statistics import median

import structlog

from fleetd.daemon.account import Account
from fleetd.daemon.market import Market
from fleetd.daemon.meter import meter
from fleetd.daemon.pod import LiveAttempt, LivePod
from fleetd.daemon.queue import Queue, as_work
from fleetd.daemon.world import World
from fleetd.planner.health import STRIKES
from fleetd.planner.model import PastPod, Snapshot
from fleetd.results.folder import ResultsFolder
from fleetd.shared.errors import DiskFull
from fleetd.shared.link import step_name
from fleetd.shared.offers import Offer, pod_name
from fleetd.shared.spec import Credentials, RunSpec
from fleetd.shared.states import LINKED, CellState, Fault, PodState
from fleetd.shared.tasks import Bell
from fleetd.shared.text import mask
from fleetd.store.database import Store
from fleetd.store.moves import move
from fleetd.store.tables import Event, Pod, Run

log = structlog.get_logger()

CREATE_SECONDS = 60  # by then a create call that a dead daemon sent has been served or dropped
_AWAY_SECONDS = 30  # a longer gap between two ticks means that the machine slept
_LONGEST_TICK = 10


class LiveRun:
    def __init__(self, world: World, store: Store, row: Run, credentials: Credentials, account: Account) -> None:
        self.world, self.store, self.row, self.credentials, self.account = (
            world,
            store,
            row,
            credentials,
            account,
        )
        self.id = row.id
        self.spec = RunSpec.model_validate(row.spec)
        self.folder = ResultsFolder(Path(row.results))
        self.market = Market(self.spec, world.now)
        self.bell = Bell()  # plan again
        self.table_bell = Bell()
        self.disk_full: DiskFull | None = None
        self.finishing = False
        self.awake_since = self._ticked_at = world.now()
        self.pods: dict[str, LivePod] = {}
        self.gone: list[Pod] = []
        self._past: list[PastPod] = []
        self._spent_on_gone = 0.0
        self._boots: list[float] = []
        self._load()

    def _load(self) -> None:
        for row in self.store.pods(self.id):
            if row.ready_at:
                self._boots.append(row.ready_at - row.created_at)
            if row.state == PodState.GONE:
                self._count_gone(row)
            else:
                self._load_pod(row)
        held = {attempt.work.key for pod in self.pods.values() for attempt in pod.attempts.values()}
        cells = self.store.cells(self.id)
        self.estimated = cells[0].estimate is not None
        self.queue = Queue(as_work(cell) for cell in cells if cell.state == CellState.QUEUED and cell.key not in held)
        for cell in cells:
            if cell.state == CellState.DONE:
                self.queue.learn(as_work(cell), cell.seconds)

    def _load_pod(self, row: Pod) -> LivePod:
        pod = self.pods[row.name] = LivePod(row, Offer(**row.offer), row.seen_at or row.created_at, unwatched=True)
        pod.settled_at = min(self.world.now(), row.created_at + CREATE_SECONDS) + self.account.provider.settle
        attempts = self.store.open_attempts(row.name)
        cells = self.store.cells_by_key([*row.streak, *(attempt.cell_key for attempt in attempts)])
        pod.failed = [as_work(cells[key]) for key in row.streak]
        for attempt in attempts:
            step, cell = step_name(attempt.id), cells[attempt.cell_key]
            pod.attempts[step] = LiveAttempt(step, attempt, cell, as_work(cell))
        return pod

    def _count_gone(self, row: Pod) -> None:
        self.gone.append(row)
        self._spent_on_gone += row.spent
        if row.round == self.row.round and (row.fault or row.streak):
            self._past.append(PastPod(row.offer["key"], row.location, row.fault))

    @property
    def spend(self) -> float:
        return self._spent_on_gone + sum(pod.row.spent for pod in self.pods.values())

    def commit(self) -> None:
        self.store.commit()
        self.bell.ring()

    def tell(self, kind: str, text: str, pod: LivePod | None = None) -> None:
        """Record something for the user. It is saved with the next commit."""
        text, name = mask(text, self.credentials.hidden), pod.name if pod else None
        self.store.add(Event(run_id=self.id, at=self.world.now(), kind=kind, pod=name, text=text))
        log.info(kind, run=self.id, pod=name, text=text)

    def tick(self) -> float:
        """Bring costs and deadlines up to now, and return now."""
        now = self.world.now()
        passed, self._ticked_at = now - self._ticked_at, now
        if not 0 <= passed <= _AWAY_SECONDS:
            self.awake_since = now
            self.account.asked_at = min(self.account.asked_at, now - 1)
            self.account.bell.ring()
            for pod in self.pods.values():
                pod.unwatched = True
                pod.interrupt()
        fair = 0 if self.disk_full or not self.informed else min(passed, _LONGEST_TICK)
        for pod in self.pods.values():
            meter(pod.row, now)
            if pod.link or self.account.healthy:
                pod.in_state += fair
                pod.silent = pod.silent + fair if pod.state in LINKED and not pod.link else 0
        return now

    @property
    def informed(self) -> bool:
        """Whether the provider was asked since the daemon started or woke. Nothing is judged before that."""
        return self.account.asked_at >= self.awake_since

    def snapshot(self) -> Snapshot:
        creating = self.spec.provider.paid and any(pod.order for pod in self.pods.values())
        return Snapshot(
            spec=self.spec,
            queue=self.queue.cells,
            queued_weight=self.queue.weight,
            pods=[pod.view() for pod in self.pods.values()],
            past=self._past,
            spent_on_gone=self._spent_on_gone,
            offers=self.market.offers,
            may_rent=self.market.open and self.account.healthy and not creating,
            may_assign=self.disk_full is None,
            estimated=self.estimated,
            finished=self.queue.finished,
            pace=self.queue.pace,
            boot=median(self._boots) if self._boots else None,
            strikes=self.row.strikes,
            canary_passed=self.row.canary_passed,
            ending=self.row.ending,
        )

    def add_pod(self, offer: Offer, share: float, margin: float) -> LivePod:
        now = self.world.now()
        while self.store.pod(name := pod_name(self.world.home.id, self.world.serial())):
            pass
        row = Pod(
            name=name,
            run_id=self.id,
            round=self.row.round,
            offer=asdict(offer),
            location=offer.location,
            rate=offer.rate,
            metered_at=now,
            share=share,
            margin=margin,
            created_at=now,
        )
        self.store.add(row)
        self.pods[name] = LivePod(row, offer, now)
        return self.pods[name]

    def move(self, pod: LivePod, state: PodState, text: str | None = None) -> None:
        # One deadline covers a rescue, however often the pod starts and stops in it.
        if not (pod.row.rescued and {pod.state, state} == {PodState.PARKED, PodState.DRAINING}):
            pod.in_state = 0
        move(pod.row, state)
        pod.note = None
        if text:
            self.tell(state.value, text, pod)
        if state in LINKED:
            pod.bell.ring()
        else:
            pod.interrupt()

    def note_ready(self, pod: LivePod) -> None:
        if pod.row.ready_at is None:
            pod.row.ready_at = self.world.now()
            # After a time away, the pod was ready long before we saw it.
            if pod.row.created_at >= self.awake_since:
                self._boots.append(pod.row.ready_at - pod.row.created_at)

    def blame(self, pod: LivePod, reason: str, fault: Fault | None) -> None:
        """Say why a pod goes. A fault, once found, stands."""
        if pod.row.fault is None:
            pod.row.reason, pod.row.fault = mask(reason, self.credentials.hidden), fault
            self.row.strikes += STRIKES[fault] if fault else 0

    def retire(self, pod: LivePod, reason: str, fault: Fault | None = None) -> None:
        """Fetch what the pod has finished, then terminate it."""
        if pod.state in (PodState.TERMINATING, PodState.GONE):
            return
        self.blame(pod, reason, fault)
        if not pod.attempts:
            self.move(pod, PodState.TERMINATING, reason)
        elif pod.state not in (PodState.DRAINING, PodState.PARKED):
            self.move(pod, PodState.DRAINING, reason)

    def abandon(self, pod: LivePod, reason: str, fault: Fault | None = None) -> None:
        """Terminate the pod as it is. Its cells are queued again once it is seen gone."""
        if pod.state not in (PodState.TERMINATING, PodState.GONE):
            self.blame(pod, reason, fault)
            self.move(pod, PodState.TERMINATING, reason)

    def close(self, pod: LivePod, text: str | None) -> None:
        self.move(pod, PodState.GONE, text)
        pod.row.gone_at = self.world.now()
        del self.pods[pod.name]
        self._count_gone(pod.row)

    def reopen(self, row: Pod) -> LivePod:
        """Take back a pod that was thought gone, to terminate it."""
        self.gone = [other for other in self.gone if other is not row]
        self._spent_on_gone -= row.spent
        row.gone_at = None
        pod = self._load_pod(row)
        self.move(pod, PodState.TERMINATING, "it turned up in a later listing")
        return pod
