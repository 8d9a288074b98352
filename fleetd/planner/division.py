"""Divides a pool's queued cells between its pods, so that the pods all end at about the same time."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from fleetd.planner.affinity import joining_seconds
from fleetd.planner.model import PodView, Pool
from fleetd.planner.timeline import Timeline
from fleetd.planner.work import Work

# These keep a round quick, and with it the commit and the round trip that follow. The next round goes on from there.
_MAX_CELLS_PER_ROUND = 150
_MAX_GROUPS_PER_ROUND = 300
# A group is shared in advance only if that repays the joining this many times. A closer case waits for an idle pod.
_JOIN_FACTOR = 2
_LEAST_SPLIT_FRACTION = 0.1  # of the run's time left; less of a group than this does not go to a second pod


@dataclass(eq=False)
class Part:
    """One pod's part of the queue. The part of a pod that can't be sent cells yet stays queued for it."""

    timeline: Timeline
    room: float = math.inf  # how many more cells it may hold
    is_sent: bool = False
    cells: list[Work] = field(default_factory=list)

    def in_running_order(self) -> list[Work]:
        """The cells of each group together, and among them those that can share slots."""
        places: dict[int | tuple[int, int], int] = {}
        for work in self.cells:
            places.setdefault(work.group, len(places))
            places.setdefault((work.group, work.parallel), len(places))
        return sorted(self.cells, key=lambda work: (places[work.group], places[work.group, work.parallel]))


class Division:
    """`allows` says whether a cell may run on a pod at all. `time_left` is when the pods would end, if all together."""

    def __init__(
        self, pool: Pool, parts: Sequence[Part], time_left: float, allows: Callable[[PodView, Work], bool]
    ) -> None:
        self._pool, self._parts, self._time_left, self._allows = pool, parts, time_left, allows
        self.rows: set[int] = set()  # of the cells that are in some part
        self.cells_sent = 0

    @property
    def is_full(self) -> bool:
        return self.cells_sent >= _MAX_CELLS_PER_ROUND

    def accepts(self, part: Part, work: Work) -> bool:
        pod = part.timeline.pod
        return not (pod and part.is_sent) or (self._allows(pod, work) and part.timeline.fits(work))

    def give(self, part: Part, work: Work) -> None:
        part.timeline.add(work)
        part.cells.append(work)
        part.room -= 1
        self.rows.add(work.row)
        self.cells_sent += part.is_sent

    def divide(self, is_ready: Callable[[Work], bool]) -> None:
        """Of the queued cells, those for which `is_ready`."""
        queue = self._pool.queue

        def in_order(cells: Iterable[Work]) -> list[Work]:
            # A pod's slots must empty between cells whose `parallel` differs, so those that are alike stay together.
            due = (work for work in cells if work.row not in self.rows and is_ready(work))
            return sorted(due, key=lambda work: work.parallel)

        if not self._pool.grouped:
            self._spread(in_order(queue), self._parts)
            return
        last_groups = {part.timeline.last.group for part in self._parts if part.timeline.last}
        weights = queue.weight_by_group
        groups = sorted(weights, key=lambda group: (group not in last_groups, -weights[group]))
        self._divide_groups(in_order(queue.of(group)) for group in groups[:_MAX_GROUPS_PER_ROUND])

    def _spread(self, cells: Sequence[Work], parts: Sequence[Part], until: float = math.inf) -> list[Work]:
        """Give each cell to the part that can start it first, unless that is after `until`. Returns the others."""
        for _, alike in groupby(cells, key=lambda work: work.parallel):
            if unplaced := [work for work in alike if work.row not in self.rows]:
                self._spread_alike(unplaced, parts, until)
        return [work for work in cells if work.row not in self.rows]

    def _spread_alike(self, cells: Sequence[Work], parts: Sequence[Part], until: float) -> None:
        def entry(index: int) -> tuple[float, int, int]:
            timeline = parts[index].timeline
            return timeline.start_of(cells[0]), timeline.cells, index

        def is_open(part: Part) -> bool:
            return part.room > 0 and (not part.is_sent or part.timeline.fits(cells[-1]))

        heap = sorted(entry(index) for index, part in enumerate(parts) if is_open(part))
        for work in cells:
            if self.is_full or not heap or heap[0][0] >= until:
                return
            tried = []
            while heap:
                tried.append(index := heapq.heappop(heap)[-1])
                if self.accepts(parts[index], work):
                    self.give(parts[index], work)
                    break
            for index in tried:
                if is_open(parts[index]):
                    heapq.heappush(heap, entry(index))

    # With affinity.

    def _divide_groups(self, groups: Iterable[list[Work]]) -> None:
        """Each group goes to one pod. Only what that pod can't end in time is shared, once every group has a pod."""
        to_share = []
        for cells in filter(None, groups):
            if self.is_full or not any(part.is_sent and part.room > 0 for part in self._parts):
                return
            owners = self._owners(cells)
            rest = self._spread(cells, owners, until=self._time_left)
            if rest and self._may_be_shared(rest):
                to_share.append((rest, owners))
            else:
                self._spread(rest, owners)
        for cells, owners in to_share:
            self._spread(cells, self._with_joiners(cells, owners))

    def _owners(self, cells: Sequence[Work]) -> list[Part]:
        """The parts that have the cells' group, or else the one that could start it first, which gets a first cell."""
        first = cells[0]
        owners = [part for part in self._parts if first.group in part.timeline.groups and self.accepts(part, cells[-1])]
        if owners:
            return owners
        able = [part for part in self._parts if part.room > 0 and self.accepts(part, first)]
        if not able:
            return []

        def rank(part: Part) -> tuple[bool, float, int]:
            start = part.timeline.start_of(first)
            is_ahead = part.timeline.has_a_start_on(first.group) and start + self._pod_seconds(cells) <= self._time_left
            return not is_ahead, start, part.timeline.cells

        owner = min(able, key=rank)
        self.give(owner, first)
        return [owner]

    def _pod_seconds(self, cells: Sequence[Work]) -> float:
        timeline = self._parts[0].timeline
        return sum(timeline.seconds(work) / work.parallel for work in cells) / timeline.slowness

    def _may_be_shared(self, cells: Sequence[Work]) -> bool:
        joining = joining_seconds(self._pool, None, cells[0].group) or 0
        return self._pod_seconds(cells) > max(joining, _LEAST_SPLIT_FRACTION * self._time_left)

    def _with_joiners(self, cells: Sequence[Work], owners: Sequence[Part]) -> list[Part]:
        """Add each part that would get enough of the cells' work to repay its joining."""
        first, parts = cells[0], list(owners)
        total = self._pod_seconds(cells) + sum(part.timeline.load for part in owners)
        others = [part for part in self._parts if part not in owners and part.room > 0 and self.accepts(part, first)]
        for part in sorted(others, key=lambda part: part.timeline.start_of(first)):
            joining = joining_seconds(self._pool, part.timeline.pod, first.group)
            is_known = joining == 0 or (joining is not None and self._pool.fit.scaled)
            start = part.timeline.start_of(first)
            common_end = (total + start) / (len(parts) + 1)
            # A part that stays queued costs nothing yet. Its pod decides when it is ready.
            if not parts or ((is_known or not part.is_sent) and common_end - start > _JOIN_FACTOR * (joining or 0)):
                parts.append(part)
                total += start
        return parts
