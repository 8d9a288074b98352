"""Which pod is sent which input, and when."""

import pytest

from fleetd.shared.spec import Recipe, Service
from tests.sim.cloud import SimLink
from tests.sim.inputs import GB, give_inputs
from tests.sim.runs import ran_once


def grid_with_inputs(h, inputs, cells_each, seconds=60, size=GB, **spec):
    h.grid([seconds] * (inputs * cells_each), **spec)
    names = h.cells_of["sim"]
    give_inputs(h, [names[first::inputs] for first in range(inputs)], size)
    return h.cloud.inputs


def errors(h):
    return dict(h.query("select json_extract(params, '$.cell'), error from cell where state = 'failed'"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("canary", [None, 300])
@pytest.mark.parametrize("cells_each", [1, 5])
@pytest.mark.parametrize("estimated", [True, False])
def test_four_inputs_on_four_pods_are_each_sent_once(h, canary, cells_each, estimated):
    inputs = grid_with_inputs(h, 4, cells_each, seconds=100, max_pods=4, canary=canary, estimated=estimated)
    inputs.seconds_a_gb = 100
    h.play()
    assert ran_once(h) and inputs.sent_bytes == 4 * GB
    assert len({pod for _, pod, _ in h.cloud.runs}) >= 3


@pytest.mark.slow
@pytest.mark.parametrize(("seconds_a_gb", "pods"), [(5, 3), (2000, 1)])
def test_an_input_goes_to_more_pods_only_if_that_is_worth_the_upload(h, seconds_a_gb, pods):
    inputs = grid_with_inputs(h, 1, 30, max_pods=3)
    inputs.seconds_a_gb, h.idle_allowance = seconds_a_gb, 500
    h.play()
    assert ran_once(h) and inputs.sent_bytes == pods * GB


def test_the_next_input_is_sent_while_cells_run_and_the_last_is_freed(h):
    inputs = grid_with_inputs(h, 4, 2, max_pods=1, canary=None)
    inputs.disk_bytes = 2.5 * GB
    h.play()
    assert ran_once(h) and inputs.sent_bytes == 4 * GB
    assert len({path for _, path, _, was_busy in inputs.uploads if not was_busy}) == 1


def test_a_disk_that_holds_one_input_gets_the_next_only_afterwards(h):
    inputs = grid_with_inputs(h, 3, 2, max_pods=1, canary=None)
    inputs.disk_bytes = 1.5 * GB
    h.play()
    assert ran_once(h) and len(h.cloud.ours) == 1 and inputs.sent_bytes == 3 * GB
    assert not any(was_busy for *_, was_busy in inputs.uploads)


def test_a_service_is_not_restarted_for_another_input(h, monkeypatch):
    groups, send = set(), SimLink.send

    async def record(link, orders):
        groups.update(staged.group for staged in orders.stage.values())
        return await send(link, orders)

    monkeypatch.setattr(SimLink, "send", record)
    grid_with_inputs(h, 3, 2, max_pods=1)
    h.spec = h.spec.model_copy(update={"recipe": Recipe(run="run", service=Service(run="serve"))})
    h.play()
    assert ran_once(h) and len(groups) == 1


def test_a_long_upload_has_a_reason_outlasts_the_lease_and_goes_on_after_a_crash(h):
    inputs = grid_with_inputs(h, 1, 1, lease=40)
    inputs.seconds_a_gb = 600

    async def script():
        await h.until(lambda: len(inputs.uploads) == 2)
        assert "uploading checkpoints/0: " in str(h.status()["pods"])
        h.kill()

    h.play(script)
    assert ran_once(h) and h.crashes and len(h.cloud.ours) == 1 and inputs.sent_bytes == GB


def test_a_changed_input_fails_only_its_own_cells_and_blames_no_pod(h):
    inputs = grid_with_inputs(h, 2, 6, max_pods=1)
    inputs.change(0)
    h.play()
    assert set(errors(h)) == set(h.cells_of["sim"][::2]) and h.count("done") == 6
    assert "checkpoints/0 has changed since it was submitted" in errors(h)["c0"]
    assert len(h.cloud.ours) == 1


def test_an_input_that_fits_no_pod_fails_its_cells_with_advice(h):
    grid_with_inputs(h, 1, 2, max_pods=1).disk_bytes = GB / 2
    h.play()
    assert len(errors(h)) == 2 and "Raise pods.disk" in errors(h)["c0"] and len(h.cloud.ours) == 1


def test_a_pod_whose_uploads_get_no_further_is_replaced(h):
    inputs = grid_with_inputs(h, 1, 1)
    inputs.is_always_corrupt = True

    async def script():
        await h.until(lambda: len(h.cloud.ours) == 2)
        inputs.is_always_corrupt = False

    h.play(script)
    assert h.state == "done" and "5 uploads of checkpoints/0 in a row got no further" in h.events


def test_a_pod_whose_upload_stands_still_is_replaced(h):
    inputs = grid_with_inputs(h, 1, 1, setup_timeout=60)
    inputs.seconds_a_gb = 10**6

    async def script():
        await h.until(lambda: len(h.cloud.ours) == 2)
        inputs.seconds_a_gb = 1

    h.play(script)
    assert h.state == "done" and "the upload of checkpoints/0 stood still for 1m" in h.events


def test_a_restarted_pod_is_sent_its_input_again(h):
    inputs = grid_with_inputs(h, 1, 4, max_pods=1, canary=None)
    h.cloud.on_create = lambda pod: setattr(pod, "restarts_at", pod.up_at + 50)
    h.play()
    assert h.state == "done" and len(h.cloud.ours) == 1 and inputs.sent_bytes == 2 * GB
