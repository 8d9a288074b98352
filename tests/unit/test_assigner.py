"""Which pod gets which cells, with slots and with downloads."""

from fleetd.planner.estimates.durations import Timing
from fleetd.planner.model import Assign, PodView, Pool, Retire, RunningCell, Snapshot, TakeBack
from fleetd.planner.plan import plan
from fleetd.planner.queue import Queue
from fleetd.planner.work import Held
from fleetd.shared.offers import Offer
from fleetd.shared.spec import ProviderSettings, Recipe, RunSpec
from fleetd.shared.states import PodState

OFFER = Offer("a", "A40", 1, 48, 1.0)
BY_MODEL = {"affinity": ("model",), "recipe": Recipe(run="", prepare="load")}
DOWNLOADING = {"affinity": ("model",), "recipe": Recipe(run="", download="fetch")}


class Round:
    """Each letter of `models` is a cell of that model. All have been measured, at 100 s unless `seconds` has them."""

    def __init__(self, models, seconds=(), **spec):
        keys = {"name": "g", "results": "", "recipe": Recipe(run=""), "max_pods": 1, "budget": 1e6} | spec
        self.spec = RunSpec(provider=ProviderSettings(name="p", kind="runpod"), **keys)
        times = [dict(seconds).get(row, 100) for row in range(len(models))]
        self.queue = Queue(self.spec, [{"model": model} for model in models], times, [0] * len(models))
        for row, each in list(enumerate(times))[:50]:
            self.queue.learn(Timing(row, each, overlap=self.spec.parallel))
        self.queue.refit((), 0)
        self.queue.put(range(len(models)))
        self.models, self.pods = models, []

    def pod(self, name, running=(), waiting=(), left=100, **keys):
        self.queue.take([*running, *waiting])
        pod = PodView(name, PodState.WORKING, OFFER, **{"rate": 1, "share": 1e4, "margin": 45} | keys)
        pod.running = [RunningCell(Held(str(row), self.queue.work(row)), left=left) for row in running]
        pod.waiting = [Held(str(row), self.queue.work(row)) for row in waiting]
        pod.waiting_weight = sum(held.work.pod_seconds for held in pod.waiting)
        self.pods.append(pod)
        return self

    def play(self, **known):
        pool = Pool(0, self.spec, self.queue.lineup(0), self.queue.fit, self.pods, offers=[OFFER], **known)
        actions = plan(Snapshot(self.spec, [pool]), 0)
        self.given = {each.pod: [work.row for work in each.cells] for each in actions if isinstance(each, Assign)}
        self.taken = {each.pod: sorted(map(int, each.steps)) for each in actions if isinstance(each, TakeBack)}
        self.retired = [each.pod for each in actions if isinstance(each, Retire)]
        return self

    def models_on(self, pod):
        return "".join(self.models[row] for row in self.given[pod])


def test_a_slice_is_bounded_and_a_huge_grids_more_so():
    full = Round("a" * 1500).pod("p", [0], range(1, 1001)).play()
    assert not full.given
    assert not Round("a" * 1500).pod("p", [0], range(1, 951)).play().given
    assert len(Round("a" * 1000).pod("p", [0], range(1, 951)).play().given["p"]) == 49
    assert len(Round("a" * 1500).pod("p", [0], range(1, 881)).play().given["p"]) == 120
    assert len(Round("a" * 30_000).pod("p", [0], range(1, 31)).play().given["p"]) == 120


def test_a_slice_is_filled_over_several_rounds():
    waiting = 0
    while given := Round("a" * 3000).pod("p", [0], range(1, waiting + 1)).play().given:
        assert len(given["p"]) <= 150
        waiting += len(given["p"])
    assert waiting == 1000


def test_a_pod_holds_only_what_its_budget_pays_for():
    tight = Round("a" * 30, budget=0.35).pod("p", share=0.35).play()
    assert len(tight.given["p"]) == 10
    over = Round("a" * 30, budget=0.35).pod("p", [0], range(1, 30), share=0.35).play()
    assert over.taken == {"p": list(range(11, 30))}


def test_a_long_cell_is_moved_forward_by_taking_back_those_before_it():
    late = Round("a" * 13, {12: 2000}).pod("p", [0], [1, 2, 3, 4, 5, 12]).pod("q", [6], range(7, 12)).play()
    assert late.taken == {"p": [1, 2, 3, 4, 5]}


def test_a_pod_that_arrives_takes_half_of_the_fullest_slice():
    arrived = Round("a" * 14).pod("p", [0], range(1, 11)).pod("q", [11], [12, 13]).pod("new").play()
    assert (arrived.taken, arrived.retired) == ({"p": [1, 3, 5, 7, 9]}, [])


def test_an_idle_pod_waits_a_moment_for_the_link_of_a_pod_whose_cells_it_could_take():
    def retired(**link):
        return Round("aaaa", max_pods=2).pod("full", [0], [1, 2, 3], linked=False, **link).pod("idle").play().retired

    assert retired(is_reconnecting=True) == []
    assert retired() == ["idle"]


def test_few_cells_are_spread_over_the_pods_and_not_over_one_pods_slots():
    spread = Round("a" * 8, parallel=8).pod("p").pod("q").play()
    assert [len(cells) for cells in spread.given.values()] == [4, 4]


def test_a_pod_with_free_slots_takes_cells_that_wait_elsewhere():
    uneven = Round("a" * 9, parallel=4).pod("full", range(4), [4, 5, 6, 7]).pod("free", [8]).play()
    assert (uneven.taken, uneven.retired) == ({"full": [4, 6]}, [])


def test_free_slots_take_no_cell_of_another_model():
    mixed = Round("aaaaaab", parallel=4, **BY_MODEL).pod("p", range(4), [4, 5], left=50).pod("q", [6])
    assert not mixed.play(prepares={0: 10, 1: 10}).taken


def test_a_cell_that_must_run_alone_splits_no_others():
    alone = Round("a" * 9, parallel=4)
    alone.queue.run_alone([3])
    assert alone.pod("p").play().given["p"].index(3) in (0, 8)


def test_the_canary_fills_its_slots_with_one_model_and_after_a_failure_gets_one_cell():
    canary = Round("ab" * 10, parallel=4, canary=300, **BY_MODEL).pod("p").play()
    assert canary.models_on("p") in ("aaaa", "bbbb")
    failed = Round("ab" * 10, parallel=4, canary=300, **BY_MODEL)
    assert len(failed.pod("p", failed=[failed.queue.work(0)]).play().given["p"]) == 1


def test_every_model_is_on_one_pod_at_once_with_its_cells_together():
    placed = Round("abcd" * 3, **DOWNLOADING).pod("p").pod("q").play()
    slices = [placed.models_on(pod) for pod in "pq"]
    assert sorted(each[start : start + 3] for each in slices for start in (0, 3)) == ["aaa", "bbb", "ccc", "ddd"]


def test_a_pod_takes_its_next_model_over_in_time_to_download_it():
    def taken(left):
        ahead = Round("aaaaabbc", **DOWNLOADING).pod("p", [0], range(1, 7), prepared=[0]).pod("q", [7], left=left)
        return ahead.play(downloads={0: 60}).taken

    assert (taken(left=200), taken(left=80)) == ({}, {"p": [5, 6]})


def test_a_model_stays_where_it_is_downloaded_unless_another_pod_would_start_it_sooner():
    def idle_pod(download):
        placed = Round("abb", **DOWNLOADING).pod("p", [0], [1, 2], prepared=[0], downloaded=[0, 1]).pod("q", passed=1)
        placed.play(downloads={0: download, 1: download})
        return placed.taken, placed.retired

    assert idle_pod(download=500) == ({}, ["q"])
    assert idle_pod(download=20) == ({"p": [1, 2]}, [])


def test_only_a_long_run_moves_a_cell_that_is_not_yet_sure_to_be_late():
    def taken(unit):
        seconds = dict.fromkeys(range(13), unit) | {5: 2.5 * unit}
        late = Round("a" * 13, seconds).pod("p", [0], range(1, 6), left=unit).pod("q", [6], range(7, 13), left=unit)
        return late.play().taken

    assert (taken(unit=10), taken(unit=1000)) == ({}, {"p": [1, 2, 3, 4]})
