"""Asks the user's own hosts for their offers, so that the run which is submitted next can reuse the logins."""

from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, replace

import anyio

from fleetd.daemon.manager import Manager
from fleetd.protocol.submissions import OffersFound
from fleetd.shared.errors import ProviderError
from fleetd.shared.spec import Needs, ProviderSettings

_ANSWER_SECONDS = 5  # so that a host that is down does not cost `submit` two whole timeouts


async def ask_hosts(manager: Manager, settings: ProviderSettings, needs: Needs) -> OffersFound | None:
    """Logs in afresh, because a login that is still open would hide a key that has stopped working."""
    provider, offers = manager.runtime.provider(settings, None), None
    async with AsyncExitStack() as unless_kept:
        unless_kept.push_async_callback(provider.close)
        with suppress(ProviderError), anyio.move_on_after(_ANSWER_SECONDS):
            offers = await provider.offers(needs)
        if offers is None or provider.notes:
            return None
        if (settings, None) not in manager.accounts:
            manager.account(settings, None, opened=provider)
            unless_kept.pop_all()
        named = [asdict(replace(offer, provider=settings.name)) for offer in offers]
        return {"offers": named, "cautions": list(provider.cautions)}
