"""Brings a pod into line with what its provider says."""

import math

from fleetd.daemon.state import events
from fleetd.daemon.state.pod import AddressLookup, LivePod
from fleetd.daemon.state.transitions import costs, parking, pods
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.planner import blame
from fleetd.planner.blame import Blame
from fleetd.shared.offers import Listed, Status
from fleetd.shared.states import LINKED, STARTING, Fault, PodState
from fleetd.shared.text import dollars, mask, tail

_ABSENCES = 2  # listings in a row that must lack a pod that we did not terminate
_LONGEST_GAP_SECONDS = 40  # between listings; in a longer one, a pod can come, bill and end unseen
_PRICE_TOLERANCE = 1.001
_LONGEST_PULL_SECONDS = 2 * 3600  # from then on, a pull's progress no longer restarts the boot timeout


@transition.register
def _listed(event: events.Listed, now: float) -> None:
    observe(event.pod, event.listed, event.asked_at, now)


def observe(pod: LivePod, listed: Listed, asked_at: float, now: float) -> None:
    row = pod.row
    moved = listed.address != (pod.listed.address if pod.listed else None)
    was_queued = pod.is_listed(Status.QUEUED)
    pod.listed, pod.absences, row.provider_id = listed, 0, listed.id
    row.location = listed.location or row.location
    pod.stop_time.at = pod.stop_time.at or listed.stop_at
    if not pod.ledger.is_open:
        costs.set_ledger(pod, pod.ledger.reopen(row.rate, row.created_at))
    if listed.status == Status.UNKNOWN:
        return
    pod.ends_at = math.inf if listed.time_left is None else now + listed.time_left
    if listed.status not in (Status.STOPPED, Status.TAKEN):
        costs.note_price(pod, listed, now)
    if pod.state == PodState.REQUESTED:
        pod.market.rented()
        pods.move(pod, PodState.BOOTING, _describe(pod))
    if listed.status == Status.TAKEN:
        costs.note_stop(pod, listed.rate, now)
        pods.abandon(pod, blame.for_being_taken(pod.offer))
    elif listed.status == Status.STOPPED:
        _observe_stopped(pod, listed, asked_at, now)
    elif listed.status != Status.ENDED:
        _observe_up(pod, listed, asked_at, now)
    elif pod.state != PodState.DRAINING:
        pods.retire(pod, blame.for_ending(listed.detail, unseen=pod.unwatched))
    if not pod.order:
        row.seen_at = now
    if listed.status == Status.QUEUED and pod.state in LINKED:
        pod.note = listed.detail
    elif was_queued:
        pod.note = None
    if moved and (not pod.link or listed.status == Status.ENDED) and pod.state in LINKED:
        pod.interrupt()


def _describe(pod: LivePod) -> str:
    offer, row = pod.offer, pod.row
    words = ["spot", offer.label] if offer.spot else [offer.label]
    if row.location:
        words += ["in" if offer.paid else "on", row.location]
    if offer.paid and pod.run.spec.other_providers:
        words += ["on", offer.provider]
    if row.rate:
        words += ["at", f"{dollars(row.rate)}/h"]
    return " ".join(words)


def _observe_up(pod: LivePod, listed: Listed, asked_at: float, now: float) -> None:
    costs.note_listed(pod, listed, asked_at, now)
    note_pull(pod, listed.pull_progress, now)
    price, limit = pod.row.rate - pod.offer.disk_price, pod.pool.spec.needs.max_price
    if pod.state == PodState.PARKED:
        parking.note_started(pod)
    elif pod.state == PodState.BOOTING and listed.status == Status.BROKEN:
        why = f": {listed.detail}" if listed.detail else ""
        pods.retire(pod, Blame(f"{pod.offer.provider} reports that it failed to start{why}", Fault.BOOT))
    elif pod.state in STARTING and limit and price > limit * _PRICE_TOLERANCE:
        pods.retire(pod, Blame(f"it is billed at {dollars(price)}/h, which is over max_price", Fault.HOST))


def _observe_stopped(pod: LivePod, listed: Listed, asked_at: float, now: float) -> None:
    if pod.link or (pod.parked and now < pod.parked.starting_until):
        # A listing can lag behind a start.
        return
    run, unseen = pod.run, pod.unwatched
    costs.note_stop(pod, listed.rate, now)
    costs.note_listed(pod, listed, asked_at, now)
    if pod.parked:
        pod.parked.starting_until = 0
    elif pod.state in LINKED:
        expected = bool(pod.ledger.guess or run.disk_full or pod.row.was_parked or run.spec.drill or pod.kept)
        if why := blame.for_stopping(booting=pod.state == PodState.BOOTING, unseen=unseen, expected=expected):
            pods.blame(pod, why)
        storage = f"; its disk costs {dollars(listed.rate)}/h" if listed.rate else ""
        pods.move(pod, PodState.PARKED, f"found stopped{storage}")
        pod.address_lookup = AddressLookup()


@transition.register
def _missing(event: events.Missing, now: float) -> None:
    pod, row, asked_at = event.pod, event.pod.row, event.asked_at
    if row.provider_id is None and asked_at - max(pod.missed_at, row.created_at) > _LONGEST_GAP_SECONDS:
        pod.unwatched = True
    pod.missed_at = asked_at
    if pod.link or not (event.was_terminated or row.seen_at or asked_at >= pod.listed_by):
        return
    pod.absences += 1
    if not event.was_terminated and pod.absences < _ABSENCES:
        pod.account.wakeup.set()
        return
    terminated_at = pod.terminating.confirmed_at if pod.terminating and event.was_terminated else None
    if row.provider_id is None and not pod.unwatched:
        costs.set_ledger(pod, pod.ledger.never_listed(asked_at))
    elif terminated_at and (row.seen_at or 0) <= terminated_at:
        # No listing has had it since its terminate was confirmed, so its bill had ended by then.
        costs.set_ledger(pod, pod.ledger.close(terminated_at))
    else:
        costs.note_stop(pod, None, now)
    pod.vanished = True
    pod.interrupt()


@transition.register
def _reappeared(event: events.Reappeared, now: float) -> None:
    pod, run, listed = event.pod, event.run, event.listed
    run.gone.remove(pod)
    pods.recount_gone(run, now)
    run.take_pod(pod)
    pod.row.gone_at, pod.row.provider_id = None, listed.id
    pod.vanished, pod.absences, pod.controlled, pod.heard_at = False, 0, True, now
    costs.set_ledger(pod, pod.ledger.reopen(listed.rate or pod.row.rate, pod.row.created_at))
    pods.move(pod, PodState.TERMINATING, "it turned up in a later listing")


@transition.register
def _bill_read(event: events.BillRead, now: float) -> None:
    earlier = [interval for each in event.run.store.earlier_leases(event.pod) for interval in each.ledger.intervals]
    costs.set_ledger(event.pod, event.pod.ledger.with_bill(event.dollars, event.asked_at, earlier))


@transition.register
def _address_looked_up(event: events.AddressLookedUp, now: float) -> None:
    pod, lookup = event.pod, event.pod.address_lookup
    lookup.due_at = now + lookup.pauses.next()
    # An address can be missing for a moment while it still works, so the last one is kept.
    if event.address and event.address != lookup.address:
        lookup.address = event.address
        if not pod.link:
            pod.interrupt()
    elif not lookup.address and pod.state in LINKED and not (pod.booting and pod.booting.pull_progress):
        pod.note = f"{pod.offer.provider} has given it no SSH address"


@transition.register
def _boot_log_read(event: events.BootLogRead, now: float) -> None:
    pod, progress = event.pod, event.progress
    if not (booting := pod.booting):
        return
    if progress.failure:
        line = tail(progress.failure, 1)
        pods.retire(pod, Blame(f'it can\'t start. {pod.offer.provider} logs "{line}"', Fault.BOOT))
        return
    note_pull(pod, progress.pulling, now)
    booting.log_read_at, booting.log_read_after = now, pod.in_state
    if pod.in_state > pod.boot_timeout:
        pod.run.wakeup.set()


@transition.register
def _still_pulling(event: events.StillPulling, now: float) -> None:
    note_pull(event.pod, event.line, now)


def note_pull(pod: LivePod, line: str, now: float) -> None:
    """Each step of an image pull restarts the boot timeout, so only a pull that has stalled runs into it."""
    if not (booting := pod.booting) or not line or line == booting.pull_progress:
        return
    booting.pull_progress = line
    pod.note = mask(f'it is pulling its image: "{tail(line, 1)}"', pod.run.credentials.hidden)
    if now - pod.row.created_at < _LONGEST_PULL_SECONDS:
        pod.in_state = booting.log_read_after = 0
