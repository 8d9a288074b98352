"""The statistics of `compare`: against SciPy and statsmodels, in simulation, and on a handful of scores."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower

from fleetd.results.comparison import inference
from fleetd.results.comparison.inference import Mean

TRIALS = 3000


def flipped(up, down, same):
    return np.repeat([0.0, 1.0, 1.0], [up, down, same]), np.repeat([1.0, 0.0, 1.0], [up, down, same])


def assert_agrees(test, reference):
    assert test.p == pytest.approx(reference.pvalue, rel=1e-9)
    assert test.interval == pytest.approx(tuple(reference.confidence_interval()), rel=1e-9)


@pytest.mark.parametrize(("pairs", "are_samples"), [(3, False), (8, False), (10, True), (5000, True)])
def test_continuous_scores_get_scipys_paired_t_test(pairs, are_samples):
    random = np.random.default_rng(pairs)
    before = random.normal(size=pairs)
    after = before + random.normal(0.03, 0.5, pairs)
    assert_agrees(inference.paired(before, after, are_samples=are_samples), stats.ttest_rel(after, before))


@pytest.mark.parametrize("counts", [(30, 14, 156), (3, 7, 20), (400, 480, 9000)])
def test_right_and_wrong_answers_get_scipys_paired_t_test(counts):
    before, after = flipped(*counts)
    assert_agrees(inference.paired(before, after, are_samples=True), stats.ttest_rel(after, before))
    assert inference.flips(before, after) == counts[:2]


@pytest.mark.parametrize("counts", [(4, 0, 196), (1, 8, 500), (12, 3, 5), (5, 0, 0), (40, 0, 0), (0, 0, 200)])
def test_few_flips_get_mcnemars_exact_test(counts):
    up, down, same = counts
    test = inference.paired(*flipped(*counts), are_samples=True)
    assert test.p == pytest.approx(mcnemar([[same, up], [down, 0]], exact=True).pvalue)


def test_unpaired_scores_get_scipys_welch_test():
    random = np.random.default_rng(0)
    before, after = random.normal(0, 1, 12), random.normal(1, 3, 40)
    test = inference.unpaired(inference.mean_of(before), inference.mean_of(after))
    assert_agrees(test, stats.ttest_ind(after, before, equal_var=False))


def test_errors_with_no_count_of_samples_get_a_z_test():
    test = inference.unpaired(Mean(0.5, 0.03, math.inf), Mean(0.6, 0.04, math.inf))
    assert test.p == pytest.approx(2 * stats.norm.sf(2))
    assert test.interval == pytest.approx(stats.norm.interval(0.95, 0.1, 0.05))


def test_the_correction_is_statsmodels_holm():
    p_values = [*np.random.default_rng(0).random(20) ** 4, 0.01, 0.01, 1.0]
    assert inference.holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("comparisons", [1, 12])
def test_the_detectable_difference_has_the_power_that_statsmodels_gives(comparisons):
    before, after = flipped(40, 38, 322)
    smallest = inference.detectable(inference.paired(before, after, are_samples=True), comparisons)
    power = TTestPower().power(smallest / (after - before).std(ddof=1), nobs=400, alpha=0.05 / comparisons)
    assert power == pytest.approx(0.8, abs=0.002)


def coverage(test, truth):
    return np.mean([low <= truth <= high for low, high in (test().interval for _ in range(TRIALS))])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("samples", [200, 1000])
@pytest.mark.parametrize(("up", "down"), [(0.25, 0.25), (0.15, 0.05), (0.05, 0.05), (0.06, 0.02), (0.02, 0.4)])
def test_the_interval_holds_for_right_and_wrong_answers(samples, up, down):
    random = np.random.default_rng(1)

    def test():
        return inference.paired(*flipped(*random.multinomial(samples, [up, down, 1 - up - down])), are_samples=True)

    assert 0.93 <= coverage(test, up - down) <= 0.97


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("samples", [200, 1000])
@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda random, size: random.normal(3, 2, size), 3),
        (lambda random, size: random.exponential(2, size), 2),
        (lambda random, size: random.beta(0.5, 2, size), 0.2),
        (lambda random, size: random.binomial(4, 0.7, size) / 4, 0.7),
    ],
    ids=["normal", "skewed", "bounded", "averaged repeats"],
)
def test_the_interval_holds_for_continuous_scores(samples, draw, mean):
    random = np.random.default_rng(2)

    def test():
        return inference.paired(draw(random, samples), 1.5 * draw(random, samples), are_samples=True)

    assert 0.93 <= coverage(test, 0.5 * mean) <= 0.97


def test_the_interval_from_standard_errors_holds():
    random = np.random.default_rng(3)

    def test():
        return inference.unpaired(*(inference.mean_of(1.0 * (random.random(200) < rate)) for rate in (0.7, 0.8)))

    assert 0.93 <= coverage(test, 0.1) <= 0.97


def test_where_flips_are_rare_the_interval_errs_on_the_wide_side():
    random = np.random.default_rng(4)

    def test():
        return inference.paired(*flipped(*random.multinomial(200, [0.01, 0, 0.99])), are_samples=True)

    assert coverage(test, 0.01) >= 0.95


@pytest.mark.parametrize("size", [1, 0.25])
def test_the_interval_has_width_holds_the_difference_and_agrees_with_p(size):
    for up, down, same in itertools.product(range(31), range(16), [0, 1, 9, 1000]):
        if up + down + same < 2 or (up + down == 0 and size != 1):
            continue
        before, after = (size * side for side in flipped(up, down, same))
        test = inference.paired(before, after, are_samples=True)
        low, high = test.interval
        assert low < high and low <= (after - before).mean() <= high, (up, down, same)
        assert (test.p < 0.05) == (low > 0 or high < 0), (up, down, same)
        assert test.p > 0.05 or up + down > 5


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([0.5, 0.6], [0.6, 0.7001]),
        ([0.1, 0.2, 0.7], [0.2, 0.3, 0.8]),
        ([0.1, 0.2, 0.7], [0.1, 0.2, 0.7]),
        ([0, 0, 0, 0, 0], [1, 1, 1, 1, 1]),
        ([0, 0, 0, 0, 1], [1, 1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("are_samples", [True, False])
def test_a_handful_is_never_certain(before, after, are_samples):
    test = inference.paired(np.array(before, float), np.array(after, float), are_samples=are_samples)
    assert test.p > 0.05
    assert test.interval[0] <= 0 < test.interval[1]
    assert inference.detectable(test, 1) is None


def test_nothing_is_tested_where_nothing_shows_the_noise():
    assert inference.paired(np.array([0.1]), np.array([0.9]), are_samples=True) is None
    assert inference.paired(np.full(50, 0.3), np.full(50, 0.3), are_samples=True) is None
    assert inference.unpaired(Mean(0.1, 0, 9), Mean(0.9, 0, 9)) is None


def test_the_same_gain_on_many_samples_is_real_but_not_exact():
    before = np.random.default_rng(0).random(200)
    test = inference.paired(before, before + 0.1, are_samples=True)
    assert test.p < 1e-6
    assert 0.09 < test.interval[0] < 0.099 < 0.1 < test.interval[1]
