"""Asks a provider for its offers, before anything is rented."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import anyio

from fleetd.cli.client import Client
from fleetd.cli.terminal import Json, say
from fleetd.daemon.runtime import open_provider
from fleetd.protocol.submissions import AskHosts
from fleetd.providers.registry import KINDS
from fleetd.shared.errors import ProviderError, Unavailable, UserError
from fleetd.shared.home import Home
from fleetd.shared.offers import Offer
from fleetd.shared.sections import ONE_MACHINE
from fleetd.shared.spec import Needs, ProviderSettings
from fleetd.shared.tasks import Backoff
from fleetd.shared.text import dollars, suggestion

_RETRY_SECONDS = 15  # how long a paid provider that is down is retried
_RATE_LIMIT_SECONDS = 60  # the most that is added to that time when the provider asks for a pause
_GPU_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Catalogue:
    offers: list[Offer]
    notes: list[str]
    other_gpus: Sequence[str] = ()  # GPU types that the provider may have at other times
    cautions: Sequence[str] = ()


async def _fetch(home: Home, settings: ProviderSettings, key: str | None, needs: Needs, retry: bool) -> Catalogue:
    provider = open_provider(home, settings, key)
    backoff = Backoff(0.5, 4)
    began = time.monotonic()
    warned = False
    try:
        while True:
            try:
                offers = [replace(offer, provider=settings.name) for offer in await provider.offers(needs)]
                return Catalogue(offers, list(provider.notes), provider.catalogue, provider.cautions)
            except Unavailable as error:
                pause = max(backoff.next(), provider.call_interval)
                deadline = began + _RETRY_SECONDS + min(provider.call_interval, _RATE_LIMIT_SECONDS)
                if not (retry and settings.paid) or time.monotonic() + pause > deadline:
                    raise
                if not warned:
                    warned = True
                    say(f"{error}; trying again")
                await anyio.sleep(pause)
    except ProviderError as error:
        raise UserError(f"{error}. Nothing was rented.") from error
    finally:
        await provider.close()


def fetch_catalogue(
    home: Home, settings: ProviderSettings, key: str | None, needs: Needs, *, retry: bool = True
) -> Catalogue:
    """A provider's error is raised as a UserError, whose `__cause__` is the original."""
    return anyio.run(_fetch, home, settings, key, needs, retry)


def fetch_through_daemon(
    client: Client, settings: ProviderSettings, needs: Needs, ssh_agent: str | None
) -> Catalogue | None:
    """Has a running daemon ask the user's own hosts, so that the run can reuse its logins. None if that did not work.

    It starts no daemon. If the login failed, that daemon would keep the environment that the user is about to fix.
    """
    if not (KINDS[settings.kind].shares_logins and client.has_daemon()):
        return None
    if not (found := client.call(AskHosts(settings, needs, ssh_agent))):
        return None
    return Catalogue([Offer(**offer) for offer in found["offers"]], [], cautions=found["cautions"])


class NoOffers(NamedTuple):
    grid_key: str  # the key under `pods` that rules out every offer
    message: str


def explain_no_offers(home: Home, settings: ProviderSettings, key: str | None, needs: Needs) -> NoOffers:
    """Relaxes one need at a time, until the provider has an offer."""

    def offers_with(**changes: object) -> list[Offer]:
        return fetch_catalogue(home, settings, key, needs.model_copy(update=changes)).offers

    provider = settings.name
    everything = fetch_catalogue(home, settings, key, Needs(visible_gpus=needs.visible_gpus, any_slice=True))
    if needs.gpu and not any(offer.is_called(name) for name in needs.gpu for offer in everything.offers):
        labels = list(dict.fromkeys([*(offer.label for offer in everything.offers), *everything.other_gpus]))
        advice = suggestion(needs.gpu[0], labels) or f"; it has {', '.join(labels[:_GPU_NAMES_SHOWN]) or 'nothing'}"
        return NoOffers("gpu", f'{provider} has no GPU called "{needs.gpu[0]}"{advice}')
    if needs.max_price and (offers := offers_with(max_price=None)):
        cheapest = f"{offers[0].label} at {dollars(offers[0].price)}/h"
        return NoOffers("max_price", f"the cheapest pod that fits is {cheapest}; raise max_price")
    if needs.min_gpus and offers_with(min_gpus=1, max_gpus=1):
        return NoOffers("gpus", f"no suitable machine on {provider} has {needs.min_gpus} GPUs, and {ONE_MACHINE}")
    if (needs.min_cuda or needs.guessed_cuda) and offers_with(min_cuda=None, guessed_cuda=None):
        advice = "choose another GPU, or use software built for an older CUDA and set min_cuda to that version"
        return NoOffers("min_cuda", f"no suitable machine on {provider} supports CUDA {needs.image_cuda}; {advice}")
    grid_key = next((name for name in ("min_vram", "min_ram", "min_cuda") if getattr(needs, name)), "gpus")
    return NoOffers(grid_key, f'nothing on {provider} meets the needs under "pods"; `fleetd gpus` lists its offers')


def offer_json(offer: Offer) -> Json:
    return {
        "gpu": offer.alias or offer.gpu,
        "gpus": offer.gpus,
        "vram_gb": offer.vram,
        "price": offer.price,
        "stock": offer.stock,
        "host": offer.location or None,
        "slots": offer.slots,
        "provider": offer.provider,
        "spot": offer.spot,
    }
