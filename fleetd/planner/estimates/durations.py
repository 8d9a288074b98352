"""Learns cell durations with a Bayesian linear model of log-duration. The user's estimate is the model's prior."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from fleetd.planner.estimates.features import Features, Floats, Ints

_NORMAL = NormalDist()
_MIN_SECONDS = 0.02
# A result that is shorter than this counts for less. The pod's load can double its time, and the model would put that
# down to the cell's axis values and extrapolate it.
_FULL_WEIGHT_SECONDS = 0.5
_REPORT_DELAY_SECONDS = 1.5  # a pod reports short cells late, so one that seems to have run for less may have ended
# Noise is the standard deviation of log-duration between cells with the same features.
_PRIOR_NOISE = 0.25
_PRIOR_NOISE_WEIGHT = 4  # how many results that prior counts for
_MIN_NOISE = 0.04
_PRIOR_FAMILY_WEIGHT = 2  # how many columns the prior for a family's variance counts for
_MAX_GPU_KINDS, _MAX_PODS = 8, 24  # further GPU kinds and pods get no column, and count as typical
_PROGRESS_NOISE = 0.3  # the further noise of a duration that comes from a progress bar
_MAX_RUNNING = 48
_MAX_UNCERTAINTY_CELLS = 3000
_RANK_STDS = 1.0  # standard deviations added to a cell's rank, so that a cell that may be long starts early
# The prior is wide, so that results soon overrule it. A forecast made before any result uses a narrower prior.
_UNMEASURED_ERROR_SCALE = 0.3
# Once anything is measured, the overall scale is left to the measurements. Otherwise part of an estimate's common error
# would be put down to the first cells' axis values, and would stay in the other cells' predictions.
_FREE_SCALE_STD = 20
# Among n cells, a cell takes n ** crowding times as long as alone: 0 if they only wait, 1 if one fills the GPU.
_PRIOR_CROWDING, _PRIOR_CROWDING_STD = 0.25, 0.35
_RESIDUAL_CARRY_OVER = 0.7  # the fraction of a cell's residual in an earlier run that is expected again


@dataclass(frozen=True, slots=True)
class Timing:
    """A cell that took `seconds`, or has run for `seconds` so far. `expected` is its total by its progress bar."""

    row: int
    seconds: float
    gpu: str = ""
    pod: str = ""
    expected: float | None = None
    overlap: float | None = None  # how many cells its pod ran at once, on average; None stands for its `parallel`


def _log(seconds: float) -> float:
    return math.log(max(_MIN_SECONDS, seconds))


def _fullness(timing: Timing, parallel: Ints) -> float:
    return timing.overlap / int(parallel[timing.row]) if timing.overlap else 1


def _uncertainty(columns: Ints, values: Floats, covariance: Floats) -> Floats:
    """The standard deviation of each cell's predicted log-duration."""
    pairs = covariance[columns[:, :, None], columns[:, None, :]]
    stds: Floats = np.sqrt(np.maximum(0, np.einsum("ni,nij,nj->n", values, pairs, values)))
    return stds


@dataclass(frozen=True)
class Fit:
    """Predicted durations on the run's typical hardware so far, on a pod whose slots are all in use.

    `slowness` scales them to a given GPU and pod.
    """

    features: Features
    weights: Floats
    covariance: Floats
    noise: float
    logs: Floats  # each cell's predicted log-duration
    uncertainty: Floats  # the standard deviation of each of `logs`
    seconds: Floats  # each cell's expected duration
    ranks: Floats  # a high estimate of each duration, which sets the order of the queue
    measured: bool  # whether a result or a progress bar has been seen
    gpus: Mapping[str, float]  # the slowness of each GPU kind
    pods: Mapping[str, float]  # the further slowness of each pod
    parallel: Ints  # each cell's setting, for which its duration is predicted

    @property
    def scaled(self) -> bool:
        """Whether `seconds` rests on a measurement or the user's estimate. Otherwise it is only a placeholder."""
        return self.measured or self.features.estimated

    def slowness(self, gpu: str, pod: str = "") -> float:
        return self.gpus.get(gpu, 1) * self.pods.get(pod, 1)

    @cached_property
    def has_overlap(self) -> bool:
        return bool(self.parallel.max() > 1)

    @property
    def crowding(self) -> float:
        """Among n cells, a cell takes n ** crowding times as long as alone. The user's estimate holds for any n."""
        return min(1, max(0, float(self.weights[-1]))) if self.measured else 0

    def fullness(self, timing: Timing) -> float:
        """The fraction of its pod's slots that were in use."""
        return _fullness(timing, self.parallel)

    def left(self, running: Timing) -> float:
        """The median of the time left, given that the cell has not ended yet."""
        if running.expected is not None:
            return max(0, running.expected - running.seconds)
        mean = float(self.logs[running.row]) + math.log(self.slowness(running.gpu, running.pod))
        if running.overlap:
            mean += self.crowding * math.log(self.fullness(running))
        std = math.hypot(self.noise, min(1, float(self.uncertainty[running.row])))
        survival = _NORMAL.cdf((mean - _log(running.seconds)) / std)
        if survival < 1e-3:
            # The cell has run far longer than predicted, so the model no longer applies.
            return running.seconds * std / 3
        return max(0, math.exp(mean - std * _NORMAL.inv_cdf(survival / 2)) - running.seconds)

    def draw_errors(self, count: int, random: np.random.Generator) -> Floats:
        """`count` posterior samples of the errors in `weights`."""
        size = len(self.weights)
        # Antithetic pairs reduce the variance of the median.
        half = random.standard_normal((count // 2, size)) * (1 if self.measured else _UNMEASURED_ERROR_SCALE)
        return np.concatenate([half, -half]) @ np.linalg.cholesky(self.covariance + 1e-9 * np.eye(size)).T

    def logs_with(self, errors: Floats, rows: Ints) -> Floats:
        """The rows' `logs` for each sample of errors. Cells with the same features get the same error."""
        shifts: Floats = (errors[:, self.features.columns[rows]] * self.features.values[rows]).sum(axis=2)
        return self.logs[rows] + shifts

    def crowding_with(self, errors: Floats) -> Floats:
        return np.asarray(self.weights[-1] + errors[:, -1]) if self.measured else np.zeros(len(errors))


class Durations:
    """The model. `params` lists the cells to run, and may also list cells that only earlier runs had."""

    def __init__(
        self,
        params: Sequence[Mapping[str, str]],
        estimates: Sequence[float | None],
        pools: Ints | None = None,
        parallel: Ints | None = None,
        shards: Ints | None = None,
    ) -> None:
        features = self._features = Features(params, estimates, pools, shards)
        self._first_gpu = features.add_family(_MAX_GPU_KINDS, 0.6)
        self._first_pod = features.add_family(_MAX_PODS, 0.1)
        self._earlier_column = features.add_family(1, 0.5)
        features.add_family(1, _PRIOR_CROWDING_STD, _PRIOR_CROWDING)  # the last column
        self._parallel = np.ones(len(params), dtype=np.intp) if parallel is None else parallel
        self._gpus: dict[str, int] = {}
        self._pods: dict[str, int] = {}
        size = len(features.prior_means)
        self._prior_means, self._family = np.array(features.prior_means), np.array(features.family)
        self._prior_variances = np.array(features.prior_stds) ** 2
        self._variances, self._noise = self._prior_variances.copy(), _PRIOR_NOISE
        self._gram, self._moment, self._sum_of_squares = np.zeros((size, size)), np.zeros(size), 0.0
        # How many results each GPU kind and pod has given, with the total in column 0.
        self._hardware_counts, self._earlier_hardware_counts = np.zeros(size), np.zeros(size)
        self._earlier_results: dict[int, tuple[Floats, float]] = {}
        self.count = 0
        self._effective_count = 0.0  # `count`, with very short results counting for less
        # Ties are broken at random, so that the first cells to run differ on every axis.
        self._tie_breakers = np.random.default_rng(0).random(len(params)) * 1e-6

    def _vector(self, timing: Timing) -> Floats:
        vector = np.zeros(len(self._prior_means))
        vector[self._features.columns[timing.row]] = self._features.values[timing.row]
        vector[-1] = math.log(_fullness(timing, self._parallel))
        for name, known, first, limit in (
            (timing.gpu, self._gpus, self._first_gpu, _MAX_GPU_KINDS),
            (timing.pod, self._pods, self._first_pod, _MAX_PODS),
        ):
            if name and name not in known and len(known) < limit:
                known[name] = min(set(range(first, first + limit)) - set(known.values()))
            if name in known:
                vector[known[name]] = 1
        return vector

    def learn(self, timing: Timing, *, earlier: bool = False) -> None:
        """Add a result. `earlier` means that it came from other commands or files, so its scale may differ."""
        vector, target = self._vector(timing), _log(timing.seconds) - self._features.offset[timing.row]
        vector[self._earlier_column] = earlier
        (used,) = vector.nonzero()
        values = vector[used]
        sample_weight = min(1, max(_MIN_SECONDS, timing.seconds) / _FULL_WEIGHT_SECONDS)
        self._gram[used[:, None], used] += sample_weight * (values[:, None] * values)
        self._moment += sample_weight * vector * target
        self._sum_of_squares += sample_weight * target**2
        self._count_hardware(self._earlier_hardware_counts if earlier else self._hardware_counts, vector)
        self.count += 1
        self._effective_count += sample_weight
        if earlier:
            self._earlier_results[timing.row] = vector, target

    def _count_hardware(self, counts: Floats, vector: Floats) -> None:
        hardware = slice(self._first_gpu, self._earlier_column)
        counts[hardware] += vector[hardware]
        counts[0] += 1

    def forget_pod(self, name: str) -> None:
        """Free a gone pod's column if all are in use. The pod's results then count as a typical pod's."""
        if name in self._pods and len(self._pods) == _MAX_PODS:
            column = self._pods.pop(name)
            self._gram[column] = self._gram[:, column] = self._moment[column] = self._hardware_counts[column] = 0

    def _posterior(self, *, measured: bool) -> tuple[Floats, Floats]:
        """The weights' mean and covariance. Each call also re-estimates the noise and each family's variance."""
        precision = 1 / self._variances[self._family]
        if measured:
            precision[0] = _FREE_SCALE_STD**-2
        covariance = np.linalg.inv(self._gram / self._noise**2 + np.diag(precision))
        weights = covariance @ (self._moment / self._noise**2 + precision * self._prior_means)
        # For each weight, the fraction that the results determine and the prior does not.
        determined = 1 - np.diag(covariance) * precision
        squared_error = self._sum_of_squares - 2 * weights @ self._moment + weights @ self._gram @ weights
        degrees_of_freedom = max(0, self._effective_count - determined.sum()) + _PRIOR_NOISE_WEIGHT
        noise_variance = (max(0, squared_error) + _PRIOR_NOISE_WEIGHT * _PRIOR_NOISE**2) / degrees_of_freedom
        self._noise = max(_MIN_NOISE, math.sqrt(noise_variance))
        squares = (
            np.bincount(self._family, (weights - self._prior_means) ** 2) + _PRIOR_FAMILY_WEIGHT * self._prior_variances
        )
        self._variances = squares / (np.bincount(self._family, determined) + _PRIOR_FAMILY_WEIGHT)
        return weights, covariance

    def _update_for_running(self, running: Timing, weights: Floats, covariance: Floats, *, measured: bool) -> None:
        """Update the posterior in place, from a cell's progress bar or else from the time that it has run so far."""
        vector, offset = self._vector(running), self._features.offset[running.row]
        gain = covariance @ vector
        variance = vector @ gain + self._noise**2
        if running.expected is not None:
            variance += _PROGRESS_NOISE**2
            weights += gain * (_log(running.expected) - offset - vector @ weights) / variance
            covariance -= np.outer(gain, gain) / variance
        elif running.seconds > _REPORT_DELAY_SECONDS and (measured or running.seconds > math.exp(offset)):
            score = max(-6, (offset + vector @ weights - _log(running.seconds)) / math.sqrt(variance))
            # An estimate whose scale is known is often right. So a cell counts against it only as it becomes overdue.
            part = min(1, max(0, -score)) if measured and self._features.estimated else 1
            hazard = _NORMAL.pdf(score) / (math.erfc(-score / math.sqrt(2)) / 2)
            weights += part * gain * hazard / math.sqrt(variance)
            covariance -= part * np.outer(gain, gain) * hazard * (hazard + score) / variance

    def _typical_hardware(self, running: Sequence[Timing]) -> Floats:
        """The fraction of the results and running cells that are on each GPU kind and pod."""
        total = self._hardware_counts.copy()
        for timing in running:
            self._count_hardware(total, self._vector(timing))
        if not total[0]:
            total = self._earlier_hardware_counts.copy()
        typical: Floats = total / max(1, total[0])
        typical[0] = 0
        return typical

    def fit(self, running: Sequence[Timing] = ()) -> Fit:
        features = self._features
        running = sorted(running, key=lambda timing: (timing.expected is None, -timing.seconds))[:_MAX_RUNNING]
        measured = self.count > 0 or any(timing.expected is not None for timing in running)
        for _ in range(2 if self.count else 1):
            weights, covariance = self._posterior(measured=measured)
        for timing in running:
            self._update_for_running(timing, weights, covariance, measured=measured)
        residuals = {
            row: _RESIDUAL_CARRY_OVER * (target - vector @ weights)
            for row, (vector, target) in self._earlier_results.items()
        }

        typical = self._typical_hardware(running if measured else ())
        gpu_part, pod_part = (slice(self._first_gpu, self._first_pod), slice(self._first_pod, self._earlier_column))
        gpus = {
            name: math.exp(weights[column] - typical[gpu_part] @ weights[gpu_part])
            for name, column in self._gpus.items()
        }
        pods = {
            name: math.exp(weights[column] - typical[pod_part] @ weights[pod_part])
            for name, column in self._pods.items()
        }
        # The typical hardware's effect moves into the intercept.
        weights[0] += typical @ weights
        covariance[0] += typical @ covariance
        covariance[:, 0] += covariance @ typical

        columns, values = features.columns, features.values
        logs = features.offset + np.einsum("ni,ni->n", weights[columns], values)
        logs[list(residuals)] += list(residuals.values())
        logs = np.clip(logs, -7, 20)
        # On a large grid a single cell's uncertainty matters little, so every cell gets the mean of a sample.
        stride = max(1, len(logs) // _MAX_UNCERTAINTY_CELLS)
        uncertainty = _uncertainty(columns[::stride], values[::stride], covariance)
        if stride > 1:
            uncertainty = np.full(len(logs), uncertainty.mean())
        if measured:
            seconds = np.exp(logs + self._noise**2 / 2)  # the mean of a log-normal
            ranks = seconds * np.exp(_RANK_STDS * np.minimum(uncertainty, 2) + self._tie_breakers)
        else:
            ranks = np.exp(logs + self._tie_breakers)
            if features.estimated:
                # The prior's own leanings, such as that a larger size takes longer, only set the order as yet.
                logs = np.clip(logs - np.einsum("ni,ni->n", self._prior_means[columns], values), -7, 20)
            seconds = np.exp(logs)
        measured_gpus = {name: value for name, value in gpus.items() if self._gram[self._gpus[name], self._gpus[name]]}
        return Fit(
            features,
            weights,
            covariance,
            self._noise,
            logs,
            uncertainty,
            seconds,
            ranks,
            measured,
            measured_gpus,
            pods,
            self._parallel,
        )
