"""Assigns cells to pods. The pods hold all the work between them, so that they can finish it without the daemon.

A pod's slice is the cells that it holds. Cells that have not started are taken back when estimates or the fleet change.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from fleetd.billing.escrow import Escrow
from fleetd.planner import health
from fleetd.planner.affinity import Groups
from fleetd.planner.calibration import calibrating_cells, is_calibrating
from fleetd.planner.division import Division, Part
from fleetd.planner.estimates.features import Floats
from fleetd.planner.full_disks import DiskRules
from fleetd.planner.large_cells import make_room
from fleetd.planner.lineup import Lineup
from fleetd.planner.model import Action, Assign, PodView, Pool, Retire, TakeBack
from fleetd.planner.take_over import TakeOver
from fleetd.planner.timeline import Timeline, guess_without_estimate, may_run_beside, movable_cells
from fleetd.planner.work import Work
from fleetd.shared.states import STARTING, Fault

# Each cell that a pod holds costs the daemon some memory, and some time at every report from that pod.
_MAX_SLICE_CELLS = 1000
_MAX_SLICE_CELLS_IN_HUGE_GRID = 150
_HUGE_GRID_CELLS = 20_000
_REFILL_CELLS = 100  # a slice is topped up once it is this far below its limit

_LEAD_SECONDS = 0.5  # a pod looks for more work this long before it would idle, and sooner if it must download
_DOWNLOAD_LEAD_FACTOR = 1.5
_OVERDUE_BOOTS = 2  # no cells are kept for a pod that has been starting for this many times as long as others took
_OVERDUE_SECONDS = 10

# A long cell says little about durations until it ends. So one pod, the explorer, begins with short cells.
_EXPLORER_NUMBER = 4  # it is this one of the pods, in the order that they get to work
_EXPLORE_RESULTS_PER_POD = 3
_EXPLORE_MAX_FRACTION = 0.04  # the explorer's longest cell, as a fraction of the run's time left
_EXPLORE_MIN_SHORT_CELLS = 4


def _slice_limit(unstarted_cells: int) -> int:
    """The most cells that may wait on one pod."""
    return _MAX_SLICE_CELLS if unstarted_cells <= _HUGE_GRID_CELLS else _MAX_SLICE_CELLS_IN_HUGE_GRID


def rough_slices(lineup: Lineup, seconds: Floats, pods: int) -> list[list[int]]:
    """For the plan: about what that many like pods would get, as lists of rows. A slice at its limit is cut there."""
    parts: list[list[int]] = [[] for _ in range(pods)]
    loads, per_pod = [(0.0, index) for index in range(pods)], lineup.weight / pods
    for group, weight in sorted(lineup.weight_by_group.items(), key=lambda item: -item[1]):
        rows = lineup.of(group).rows
        sharing = [heapq.heappop(loads) for _ in range(max(1, round(weight / per_pod)))]
        for row, each in zip(rows.tolist(), seconds[rows].tolist(), strict=True):
            load, index = sharing[0]
            heapq.heapreplace(sharing, (load + each, index))
            parts[index].append(row)
        for entry in sharing:
            heapq.heappush(loads, entry)
    limit = _slice_limit(len(lineup))
    return [rows[start : start + limit] for rows in parts for start in range(0, len(rows), limit)]


def is_due(pool: Pool, pod: PodView) -> bool:
    """Whether the pod is starting, and can be expected soon."""
    return pod.state in STARTING and pod.age < _OVERDUE_BOOTS * pool.boot_seconds + _OVERDUE_SECONDS


class Assigner:
    """One round of assigning a pool's cells. `new_pods` more pods are still to be rented."""

    def __init__(self, pool: Pool, new_pods: int, escrow: Escrow) -> None:
        self._pool, self._disks = pool, DiskRules(pool)
        self._ready = [pod for pod in pool.active if pod.ready]
        starting = [pod for pod in pool.active if is_due(pool, pod)]
        self._starting_pods = new_pods + len(starting)
        guess = guess_without_estimate(pool)
        limit = _slice_limit(len(pool.queue) + sum(len(pod.waiting) for pod in self._ready))
        self._limit = max(limit, 3 * pool.spec.parallel)
        self._parts: dict[str, Part] = {}
        for pod in self._ready:
            timeline = Timeline(pool, pod, guess, escrow.working_time(pod))
            self._parts[pod.name] = Part(timeline, self._limit - len(pod.waiting), is_sent=self._is_trusted(pod))
        later = [Part(Timeline(pool, pod, guess), self._limit) for pod in (*starting, *[None] * new_pods)]
        parts = [*self._parts.values(), *later]
        self._time_left = self._common_end(parts, guess)
        self._division = Division(pool, parts, self._time_left, self._allows)
        self._groups = Groups(pool, pool.unstarted_weight / max(1, len(parts))) if pool.grouped else None
        self._take_over = TakeOver(pool, [part.timeline for part in self._parts.values()], self._groups, self._may_run)
        self._delayed = len(pool.queue.among(pool.delayed)) if pool.delayed else 0  # each keeps one idle pod waiting

    def _common_end(self, parts: Sequence[Part], guess: float | None) -> float:
        """When the pods would end, if the work could be divided freely."""
        pool = self._pool
        queued = pool.queue.weight if guess is None else len(pool.queue) * guess / pool.spec.parallel
        if pool.grouped and pool.queue and guess is None:
            unowned = set(pool.queue.weight_by_group).difference(*(part.timeline.groups for part in parts))
            queued += len(unowned) * (pool.prepare_seconds() or 0)
            # Only a pod's first download or upload keeps it waiting.
            fetching = (pool.download_seconds() or 0) + max(map(pool.input_seconds, unowned), default=0)
            queued += fetching * sum(not part.timeline.groups for part in parts)
        loads = queued + sum(part.timeline.load / part.timeline.slowness for part in parts)
        return loads / sum(1 / part.timeline.slowness for part in parts) if parts else 0

    def deal(self) -> Iterator[Action]:
        """The round's actions. Cells that are taken back are queued again, and assigned in a later round."""
        unwanted = [TakeBack(pod.name, steps) for pod in self._ready if (steps := self._unwanted_steps(pod))]
        yield from unwanted
        for action in unwanted:
            self._take_over.note(action)
        in_need = sorted(filter(self._needs_work, self._ready), key=lambda pod: (len(pod.running), pod.slowness))
        for pod in in_need:
            yield from self._give_first_cells(pod)
        without_cells = [pod for pod in in_need if not self._parts[pod.name].cells]
        if self._should_divide(in_need):
            self._division.divide(self._is_ready_to_run)
        yield from self._assignments()
        if self._division.is_full:
            return
        for pod in without_cells:
            part = self._parts[pod.name]
            if not (part.is_sent and part.cells) and not self._is_held_up(pod):
                yield from self._take_over_or_retire(pod)
        if not (self._groups or self._division.cells_sent or self._take_over.is_under_way):
            timelines = [part.timeline for part in self._parts.values() if part.is_sent and not part.cells]
            if len(self._parts) < _EXPLORER_NUMBER:
                timelines = [each for each in timelines if not is_calibrating(self._pool, each.pod, self._time_left)]
            if self._pool.fit.scaled and not (self._starting_pods and self._pool.queue):
                yield from make_room(timelines, self._time_left, has_deadline=bool(self._pool.spec.finish_within))

    # Which pods get what.

    def _is_in_doubt(self, pod: PodView) -> bool:
        """Its next cell may well fail: for its host, an outage or a disk."""
        return health.is_suspect(self._pool, pod) or bool(pod.excused) or self._disks.needs_a_small_cell(pod)

    def _is_probing(self, pod: PodView) -> bool:
        """Whether the pod gets no more cells than it can start at once, as the canary does."""
        return self._pool.in_canary or self._is_in_doubt(pod)

    def _is_trusted(self, pod: PodView) -> bool:
        return not (self._is_probing(pod) or pod.paused or health.is_slow(self._pool, pod))

    def _is_held_up(self, pod: PodView) -> bool:
        awaits_probe_result = self._is_probing(pod) and pod.unfetched > pod.oversized
        return awaits_probe_result or pod.paused or health.is_slow(self._pool, pod)

    def _needs_work(self, pod: PodView) -> bool:
        """It is idle, has a free slot, or is about to run out of cells."""
        part, pool = self._parts[pod.name], self._pool
        if not (pod.running or pod.waiting):
            return True
        if not part.is_sent or len(part.timeline.starts) < len(pod.waiting):
            return False
        if not pod.waiting and len(pod.running) < min(cell.work.parallel for cell in pod.running):
            return True
        download = (pool.download_seconds() or 0) if pool.grouped else 0
        is_near_its_end = pool.fit.measured and part.timeline.load < _LEAD_SECONDS + _DOWNLOAD_LEAD_FACTOR * download
        return is_near_its_end and bool(download or not pod.waiting)

    def _is_ready_to_run(self, work: Work) -> bool:
        return work.row not in self._pool.delayed and not self._disks.goes_last(work)

    def _allows(self, pod: PodView, work: Work) -> bool:
        is_own_failure = work.failed_on == pod.name and health.leaves_its_failures(self._pool, pod)
        if is_own_failure or not self._disks.allows(pod, work):
            return False
        return work.row not in self._pool.need_fresh_pod or not self._parts[pod.name].cells

    def _may_run(self, pod: PodView, work: Work) -> bool:
        return self._is_ready_to_run(work) and self._allows(pod, work) and self._parts[pod.name].timeline.fits(work)

    def _eligible(self, pod: PodView, cells: Iterable[Work]) -> Iterator[Work]:
        return (work for work in cells if work.row not in self._division.rows and self._may_run(pod, work))

    # The first cells of a pod that needs work.

    def _give_first_cells(self, pod: PodView) -> Iterator[Assign | Retire]:
        pool, part = self._pool, self._parts[pod.name]
        if self._is_probing(pod) and pod.unfetched > pod.oversized:
            return
        if health.is_slow(pool, pod):
            yield Retire(pod.name, "it runs far slower than its peers", Fault.SLOW)
        elif pod.paused:
            if not pool.unstarted_weight and not pod.unfetched:
                yield self._retire(pod)
        elif pool.queue and not self._division.is_full:
            for work in self._first_cells(pod):
                if self._may_run(pod, work):
                    self._division.give(part, work)
            if part.cells and not part.is_sent:
                yield Assign(pod.name, list(part.cells), probe=True)

    def _first_cells(self, pod: PodView) -> list[Work]:
        queue = self._pool.queue
        if self._disks.needs_a_small_cell(pod):
            return self._first(pod, reversed(queue.sample()))
        if awaits_fresh_pod := self._first(pod, self._disks.first_cells(pod)):
            return awaits_fresh_pod
        if self._is_probing(pod):
            return self._probes(pod)
        if self._groups:
            return self._first_of_a_group(pod, self._groups)
        if pod.running:
            running = [cell.work for cell in pod.running]
            has_free_slot = may_run_beside(running[0], running)
            return self._first(pod, (work for work in queue if not has_free_slot or may_run_beside(work, running)))
        return self._exploring_cells(pod) or self._first(pod, queue)

    def _first(self, pod: PodView, cells: Iterable[Work]) -> list[Work]:
        first = next(self._eligible(pod, cells), None)
        return [first] if first else []

    def _probes(self, pod: PodView) -> list[Work]:
        """One cell. A canary with no failure fills its slots, so that it also shows whether the cells fit together."""
        queue = self._pool.queue
        if not (candidates := list(self._eligible(pod, queue.sample()))):
            return []
        probes = [first := health.probe(pod, candidates)]
        if first.parallel > 1 and not (pod.failed or self._is_in_doubt(pod)):
            for work in self._eligible(pod, reversed(queue.of(first.group).sample())):
                if work.row != first.row and may_run_beside(work, probes):
                    probes.append(work)
        return probes

    def _first_of_a_group(self, pod: PodView, groups: Groups) -> list[Work]:
        for group in groups.choices(pod, self._starting_pods):
            if first := self._first(pod, self._pool.queue.of(group)):
                groups.add_pod(pod, group)
                return self._calibrating_cells(pod, self._pool.queue.of(group)) or first
        return []

    def _calibrating_cells(self, pod: PodView, cells: Lineup) -> list[Work]:
        """In a fleet that is too small for an explorer, or has `affinity`, one pod gets these."""
        fleet = len(self._parts) + self._starting_pods
        at_work = sum(part.timeline.cells > 0 for part in self._parts.values())
        if at_work + 1 != min(fleet, _EXPLORER_NUMBER) or pod.running or pod.waiting:
            return []
        return calibrating_cells(self._pool, pod, self._eligible(pod, cells.sample()), fleet, self._time_left)

    def _exploring_cells(self, pod: PodView) -> list[Work]:
        """For the explorer, short cells of many lengths. For any other pod, none."""
        pool, fleet = self._pool, len(self._parts) + self._starting_pods
        if fleet < _EXPLORER_NUMBER:
            return self._calibrating_cells(pod, pool.queue)
        wanted = _EXPLORE_RESULTS_PER_POD * fleet - pool.finished
        at_work = sum(part.timeline.cells > 0 for part in self._parts.values())
        if wanted <= 0 or at_work + 1 != _EXPLORER_NUMBER or pod.passed or len(pool.queue) < 2 * fleet:
            return []
        sample = pool.queue.sample()
        shorter_two_thirds = self._eligible(pod, sample[len(sample) // 3 :])
        short = [work for work in shorter_two_thirds if work.weight <= _EXPLORE_MAX_FRACTION * self._time_left]
        return short[:: -(-len(short) // wanted)] if len(short) >= _EXPLORE_MIN_SHORT_CELLS else []

    # The rest of the queue.

    def _should_divide(self, in_need: Sequence[PodView]) -> bool:
        pool, takers = self._pool, [part for part in self._parts.values() if part.is_sent]
        if not (pool.queue and takers):
            return False
        if any(self._parts[pod.name].cells for pod in in_need):
            return True
        # Some cells make room for others, so all that were asked for must be back.
        if self._take_over.is_under_way:
            return False
        if self._starting_pods:
            return any(part.timeline.pod and not part.timeline.pod.waiting for part in takers)
        if len(pool.queue) <= sum(part.room for part in takers):
            return True
        shortest = pool.queue[-1]
        return any(part.room >= _REFILL_CELLS and part.timeline.fits(shortest) for part in takers)

    def _assignments(self) -> Iterator[Assign]:
        for pod in self._ready:
            part = self._parts[pod.name]
            if part.is_sent and part.cells:
                yield Assign(pod.name, part.in_running_order())

    # Taking cells back.

    def _unwanted_steps(self, pod: PodView) -> list[str]:
        """The waiting cells that the pod should no longer run, or that should now go last."""
        if self._is_in_doubt(pod) or health.is_slow(self._pool, pod):
            unwanted = movable_cells(pod)
        else:
            unwanted = list(self._parts[pod.name].timeline.overrunning)
            if self._pool.too_large:
                unwanted += [held for held in pod.waiting if self._disks.goes_last(held.work)]
        return list(dict.fromkeys(held.step for held in unwanted if not held.recalled))

    def _take_over_or_retire(self, pod: PodView) -> Iterator[Action]:
        """For a pod that can get no queued cell: take cells back from another pod, wait, or retire."""
        pool, timeline = self._pool, self._parts[pod.name].timeline
        if self._take_over.awaits_a_cell():
            return
        may_join_later = False
        if not self._is_probing(pod):
            take_back, may_join_later = self._take_over.find(pod, timeline)
            if take_back:
                yield take_back
                return
        if pod.running or pod.waiting:
            return
        if self._delayed:
            self._delayed -= 1
            return
        if self._groups:
            may_join_later |= any(self._groups.may_join(pod, group) is None for group in pool.queue.weight_by_group)
        # An unfetched result may fail and be queued again, and cells assigned in this round may be taken back next.
        was_assigned = self._division.cells_sent and not self._is_probing(pod)
        # Cells can be taken back only over a link.
        awaits_link = any(other.is_reconnecting and other.waiting for other in pool.active)
        may_get_work = may_join_later or pod.unfetched or was_assigned or awaits_link
        # The live check retires its pod itself.
        in_live_check = pool.spec.drill and pod.passed
        if not may_get_work and not in_live_check:
            yield self._retire(pod)

    def _retire(self, pod: PodView) -> Retire:
        pool, timeline = self._pool, self._parts[pod.name].timeline
        if health.is_bad(pool, pod, out_of_work=True):
            return Retire(pod.name, "every cell failed on it, while other pods did well", Fault.CELLS)
        if pool.queue and not timeline.can_pay_for(pool.queue[0]):
            return Retire(pod.name, "the budget can't pay for another cell on it")
        if pool.queue and not timeline.fits(pool.queue[0]):
            return Retire(pod.name, "no other cell fits in the time that it has left")
        return Retire(pod.name, "nothing is left for it")
