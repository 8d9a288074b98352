"""Telling a bad host from a bad cell from a bad grid."""

from collections import Counter
from collections.abc import Sequence

from fleetd.planner.model import PodView, Snapshot, Work
from fleetd.shared.offers import Offer
from fleetd.shared.states import Fault

# Renting stops at MAX_STRIKES, so a grid that can't work costs two pods, and bad hosts get three tries.
STRIKES = {Fault.SETUP: 6, Fault.CELLS: 6, Fault.BOOT: 4, Fault.HOST: 4, Fault.REFUSED: 2, Fault.LOST: 1}
MAX_STRIKES = 12
SUSPECT_STREAK = 2  # from here on a pod gets one cell at a time, each unlike those that failed
BAD_STREAK = 5
BAD_NEW_STREAK = 3  # enough for a pod that never passed a cell, where others did and none is left to try
MAX_LOSSES = 3  # lost pods after which the cell itself is taken for the cause
_FAULTS_PER_OFFER = 2
_PROBE_CHOICE = 200


def may_replace(snapshot: Snapshot) -> bool:
    faults = sum(pod.fault not in (None, Fault.LOST) for pod in snapshot.past)
    return snapshot.strikes < MAX_STRIKES and faults < 2 * snapshot.spec.max_pods + 6


def bad_locations(snapshot: Snapshot) -> frozenset[str]:
    at_fault = (Fault.BOOT, Fault.HOST, Fault.CELLS)
    return frozenset(pod.location for pod in snapshot.past if pod.fault in at_fault and pod.location)


def usable_offers(snapshot: Snapshot) -> list[Offer]:
    """Best first. On one's own machines an offer is a host, so one that keeps failing is dropped."""
    faults = Counter(pod.offer for pod in snapshot.past if pod.fault not in (None, Fault.LOST))
    if snapshot.spec.provider.paid:
        refusals = Counter(pod.offer for pod in snapshot.past if pod.fault == Fault.REFUSED)
        offers = [offer for offer in snapshot.offers if refusals[offer.key] < _FAULTS_PER_OFFER]
        return sorted(offers, key=lambda offer: faults[offer.key] >= _FAULTS_PER_OFFER)
    doubts = Counter(pod.offer for pod in snapshot.past)
    offers = [offer for offer in snapshot.offers if faults[offer.key] < _FAULTS_PER_OFFER]
    return sorted(offers or snapshot.offers, key=lambda offer: doubts[offer.key])


def _proven_elsewhere(snapshot: Snapshot, pod: PodView) -> bool:
    return any(other.active and other.passed and other.location != pod.location for other in snapshot.pods)


def can_be_blamed(snapshot: Snapshot, pod: PodView) -> bool:
    """Another pod is worth a try only if it can be on another machine."""
    return snapshot.spec.provider.paid or _proven_elsewhere(snapshot, pod)


def is_suspect(snapshot: Snapshot, pod: PodView) -> bool:
    return len(pod.failed) >= SUSPECT_STREAK and (snapshot.spec.provider.paid or len(snapshot.offers) > 1)


def is_bad(snapshot: Snapshot, pod: PodView, *, out_of_work: bool = False) -> bool:
    unproven = out_of_work and not pod.passed and snapshot.finished > 0
    return len(pod.failed) >= (BAD_NEW_STREAK if unproven else BAD_STREAK) and can_be_blamed(snapshot, pod)


def leaves_its_failures(snapshot: Snapshot, pod: PodView) -> bool:
    """A pod that has passed nothing leaves its retries to another, unless that one would be a third."""
    if pod.passed or not pod.failed or not can_be_blamed(snapshot, pod) or not may_replace(snapshot):
        return False
    others_failed = snapshot.past or any(other.failed for other in snapshot.pods if other.name != pod.name)
    return snapshot.finished > 0 or not others_failed


def probe(pod: PodView, candidates: Sequence[Work]) -> Work:
    """The cell least like those that failed here, and of those the shortest."""
    failed = Counter(pair for work in pod.failed for pair in work.params.items())
    spread = candidates[:: -max(1, len(candidates) // _PROBE_CHOICE)]
    return min(spread, key=lambda work: sum(failed[pair] for pair in work.params.items()))
