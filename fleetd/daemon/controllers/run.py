"""One task for each run: it asks the planner what to do, and starts the run's other tasks."""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

from fleetd.daemon.controllers.adoption import free_slots_for
from fleetd.daemon.controllers.containment import contained
from fleetd.daemon.controllers.finishing import finish_run
from fleetd.daemon.controllers.pod import PodController
from fleetd.daemon.state import events
from fleetd.daemon.state.apply import apply
from fleetd.daemon.state.fleet import Fleet
from fleetd.daemon.state.market import Market
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.snapshot import take_snapshot
from fleetd.daemon.transfer.disk import check_folder, probe_disk
from fleetd.daemon.transfer.results_table import keep_table
from fleetd.daemon.transfer.score_queue import ScoreQueue
from fleetd.daemon.transfer.verify_queue import VerifyQueue
from fleetd.planner import health
from fleetd.planner.model import Action, Finish, RefreshOffers, Snapshot
from fleetd.planner.plan import plan
from fleetd.shared.errors import ProviderError
from fleetd.shared.offers import Offer
from fleetd.shared.tasks import task_group

T = TypeVar("T")

_TICK_SECONDS = (0.25, 5.0)  # between plans when nothing happens: the least, and the most
_LARGE_FLEET = 400  # pods; from here on ticks are half as frequent
_LONG_ROUND_SECONDS = 0.1  # a longer one means that the process was frozen
_SLOW_REFIT_SECONDS = 0.01  # after a longer one, other tasks get a turn before the plan is made
_REST_SECONDS_A_POD = 0.001  # news is gathered for a moment, so that planning takes a small part of the time
_END_TIME_POLL_SECONDS = 0.02
_REPEAT_SECONDS = 1800  # before the same reason for waiting is logged again
_VERIFY_GRACE_SECONDS = 60  # how long a cancelled run waits for `verify`


def _pause_after(began: float) -> float:
    """The seconds to pause after work that started at `began`: as long as it took, so that commands get answers."""
    return min(_LONG_ROUND_SECONDS, anyio.current_time() - began)


class RunController:
    """In a passive fleet it rents and assigns nothing, and only ends the run once its pods are gone."""

    def __init__(self, fleet: Fleet, run: LiveRun) -> None:
        self._fleet, self._run = fleet, run
        self._started: set[Hashable] = set()
        self._logged_at: dict[str, float] = {}
        self._ending_since: float | None = None
        self._pod_tasks: TaskGroup  # a kept pod's controller outlives the run's other tasks
        self._scores = ScoreQueue(run, partial(self._contained, "running score"))

    async def control(self) -> None:
        """Returns once the run has ended and has no pod."""
        run = self._run
        async with task_group() as self._pod_tasks:
            if not run.is_keeping:
                await self._run_cells()
            async with task_group() as tasks:
                if run.pods:
                    tasks.start_soon(self._contained, "keeping a pod", partial(self._keep_pod, tasks))
                if not run.is_keeping:
                    await self._contained("ending the run", self._end)
                run.folder.release()
            self._pod_tasks.cancel_scope.cancel()

    async def _run_cells(self) -> None:
        run = self._run
        async with task_group() as tasks:
            self._start(tasks, "writing results.csv", partial(keep_table, run))
            self._start(
                tasks, "running verify", VerifyQueue(run, partial(self._contained, "running verify")).keep_verifying
            )
            self._start(tasks, "running score", self._scores.keep_scoring)
            if not self._fleet.passive:
                self._start(tasks, "locking the results folder", partial(check_folder, run))
            finish = await self._contained("planning", partial(self._keep_planning, tasks))
            apply(events.FinishBegan(run, finish))
            tasks.cancel_scope.cancel()

    async def _end(self) -> None:
        run = self._run
        # The user is told that a pod is kept only once its watchdog knows until when.
        while not all(pod.has_end_time for pod in run.pods.values()):
            await anyio.sleep(_END_TIME_POLL_SECONDS)
        await finish_run(run, patient=not self._fleet.passive)

    async def _keep_pod(self, tasks: TaskGroup) -> None:
        run = self._run
        while run.pods:
            self._step(tasks)
            await run.wakeup.wait(self._tick_seconds())

    async def _contained(self, task: str, work: Callable[[], Awaitable[T]]) -> T:
        return await contained(self._fleet, task, work, lambda: [self._run.id])

    def _start(self, tasks: TaskGroup, task: str, work: Callable[[], Awaitable[None]], key: Hashable = None) -> None:
        """Start the task, unless it is running. `key` tells tasks of the same name apart."""

        async def run_task() -> None:
            await self._contained(task, work)
            self._started.remove((task, key))

        if (task, key) not in self._started:
            self._started.add((task, key))
            tasks.start_soon(run_task)

    async def _keep_planning(self, tasks: TaskGroup) -> Finish:
        run = self._run
        while True:
            began = anyio.current_time()
            # Tick first: if the machine has slept, the running cells' elapsed times must not be learned from.
            apply(events.Ticked(run), events.RefitDue(run))
            if (pause := _pause_after(began)) > _SLOW_REFIT_SECONDS:
                await anyio.sleep(pause)
                began = anyio.current_time()
                apply(events.Ticked(run), events.RefitDue(run))  # an update may have brought a new model meanwhile
            if finish := self._step(tasks):
                return finish
            await anyio.sleep(max(_REST_SECONDS_A_POD * len(run.pods), _pause_after(began)))
            await run.wakeup.wait(self._tick_seconds())

    def _tick_seconds(self) -> float:
        run, (least, most) = self._run, _TICK_SECONDS
        limits = [run.spec.silence_timeout, *(pod.lease.margin for pod in run.pods.values() if pod.lease.margin)]
        if run.spec.canary and not all(pool.record.canary_passed for pool in run.pools.values()):
            limits.append(run.spec.canary)
        # Estimates move while cells run, and quickly in a short run.
        limits.append(run.runtime.now() - run.row.created_at)
        limits += [
            pod.lease.kept_until - run.runtime.now() for pod in run.pods.values() if pod.kept and pod.lease.kept_until
        ]
        return min(2 * most if len(run.pods) >= _LARGE_FLEET else most, max(least, min(limits) / 6))

    def _step(self, tasks: TaskGroup) -> Finish | None:
        run = self._run
        apply(events.Ticked(run), events.PlanDue(run))
        self._start_pod_controllers()
        if run.disk_full and not run.finishing:
            self._start(tasks, "checking the results folder", partial(probe_disk, run))
        if run.revision.unwritten or self._awaits_listing():
            return None
        now = run.runtime.now()
        try:
            actions = plan(snapshot := take_snapshot(run, now), now)
        except Exception:
            if finish := self._wind_down_without_planner(now):
                return finish
            raise
        if run.planning_failed_at is not None:
            apply(events.PlanningRecovered(run))
        if finish := next((action for action in actions if isinstance(action, Finish)), None):
            # Only a daemon can tell a kept pod its end time.
            awaits_daemon = self._fleet.passive and run.pods
            return None if self._awaits_verify(now) or self._scores.holds_up_end(now) or awaits_daemon else finish
        if not self._fleet.passive:
            self._carry_out(tasks, actions, snapshot)
            free_slots_for(self._fleet, run)
        if (reason := run.provider_errors or run.waiting_for) and now - self._logged_at.get(
            reason, 0
        ) > _REPEAT_SECONDS:
            self._logged_at[reason] = now
            apply(events.Logged(run, "waiting", reason))
        return None

    def _start_pod_controllers(self) -> None:
        for pod in self._run.pods.values():
            if pod.controlled and ("looking after a pod", pod) not in self._started:
                self._start(self._pod_tasks, "looking after a pod", PodController(self._fleet, pod).control, key=pod)

    def _awaits_listing(self) -> bool:
        """After a time away, nothing is planned before each pod's cost is known again."""
        for pod in self._run.pods.values():
            about_to_be_found_gone = pod.account.healthy and pod.unwatched and pod.absences
            if about_to_be_found_gone or not self._run.has_asked(pod.account):
                return True
        return False

    def _awaits_verify(self, now: float) -> bool:
        run = self._run
        if not run.row.ending or not run.may_verify:
            return bool(run.unverified)
        self._ending_since = self._ending_since or now
        return bool(run.unverified) and now - self._ending_since < _VERIFY_GRACE_SECONDS

    def _wind_down_without_planner(self, now: float) -> Finish | None:
        """Pods must not idle, and a cancel must still work, while the planner keeps failing."""
        run = self._run
        apply(events.PlanningFailed(run))
        if run.row.ending and not run.pods:
            return Finish(run.row.ending)
        if not self._fleet.passive and (run.row.ending or now - (run.planning_failed_at or now) > run.spec.lease):
            apply(*(events.RetireRequested(pod, "fleetd can't plan its work") for pod in run.pods.values()))
        return None

    def _carry_out(self, tasks: TaskGroup, actions: list[Action], snapshot: Snapshot) -> None:
        run = self._run
        if changes := [action for action in actions if not isinstance(action, RefreshOffers)]:
            apply(events.Planned(run, changes))
            self._start_pod_controllers()
        for action in actions:
            if isinstance(action, RefreshOffers):
                self._refresh_offers(tasks, run.pools[action.pool])
        # With one pool, the run's own end says why.
        for view in snapshot.pools if len(snapshot.pools) > 1 else ():
            if health.is_given_up(view) and not run.pools[view.id].record.given_up:
                # The shards of one cell have the same values.
                cells = len({frozenset(run.queue.params[row].items()) for row in view.queue.rows.tolist()})
                apply(events.PoolGivenUp(run, run.pools[view.id], cells, health.why_given_up(view)))

    def _refresh_offers(self, tasks: TaskGroup, pool: LivePool) -> None:
        creating = {pod.offer.provider for pod in self._run.creating()}
        for name, market in pool.markets.items():
            if name not in creating and not market.is_refreshing:
                apply(events.OffersRequested(self._run, market))
                tasks.start_soon(
                    self._contained, "asking for offers", partial(self._ask_for_offers, pool, name, market)
                )

    async def _ask_for_offers(self, pool: LivePool, name: str, market: Market) -> None:
        run = self._run
        await anyio.sleep(max(market.seconds_until_refresh, min(60, run.accounts[name].provider.call_interval)))
        while market.is_at_limit:
            await anyio.sleep(1)
        answer: list[Offer] | ProviderError
        try:
            answer = await run.accounts[name].provider.offers(pool.spec.needs)
        except ProviderError as error:
            answer = error
        apply(events.OffersReceived(run, market, answer, run.accounts[name].provider.rent_interval))
