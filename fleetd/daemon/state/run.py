"""A live run: its rows in memory, and what can be read from them."""

from bisect import bisect_left
from collections import OrderedDict, defaultdict

import anyio

from fleetd.daemon.runtime import Runtime
from fleetd.daemon.state.account import Account
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.pool import LivePool
from fleetd.daemon.state.tally import Tally
from fleetd.planner.estimates.forecast import Forecast
from fleetd.planner.outage import LIMIT_SECONDS
from fleetd.planner.queue import Queue
from fleetd.remote.run_bucket import RunBucket
from fleetd.results.locked_folder import LockedFolder
from fleetd.shared.errors import DiskFull
from fleetd.shared.offers import Status
from fleetd.shared.revision import Revision
from fleetd.shared.spec import Credentials, RunSpec
from fleetd.shared.states import AttemptState, RunState
from fleetd.shared.tasks import Wakeup
from fleetd.shared.text import duration
from fleetd.store.database import Store
from fleetd.store.tables import Run

_AWAY_SECONDS = 30  # a longer gap between two ticks means that the machine slept
_WARNINGS_RECALLED = 200  # so that a restart does not repeat a warning that is given once


class LiveRun:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        row: Run,
        folder: LockedFolder,
        credentials: Credentials,
        accounts: dict[str, Account],
        keys: list[int],
        queue: Queue,
    ) -> None:
        self.runtime, self.store, self.row, self.id = runtime, store, row, row.id
        self.folder, self.credentials, self.accounts = folder, credentials, accounts
        self.run_bucket = RunBucket(credentials.bucket, row.id) if credentials.bucket else None
        self.spec = RunSpec.model_validate(row.spec)
        self.variants = self.spec.specs
        self.mixed_env = any(each.recipe.env != self.variants[0].recipe.env for each in self.variants)
        self.pools = {number: LivePool(row, number, spec, runtime.now) for number, spec in self.spec.pools.items()}
        self.revision = Revision.model_validate(row.revision or {})
        self.variants += self.revision.former_variants
        for number, (key, spec) in enumerate(self.revision.former_pools.items(), max(self.pools) + 1):
            self.pools[number] = LivePool(row, number, spec, runtime.now, key)

        self.keys, self.queue = keys, queue  # both in the order of the grid
        self.unverified: dict[str, LiveAttempt] = {}  # fetched and waiting for `verify`, by step
        self.unscored: OrderedDict[int, None] = OrderedDict()  # the keys of the done cells that wait for `score`
        self.duplicated: set[int] = set()  # the places of cells that may have two attempts; see transitions/parking.py
        self.storing_duplicates = anyio.Lock(fast_acquire=True)

        self.pods: dict[str, LivePod] = {}  # those that are not gone
        self.gone: list[LivePod] = []
        self.tallies: dict[str, Tally] = defaultdict(Tally)  # by pod
        self.spent_on_gone = 0.0
        self.unconfirmed_spend = 0.0  # kept out of the budget, for a pod that may have billed more than is counted

        self.disk_full: DiskFull | None = None  # why results can't be written just now
        self.write_errors = 0  # since a result was last stored
        self.smallest_result = 0  # bytes, of those that this daemon has fetched
        self.oversized_probes = 0  # of the cells that were chosen for being unlike earlier oversized ones
        self.may_verify = False  # not in a command that only lists
        self.is_cancelled = row.ending == RunState.CANCELLED  # a run that is already ending then waits for less
        self.planning_failed_at: float | None = None  # since when the planner has raised at every try
        self.is_keeping = row.state != RunState.RUNNING  # it has ended, and stays loaded for its kept pod
        self.finishing = self.is_keeping
        self.awake_since = self.planned_at = self.ticked_at = runtime.now()
        self.warnings = {event.text for event in store.latest_events(self.id, ["warning"], _WARNINGS_RECALLED)}
        self.cached_forecast: tuple[float, Forecast | None] = (-1, None)

        self.wakeup = Wakeup()  # plan again
        self.table_wakeup = Wakeup()
        self.verify_wakeup = Wakeup()
        self.score_wakeup = Wakeup()
        self.scope = anyio.CancelScope()  # around all of its tasks
        self.fatal_error: Exception | None = None  # a transition failed, so the run must be loaded again

    def place(self, cell_key: int) -> int:
        return bisect_left(self.keys, cell_key)

    def take_pod(self, pod: LivePod) -> None:
        """An update forgets a former pool whose pods are all gone, and one of those can turn up in a later listing."""
        if self.pools.get(pod.pool.id) is not pod.pool:
            pod.pool.id = max(self.pools) + 1
            self.pools[pod.pool.id] = pod.pool
        self.pods[pod.name] = pod

    def open_attempts(self) -> list[LiveAttempt]:
        return [
            *(attempt for pod in self.pods.values() for attempt in pod.attempts.values()),
            *self.unverified.values(),
        ]

    def held_by_others(self, pod: LivePod) -> set[int]:
        """The places of the cells that other pods or the `verify` queue will see to."""
        others = (other for other in self.pods.values() if other is not pod and not other.is_replaced)
        held = {attempt.place for other in others for attempt in other.attempts.values()}
        return held | {attempt.place for attempt in self.unverified.values()}

    @property
    def kept_pod(self) -> LivePod | None:
        return next((pod for pod in self.pods.values() if pod.kept), None)

    @property
    def keeps_its_canary(self) -> bool:
        """With `--keep`, a pod that fails before anything has passed is not replaced."""
        has_passed = any(pod.lease.passed for pod in (*self.gone, *self.pods.values()))
        return (
            bool(self.spec.keep)
            and not has_passed
            and not any(pool.record.canary_passed for pool in self.pools.values())
        )

    @property
    def spend(self) -> float:
        now = self.runtime.now()
        return self.spent_on_gone + sum(pod.ledger.spend(now) for pod in self.pods.values())

    @property
    def waiting_for(self) -> str | None:
        """Why a pod that is wanted can't be had, or gets no cell."""
        if self.pods and all(pod.is_listed(Status.QUEUED) for pod in self.pods.values()):
            return next(iter(self.pods.values())).note
        for pool in self.pools.values():
            has_queued_cells = bool(self.queue.lineup(pool.id))
            if has_queued_cells and pool.outage.is_on(self.runtime.now()):
                limit = pool.outage.record.limit if pool.outage.record else LIMIT_SECONDS
                return f"waiting up to {duration(limit)} for an outage to pass; no retry is used up"
            reasons = [str(self.accounts[name].error or market.reason or "") for name, market in pool.markets.items()]
            if all(reasons) and (has_queued_cells or self._could_spread_out(pool)):
                return "; ".join(reasons)
        return None

    def _could_spread_out(self, pool: LivePool) -> bool:
        """Whether cells wait on the pool's pods, and the fleet has room for another pod to take them."""
        pods = (pod for pod in self.pods.values() if pod.pool is pool)
        return len(self.pods) < self.spec.max_pods and any(pod.attempts_in(AttemptState.WAITING) for pod in pods)

    @property
    def provider_errors(self) -> str | None:
        return "; ".join(str(account.error) for account in self.accounts.values() if account.error) or None

    def has_slept(self, now: float) -> bool:
        """Since the last tick."""
        return not 0 <= now - self.ticked_at <= _AWAY_SECONDS

    def awake_all_along(self, since: float) -> bool:
        """True only if the machine has not slept since then, whether or not a tick has yet found that out."""
        return self.awake_since <= since and not self.has_slept(self.runtime.now())

    def has_asked(self, account: Account) -> bool:
        """Whether the account was listed since the daemon started or woke. None of its pods is judged before that."""
        return account.asked_at >= self.awake_since

    def hears(self, account: Account) -> bool:
        """Whether its latest listing succeeded, and is from after that moment too."""
        return account.healthy and self.has_asked(account)

    def creating(self) -> list[LivePod]:
        """The create calls to wait for, because each answer says whether the offer has more."""
        return [pod for pod in self.pods.values() if pod.order and not pod.account.provider.slow_to_rent]
