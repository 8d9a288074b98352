"""Builds a live run's pods and attempts from the database."""

from collections import Counter
from dataclasses import replace

from fleetd.daemon.state.pod import LiveAttempt, LivePod, details_for
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.tally import Tally, overlap
from fleetd.daemon.state.transitions.pods import count_gone
from fleetd.planner.estimates.durations import Timing
from fleetd.shared.link import step_name
from fleetd.shared.offers import Offer
from fleetd.shared.states import ENDED_CELL, AttemptState, PodState
from fleetd.store.pods import LeasedPod

CREATE_SECONDS = 60  # by then a create call that a dead daemon sent has been served or dropped


def load_pod(run: LiveRun, stored: LeasedPod, *, controlled: bool) -> None:
    row, now = stored.row, run.runtime.now()
    offer = replace(Offer(**row.offer), provider=row.offer.get("provider") or run.spec.provider.name)
    pool = next((pool for pool in run.pools.values() if pool.key == stored.lease.pool), None)
    # An update forgets a former pool whose pods are all gone.
    pool = pool or LivePool(run.row, -1, run.spec, run.runtime.now, stored.lease.pool)
    pod = LivePod(row, stored.lease, stored.ledger, run, offer, pool, details_for(row.state), controlled)
    listing_lag = pod.account.provider.listing_lag
    pod.heard_at, pod.unwatched = max(row.seen_at or 0, pod.began_at), True
    # Which attempt it was is not stored. Any that ends from now on came after it.
    pod.last_passed_attempt = 0 if pod.lease.passed else None
    pod.listed_by = min(now, row.created_at + CREATE_SECONDS) + listing_lag
    if pod.ledger.is_confirmed and not pod.terminating:
        pod.ledger = pod.ledger.confirm(begun_by=now, until=pod.heard_at - listing_lag)
    if pod.lease.ready_at and pod.is_typical:
        pool.boots.append(pod.cold_start_seconds(pod.lease.ready_at))
    begun = run.store.begun_attempts(pod)
    run.tallies[pod.name] = Tally.of(begun)
    shared = (each for each in begun if each.parallel > 1 and each.seconds is not None)
    pod.shared_until = max((each.started_at + each.seconds for each in shared), default=0)
    _load_attempts(pod)
    if row.state == PodState.GONE:
        count_gone(pod, now)
    else:
        run.take_pod(pod)


def _load_attempts(pod: LivePod) -> None:
    run = pod.run
    if not (rows := run.store.unfinished_attempts(pod)):
        return
    cells = run.store.cells_by_key(row.cell_key for row in rows)
    for row in rows:
        attempt = LiveAttempt(pod, step_name(row.id), row, cells[row.cell_key], run.place(row.cell_key))
        attempt.recalled = attempt.is_withdrawn or pod.pool.is_former
        if row.state == AttemptState.FETCHED:
            run.unverified[attempt.step] = attempt
            run.queue.learn(Timing(attempt.place, row.seconds or 0, pod.offer.label, pod.name, overlap=overlap(row)))
        else:
            pod.add_attempt(attempt)


def take_held_cells(run: LiveRun) -> None:
    """A cell that a pod holds is stored as queued until it begins, so it must be taken off the queue."""
    held = run.open_attempts()
    run.queue.take(attempt.place for attempt in held)
    counts = Counter(attempt.place for attempt in held)
    run.duplicated = {each.place for each in held if counts[each.place] > 1 or each.cell.state in ENDED_CELL}
