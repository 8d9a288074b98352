"""A run's cells: which are queued, and how long each is expected to take."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fleetd.planner.estimates.durations import Durations, Timing
from fleetd.planner.estimates.features import Floats, Ints
from fleetd.planner.input_groups import InputGroups
from fleetd.planner.lineup import Lineup
from fleetd.planner.work import Work
from fleetd.shared.spec import Past, RunSpec

# Ends any moving back and forth. It is high because a short cell gives way each time that a long one moves forward.
_MOST_MOVES = 100
_MOST_STORED_RESULTS = 2500  # learned from when a run is loaded; more would slow a restart, and barely change the fit
_NEWS = 0.05  # the part by which the results must grow before the model is fitted again
_REFIT_SECONDS_A_CELL = 2e-5  # keeps fitting to a small part of the time on a large grid


def _fingerprint(content: object) -> int:
    return int(hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12], 16)


def sample_to_learn_from(rows: Sequence[int]) -> Sequence[int]:
    """Of a stored run's done cells. At random, because every nth cell of a grid may have the same value on an axis."""
    if len(rows) <= _MOST_STORED_RESULTS:
        return rows
    chosen = np.random.default_rng(0).choice(len(rows), _MOST_STORED_RESULTS, replace=False)
    return [rows[index] for index in np.sort(chosen).tolist()]


class Queue:
    def __init__(
        self,
        spec: RunSpec,
        params: Sequence[Mapping[str, str]],
        estimates: Sequence[float | None],
        variants: Sequence[int],
        history: Sequence[Past] = (),
    ) -> None:
        self.params, self.variants = params, variants
        self.finished: Counter[int] = Counter()  # by pool
        self.passed_values: set[tuple[str, str]] = set()  # each an axis and a value
        self._pools = np.array(spec.pool_of, dtype=np.intp)[np.array(variants, dtype=np.intp)]
        self.inputs = InputGroups(spec, params, *self._group(spec))
        self._groups, self._group_keys = self.inputs.groups, self.inputs.keys
        pairs = set(zip(self._pools.tolist(), self._groups.tolist(), strict=True))
        self._group_numbers: dict[tuple[int, int], list[int]] = {}
        for pool, number in sorted(pairs):
            self._group_numbers.setdefault((pool, self._group_keys[number]), []).append(number)
        self._queued = np.zeros(len(params), dtype=bool)
        self._moves = np.zeros(len(params), dtype=np.intp)
        self._removed = np.zeros(len(params), dtype=bool)  # by an update
        self._failed_on: dict[int, str] = {}
        self._parallel = [variant.parallel for variant in spec.variants] or [spec.parallel]
        self._shards = [variant.shards for variant in spec.variants] or [spec.shards]
        self._alone: set[int] = set()
        self._planned_overlap = np.array(self._parallel, dtype=np.intp)[np.array(variants, dtype=np.intp)]
        self._durations = self._recall(estimates, history)
        self._fitted_count, self._fitted_at = self._durations.count, 0.0
        self._lineups: dict[int, Lineup] = {}
        self._works: dict[int, Work] = {}
        self._refit(())

    def _group(self, spec: RunSpec) -> tuple[np.typing.NDArray[np.intp], list[int]]:
        """Cells share a `prepare` if they share the affinity value, and the `env` that it would see.

        Returns each cell's group number, and each group's key. A number is a position, and holds only for this queue.
        A key comes from the group's content, so it can be stored and sent to pods.
        """
        if not (spec.affinity or spec.recipe.download or spec.recipe.prepare or spec.recipe.service):
            return np.zeros(len(self.params), dtype=np.intp), [0]
        envs = [tuple(sorted(variant.recipe.env.items())) for variant in spec.specs]
        numbers: dict[tuple[Any, ...], int] = {}
        pool_of = spec.pool_of
        contents = (
            (pool_of[variant], envs[variant], *(params[axis] for axis in spec.affinity))
            for params, variant in zip(self.params, self.variants, strict=True)
        )
        groups = np.array([numbers.setdefault(each, len(numbers)) for each in contents], dtype=np.intp)
        # Groups of different pools never meet on a pod, so the key leaves the pool out. It has the files under a value,
        # because a model that an update has replaced must be loaded again.
        inputs = ([spec.inputs[value] for value in content[2:] if value in spec.inputs] for content in numbers)
        return groups, [_fingerprint((*content[1:], *files)) for content, files in zip(numbers, inputs, strict=True)]

    def group_key(self, row: int) -> int:
        return self._group_keys[int(self._groups[row])]

    def groups_with(self, pool: int, keys: Iterable[int]) -> dict[int, int]:
        """By number, the key of each of the pool's groups that has one of these. Inputs can split one key's cells."""
        return {number: key for key in keys for number in self._group_numbers.get((pool, key), ())}

    def needs_input(self, digest: str) -> bool:
        """Whether a queued cell does."""
        return digest in self.inputs.rows and bool(self._queued[self.inputs.rows[digest]].any())

    def _recall(self, estimates: Sequence[float | None], history: Sequence[Past]) -> Durations:
        params, priors = list(self.params), list(estimates)
        rows = {frozenset(cell.items()): row for row, cell in enumerate(params)} if history else {}
        estimated, timings = any(each is not None for each in priors), []
        for past in history:
            key = frozenset(past.params.items())
            # A cell that this grid lacks has no estimate to be compared with.
            if key not in rows and not estimated and past.params.keys() == params[0].keys():
                rows[key] = len(params)
                params.append(past.params)
                priors.append(None)
            if key in rows:
                shards = self.shards(rows[key]) if rows[key] < len(self.params) else 1
                timings.append(Timing(rows[key], past.seconds / shards, past.gpu, overlap=past.overlap))
        added = (0, len(params) - len(self._pools))
        parallel = np.pad(self._planned_overlap, added, constant_values=self._parallel[0])
        each_shards = np.pad(np.array(self._shards, dtype=np.intp)[list(self.variants)], added, constant_values=1)
        durations = Durations(params, priors, np.pad(self._pools, added), parallel, each_shards)
        for timing in timings:
            durations.learn(timing, earlier=True)
        return durations

    def __len__(self) -> int:
        return int(self._queued.sum())

    @property
    def results(self) -> int:
        """How many it has learned from."""
        return self._durations.count

    @property
    def weight(self) -> float:
        """The pod time of all its cells, queued or not."""
        return float(self._pod_seconds()[~self._removed].sum())

    def _each_parallel(self) -> Ints:
        parallel = self._planned_overlap.copy()
        parallel[list(self._alone)] = 1
        return parallel

    def _pod_seconds(self) -> Floats:
        return self.fit.seconds[: len(self.params)] / self._each_parallel()

    def pool_of(self, row: int) -> int:
        return int(self._pools[row])

    def work(self, row: int) -> Work:
        if (work := self._works.get(row)) is None:
            seconds, rank, group = self.fit.seconds.item(row), self.fit.ranks.item(row), self._groups.item(row)
            moved_often = self._moves.item(row) > _MOST_MOVES
            work = self._works[row] = Work(
                row,
                seconds,
                rank,
                self.params[row],
                group,
                self._failed_on.get(row),
                moved_often,
                self.parallel(row),
                self.shards(row),
            )
        return work

    def shards(self, row: int) -> int:
        return self._shards[self.variants[row]]

    def parallel(self, row: int) -> int:
        return 1 if row in self._alone else self._parallel[self.variants[row]]

    def run_alone(self, rows: Iterable[int]) -> None:
        """From now on these cells get a pod to themselves, whatever the grid's `parallel`."""
        self._alone.update(rows)
        self._lineups, self._works = {}, {}

    def lineup(self, pool: int) -> Lineup:
        if pool not in self._lineups:
            rows = self._order[(self._queued & (self._pools == pool))[self._order]]
            self._lineups[pool] = Lineup(rows, self.work, self._pod_seconds(), self._groups, self._each_parallel())
        return self._lineups[pool]

    def put(self, rows: Iterable[int], failed_on: str | None = None) -> None:
        rows = list(rows)
        self._queued[rows], self._lineups = True, {}
        self._moves[rows] += 1
        for row in rows if failed_on or self._failed_on or self._works else ():
            self._works.pop(row, None)
            self._failed_on.pop(row, None)
            self._failed_on |= {row: failed_on} if failed_on else {}

    def take(self, rows: Iterable[int]) -> None:
        self._queued[list(rows)], self._lineups = False, {}

    def leave_out(self, rows: Iterable[int]) -> None:
        """These cells have left the grid, or their shards stand for them. They stay, so that no other row changes."""
        self._removed[list(rows)] = True

    def carry_on_from(self, earlier: "Queue") -> None:
        """Take the place of the queue from before an update. Its rows come first, and the others start unqueued."""
        shared = len(earlier.params)
        self._queued[:] = False
        self._queued[:shared], self._moves[:shared] = earlier._queued, earlier._moves
        self._failed_on, self._lineups, self._works = earlier._failed_on, {}, {}
        self._alone = earlier._alone

    def learn(self, timing: Timing) -> None:
        self._durations.learn(timing)
        self.passed_values.update(self.params[timing.row].items())
        self.finished[self.pool_of(timing.row)] += 1

    def learn_stored(
        self,
        rows: Sequence[int],
        seconds: Sequence[float | None],
        gpus: Sequence[str],
        pods: Sequence[str],
        overlaps: Sequence[float],
    ) -> None:
        """Count the done cells, `rows`, and learn from a sample of those whose `seconds` are given.

        The other arguments have a value for every cell of the grid.
        """
        self.finished.update(self._pools[list(rows)].tolist())
        self.passed_values.update(chain.from_iterable(self.params[row].items() for row in rows))
        known = {row: took for row in rows if (took := seconds[row]) is not None}
        for row in sample_to_learn_from(list(known)):
            self._durations.learn(Timing(row, known[row], gpus[row], pods[row], overlap=overlaps[row]))

    def forget_pod(self, name: str) -> None:
        self._durations.forget_pod(name)

    def is_stale(self, now: float, age: float) -> bool:
        """Running cells are news too, but ever less as the run's `age` grows."""
        passed, news = abs(now - self._fitted_at), self._durations.count - self._fitted_count
        if passed < _REFIT_SECONDS_A_CELL * len(self.params) and self._fitted_count:
            return False
        return news > _NEWS * self._fitted_count or passed > max(1, min(60, age / 50))

    def refit(self, running: Sequence[Timing], now: float) -> None:
        self._fitted_count, self._fitted_at = self._durations.count, now
        self._refit(running)

    def _refit(self, running: Sequence[Timing]) -> None:
        self.fit = self._durations.fit(running)
        self._order = np.argsort(-self.fit.ranks[: len(self.params)])
        self._lineups, self._works = {}, {}
