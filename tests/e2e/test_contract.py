"""The contract in providers/base.py, for every provider, with real OpenSSH pods."""

from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from fleetd.daemon.runtime import open_provider
from fleetd.remote.link import Dialer
from fleetd.shared.errors import BadKey, LinkDown, NoFunds, SoldOut, Unavailable, Unclear
from fleetd.shared.offers import Order, Status
from fleetd.shared.spec import Needs, ProviderSettings
from fleetd.shared.ssh import ensure_key
from tests import slurm
from tests.conftest import REST, STANDINS, lacking
from tests.standins.cloud import Fault
from tests.standins.host import Host

pytestmark = pytest.mark.anyio
NAME = "fleetd-00000000-00000001"
CREATE = "POST /v2/pods|PUT .*/asks/.*|POST .*/launch"
LIST = "GET .*/(pods|instances/?)"
TERMINATE = "DELETE .*|POST .*/terminate"
every_cloud = pytest.mark.parametrize("rig", REST, indirect=True)


class Rig:
    boot_timeout = 600

    def __init__(self, home, settings, cloud=None):
        self.home, self.settings, self.cloud = home, settings, cloud
        self.provider = self.reopen()
        self.needs = Needs(gpu=("H100",), image="an/image", default_image=True) if cloud else Needs()

    def reopen(self):
        key = self.cloud and self.cloud.key
        return open_provider(self.home, self.settings, f"{self.cloud.token_id}:{key}" if self.is_a("modal") else key)

    def is_a(self, kind):
        return self.settings.kind == kind

    async def order(self):
        offer = (await self.provider.offers(self.needs))[0]
        return Order(NAME, offer, self.needs, ensure_key(self.home.ssh_key), 600, self.boot_timeout, 3600, 60)

    async def rent(self):
        return await self.provider.rent(await self.order())


@pytest.fixture
async def rig(request, user, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", user.env["HOME"])
    monkeypatch.setenv("MODAL_SERVER_URL", user.env["MODAL_SERVER_URL"])
    kind, real = request.param, "boxes" in request.fixturenames
    settings, cloud, host = ProviderSettings(name=kind, kind=kind), None, None
    if kind in STANDINS:
        cloud = STANDINS[kind](tmp_path / kind, containers=real)
        settings = ProviderSettings(**settings.model_dump() | cloud.config)
    elif kind == "slurm":
        lacking(slurm.why_unavailable())
        host = slurm.Cluster(tmp_path / "slurm")
        settings = ProviderSettings(name=kind, **host.config)
    elif kind == "ssh":
        host = Host(tmp_path / "host", ensure_key(user.home.ssh_key))
        (tmp_path / "known").write_text(host.known_host)
        files = {"identity_file": str(user.home.ssh_key), "known_hosts": str(tmp_path / "known")}
        settings = ProviderSettings(name=kind, kind=kind, hosts=[f"root@127.0.0.1:{host.port}"], **files)
    yield (rig := Rig(user.home, settings, cloud))
    await rig.provider.close()
    if host:
        host.stop()
    if cloud:
        cloud.close()
        assert not cloud.violations


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("rig", ["local", "ssh", "slurm", *STANDINS], indirect=True)
async def test_a_pod_is_rented_found_again_reached_and_released(boxes, rig):
    rented, provider = await rig.rent(), rig.reopen()
    with anyio.fail_after(90):
        while True:
            (listed,) = await provider.pods([rented.id])
            with suppress(LinkDown):
                if address := await provider.address(listed):
                    async with Dialer(rig.home).dial(provider.login_address(address, rig.needs)) as link:
                        hello, cards = await link.hello(), await link.cards()
                    break
            await anyio.sleep(0.2)
    assert (listed.id, listed.name, listed.status, hello.report.markers) == (rented.id, NAME, Status.UP, {})
    if rig.cloud:
        (unexpected,) = await provider.pods([])
        assert len(cards) == 1 and unexpected.rate == pytest.approx(rig.cloud.ours[0].rate)
    assert await provider.release(listed.id)
    await provider.release(listed.id)
    with anyio.fail_after(30):
        while going := await provider.pods([listed.id]):
            # Only Lambda lists a pod while it goes, and then it costs nothing.
            assert rig.is_a("lambda") and (going[0].status, going[0].rate) == (Status.TAKEN, 0)
    await provider.close()


@every_cloud
async def test_gpu_names_and_sizes_mean_the_same(rig):
    for name in ("H100", "h100 sxm5", "NVIDIA H100 80GB HBM3", "H100 80GB"):
        offers = await rig.provider.offers(Needs(gpu=(name,), min_vram=80))
        assert [(offer.label, offer.vram) for offer in offers] == [("H100 SXM", 80)]
    prices = [offer.price for offer in await rig.provider.offers(Needs(max_price=2))]
    assert prices == sorted(prices) and 0 < prices[0] <= prices[-1] <= 2


@every_cloud
async def test_every_page_is_read_and_a_pod_that_a_listing_lacks_is_asked_for(rig):
    rig.cloud.page_size = 2
    pods = [rig.cloud.add_pod(f"theirs{n}") for n in range(3)]
    assert sorted(listed.name for listed in await rig.provider.pods([])) == [pod.name for pod in pods]
    rig.cloud.faults.append(Fault(LIST, 200, {"pods": [], "instances": [], "data": []}))
    assert [listed.name for listed in await rig.provider.pods([str(pods[0].id)])] == ["theirs0"]


@pytest.mark.slow_after(1)
@every_cloud
async def test_a_broken_listing_is_never_an_empty_one(rig):
    nothing = {"pods": None, "instances": None, "data": {}}
    for status, body in [(200, "<html>"), (200, {"a": 1}), (200, nothing), (502, "<html>"), (None, None)]:
        rig.cloud.faults.append(Fault(LIST, status, body))
        with pytest.raises(Unavailable):
            await rig.provider.pods([])


@every_cloud
async def test_a_bad_key_or_an_error_proves_nothing_gone(rig):
    pod = str(rig.cloud.add_pod("theirs").id)
    rig.cloud.faults.append(Fault(TERMINATE, 500))
    with pytest.raises(Unavailable):
        await rig.provider.release(pod)
    rig.cloud.keys = set()
    with pytest.raises(BadKey, match=f"{rig.settings.kind.upper()}_API_KEY"):
        await rig.provider.pods([pod])
    with pytest.raises((BadKey, Unavailable)):
        await rig.provider.release(pod)


@pytest.mark.slow_after(2)
@every_cloud
@pytest.mark.parametrize("error", [SoldOut, NoFunds, Unclear])
async def test_a_create_that_fails_is_told_apart_and_not_repeated(rig, error):
    order, cloud = await rig.order(), rig.cloud
    if error is SoldOut:
        cloud.sell_out()
    cloud.balance *= error is not NoFunds
    cloud.faults += [Fault(CREATE, 500, after=True)] * (error is Unclear)
    with pytest.raises(error):
        await rig.provider.rent(order)
    assert cloud.count(CREATE) == 1
    assert [listed.name for listed in await rig.provider.pods([])] == [NAME] * (error is Unclear)


@every_cloud
async def test_retry_after_is_honoured(rig):
    rig.cloud.faults.append(Fault(LIST, 429, "Too many requests", headers={"Retry-After": 2}))
    with pytest.raises(Unavailable, match="rate limiting"):
        await rig.provider.pods([])
    await rig.provider.pods([])
    assert rig.cloud.calls[1][0] - rig.cloud.calls[0][0] >= 2


@pytest.mark.parametrize("rig", ["vast"], indirect=True)
async def test_vast_passes_over_poor_hosts_and_keeps_within_its_search_quota(rig):
    cloud, needs = rig.cloud, Needs(gpu=("a40",))
    cloud.asks[0].reliability, cloud.asks[1].inet_down, cloud.asks[2].inet_down_cost = 0.8, 20, 0.5
    cloud.searches_left = 1
    for _ in range(3):
        assert [offer.key for offer in await rig.provider.offers(needs)] == ["4"]
    for _ in range(2):
        with pytest.raises(Unavailable, match="until 00:00 UTC"):
            await rig.provider.offers(Needs(gpu=("H100",)))
    assert cloud.count("POST .*/bundles/") == 2 and await rig.provider.pods([]) == []


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["lambda"], indirect=True)
async def test_lambda_registers_its_key_once_and_launches_once_in_twelve_seconds(rig):
    rig.needs = rig.needs.model_copy(update={"regions": ("us-west-1",)})
    await rig.provider.rent(order := await rig.order())
    await rig.provider.rent(replace(order, name=f"{NAME[:-1]}2"))
    assert [pod.body["region_name"] for pod in rig.cloud.ours] == ["us-west-1"] * 2
    assert (len(rig.cloud.ssh_keys), rig.cloud.limited) == (2, 0)


@pytest.mark.parametrize("rig", ["runpod"], indirect=True)
async def test_runpods_tier_data_centres_and_volume(rig):
    rig.needs = rig.needs.model_copy(update={"community": True, "regions": ("us-2",)})
    assert (await rig.order()).offer.price == (await rig.rent() and rig.cloud.ours[0].price) == 2.99 / 2
    rig.needs = rig.needs.model_copy(update={"community": False, "volume": "v1"})
    await rig.rent()
    first, second = (pod.body for pod in rig.cloud.ours)
    assert (first["cloud"], first["dataCenterIds"]) == ("COMMUNITY", ["US-2"])
    assert second["mounts"] == {"network": [{"volumeId": "v1", "path": "/workspace"}]}
    assert second["env"]["FLEETD_CAN_PARK"] == "0"
    assert not (await rig.provider.offers(rig.needs.model_copy(update={"regions": ("AP-9",)})))[0].in_stock
