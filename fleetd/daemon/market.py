"""What a run can rent just now, and why it is waiting if it can't."""

import math
from collections.abc import Callable
from dataclasses import replace

import anyio

from fleetd.providers.base import Provider
from fleetd.shared.errors import NoFunds, ProviderError, SoldOut
from fleetd.shared.offers import Offer
from fleetd.shared.spec import RunSpec
from fleetd.shared.tasks import Backoff

_FRESH_SECONDS = 60


class Market:
    def __init__(self, spec: RunSpec, now: Callable[[], float]) -> None:
        self._spec, self._now = spec, now
        self.offers: list[Offer] = []
        self.reason: str | None = None
        self._seen_at = self._look_at = self._rent_at = -math.inf
        self._between_looks = Backoff(2, 30)
        self._between_failures = Backoff(2, 30)
        self._looking = False
        self._look_error = ""

    @property
    def open(self) -> bool:
        return self._rent_at <= self._now() < self._seen_at + _FRESH_SECONDS

    @property
    def shopped(self) -> bool:
        return self._seen_at > -math.inf

    def should_look(self) -> bool:
        """True once for each look, which the caller then makes."""
        if self._looking:
            return False
        self._looking = True
        return True

    async def look(self, provider: Callable[[], Provider]) -> None:
        await anyio.sleep(min(60, max(self._look_at - self._now(), self._rent_at - self._now(), provider().pace)))
        try:
            self.offers, self._seen_at = await provider().offers(self._spec.needs), self._now()
            if self.reason == self._look_error:
                self.reason = None
            if not self.offers:
                self.reason = f"waiting for stock: no offer on {self._spec.provider.name} meets the grid's needs"
            elif not any(offer.in_stock for offer in self.offers):
                self._note_no_stock()
        except ProviderError as error:
            self.reason = self._look_error = str(error)
        self._rent_at = min(self._rent_at, self._now())
        self._look_at = self._now() + self._between_looks.next()
        self._looking = False

    def rented(self) -> None:
        self.reason = None
        self._between_looks.reset()
        self._between_failures.reset()

    def failed(self, offer: Offer, error: ProviderError) -> None:
        if isinstance(error, SoldOut):
            self.offers = [replace(each, stock="none") if each.key == offer.key else each for each in self.offers]
            if not any(each.in_stock for each in self.offers):
                self._note_no_stock()
                self.reason = f"{self.reason} ({error})"
            return
        self.reason = f"waiting for funds: {error}" if isinstance(error, NoFunds) else str(error)
        self._rent_at = self._now() + self._between_failures.next()

    def _note_no_stock(self) -> None:
        provider, labels = self._spec.provider, list(dict.fromkeys(offer.label for offer in self.offers))
        names = ", ".join(labels[:4]) + (" or others that would do" if len(labels) > 4 else "")
        self.reason = f"waiting for stock: {provider.name} has no {'' if provider.paid else 'free '}{names}"
