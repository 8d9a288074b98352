"""When the provider itself should stop a pod. It is the only limit on a pod whose container never starts.

The provider may be late by its lag, so the stop time is that long before the end of the pod's share. In the last
stretch of the share the daemon keeps pushing the time back, so that the provider cuts no work or fetch short.
"""

from dataclasses import dataclass

from fleetd.billing.reserve import seconds_bought, seconds_kept_for_disk
from fleetd.shared.offers import Offer

_STEP_SECONDS = 30  # in the last stretch, how far ahead the time is set
_RENEW_SECONDS = 20  # and how near it may come before it is set again
_SOONEST_SECONDS = 10  # a time that has passed when it arrives is refused
_TOLERANCE_SECONDS = 5
_WATCHDOG_SECONDS = 10  # for a kept pod to terminate itself


@dataclass(frozen=True)
class Allowance:
    """What a pod may still spend."""

    offer: Offer
    share: float  # dollars
    seconds_left: float
    margin: float
    has_answered: bool = False  # on SSH, ever; if so it has a watchdog, which keeps back money for its disk
    is_linked: bool = False
    # When its watchdog terminates a kept pod. A stop that came first would leave its disk billing.
    kept_for: float | None = None


def _planned(allowance: Allowance, lag: float) -> float:
    seconds = allowance.seconds_left - lag - allowance.margin
    if not allowance.has_answered:
        seconds -= seconds_kept_for_disk(seconds_bought(allowance.share, allowance.offer.rate), allowance.offer)
    if allowance.kept_for is not None:
        return max(seconds, allowance.kept_for + 2 * _WATCHDOG_SECONDS, _STEP_SECONDS)
    return seconds


def stop_in(allowance: Allowance, lag: float) -> float:
    """Seconds from now."""
    if (planned := _planned(allowance, lag)) >= _STEP_SECONDS:
        return planned
    seconds = allowance.seconds_left if allowance.is_linked else min(allowance.seconds_left, _STEP_SECONDS)
    return max(_SOONEST_SECONDS, seconds)


def must_move(allowance: Allowance, lag: float, current: float) -> bool:
    """Whether a stop time that is `current` seconds away should be set again."""
    wanted = stop_in(allowance, lag)
    if allowance.kept_for is not None:
        return not allowance.kept_for + _WATCHDOG_SECONDS <= current <= wanted + _TOLERANCE_SECONDS
    if current < wanted - _TOLERANCE_SECONDS:
        return current < _RENEW_SECONDS or _planned(allowance, lag) >= _STEP_SECONDS
    # A pod can turn out dearer than its offer.
    latest = wanted if _planned(allowance, lag) >= _STEP_SECONDS else max(wanted, allowance.seconds_left)
    return current > latest + _TOLERANCE_SECONDS
