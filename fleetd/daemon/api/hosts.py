"""Asks the user's own hosts for their offers, before a run is submitted."""

from contextlib import AsyncExitStack
from dataclasses import asdict, replace

from fleetd.daemon.manager import Manager
from fleetd.protocol.submissions import OffersFound
from fleetd.shared.errors import Unavailable
from fleetd.shared.spec import Needs, ProviderSettings


async def ask_hosts(manager: Manager, settings: ProviderSettings, needs: Needs) -> OffersFound:
    """Logs in afresh, because a login that is still open would hide a key that has stopped working."""
    provider = manager.runtime.provider(settings, None)
    async with AsyncExitStack() as unless_kept:
        unless_kept.push_async_callback(provider.close)
        try:
            offers = [asdict(replace(offer, provider=settings.name)) for offer in await provider.offers(needs)]
        except Unavailable as error:
            return {"offers": [], "notes": [], "cautions": [], "error": str(error)}
        if (settings, None) not in manager.accounts:
            manager.account(settings, None, opened=provider)
            unless_kept.pop_all()
        return {"offers": offers, "notes": list(provider.notes), "cautions": list(provider.cautions), "error": None}
