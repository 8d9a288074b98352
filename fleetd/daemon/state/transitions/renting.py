"""Offers, the create call, and the stop time that is sent with it."""

import math
from dataclasses import asdict

from fleetd.billing.ledger import Ledger
from fleetd.billing.reserve import grace, seconds_bought, self_stop_in
from fleetd.daemon.state import events, stop_times
from fleetd.daemon.state.pod import LivePod
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.transitions import costs, listings, pods
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import warn, warn_once
from fleetd.planner.blame import Blame
from fleetd.planner.model import Rent
from fleetd.shared.errors import Refused, StopTimeRefused
from fleetd.shared.offers import Order, pod_name
from fleetd.shared.states import Fault, PodState
from fleetd.store.tables import Lease, Pod

_STOP_TIME_RETRY_SECONDS = 5


@transition.register
def _offers_requested(event: events.OffersRequested, now: float) -> None:
    event.market.begin_refresh()


@transition.register
def _offers_received(event: events.OffersReceived, now: float) -> None:
    event.market.end_refresh(event.answer, event.rent_interval)


def add_pod(run: LiveRun, rent: Rent, now: float) -> None:
    """The pod's name is stored before its controller makes the create call, which may bill even if it times out."""
    pool, offer = run.pools[rent.pool], rent.offer
    while run.store.pod(name := pod_name(run.runtime.home.id, run.runtime.serial())):
        pass
    row = Pod(name=name, offer=asdict(offer), location=offer.location, rate=offer.rate, created_at=now)
    row.needs, row.idle_limit = pool.spec.needs.model_dump(mode="json"), pool.spec.lease
    lease = Lease(pod=name, run_id=run.id, pool=pool.key, round=run.row.round, share=rent.share, margin=rent.margin)
    run.store.add(row)
    run.store.add(lease)
    pod = run.pods[name] = LivePod(row, lease, Ledger(), run, offer, pool, controlled=True, heard_at=now)
    costs.set_ledger(pod, Ledger.opened(offer.rate, now))
    settings, stop_in = pod.account.settings, stop_times.wanted_in(pod, now)
    pod.order = Order(
        name=name,
        offer=offer,
        needs=pool.spec.needs,
        public_key=run.runtime.public_key,
        lease=pool.spec.lease,
        boot_timeout=pod.boot_timeout,
        stop_in=self_stop_in(seconds_bought(rent.share, offer.rate), rent.margin),
        grace=grace(rent.margin),
        avoid=rent.avoid,
        environ=run.credentials.environ if settings.inherits else {},
        max_lifetime=seconds_bought(run.spec.budget or math.inf, offer.rate),
        stop_at=None if stop_in is None else now + stop_in,
    )
    if settings.capabilities.stops_itself:
        row.stops_at = now + pod.order.stop_in
    _warn_if_stop_times_are_refused(pod)


@transition.register
def _created(event: events.Created, now: float) -> None:
    pod = event.pod
    listings.observe(pod, event.listed, now, now)
    for note in pod.account.provider.notes if pod.offer.paid else ():
        warn_once(pod.run, note)
    _await_listing(pod, now)


@transition.register
def _create_unclear(event: events.CreateUnclear, now: float) -> None:
    pod = event.pod
    _await_listing(pod, now)
    if pod.state == PodState.REQUESTED:
        pod.market.failed(pod.offer, event.error)
    warn(pod, f"it may or may not have been created ({event.error}); listings will tell")


def _await_listing(pod: LivePod, now: float) -> None:
    provider = pod.account.provider
    pod.market.ordered(pod.offer, provider.rent_interval)
    pod.order, pod.listed_by = None, now + provider.listing_lag
    pod.account.wakeup.set()


@transition.register
def _create_failed(event: events.CreateFailed, now: float) -> None:
    pod, error = event.pod, event.error
    pod.market.ordered(pod.offer, pod.account.provider.rent_interval)
    pod.market.failed(pod.offer, error)
    pod.order = None
    pods.blame(pod, Blame(str(error), Fault.REFUSED if isinstance(error, Refused) else None))
    costs.set_ledger(pod, Ledger())
    pods.close(pod, None, now)


@transition.register
def _stop_time_set(event: events.StopTimeSet, now: float) -> None:
    event.pod.stop_time.at, event.pod.stop_time.retry_at = event.at, now


@transition.register
def _stop_time_not_set(event: events.StopTimeNotSet, now: float) -> None:
    pod, stop_time = event.pod, event.pod.stop_time
    stop_time.retry_at = now + _STOP_TIME_RETRY_SECONDS
    # A provider may take a new time only from a running pod, so a parked pod's is sent again after its start.
    if isinstance(event.error, StopTimeRefused) and pod.state != PodState.PARKED:
        # A time that was set earlier stays in force, so the pod's work is planned to end before it.
        stop_time.is_fixed = stop_time.at is not None
        pod.account.refuses_stop_times = True
        _warn_if_stop_times_are_refused(pod)


def _warn_if_stop_times_are_refused(pod: LivePod) -> None:
    if pod.account.refuses_stop_times:
        field = pod.account.settings.capabilities.stop_time_field
        warn_once(
            pod.run,
            f"a pod that never starts can bill past the budget while this machine is away, because "
            f"{pod.offer.provider} refused or ignored a stop time ({field}). New pods go on without one",
        )
