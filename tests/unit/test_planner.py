import random
from dataclasses import replace

import numpy as np
import pytest

from fleetd.planner.estimates import progress
from fleetd.planner.estimates.durations import Durations, Timing
from fleetd.planner.estimates.forecast import forecast
from fleetd.planner.estimates.playout import finish_times
from fleetd.planner.estimates.preview import Preview
from fleetd.planner.model import Assign, Grant, PodView, Pool, Rent, Snapshot
from fleetd.planner.plan import plan
from fleetd.planner.queue import Queue
from fleetd.shared.offers import Offer
from fleetd.shared.spec import CellSpec, Past, ProviderSettings, Recipe, RunSpec
from fleetd.shared.states import PodState
from tests.bench.scheduling import Trial

A40, H100 = Offer("a", "A40", 1, 48, 1.0), Offer("h", "H100", 1, 80, 3.0)
SPEC = RunSpec(
    name="g",
    results="",
    recipe=Recipe(run=""),
    provider=ProviderSettings(name="p", kind="runpod"),
    max_pods=4,
    budget=100,
)


def snapshot(estimates, pods=(), history=(), spec=None, **keys):
    spec = SPEC.model_copy(update=spec or {})
    params = [{"cell": f"c{n}"} | dict.fromkeys(spec.affinity, "alike") for n in range(len(estimates))]
    queue = Queue(spec, params, estimates, [0] * len(estimates), history)
    queue.put(range(len(estimates)))
    return Snapshot(
        spec, [Pool(0, spec, queue.lineup(0), queue.fit, pods, **{"offers": [A40], "may_rent": True} | keys)]
    )


def working(name, **keys):
    return PodView(name, PodState.WORKING, A40, **{"rate": 1, "share": 25, "margin": 45} | keys)


def preview(estimates, **spec):
    cells = [CellSpec(id=str(n), params={"cell": f"c{n}"}, estimate=each) for n, each in enumerate(estimates)]
    return Preview(SPEC.model_copy(update=spec), cells, [], {0: [A40]})


def test_the_previews_slices_hold_every_cell_and_go_by_duration():
    slices = preview([300, 100] + [1] * 800).slices(4)
    longest, second, third, fourth = map(len, slices)
    assert (slices[0][0], slices[1][0]) == (0, 1)
    assert longest < 50 < second < third == fourth
    assert sorted(row for rows in slices for row in rows) == list(range(802))


def test_idle_pods_get_the_longest_cells_first():
    actions = plan(snapshot([5, 50, 20, 1], [working("a"), working("b")], spec={"max_pods": 2}), 0)
    assert [each.cells[0].row for each in actions if isinstance(each, Assign)] == [1, 2]


def test_a_pod_near_its_time_limit_gets_only_what_fits_and_a_fresh_one_gets_anything():
    def first_cell(**keys):
        actions = plan(snapshot([500, 50], [working("a", **keys)], spec={"max_pods": 1}), 0)
        return next((each.cells[0].row for each in actions if isinstance(each, Assign)), None)

    assert [first_cell(passed=1, time_left=left) for left in (1000, 100, 10)] == [0, 1, None]
    assert first_cell(time_left=10) == 0


def test_no_pod_is_rented_that_cannot_repay_its_boot():
    def rents(estimates):
        return any(isinstance(each, Rent) for each in plan(snapshot(estimates, [working("a")], boot=300), 0))

    assert rents([100] * 20) and not rents([20] * 20)


@pytest.mark.parametrize(("prepare", "takers"), [(500, ["a", "b"]), (900, ["a"])])
def test_a_second_pod_takes_a_model_only_when_that_repays_its_prepare(prepare, takers):
    spec = {"max_pods": 2, "affinity": ("model",), "recipe": Recipe(run="", prepare="download")}
    pods = [working("a", prepared=[0]), working("b")]
    actions = plan(snapshot([100] * 20, pods, spec=spec, prepares={0: prepare}), 0)
    assert [each.pod for each in actions if isinstance(each, Assign)] == takers


@pytest.mark.parametrize(("within", "pods"), [(30_000, 1), (8000, 3), (3600, 7), (200, 16)])
def test_finish_within_takes_the_fewest_pods_that_meet_it(within, pods):
    assert preview([100] * 200, finish_within=within, max_pods=16).chosen().pods == pods


@pytest.mark.parametrize(("speedup", "bought"), [(None, A40), (2, A40), (5, H100)])
def test_offers_go_by_measured_work_for_a_dollar(speedup, bought):
    times = [(n, gpu, seconds) for n in range(10) for gpu, seconds in (("A40", 100), ("H100", 100 / (speedup or 1)))]
    history = [Past(params={"cell": f"c{n}"}, seconds=seconds, gpu=gpu) for n, gpu, seconds in times if speedup]
    (rent,) = plan(snapshot([None] * 10, history=history, offers=[A40, H100]), 0)
    assert rent.offer == bought


def test_shares_never_add_up_to_more_than_the_budget():
    for seed in range(100):
        draw = random.Random(seed)
        shares = [draw.uniform(0, 3) for _ in range(draw.randint(0, 3))]
        pods = [working(str(n), share=share, spent=share * draw.random()) for n, share in enumerate(shares)]
        held = {pod.name: pod.share for pod in pods}
        for action in plan(replace(snapshot([60] * 50, pods, spec={"budget": 10}), spent_on_gone=1), 0):
            if isinstance(action, Grant | Rent):
                held[getattr(action, "pod", "new")] = action.share
        assert 0 < sum(held.values()) <= 9 + 1e-9


def test_numeric_axes_extrapolate_and_a_reversed_estimate_is_overruled():
    sizes = [(model, context) for context in (1024, 2048, 4096, 8192, 65536) for model in (1, 2, 3)]
    params = [{"model": "abc"[model - 1], "context": str(context)} for model, context in sizes]
    truth = [model * context / 100 for model, context in sizes]
    for estimates in ([None] * 15, [1e4 / each for each in truth]):
        durations = Durations(params, estimates)
        for row in range(12):
            durations.learn(Timing(row, truth[row]))
        assert durations.fit().seconds[12:] == pytest.approx(truth[12:], rel=0.3)


def test_running_cells_teach_by_throughput_and_by_not_ending():
    durations = Durations([{"m": m, "s": s} for m in "ab" for s in "xyz"], [None] * 6)
    assert not durations.fit([Timing(0, 30)]).measured
    assert durations.fit([Timing(0, 30, expected=1000)]).seconds[1] == pytest.approx(1000, rel=0.3)
    durations.learn(Timing(0, 10))
    fit = durations.fit([Timing(3, 200)])
    assert fit.seconds[4] > 2 * fit.seconds[1]


def test_the_jitter_of_very_short_cells_is_not_extrapolated():
    durations = Durations([{"n": str(n)} for n in range(1, 401)], [None] * 400)
    for row, seconds in {399: 0.02, 398: 0.02, 397: 0.02, 396: 0.02, 250: 0.09, 200: 0.08}.items():
        durations.learn(Timing(row, seconds))
    assert max(durations.fit().seconds.max() for _ in range(10)) < 0.5


def test_very_short_cells_do_not_make_long_ones_look_predictable():
    durations = Durations([{"kind": "short"}] * 300 + [{"kind": "long"}] * 10, [None] * 310)
    typical = np.array([0.05] * 300 + [600] * 10)
    for row, seconds in enumerate(typical * np.random.default_rng(0).lognormal(0, 0.5, 310)):
        durations.learn(Timing(row, seconds))
    assert durations.fit().noise == pytest.approx(0.5, rel=0.2)


def test_a_very_short_cell_whose_end_is_reported_late_teaches_nothing():
    durations = Durations([{"n": str(n)} for n in range(1, 401)], [None] * 400)
    for row in range(380, 400):
        durations.learn(Timing(row, 0.02))
    expected = durations.fit().seconds[250]
    assert durations.fit([Timing(250, 0.9)]).seconds[250] == pytest.approx(expected, rel=0.1)
    assert durations.fit([Timing(250, 30)]).seconds[250] > 2 * expected


def test_the_forecast_is_bounded_by_the_longest_cell_and_by_the_work():
    free, alike = np.zeros((1, 2)), np.ones(2)
    assert finish_times(free, alike, np.array([[10.0, 1, 1]]), np.zeros(1)).max() == 10
    assert finish_times(free, alike, np.array([[3.0]]), np.array([9.0])).max() == 6
    assert forecast(snapshot([None] * 5), 0) is None
    ahead = forecast(snapshot([3600] * 8, boot=0), 0)
    assert ahead.seconds.low < 7200 < ahead.seconds.high and ahead.dollars.low < 8 < ahead.dollars.high


def bar(name, done, total, clock):
    return f"{name}: {100 * done // total:3}%|##   | {done}/{total} [{clock}<00:10, 1.0it/s]\t"


def test_only_the_bar_that_is_the_work_counts():
    throughput, log = progress.Throughput(), ""

    def after(more, elapsed):
        nonlocal log
        log += more
        throughput.note(progress.read("", log), elapsed, 0)
        return throughput.expected(elapsed)

    assert after(bar("Loading checkpoint shards", 1, 4, "00:05"), 6) is None
    assert after(bar("warm-up", 10, 10, "00:02"), 25) is None
    assert after(bar("", 1, 2, "00:01"), 27) is None
    assert after(bar("Running loglikelihood requests", 100, 1000, "01:00"), 90) == 630
    assert after("a line that is no bar\t", 100) == 630


def test_a_cells_own_progress_file_goes_before_any_bar():
    throughput = progress.Throughput()
    for text, elapsed in (("0/50\t", 20), ("0/50\t10/50\t", 30)):
        throughput.note(progress.read(text, bar("x", 9, 10, "00:09")), elapsed, 0)
    assert (throughput.expected(30), throughput.fraction, throughput.expected(71)) == (70, 0.2, None)


@pytest.mark.slow
def test_an_uneven_grid_on_paper_ends_sooner_than_any_simple_policy():
    trial = Trial("long-context", 0, "none").run()
    assert trial.now / trial.bound < min(trial.baselines())
