"""A live run as the planner sees it, and how far along it is."""

import math
from dataclasses import replace
from statistics import median

from fleetd.billing.reserve import DRAIN_MARGINS
from fleetd.daemon.state import stop_times
from fleetd.daemon.state.market import PATIENCE_SECONDS
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.run import LiveRun
from fleetd.planner.estimates.durations import Timing
from fleetd.planner.estimates.forecast import Forecast, forecast
from fleetd.planner.lifetime import working_time
from fleetd.planner.model import PastPod, PodView, Pool, RunningCell, Snapshot
from fleetd.planner.work import Held
from fleetd.shared.offers import Offer, Status
from fleetd.shared.states import STARTING, AttemptState, PodState

_FORECAST_SECONDS = 0.5
_OUTBIDS_TO_JUDGE = 2
_OUTAGE_SECONDS = 30
_RECONNECT_SECONDS = 60
_BEFORE_FETCHING = STARTING | {PodState.WORKING}


def _access(run: LiveRun, pool: LivePool, now: float) -> tuple[frozenset[str], bool]:
    """The providers that can't be rented from just now, and whether one of those is worth waiting for."""
    creating = {pod.offer.provider: pod.row.created_at for pod in run.creating() if pod.offer.paid}
    closed, wait = set(), False
    for name, market in pool.markets.items():
        account = run.accounts[name]
        if not market.open or not run.hears(account) or name in creating:
            closed.add(name)
            since = creating.get(name, 0) if run.has_asked(account) else run.awake_since
            wait |= not account.error and (market.about_to_open or now - since < PATIENCE_SECONDS)
    return frozenset(closed), wait


def _spot_loss(run: LiveRun, pool: LivePool, now: float) -> float:
    if pool.outbids < _OUTBIDS_TO_JUDGE:
        return 0
    live = sum(now - pod.began_at for pod in run.pods.values() if pod.pool is pool and pod.offer.spot)
    return pool.lost_seconds / max(pool.lost_seconds, pool.spot_seconds + live, 1e-9)


def _stuck_in_a_queue(run: LiveRun, now: float) -> dict[str, tuple[str, str]]:
    """The pods that other providers should not wait for, each with its offer."""
    pods = run.pods.values() if run.spec.other_providers and not run.row.ending else ()
    queued = (pod for pod in pods if pod.is_listed(Status.QUEUED) and not pod.attempts)
    return {pod.name: pod.offer.id for pod in queued if now - pod.row.created_at > _OUTAGE_SECONDS}


def _offers(pool: LivePool, stuck: set[tuple[str, str]]) -> list[Offer]:
    """An offer whose pods are stuck in a queue counts as sold out."""
    offers = (offer for market in pool.markets.values() for offer in market.offers)
    return [replace(offer, stock="none") if offer.id in stuck else offer for offer in offers]


def pod_view(pod: LivePod, now: float) -> PodView:
    """The part that depends on the pod's attempts is cached, so that a large fleet is quick to plan."""
    row, queue = pod.row, pod.run.queue
    if pod.cached_view is None or pod.cached_view[0] is not queue.fit:
        pod.cached_view = (queue.fit, *_view_of_attempts(pod))
    _, view, running = pod.cached_view
    view.state, view.linked, view.location = row.state, pod.link is not None, row.location
    view.is_reconnecting = not view.linked and now - max(pod.link_lost_at, pod.run.awake_since) < _RECONNECT_SECONDS
    view.rate, view.spent, view.share = pod.ledger.rate, pod.ledger.spend(now), pod.lease.share
    view.reserve_left = -math.inf if view.state in _BEFORE_FETCHING else pod.left_for_fetching(now)
    view.silent, view.in_state, view.age = pod.silent, pod.in_state, now - pod.began_at
    view.failed_at, view.kept_until, view.has_end_time = (
        pod.lease.failed_at or 0,
        pod.lease.kept_until,
        pod.has_end_time,
    )
    if pod.pool.spec.recipe.download:
        view.downloaded = list(queue.groups_with(pod.pool.id, pod.downloaded))
        view.downloading = _by_group_number(pod.run, pod.pool, {key: now - at for key, at in pod.downloading.items()})
    view.awaits_boot_log, view.is_being_cut = pod.awaits_boot_log, pod.cut_to is not None
    view.stop_time_must_wait = stop_times.must_wait(pod, now)
    view.refused_for, view.replaced = (parked.refused_for, parked.replaced) if (parked := pod.parked) else (0, False)
    if pod.ends_at < math.inf:
        view.time_left = working_time(pod.offer, pod.ends_at - now)
    if pod.stop_time.is_fixed and pod.stop_time.at:
        view.time_left, view.stop_time_is_fixed = pod.stop_time.at - now - DRAIN_MARGINS * view.margin, True
    for attempt, cell in zip(running, view.running, strict=True):
        elapsed = max(0, now - (attempt.row.started_at or now))
        if attempt.preparing:
            cell.left = (
                _preparing_left(pod, queue.group_key(attempt.place), elapsed, now) + cell.work.weight * view.slowness
            )
        else:
            expected = attempt.throughput.expected(elapsed)
            overlap = _overlap_so_far(attempt, len(running), elapsed, now)
            cell.timing = Timing(attempt.place, elapsed, pod.offer.label, pod.name, expected, overlap)
            cell.left = queue.fit.left(cell.timing)
    return view


def _overlap_so_far(attempt: LiveAttempt, running: int, elapsed: float, now: float) -> float:
    """How many cells have run at once, on average, since the attempt began."""
    row = attempt.row
    if row.parallel == 1:
        return 1
    its_part = (row.pod_seconds or 0) + min(elapsed, max(0, now - attempt.pod.shared_until)) / running
    return min(row.parallel, max(1, elapsed / its_part)) if its_part else running


def _preparing_left(pod: LivePod, group: int, elapsed: float, now: float) -> float:
    record = pod.pool.record
    prepare = record.prepares.get(group, 0)
    if group not in pod.downloading:
        return max(0, prepare - elapsed)
    download = record.downloads.get(group) or median(record.downloads.values() or [0])
    return max(0, download - (now - pod.downloading[group])) + prepare


def _waiting_cells(pod: LivePod) -> list[Held]:
    """A slice can have a thousand cells, of which few have changed since the last snapshot."""
    work_at, cells = pod.run.queue.work, []
    for attempt in pod.attempts_in(AttemptState.WAITING):
        work, held = work_at(attempt.place), attempt.cached_view
        if held is None or held.work is not work or held.recalled != attempt.recalled:
            held = attempt.cached_view = Held(attempt.step, work, attempt.recalled)
        cells.append(held)
    return cells


def _view_of_attempts(pod: LivePod) -> tuple[PodView, list[LiveAttempt]]:
    run, queue, lease = pod.run, pod.run.queue, pod.lease
    waiting = _waiting_cells(pod)
    waiting_weight = sum([held.work.weight / held.work.parallel for held in waiting])
    running, ended = pod.attempts_in(AttemptState.RUNNING), pod.attempts_in(AttemptState.ENDED)
    prepared = queue.groups_with(pod.pool.id, lease.prepared)
    supplied = queue.inputs.supplied_by(pod.inputs.digests)
    unsupplied = (prepared.keys() & queue.inputs.large.keys()) - supplied
    view = PodView(
        name=pod.name,
        state=pod.state,
        offer=pod.offer,
        waiting=waiting,
        waiting_weight=waiting_weight,
        returns_other_pools_cells=any(
            held.recalled and queue.pool_of(held.work.row) != pod.pool.id for held in waiting
        ),
        held_weight=waiting_weight + sum(queue.work(attempt.place).pod_seconds for attempt in (*running, *ended)),
        running=[RunningCell(Held(each.step, queue.work(each.place))) for each in running],
        slowness=queue.fit.slowness(pod.offer.label, pod.name),
        prepared=[group for group in prepared if group not in unsupplied],
        inputs=supplied,
        lacks_only_inputs=unsupplied,
        unfetched=len(ended),
        oversized=sum(attempt.oversized is not None for attempt in ended),
        passed=lease.passed,
        failed=[queue.work(run.place(key)) for key in lease.streak],
        failed_probes=pod.failed_probes,
        failures_name_the_command=bool(lease.streak) and all(key in pod.command_errors for key in lease.streak),
        margin=lease.margin,
        is_adopted=lease.adopted_at is not None,
    )
    return view, running


def as_past(pod: LivePod) -> PastPod:
    return PastPod(pod.offer.id, pod.row.location, pod.row.fault, pod.is_typical)


def _by_group_number(run: LiveRun, pool: LivePool, seconds: dict[int, float]) -> dict[int, float]:
    return {number: seconds[key] for number, key in run.queue.groups_with(pool.id, seconds).items()}


def take_snapshot(run: LiveRun, now: float) -> Snapshot:
    queue = run.queue
    down = {name for name, account in run.accounts.items() if now - account.failing_since > _OUTAGE_SECONDS}
    down = down if any(map(run.hears, run.accounts.values())) and not run.row.ending else set()
    stuck = _stuck_in_a_queue(run, now)
    views: dict[int, list[PodView]] = {number: [] for number in run.pools}
    failing = {number: pool.outage.failing_pods(now) for number, pool in run.pools.items()}
    kept = [pod for pod in run.pods.values() if pod.kept]
    for pod in (pod for pod in run.pods.values() if not pod.kept):
        views[pod.pool.id].append(view := pod_view(pod, now))
        cut_off = pod.offer.provider in down and not (view.linked or view.holds_work)
        view.stranded = pod.name in stuck or cut_off or pod.is_replaced
        view.excused, view.paused = failing[pod.pool.id].get(pod.name, ()), pod.pool.outage.is_paused(pod.name, now)
    access = {number: _access(run, pool, now) for number, pool in run.pools.items()}
    pools = [
        Pool(
            id=pool.id,
            spec=pool.spec,
            queue=queue.lineup(pool.id),
            fit=queue.fit,
            pods=views[pool.id],
            past=[*pool.past, *(as_past(pod) for pod in kept if pod.pool is pool and pod.row.fault)]
            if kept
            else pool.past,
            offers=_offers(pool, stuck=set(stuck.values())),
            mixed_env=run.mixed_env,
            shopped=any(market.has_answered for market in pool.markets.values()),
            unused=pool.unused,
            may_rent=not access[pool.id][1],
            closed=access[pool.id][0],
            all_heard=all(market.has_answered and market.offers for market in pool.markets.values()),
            spot_loss=_spot_loss(run, pool, now),
            finished=queue.finished[pool.id],
            boot=median(pool.boots[-25:]) if pool.boots else None,
            prepares=_by_group_number(run, pool, pool.record.prepares),
            downloads=_by_group_number(run, pool, pool.record.downloads),
            inputs=queue.inputs.large,
            group_keys=queue.inputs.keys,
            upload_rate=pool.input_bytes / pool.input_seconds if pool.input_seconds else None,
            strikes=pool.record.strikes,
            canary_passed=pool.record.canary_passed,
            has_passed=pool.has_passed or any(view.passed for view in views[pool.id]),
            delayed=pool.outage.delayed_cells(now),
            awaits_outage=pool.outage.holds_up_renting(
                now, a_pod_is_starting=any(view.state in STARTING for view in views[pool.id])
            ),
            need_fresh_pod=pool.need_fresh_pod,
            passed_values=queue.passed_values,
            too_large=pool.too_large,
            is_former=pool.is_former,
        )
        for pool in run.pools.values()
    ]
    unheard = frozenset(name for name, account in run.accounts.items() if not run.hears(account))
    kept_views = [pod_view(pod, now) for pod in kept]
    return Snapshot(
        run.spec,
        pools,
        run.row.created_at,
        run.spent_on_gone + run.unconfirmed_spend + sum(max(view.share, view.spent) for view in kept_views),
        not run.disk_full,
        unheard,
        run.row.ending,
        kept_views,
    )


def look_ahead(run: LiveRun) -> Forecast | None:
    """A forecast is reused for a moment, and for longer on a large run."""
    now, (made_at, ahead) = run.runtime.now(), run.cached_forecast
    if not 0 <= now - made_at < _FORECAST_SECONDS * max(1, len(run.pods) / 50, len(run.keys) / 20_000):
        ahead = forecast(take_snapshot(run, now), now)
        run.cached_forecast = now, ahead
    return ahead


def part_done(run: LiveRun) -> float:
    """The part of the estimated work that is behind it."""
    now, queue = run.runtime.now(), run.queue
    views = [pod_view(pod, now) for pod in run.pods.values()]
    unstarted = sum(queue.lineup(pool).weight for pool in run.pools) + sum(view.waiting_weight for view in views)
    # The divisor turns a running cell's seconds into a typical pod's time.
    running = [(cell, view.slowness * cell.work.parallel) for view in views for cell in view.running]
    behind = queue.weight - unstarted - sum(cell.work.pod_seconds for cell, _ in running)
    behind = max(0, behind) + sum(cell.timing.seconds / divisor for cell, divisor in running if cell.timing)
    ahead = unstarted + sum(cell.left / divisor for cell, divisor in running)
    return behind / (behind + ahead) if behind else 0
