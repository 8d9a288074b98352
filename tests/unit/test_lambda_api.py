"""The Lambda provider against the stand-in's API, with machines that never boot."""

import anyio
import pytest

from fleetd.providers.lambda_cloud.client import Lambda
from fleetd.shared.errors import AtLimit, BadKey, NoFunds, Refused, SoldOut, Unavailable, Unclear
from fleetd.shared.offers import Order, Status
from fleetd.shared.spec import Needs, ProviderSettings
from tests.standins import lambda_cloud as standin
from tests.standins.cloud import Fault

pytestmark = pytest.mark.anyio
NAME = "fleetd-00000000-00000001"
LAUNCH = "POST .*/launch"


@pytest.fixture
def api(tmp_path):
    cloud = standin.Lambda(tmp_path / "cloud", containers=False)
    yield cloud
    cloud.close()
    assert not cloud.violations
    assert not cloud.limited


@pytest.fixture
async def provider(api):
    provider = Lambda(ProviderSettings(name="lambda", kind="lambda", api_url=api.url), api.key, "")
    yield provider
    await provider.close()


async def order(provider):
    needs = Needs(gpu=("A10",))
    (offer,) = await provider.offers(needs)
    return Order(NAME, offer, needs, "ssh-ed25519 AAAA", 600, 600, 3600, 60)


async def test_the_whole_catalogue_has_the_right_names_and_sizes(provider):
    offers = await provider.offers(Needs(max_gpus=8))
    assert {offer.label: offer.vram for offer in offers} == {
        "RTX 6000": 24,
        "A10": 24,
        "RTX A6000": 48,
        "A100 PCIe": 40,
        "A100 SXM": 40,
        "H100 SXM": 80,
        "2x H100 PCIe": 160,
        "8x V100": 128,
        "8x A100 SXM": 640,
        "8x B200": 1440,
    }
    assert [offer.vram for offer in await provider.offers(Needs(gpu=("GH200",)))] == [96]


async def test_a_v100_is_left_out_for_cuda_13(provider):
    assert await provider.offers(Needs(gpu=("V100",), max_gpus=8, min_cuda="12.8"))
    assert not await provider.offers(Needs(gpu=("V100",), max_gpus=8, min_cuda="13.0"))


async def test_an_inactive_account_is_not_a_bad_key(provider, api):
    api.active = False
    with pytest.raises(NoFunds, match="inactive"):
        await provider.pods([])


async def test_a_403_from_a_proxy_is_not_a_bad_key(provider, api):
    api.faults.append(Fault("GET .*", 403, "<html>Access denied</html>"))
    with pytest.raises(Unavailable):
        await provider.pods([])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (400, "provider/internal-unavailable", Unavailable),
        (503, "provider/internal-unavailable", Unclear),
        (403, "global/forbidden", BadKey),
        (403, "global/invalid-address", NoFunds),
        (400, "global/invalid-parameters", Refused),
    ],
)
async def test_a_failed_launch_is_told_apart_by_its_code(provider, api, status, code, error):
    api.faults.append(Fault(LAUNCH, *standin.problem(status, "No.", code)))
    with pytest.raises(error):
        await provider.rent(await order(provider))


async def test_a_launch_over_the_quota_waits(provider, api):
    api.quota = 0
    with pytest.raises(AtLimit, match="Quota exceeded"):
        await provider.rent(await order(provider))


@pytest.mark.slow
async def test_a_region_that_had_no_capacity_is_tried_last(provider, api):
    api.full = {"us-east-1"}
    with pytest.raises(SoldOut):
        await provider.rent(await order(provider))
    assert (await provider.rent(await order(provider))).location == "us-west-1"


async def test_a_large_fleet_is_terminated_in_one_call_and_bills_nothing_while_it_goes(provider, api):
    api.terminating_seconds = 600
    ids = [api.add_pod(f"pod{n}").id for n in range(8)]
    async with anyio.create_task_group() as tasks:
        for pod_id in ids:
            tasks.start_soon(provider.release, pod_id)
    assert [(listed.status, listed.rate) for listed in await provider.pods(ids)] == [(Status.TAKEN, 0)] * 8
    api.terminating_seconds = 0
    assert await provider.pods(ids) == []
    assert len(api.calls) == 3


async def test_an_unhealthy_machine_says_so(provider, api):
    api.add_pod(NAME).unhealthy = True
    (listed,) = await provider.pods([])
    assert listed.status == Status.BROKEN and "unhealthy" in listed.detail
