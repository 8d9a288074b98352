"""The planner's one entry point: which pods go, which are rented, and who gets what."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fleetd.planner import health
from fleetd.planner.model import Abandon, Action, Finish, PassCanary, PodView, Rent, Retire, Shop, Snapshot
from fleetd.planner.money import DRAIN_MARGINS, FORCE_MARGINS, Purse
from fleetd.planner.slices import Dealer, spare
from fleetd.shared.offers import Offer
from fleetd.shared.states import LINKED, STARTING, Fault, PodState, RunState
from fleetd.shared.text import dollars, duration

SILENT_BOOT_TIMEOUTS = 3  # a pod that holds work is waited for this much longer than a new one
_SAMPLE = 3  # finished cells that it takes to judge a grid that has no estimate


def plan(snapshot: Snapshot, now: float) -> list[Action]:
    """Carry the actions out in order, then plan again."""
    purse = Purse(snapshot)
    offers = health.usable_offers(snapshot)
    open_offers = [offer for offer in offers if offer.in_stock]
    rate = next((offer.rate for offer in [*open_offers, *offers, *(pod.offer for pod in snapshot.pods)]), 0.0)
    room = _room(snapshot)
    wanted = purse.affordable(room, rate, _least_work(snapshot, now))

    if not snapshot.pods and (finish := _finish(snapshot, offers, wanted, purse)):
        return [finish]
    actions: list[Action] = [*purse.grants(held_back=wanted * rate)]
    leaving = [verdict for pod in snapshot.pods if (verdict := _verdict(snapshot, pod, purse))]
    if leaving := leaving or list(_unneeded(snapshot)):
        return actions + leaving
    if snapshot.in_canary and any(_is_healthy_canary(snapshot, pod, now) for pod in snapshot.pods):
        return [*actions, PassCanary()]
    if not snapshot.may_assign:
        return actions

    coming = _worth_renting(snapshot, wanted)
    active = [pod for pod in snapshot.pods if pod.active]
    actions += Dealer(snapshot, active, coming if open_offers else 0, purse, now).deal()
    allowed = min(coming, snapshot.spec.max_pods - len(snapshot.pods))
    if snapshot.in_canary:
        allowed = min(allowed, 1 - len(snapshot.pods))
    if allowed > 0:
        actions += list(_rentals(snapshot, open_offers, allowed, wanted, purse)) or [Shop()]
    elif not snapshot.pods:
        # The only offers that the money can pay for are sold out.
        actions.append(Shop())
    return actions


def _unstarted(snapshot: Snapshot) -> int:
    return len(snapshot.queue) + sum(len(spare(pod)) for pod in snapshot.pods)


def _room(snapshot: Snapshot) -> int:
    """How many more pods would have a cell to run."""
    if snapshot.ending or not health.may_replace(snapshot):
        return 0
    active = [pod for pod in snapshot.pods if pod.active]
    free = sum(not pod.waiting and not pod.running for pod in active)
    return max(0, min(snapshot.spec.max_pods - len(active), _unstarted(snapshot) - free))


def _least_work(snapshot: Snapshot, now: float) -> float:
    """The seconds that the money must last for a new pod to be of use, and to cut no running cell short."""
    shortest = [*snapshot.queue[-1:], *(held.work for pod in snapshot.pods for held in spare(pod)[-1:])]
    first_cell = (snapshot.boot or 0) + min(map(snapshot.seconds, shortest), default=0)
    return max([first_cell, *(snapshot.seconds_left(pod.running, now) for pod in snapshot.pods if pod.active)])


def _worth_renting(snapshot: Snapshot, wanted: int) -> int:
    """Of the pods wanted, those that would still find work once they have booted."""
    active = [pod for pod in snapshot.pods if pod.active]
    if snapshot.estimated:
        # The canary's cell is the shortest, and says little about the others.
        pace = max(snapshot.pace or 1, 1 if snapshot.finished < _SAMPLE else 0)
    else:
        pace = snapshot.pace or 0 if snapshot.finished >= _SAMPLE else 0
    if not (snapshot.spec.provider.paid and snapshot.boot and pace):
        return wanted
    weight = snapshot.queued_weight + sum(held.work.weight for pod in active for held in spare(pod))
    return max(0, min(wanted, 1 + int(weight * pace / snapshot.boot) - len(active)))


def _rentals(snapshot: Snapshot, offers: Sequence[Offer], allowed: int, wanted: int, purse: Purse) -> Iterator[Rent]:
    if not snapshot.may_rent:
        return
    avoid = health.bad_locations(snapshot)
    if snapshot.spec.provider.paid:
        # One at a time: each answer says whether the offer has more.
        for offer in offers[:1]:
            yield Rent(offer, purse.first_share(offer.rate, wanted), purse.margin(offer.rate), avoid)
        return
    used = Counter(pod.offer.key for pod in snapshot.pods)
    for _ in range(allowed):
        if free := [offer for offer in offers if offer.elastic or used[offer.key] < (offer.slots or 1)]:
            # Spread out, so that one bad host can't make the grid look bad.
            offer = min(free, key=lambda offer: (offer.location in avoid, used[offer.key]))
            used[offer.key] += 1
            yield Rent(offer, 0, 0, avoid)


def _finish(snapshot: Snapshot, offers: Sequence[Offer], wanted: int, purse: Purse) -> Finish | None:
    if snapshot.ending:
        return Finish(snapshot.ending)
    if not snapshot.queue:
        return Finish(RunState.DONE)
    if not health.may_replace(snapshot) or (snapshot.offers and not offers):
        return Finish(RunState.FAILED, "pod after pod failed, so no more were rented")
    cheapest = min((offer.rate for offer in offers), default=0)
    if not wanted and not purse.affordable(1, cheapest, _least_work(snapshot, 0)):
        budget = dollars(snapshot.spec.budget or 0)
        return Finish(RunState.OVER_BUDGET, f"what is left of the {budget} budget can't pay for another cell")
    return None


def _verdict(snapshot: Snapshot, pod: PodView, purse: Purse) -> Retire | Abandon | None:
    spec, left = snapshot.spec, purse.left(pod)
    if pod.state == PodState.PARKED and not pod.holds_work:
        return Retire(pod.name, "it stopped, with nothing to fetch")
    if pod.state == PodState.BOOTING and pod.in_state > spec.boot_timeout:
        return Retire(pod.name, f"it did not answer on SSH within {duration(spec.boot_timeout)}", Fault.BOOT)
    patience = spec.boot_timeout * (SILENT_BOOT_TIMEOUTS if pod.holds_work else 1)
    if pod.state in LINKED and pod.silent > patience:
        return Abandon(pod.name, f"it was lost: no answer on SSH for {duration(patience)}", Fault.LOST)
    if _is_out_of_money(snapshot, pod, purse):
        return Abandon(pod.name, "the budget ran out before it was drained")
    if not pod.active:
        return None
    if snapshot.ending:
        return Retire(pod.name, f"the run was {snapshot.ending}")
    if left <= DRAIN_MARGINS * pod.margin:
        return Retire(pod.name, "its share of the budget is used up")
    if pod.state == PodState.PREPARING and pod.in_state > spec.boot_timeout + 2 * spec.setup_timeout:
        return Retire(pod.name, "it never got through its setup", Fault.HOST)
    if health.is_bad(snapshot, pod):
        return Retire(pod.name, f"{len(pod.failed)} different cells in a row failed on it", Fault.CELLS)
    return None


def _is_out_of_money(snapshot: Snapshot, pod: PodView, purse: Purse) -> bool:
    left = purse.left(pod)
    if pod.state not in (PodState.DRAINING, PodState.PARKED) or left >= 1.5 * FORCE_MARGINS * pod.margin:
        return False
    if pod.overdrawn:
        # The budget's limit has been passed already, so its results get one fair try.
        return pod.in_state >= snapshot.spec.boot_timeout
    if pod.state == PodState.PARKED:
        return all(other.state == PodState.PARKED for other in snapshot.pods)
    return left <= FORCE_MARGINS * pod.margin


def _unneeded(snapshot: Snapshot) -> Iterator[Retire]:
    """Pods that are still starting when no cell is left for them. The furthest along are kept."""
    starting = [pod for pod in snapshot.pods if pod.state in STARTING and not pod.holds_work]
    if any(pod.waiting for pod in snapshot.pods if not pod.ready):
        return
    starting.sort(key=lambda pod: pod.state != PodState.PREPARING)
    for pod in starting[_unstarted(snapshot) :]:
        yield Retire(pod.name, "nothing is left for it")


def _is_healthy_canary(snapshot: Snapshot, pod: PodView, now: float) -> bool:
    started = pod.running.started_at if pod.running and pod.ready else None
    return started is not None and now - started >= (snapshot.spec.canary or 0)
