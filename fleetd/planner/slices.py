"""Handing out cells: longest first, in slices that shrink toward the end."""

from collections.abc import Iterable, Iterator, Sequence

from fleetd.planner import health
from fleetd.planner.model import Action, Assign, Held, PodView, Retire, Snapshot, TakeBack, Work
from fleetd.planner.money import Purse
from fleetd.shared.states import STARTING, Fault

MAX_SLICE_CELLS = 500  # bounds one round trip and one commit, however short the cells
_DRILL_SECONDS = 75  # for the watchdog to try each way that it has


def cut(cells: Iterable[Work], remaining: float, pods: int) -> list[Work]:
    """The next slice: about half of one pod's share of the remaining weight."""
    taken: list[Work] = []
    room = remaining / pods / 2
    for work in cells:
        if taken and (work.weight > room or len(taken) == MAX_SLICE_CELLS):
            break
        taken.append(work)
        room -= work.weight
    return taken


def spare(pod: PodView) -> Sequence[Held]:
    """The cells that another pod could start sooner."""
    if not pod.ready:
        return ()
    return pod.waiting if pod.running else pod.waiting[1:]


class Dealer:
    """One round of handing out, to `pods`. `coming` more are still to be rented."""

    def __init__(self, snapshot: Snapshot, pods: Sequence[PodView], coming: int, purse: Purse, now: float) -> None:
        self._snapshot, self._pods, self._purse, self._now = snapshot, pods, purse, now
        self._fleet = max(1, len(pods) + coming)
        self._on_their_way = coming + sum(pod.state in STARTING for pod in pods)
        self._remaining = snapshot.queued_weight + sum(held.work.weight for pod in pods for held in pod.waiting)
        self._dealt: set[int] = set()
        self._asked: set[str] = set()
        self._returning = sum(held.recalled for pod in pods if pod.ready for held in pod.waiting)

    def deal(self) -> Iterator[Action]:
        ready = [pod for pod in self._pods if pod.ready]
        idle = [pod for pod in ready if not pod.waiting and not pod.running]
        for index, pod in enumerate(idle):
            if self._cautious(pod) and pod.unfetched:
                continue
            if cells := self._slice(pod, keep=len(idle) - index - 1):
                yield Assign(pod.name, cells)
            else:
                yield from self._find_work(pod)
        for pod in ready:
            if health.is_suspect(self._snapshot, pod):
                if steps := [held.step for held in spare(pod) if not held.recalled]:
                    yield TakeBack(pod.name, steps)
            elif pod.running and not pod.waiting and not self._cautious(pod):
                # The next cell is staged while this one runs, unless a pod that will be idle needs it.
                to_spare = self._undealt > self._on_their_way
                if to_spare and (cells := self._slice(pod, keep=self._on_their_way)):
                    yield Assign(pod.name, cells)

    @property
    def _undealt(self) -> int:
        return len(self._snapshot.queue) - len(self._dealt)

    def _cautious(self, pod: PodView) -> bool:
        return self._snapshot.in_canary or health.is_suspect(self._snapshot, pod)

    def _time(self, pod: PodView) -> float:
        return self._purse.working_time(pod) - self._snapshot.seconds_left(pod.running, self._now)

    def _slice(self, pod: PodView, keep: int) -> list[Work]:
        snapshot, time = self._snapshot, self._time(pod)
        shunned = pod.name if health.leaves_its_failures(snapshot, pod) else ""
        choice = (
            work
            for work in snapshot.queue
            if work.key not in self._dealt and work.failed_on != shunned and snapshot.seconds(work) <= time
        )
        if self._cautious(pod):
            cells = [health.probe(pod, candidates)] if (candidates := list(choice)) else []
        else:
            cells = cut(choice, self._remaining, self._fleet)[: max(1, self._undealt - keep)]
            for count, work in enumerate(cells):
                time -= snapshot.seconds(work)
                if time < 0:
                    cells = cells[:count]
                    break
        self._dealt.update(work.key for work in cells)
        return cells

    def _find_work(self, pod: PodView) -> Iterator[Action]:
        snapshot = self._snapshot
        if self._returning:
            self._returning -= 1
            return
        time = self._time(pod)
        shunned = pod.name if health.leaves_its_failures(snapshot, pod) else ""
        offered = {
            donor.name: steps
            for donor in self._pods
            if (
                steps := [
                    held
                    for held in spare(donor)
                    if not held.recalled
                    and held.step not in self._asked
                    and held.work.failed_on != shunned
                    and snapshot.seconds(held.work) <= time
                ]
            )
        }
        if offered and not self._cautious(pod):
            donor = max(offered, key=lambda name: sum(held.work.weight for held in offered[name]))
            steps_back = [held.step for held in offered[donor][::2]]
            self._asked.update(steps_back)
            self._returning += len(steps_back) - 1
            yield TakeBack(donor, steps_back)
        elif pod.unfetched or (self._dealt and not self._cautious(pod)):
            # What it holds may fail and come back, and what was just dealt may be more than a pod needs.
            return
        elif snapshot.spec.drill and pod.passed and pod.in_state < _DRILL_SECONDS:
            return
        elif health.is_bad(snapshot, pod, out_of_work=True):
            yield Retire(pod.name, "every cell failed on it, while other pods did well", Fault.CELLS)
        elif any(snapshot.seconds(work) > time for work in snapshot.queue[:1]):
            yield Retire(pod.name, "the budget can't pay for another cell on it")
        else:
            yield Retire(pod.name, "nothing is left for it")
