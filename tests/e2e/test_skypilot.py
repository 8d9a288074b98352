"""The `skypilot` provider: its life cycle on a stand-in `sky`, and its command lines in the real one's parser."""

import json
import subprocess
from functools import partial
from pathlib import Path

import pytest

from fleetd.daemon.runtime import open_provider
from fleetd.shared.errors import Refused, SoldOut, Unavailable, Unclear
from fleetd.shared.offers import Order, Status
from fleetd.shared.spec import Needs, ProviderSettings
from tests.conftest import lacking
from tests.e2e.anywhere import GATED, WAIT, grid_on, open_gate
from tests.standins.cloud import Fault
from tests.standins.sky import Sky
from tests.user import SCORE
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
NAME = "fleetd-00000000-00000001"
grid = partial(grid_on, provider="skypilot", gpu="L4")


@pytest.fixture
def sky(clouds):
    return clouds("skypilot")


@pytest.fixture
def command(tmp_path, user, monkeypatch):
    """The stand-in, with pods that never boot."""
    monkeypatch.setenv("HOME", user.env["HOME"])
    yield (sky := Sky(tmp_path / "sky", containers=False))
    sky.close()


def provider_of(sky, user, **settings):
    return open_provider(user.home, ProviderSettings(name="sky", **sky.config | settings), None)


def order_for(offer, needs):
    return Order(NAME, offer, needs, "", 600, 600, 3600, 60)


@pytest.mark.slow
def test_a_run_passes_a_sold_out_region_and_outlives_its_daemon(user, sky):
    sky.sold_out = {"us-east-1"}
    grid(user, 2, f'[ "$FROM_THE_JOB" ]; {GATED}', {"max": 2})
    assert "no such switch" in user.submit("--detach").stderr
    status = user.until(lambda status: status["cells"]["running"] == 2)
    assert [pod.row["region"] for pod in sky.live] == ["eu-central-1"] * 2
    assert status["burn_rate"] == pytest.approx(2 * 1.0064, rel=0.01)
    user.kill_daemon()
    for pod in sky.live:
        open_gate(pod)
    user("wait")
    assert (user.scores(), len(sky.ours), sky.live) == ([2, 4], 2, [])


@pytest.mark.slow
def test_launches_overlap_and_a_cancel_does_not_wait_for_them(user, sky):
    sky.provisioning = True
    grid(user, 3, SCORE, {"max": 3})
    user.submit("--detach")
    wait_for(lambda: len(sky.live) == 3)
    user("cancel", "--yes", code=None)
    assert (user.status()["state"], sky.live) == ("cancelled", [])


@pytest.mark.slow
def test_a_daemon_killed_during_a_launch_adopts_the_cluster(user, sky):
    sky.provisioning = True
    grid(user, 1, SCORE)
    user.submit("--detach")
    wait_for(lambda: sky.live)
    user.kill_daemon()
    sky.provisioning = False
    user("wait")
    assert (user.scores(), len(sky.ours), sky.live) == ([2], 1, [])


@pytest.mark.slow
def test_autodown_spares_a_pod_at_work_and_ends_one_whose_daemon_is_away(user, sky):
    sky.minute = 1
    grid(user, 1, SCORE, setup=WAIT, limits={"budget": 5, "lease": "3s"})
    user.submit("--detach")
    user.until(lambda status: status["_seconds"] > 12 and status["pods"]["each"][0]["state"] == "preparing")
    assert user("ssh", sky.ours[0].name, "echo $FROM_THE_JOB").stdout == "yes\n"
    user.kill_daemon()
    (pod,) = sky.ours
    open_gate(pod)
    wait_for(lambda: (pod.status, pod.ended_by) == ("TERMINATED", "itself"))


@pytest.mark.slow
def test_a_preempted_spot_cluster_costs_no_retry_and_a_stopped_one_is_fetched(user, sky):
    grid(user, 1, GATED, {"spot": True}, retries=0)
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    with sky.lock:
        sky.live[0].halt("TERMINATED")
    wait_for(lambda: sky.live and sky.live[0].box)
    open_gate(sky.live[0])
    user("wait")
    assert user.scores() == [2] and sky.ours[0].asked.use_spot and "it was outbid" in user.home.log.read_text()

    grid(user, 1, f"{GATED}; true")
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    user.kill_daemon()
    open_gate(pod := sky.live[0])
    wait_for(lambda: any(" exit " in file.read_text() for file in pod.folder.glob("volume/pod/data/markers/0*")))
    with sky.lock:
        pod.halt("EXITED")
    user("wait")
    assert (user.scores(), len(sky.ours), sky.live) == ([2], 3, [])


@pytest.mark.slow
def test_kubernetes_needs_no_budget_and_a_failed_launch_is_taken_down(user, sky):
    user.configure(skypilot=sky.config | {"infra": "k8s"})
    sky.on_create = lambda _: setattr(sky, "setup_fails", len(sky.ours) == 1)
    grid(user, 2, SCORE, limits={})
    user.submit()
    assert (user.scores(), user.status()["spend"], len(sky.ours), sky.live) == ([2, 4], 0, 2, [])
    assert "Failed to set up SkyPilot runtime" in user.home.log.read_text()


@pytest.mark.anyio
async def test_failures_are_told_apart_and_a_broken_listing_is_never_an_empty_one(command, user):
    provider, needs = provider_of(command, user), Needs(gpu=("L4",))
    order = order_for((await provider.offers(needs))[0], needs)
    for reply in ({"code": 1}, {"code": 0}, {"code": 0, "out": "{}"}, {"code": 0, "out": "[1]"}):
        command.faults.append(Fault("POST /status", 200, reply))
        with pytest.raises(Unavailable):
            await provider.pods([])
    command.faults.append(Fault("POST /status", 200, {"code": 1, "errors": "Starting a local server."}))
    assert await provider.pods([]) == []
    with pytest.raises(Refused, match="No such option"):
        await provider_of(command, user, options=["--fast-please"]).rent(order)
    with pytest.raises(Refused, match="install SkyPilot"):
        await provider_of(command, user, command="/no/sky").pods([])
    command.sell_out()
    with pytest.raises(SoldOut):
        await provider.rent(order)
    assert [offer.in_stock for offer in await provider.offers(needs)] == [False, True]
    command.sold_out, command.faults = set(), [Fault("POST /launch", 200, after=True), Fault("POST /down", 200)]
    with pytest.raises(Unclear):
        await provider.rent(order)
    with pytest.raises(Unavailable):
        await provider.release(NAME)
    assert [(pod.name, pod.status) for pod in await provider.pods([])] == [(NAME, Status.BROKEN)]
    command.expired = True
    with pytest.raises(Unavailable, match="ExpiredToken"):
        await provider.release(NAME)
    assert "ExpiredToken" in provider.notes[0]


@pytest.mark.anyio
async def test_offers_keep_to_the_region_and_the_memory_that_were_asked_for(command, user):
    async def offers(infra, **needs):
        return [(o.location, o.vram) for o in await provider_of(command, user, infra=[infra]).offers(Needs(**needs))]

    assert await offers("azure/eastus") == [("azure/eastus", 80)]
    assert await offers("azure", min_vram=80) == [("azure/eastus2", 80)]
    assert await offers("gcp/us-central1/us-central1-a") == [("gcp/us-central1/us-central1-a", 40)]
    assert (await offers("runpod", min_vram=24), await offers("k8s")) == ([("runpod/US", 32)], [("k8s", 24)])
    assert await offers("vast", gpu=("RTX 3080",)) == []
    assert await offers("vast", gpu=("RTX 3080 Ti",)) == [("vast/US", 12)]
    assert await offers("vast", gpu=("H100",)) == [("vast/US", 94)]
    provider = provider_of(command, user, infra=["runpod"])
    with pytest.raises(Refused, match="not enabled"):
        await provider.rent(order_for((await provider.offers(Needs()))[0], Needs()))


@pytest.mark.slow
@pytest.mark.anyio
async def test_every_command_line_means_to_the_real_parser_what_is_intended(command, user, boxes):
    python = ROOT / ".venv/skypilot/bin/python"
    lacking(not python.exists() and "SkyPilot is not installed; `make test-slow` installs it")
    for infra, needs in [
        ([], Needs(gpu=("L4",), spot=True, image="ghcr.io/me/evals:3", disk=80)),
        (["gcp/us-central1"], Needs()),
        (["k8s"], Needs(min_ram=32)),
        (["verda"], Needs()),
    ]:
        provider = provider_of(command, user, infra=infra)
        await provider.rent(order_for((await provider.offers(needs))[0], needs))
        await provider_of(command, user).pods([])
        await provider.resume(NAME)
        await provider.release(NAME)
    assert "can't stop itself" in provider.cautions[-1]
    # With no network at all, and with its usage reports off.
    done = subprocess.run(
        ["unshare", "-n", python, ROOT / "tests/sky_parser.py"],
        input=json.dumps(command.lines),
        env=user.env | {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1"},
        cwd=user.project,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    parsed = json.loads(done.stdout.splitlines()[-1])
    assert {each["command"] for each in parsed} == {"check", "list", "launch", "status", "start", "down"}
    spot, *others, unguarded = launches = [each for each in parsed if each["command"] == "launch"]
    assert (spot["use_spot"], spot["image_id"], spot["disk_size"]) == (True, "docker:ghcr.io/me/evals:3", 80)
    assert not unguarded["down"]
    for each in (spot, *others):
        assert (each["down"], each["idle_minutes_to_autostop"], each["wait_for"]) == (True, 1, "jobs")
    for each, pod in zip(launches, command.ours, strict=True):
        assert (each["cluster"], each["yes"], each["detach_run"], each["num_nodes"]) == (NAME, True, True, 1)
        assert (each["run"], each["identity"]) == (pod.asked.words[0], "NO_UPLOAD")
