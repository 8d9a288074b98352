"""Switches a live run to a new version of its grid. `state/update.py` has prepared it."""

from collections.abc import Sequence

from fleetd.daemon.state import cell_edits, events
from fleetd.daemon.state.matching import Match
from fleetd.daemon.state.pod import LiveAttempt, LivePod
from fleetd.daemon.state.pool import LivePool, pool_key
from fleetd.daemon.state.run import LiveRun
from fleetd.daemon.state.transitions import attempts, pods, scoring, withdrawing
from fleetd.daemon.state.transitions.dispatch import transition
from fleetd.daemon.state.transitions.messages import tell
from fleetd.planner.blame import Blame
from fleetd.shared.cells import KEPT
from fleetd.shared.revision import CellEdit, Revision, pod_settings, reading_changes
from fleetd.shared.spec import RunSpec
from fleetd.shared.states import LEAVING, STARTING, AttemptState, CellState, PodState
from fleetd.shared.text import count, some
from fleetd.store.cells import state_before_result

_NOT_DONE = (CellState.QUEUED, CellState.RUNNING, CellState.FAILED, CellState.CANCELLED)


@transition.register
def _updated(event: events.Updated, now: float) -> None:
    run, row, old = event.run, event.run.row, event.run.spec
    staged_with = {each: run.variants[each.cell.variant] for each in run.open_attempts()}
    new = _without_own_rows(event.submission.spec, set(event.match.gone_unless_done.values()))
    row.spec, row.name, row.digest = new.model_dump(mode="json"), new.name, event.submission.digest
    row.history = [past.model_dump() for past in event.submission.history]
    event.queue.carry_on_from(run.queue)
    run.spec, run.keys, run.queue, run.cached_forecast = new, event.keys, event.queue, (-1, None)
    run.mixed_env = any(each.recipe.env != new.specs[0].recipe.env for each in new.specs)
    version = run.revision.version + 1

    unwritten = _change_cells(event, old)
    former_variants = _keep_former_variants(run, staged_with)
    run.variants = [*new.specs, *former_variants]
    _change_pools(run, version)
    _set_extra_pods_aside(run, version)
    former_pools = {pool.key: _slim(pool.spec) for pool in run.pools.values() if pool.is_former}
    changes = {"version": version, "former_pools": former_pools, "former_variants": former_variants}
    _save(
        run, _with_changed_files(run, old, event.files, version).model_copy(update=changes | {"unwritten": unwritten})
    )
    run.unscored.clear()
    _write_page(run)

    for attempt, spec in staged_with.items():
        is_other_pool = run.pools[run.queue.pool_of(attempt.place)] is not attempt.pod.pool
        has_other_timeout = spec.timeout != run.variants[attempt.cell.variant].timeout
        if is_other_pool or has_other_timeout or attempt.row.parallel != run.queue.parallel(attempt.place):
            attempts.recall(attempt)
    added = sum(cell.shard is None for cell in event.match.new) + sum(each.cell.shard is None for each in event.revived)
    tell(run, "update", f"updated: {count(added, 'cell')} added, {event.match.removed:,} removed")
    for pod in list(run.pods.values()):
        if pod.pool.is_former and all(each.is_withdrawn for each in pod.attempts.values()):
            pods.retire(pod, Blame("the run was updated, and it has no cell of the new version"))
        elif pod.kept and (new.budget or 0) < (old.budget or 0):
            pods.retire(pod, Blame("the run's budget was lowered"))
        pod.mark_changed()


def _save(run: LiveRun, revision: Revision) -> None:
    run.revision, run.row.revision = revision, revision.model_dump(mode="json")


def _without_own_rows(spec: RunSpec, ids: set[str]) -> RunSpec:
    """A finished cell that stays in the run must not also be carried over from the folder's table."""
    notes = {note: tuple(each for each in marked if each not in ids) for note, marked in spec.carried_notes.items()}
    return spec.model_copy(
        update={"carried": tuple(each for each in spec.carried if each not in ids), "carried_notes": notes}
    )


def _slim(spec: RunSpec, values: Sequence[str] = ()) -> RunSpec:
    inputs = {value: spec.inputs[value] for value in values if value in spec.inputs}
    sent = {value: spec.sent_inputs[value] for value in values if value in spec.sent_inputs}
    return spec.model_copy(update={"inputs": inputs, "sent_inputs": sent, "carried": (), "carried_notes": {}})


def _runs_a_wanted_cell(pod: LivePod) -> bool:
    return any(not each.is_withdrawn for each in pod.attempts_in(AttemptState.RUNNING))


# Cells.


def _cell_edits(match: Match, added: dict[CellState, list[int]], reading: Sequence[str]) -> list[CellEdit]:
    edit, hidden = CellEdit.model_construct, (CellState.REMOVED,)
    fresh = {"state": CellState.QUEUED, "failures": 0, "losses": 0, "metrics": {}, "notes": []}
    names = some([f'"{name}"' for name in reading])
    return [
        *(edit(keys=sorted(keys), values={"variant": variant}) for variant, keys in match.variants.items()),
        edit(keys=match.gone, values={"state": CellState.REMOVED}),
        edit(keys=list(match.gone_unless_done), states=_NOT_DONE, values={"state": CellState.REMOVED}),
        *(edit(keys=list(keys), states=hidden, values={"state": state}) for state, keys in added.items()),
        edit(keys=match.not_read_again, note=f"{KEPT}it was checked and read just before {names} changed"),
        edit(keys=match.again, values=fresh),
        edit(keys=match.split_again, values=fresh | {"state": CellState.SPLIT, "folder": None, "score_state": None}),
    ]


def _change_cells(event: events.Updated, old: RunSpec) -> tuple[CellEdit, ...]:
    """Returns the edits that are yet to be written."""
    run, store, match = event.run, event.run.store, event.match
    new_keys = run.keys[len(run.keys) - len(match.new) :]
    # A sharded cell is shown once its own row is, so that comes after the rows of its shards.
    added: dict[CellState, list[int]] = {CellState.DONE: [], CellState.QUEUED: [], CellState.SPLIT: []}
    for key, cell in zip(new_keys, match.new, strict=True):
        added[CellState.DONE if cell.result else state_before_result(cell)].append(key)
    queued = added[CellState.QUEUED]
    edits = _cell_edits(match, added, reading_changes(old, run.spec))
    unwritten = cell_edits.write_held(store, edits, {attempt.cell.key for attempt in run.open_attempts()})
    store.edit_cells([{"key": key, "params": params} for key, params in match.params.items()])
    store.take_as_done(match.read_again)
    for attempt in event.revived:
        has_passed = attempt.row.state == AttemptState.DONE
        attempt.cell.state = CellState.DONE if has_passed else CellState.QUEUED
        if not has_passed:
            queued.append(attempt.cell.key)

    gone = [*match.gone, *match.gone_unless_done]
    if failed := {key for pod in run.pods.values() for key in pod.lease.streak}.intersection(gone):
        for pod in run.pods.values():
            pod.lease.streak = [key for key in pod.lease.streak if key not in failed]
            pod.failed_probes = min(pod.failed_probes, len(pod.lease.streak))
    withdrawing.withdraw(run, [*gone, *match.read_again])
    withdrawing.queue_unless_held(run, [*queued, *match.again])
    return unwritten


def write_edits(run: LiveRun) -> None:
    """The next page, if there is one."""
    if run.revision.unwritten:
        _write_page(run)


def _write_page(run: LiveRun) -> None:
    _save(run, cell_edits.write_page(run.store, run.revision))
    run.table_wakeup.set()
    if not run.revision.unwritten:
        scoring.queue_anew(run)


def _keep_former_variants(run: LiveRun, specs: dict[LiveAttempt, RunSpec]) -> tuple[RunSpec, ...]:
    """A removed cell's result may still arrive, and its manifest must say what really made it."""
    users: dict[int, list[LiveAttempt]] = {}
    for attempt, spec in specs.items():
        if attempt.cell.state == CellState.REMOVED:
            users.setdefault(id(spec), []).append(attempt)
    former = []
    for number, held in enumerate(users.values(), len(run.spec.specs)):
        former.append(_slim(specs[held[0]], [value for each in held for value in each.cell.params.values()]))
        for attempt in held:
            attempt.cell.variant = number
    return tuple(former)


# Pods.


def _change_pools(run: LiveRun, version: int) -> None:
    """A pool goes on, with all that it has learned, if its pods would be rented and set up as before."""
    row, left = run.row, list(run.pools.values())
    row.pools, run.pools = {}, {}
    for number, spec in run.spec.pools.items():
        same = (pool for pool in left if not pool.is_former and pod_settings(pool.spec) == pod_settings(spec))
        if pool := next(same, None):
            left.remove(pool)
            pool.id, pool.key, pool.spec, pool.unused = number, pool_key(row.spec, number), spec, 0
        run.pools[number] = pool or LivePool(row, number, spec, run.runtime.now)
    for pool in left:
        if not pool.is_former:
            pool.key, pool.is_former = f"{pool.key}-{version}", True
        if any(pod.pool is pool for pod in run.pods.values()):
            pool.id = max(run.pools) + 1
            run.pools[pool.id] = pool
    for pool in run.pools.values():
        pool.save()
    for pod in (*run.pods.values(), *run.gone):
        pod.lease.pool = pod.pool.key


def _set_extra_pods_aside(run: LiveRun, version: int) -> None:
    """Those over `pods.max` get a pool with no cells."""
    active = [pod for pod in run.pods.values() if pod.state in {*STARTING, PodState.WORKING} and not pod.pool.is_former]
    active.sort(key=lambda pod: (not _runs_a_wanted_cell(pod), pod.state in STARTING, pod.offer.rate))
    aside: dict[LivePool, LivePool] = {}
    for pod in active[run.spec.max_pods :]:
        if not (pool := aside.get(pod.pool)):
            key = f"{pod.pool.key}-{version}-extra"
            pool = aside[pod.pool] = LivePool(run.row, max(run.pools) + 1, pod.pool.spec, run.runtime.now, key)
            pool.record = pod.pool.record.model_copy(deep=True)
            pool.save()
            run.pools[pool.id] = pool
        pod.pool, pod.lease.pool = pool, pool.key
        tell(run, "update", "it is over pods.max, so it goes once its running cell has ended", pod)


# Files.


def _with_changed_files(run: LiveRun, old: RunSpec, files: Sequence[str], version: int) -> Revision:
    """A pod that has never answered will get the new bundle whole."""
    revision, new = run.revision, run.spec
    staying = [
        pod for pod in run.pods.values() if pod.row.nonce and pod.state not in LEAVING and not pod.pool.is_former
    ]
    behind = {pod.name: revision.version for pod in staying if files}
    behind |= {pod.name: revision.behind[pod.name] for pod in staying if pod.name in revision.behind}
    if not behind:
        return Revision()
    shipped = {value: digests for value, digests in new.inputs.items() if value not in new.sent_inputs}
    values = [value for value, digests in shipped.items() if old.inputs.get(value) != digests]
    of_values = {name for spec in (old, new) for digests in spec.inputs.values() for name in digests}
    return Revision(
        behind=behind,
        changed_files=revision.changed_files | dict.fromkeys(files, version),
        changed_values=revision.changed_values | dict.fromkeys(values, version),
        changed_for_all=revision.changed_for_all if of_values.issuperset(files) else version,
    )


@transition.register
def _files_sent(event: events.FilesSent, now: float) -> None:
    revision, name = event.run.revision, event.pod.name
    behind = {pod: version for pod, version in revision.behind.items() if pod != name}
    if any(version > event.version for version in revision.changed_files.values()):
        behind[name] = event.version
    changes = {"behind": behind} if behind else {"behind": {}, "changed_files": {}, "changed_values": {}}
    _save(event.run, revision.model_copy(update=changes))
    event.pod.note = None


@transition.register
def _share_cut(event: events.ShareCut, now: float) -> None:
    pod = event.pod
    pod.lease.share, pod.cut_to = event.share, None
    if event.stop_in is not None and pod.row.stops_at is not None:
        # If a restart wipes the new timers, the pod idles for one more lease.
        pod.row.stops_at = min(pod.row.stops_at, now + event.stop_in + pod.idle_limit)
