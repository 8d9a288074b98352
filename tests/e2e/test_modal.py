"""The `modal` provider: the real SDK, against a stand-in on loopback."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from grpclib import Status as Code

from fleetd.daemon.runtime import open_provider
from fleetd.shared.errors import BadKey, NoFunds, Refused, SoldOut, Unavailable, Unclear
from fleetd.shared.offers import Order
from fleetd.shared.spec import Needs, ProviderSettings
from tests.conftest import STANDINS
from tests.e2e.anywhere import GATED, WAIT, grid_on, open_gate
from tests.standins.cloud import Fault
from tests.user import SCORE
from tests.waiting import wait_for

NEEDS = Needs(gpu=("L4",), image="an/image")
grid = partial(grid_on, provider="modal", gpu="L4")


@pytest.fixture
def modal(clouds):
    return clouds("modal")


@pytest.fixture
async def service(tmp_path, user, monkeypatch):
    """The stand-in with pods that never boot, a provider for it, and an order."""
    for name in ("HOME", "MODAL_SERVER_URL"):
        monkeypatch.setenv(name, user.env[name])
    cloud = STANDINS["modal"](tmp_path / "modal", containers=False)
    settings = ProviderSettings(name="modal", kind="modal", **cloud.config)
    provider = open_provider(user.home, settings, f"{cloud.token_id}:{cloud.key}")
    offer = (await provider.offers(NEEDS))[0]
    yield cloud, provider, Order("fleetd-00000000-00000001", offer, NEEDS, "a key", 600, 1, 3600, 60)
    await provider.close()
    cloud.close()
    assert not cloud.violations


@pytest.mark.slow
def test_a_run_outlives_its_daemon_and_its_token_stays_here(user, modal):
    grid(user, 2, f'[ "$FROM_THE_IMAGE" = me/evals:3 ]; {GATED}', {"max": 2, "image": "me/evals:3"})
    user.submit("--detach")
    status = user.until(lambda status: status["cells"]["running"] == 2)
    assert status["burn_rate"] == pytest.approx(sum(pod.rate for pod in modal.live))
    # What the whole budget would pay for.
    assert [pod.definition.timeout_secs for pod in modal.live] == [int(5 / 1.22 * 3600)] * 2
    user.kill_daemon()
    for pod in modal.live:
        open_gate(pod)
    user("wait")
    assert (user.scores(), len(modal.ours), modal.live) == ([2, 4], 2, [])
    assert user.status()["spend"] == pytest.approx(modal.ledger, rel=0.15)
    assert modal.key.encode() not in b"".join(pod.remains for pod in modal.ours) + user.every_byte()


@pytest.mark.slow
def test_waiting_for_a_gpu_costs_nothing_and_the_next_kind_is_tried(user, modal):
    modal.in_stock = {"L4"}
    grid(user, 1, SCORE, {"gpu": ["T4", "L4"], "boot_timeout": "8s"})
    user.submit()
    assert [pod.definition.resources.gpu_config.gpu_type for pod in modal.ours] == ["T4", "L4"]
    assert (user.scores(), modal.live) == ([2], [])
    assert user.status()["spend"] == pytest.approx(modal.ledger, rel=0.3)


@pytest.mark.slow
def test_a_sandbox_ends_itself_when_the_daemon_is_away(user, modal):
    grid(user, 1, SCORE, setup=WAIT, limits={"budget": 5, "lease": "3s"})
    user.submit("--detach")
    wait_for(lambda: modal.live and modal.live[0].box and any("job/setup" in c for c in modal.live[0].box.commands()))
    user.kill_daemon()
    open_gate(pod := modal.live[0])
    wait_for(lambda: (pod.status, pod.ended_by) == ("TERMINATED", "itself"))


@pytest.mark.slow
def test_with_a_token_from_modal_setup_and_no_database_reap_finds_sandboxes_by_their_tags(user, modal):
    tokens = user.env.pop("MODAL_TOKEN_ID"), user.env.pop("MODAL_TOKEN_SECRET")
    grid(user, 1, GATED)
    assert "modal setup" in user.submit(code=2).stderr
    profile = '[other]\n[lab]\nactive = true\nenvironment = "dev"\ntoken_id = "{}"\ntoken_secret = "{}"\n'
    Path(user.env["HOME"], ".modal.toml").write_text(profile.format(*tokens))
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    user.kill_daemon()
    for file in user.home.path.glob("fleetd.db*"):
        file.unlink()
    (pod,) = json.loads(user("pods", "--json").stdout)
    assert (pod["name"], pod["gpu"], pod["rate"]) == (modal.live[0].name, "L4", 1.22)
    user("reap", "--yes")
    assert (list(modal.apps), modal.live) == ([("dev", "fleetd")], [])


@pytest.mark.slow
def test_the_live_check_sees_a_sandbox_end_itself(user, modal):
    assert "the pod terminated itself" in user("doctor", "--provider", "modal", "--live", "--yes").stdout


@pytest.mark.anyio
async def test_creates_that_fail_are_told_apart(service):
    cloud, provider, order = service
    with pytest.raises(Refused, match="can't use the image"):
        await provider.rent(replace(order, needs=Needs(image="missing/image")))
    cloud.balance = 0
    with pytest.raises(NoFunds):
        await provider.rent(order)
    cloud.balance, cloud.in_stock = 1, set()
    with pytest.raises(SoldOut):
        await provider.rent(order)
    assert len(cloud.ours) == 1 and not cloud.live
    cloud.faults.append(Fault("SandboxCreate", Code.DATA_LOSS, after=True))
    with pytest.raises(Unclear):
        await provider.rent(order)
    assert [pod.name for pod in await provider.pods([])] == [order.name]


@pytest.mark.anyio
async def test_only_a_whole_answer_shows_a_sandbox_gone(service):
    cloud, provider, order = service
    cloud.page_size = 1
    ids = [(await provider.rent(replace(order, name=f"{order.name[:-1]}{n}", boot_timeout=60))).id for n in (1, 2)]
    assert [pod.id for pod in await provider.pods([])] == ids
    cloud.lagging = True
    assert [pod.id for pod in await provider.pods(ids[:1])] == ids[:1]
    cloud.faults.append(Fault("Sandbox(ListPage|Terminate)", Code.DATA_LOSS, times=math.inf))
    for call in (provider.pods(ids), provider.release(ids[0])):
        with pytest.raises(Unavailable):
            await call
    cloud.keys = set()
    with pytest.raises(BadKey, match="MODAL_TOKEN_ID"):
        await provider.pods(ids)


@pytest.mark.anyio
async def test_a_b300_is_sold_with_a_word_on_its_cuda(service):
    cloud, provider, order = service
    assert not provider.cautions
    (offer,) = await provider.offers(Needs(min_vram=200))
    await provider.rent(replace(order, offer=offer))
    assert (offer.label, offer.vram, offer.price) == ("B300", 288, pytest.approx(cloud.ours[0].price))
    assert "CUDA 13.1" in provider.cautions[0]
