import random

from fleetd.planner.forecast import finish_time, slices
from fleetd.planner.model import Assign, Grant, PodView, Rent, Snapshot, Work
from fleetd.planner.plan import plan
from fleetd.shared.offers import Offer
from fleetd.shared.spec import ProviderSettings, Recipe, RunSpec
from fleetd.shared.states import PodState

OFFER = Offer("a", "A40", 1, 48, 1.0)


def snapshot(weights, pods=(), budget=100, **keys):
    provider = ProviderSettings(name="p", kind="runpod")
    spec = RunSpec(name="g", results="", recipe=Recipe(run=""), provider=provider, max_pods=4, budget=budget)
    queue = [Work(key, weight) for key, weight in enumerate(sorted(weights, reverse=True))]
    return Snapshot(spec, queue, sum(weights), pods, **{"offers": [OFFER], "may_rent": True, "estimated": True} | keys)


def working(name, **keys):
    return PodView(name, PodState.WORKING, OFFER, **{"rate": 1, "share": 25, "margin": 45} | keys)


def test_slices_go_by_duration_and_shrink_toward_the_end():
    cut = slices(snapshot([100] * 4 + [1] * 400).queue, 4)
    weights = [sum(work.weight for work in slice_) for slice_ in cut]
    assert (len(cut[0]), len(cut[4]) > 30, weights[-1]) == (1, True, 1)
    assert weights[4:] == sorted(weights[4:], reverse=True)


def test_idle_pods_get_the_longest_cells_first():
    actions = plan(snapshot([5, 50, 20, 1], [working("a"), working("b")]), 0)
    assert [[work.weight for work in each.cells] for each in actions if isinstance(each, Assign)] == [[50], [20]]


def test_no_pod_is_rented_that_would_boot_too_late_to_help():
    def rents(weights):
        return any(isinstance(each, Rent) for each in plan(snapshot(weights, [working("a")], boot=300), 0))

    assert rents([100] * 20) and not rents([10] * 20)


def test_shares_never_add_up_to_more_than_the_budget():
    for seed in range(300):
        draw = random.Random(seed)
        shares = [draw.uniform(0, 3) for _ in range(draw.randint(0, 3))]
        pods = [working(str(n), share=share, spent=share * draw.random()) for n, share in enumerate(shares)]
        held = {pod.name: pod.share for pod in pods}
        for action in plan(snapshot([60] * 50, pods, budget=10, spent_on_gone=1), 0):
            if isinstance(action, Grant | Rent):
                held[getattr(action, "pod", "new")] = action.share
        assert 0 < sum(held.values()) <= 9 + 1e-9


def test_finish_time_is_bounded_by_the_longest_cell_and_by_the_work():
    assert (finish_time([10, 1, 1], 12, [0, 0]), finish_time([3] * 4, 12, [0, 0])) == (10, 6)
