"""A rented pod as a model: its runner, its watchdog and its bill. It moves on lazily, up to a given time."""

import math
from dataclasses import dataclass, replace

from fleetd.shared.link import Marker, Progress, Report
from tests.sim.downloads import Caches
from tests.sim.shards import unit_name

SAVE_SECONDS = 20  # between two checkpoints of a cell


@dataclass
class Outcome:
    seconds: float
    output: bytes | None = None
    code: int = 0
    kills_pod: bool = False
    cause: str = "exit"
    resumed_from: float | None = None  # the seconds of work that it began with, for a cell that saves checkpoints
    log: bytes = b"a log\n"
    disk_full: str = ""
    is_oversized: bool = False
    out_of_memory: bool = False


class SimPod:
    def __init__(self, cloud, pod_id, name, rate, now, order=None):
        self.cloud, self.id, self.name, self.rate, self.order = cloud, pod_id, name, rate, order
        self.created = self.clock = self.ran_from = now
        self.status, self.ran_until = "running", now
        # The whole bill, and the two parts of it that nobody could stop: parked, and starting, with the daemon away.
        self.cost = self.storage = self.unguarded = 0.0
        self.restarting = False
        self.idle = 0.0  # the seconds that it has now run nothing, while the daemon could have acted
        self.cost_of_cells = 0.0  # the part of its bill in which it ran any cell
        self.grid = self.gpu_use = None
        self.provider, self.watchdog, self.outbid = "sim", True, False
        self.up_at = self.dies_at = self.restarts_at = self.outbid_at = math.inf
        self.listed_at, self.unlisted_at = now, math.inf
        self.deadline = now + order.stop_in if order else math.inf
        self.can_park, self.gpus, self.breaks_cells, self.slowness = True, 1, False, 1
        self.free_gb, self.broken = 50, False
        self.downloads = 0  # how many cells have left theirs on its disk
        self.cut_until = self.cut_since = 0.0
        self.boots = 0  # a link does not outlive one
        self.parked_at = None
        self.stop_at, self.stop_lag, self.stopped_by_provider = None, 0, False
        self.start_calls = []  # their times, whatever came of them
        self.log = list
        self.kept_until = None  # as it is stored
        self.adoptions = {}  # its bill so far, when each run adopted it
        self.last_share_ends = math.inf  # by its latest timers, even if a restart has wiped them
        self.input_bytes, self.whole_inputs = {}, set()  # by digest
        self._wipe()

    def _wipe(self):
        self.nonce = self.handover = self.timers = None
        self.running = {}  # when each step will end
        self.staged, self.caches = {}, Caches(self)
        self.spool, self.claims, self.markers, self.outcomes, self.back = {}, set(), {}, {}, set()
        self.code, self.files = None, set()
        self.restored = {}  # seconds of work, by step
        self.runner = self.halted = False
        self.idle_since = 0.0

    @property
    def up(self):
        return self.status == "running" and self.clock >= self.up_at

    @property
    def results(self):
        return [step for step, marker in self.markers.items() if step.isdigit() and marker.ended is not None]

    def _stops_at(self):
        if self.status != "running" or not self.order or not self.watchdog:
            return math.inf
        lease_ends, share_ends, parks = self.timers or (0, self.deadline, self.deadline)
        if self.can_park and self.results:
            share_ends = min(share_ends, max(parks, self.idle_since))
        if not self.running and (self.can_park or not self.results):
            share_ends = min(share_ends, max(lease_ends, max(self.idle_since, self.up_at) + self.order.lease))
        return max(share_ends, self.up_at) + 1

    def _provider_stops_at(self):
        return math.inf if self.stop_at is None else max(self.stop_at, self.ran_from) + self.stop_lag

    def next_event(self):
        if self.status != "running":
            return math.inf
        return min(
            min(self.running.values(), default=math.inf),
            self.caches.ends_at,
            self._stops_at(),
            self.dies_at,
            self.restarts_at,
            self.outbid_at,
            self._provider_stops_at(),
        )

    def advance(self, now):
        while (moment := self.next_event()) <= now:
            self._bill(moment)
            if moment == self.dies_at:
                self.end()
            elif moment == self.outbid_at:
                self.status, self.outbid = "stopped", True
                self._reboot(math.inf)
            elif moment == self._provider_stops_at():
                self.status, self.stopped_by_provider = "stopped", True
                self._reboot(math.inf)
            elif moment == self.restarts_at:
                self.restarts_at = math.inf
                self._reboot(self.clock + 30)
            elif moment == self.caches.ends_at:
                self._end_download()
            elif moment in self.running.values():
                self._end_step(min(self.running, key=self.running.get))
            elif self.results and self.can_park:
                self.status, self.parked_at = "stopped", self.clock
                self._reboot(math.inf)
            else:
                self.end()
        self._bill(now)

    def _bill(self, moment):
        rate = {"running": self.rate, "stopped": self.cloud.storage_rate, "gone": 0}[self.status]
        dollars = rate * max(0, moment - self.clock) / 3600
        self.cost += dollars
        if any(step.isdigit() for step in self.running):
            self.cost_of_cells += dollars
        if self.status == "stopped":
            self.storage += dollars * self.cloud.history.out_of_touch(self)
        elif self.status == "running":
            self.ran_until = max(self.clock, moment)
            if self.parked_at is None and not self.stopped_by_provider:
                self.unguarded += rate * self._unguarded_seconds(moment) / 3600
            elif self.restarting and self.cloud.history.out_of_touch(self):
                self.unguarded += dollars
            if self.order and not self.running:
                excused_until = max(self.cut_until, self.kept_until or 0, self.cloud.history.in_touch_from(self))
                self.idle += max(0, moment - max(self.clock, excused_until))
                self.cloud.history.check_idle(self)
        self.clock = max(self.clock, moment)

    def _unguarded_seconds(self, moment):
        """It is past its time to stop, and neither the daemon nor a watchdog is there to act."""
        due = self.timers[1] if self.timers else self.deadline
        if self.order and not self.timers:
            # Its deadline is for the offer's price. At a higher one, its share is used up sooner.
            due = self.created + self.order.stop_in * self.order.offer.rate / self.rate
        guarded_from = self.up_at + 1 if self.watchdog else math.inf
        if not self.timers and (self.kept_until or self.adoptions):
            # A restart has wiped its timers, and its first deadline was for another purpose.
            due, guarded_from = self.last_share_ends, self.up_at + self.order.lease + 1 if self.watchdog else math.inf
        return max(0, min(moment, guarded_from) - max(self.clock, due)) * self.cloud.history.out_of_touch(self)

    def _reboot(self, up_at):
        self.boots += 1
        self.input_bytes, self.whole_inputs = {}, set()
        self.caches = Caches(self)
        self.up_at, self.runner, self.halted, self.running = up_at, False, False, {}
        if not self.can_park:
            self._wipe()

    def end(self):
        self.status, self.running = "gone", {}
        self.unlisted_at = self.clock + self.cloud.listing_lag()

    def resume(self, boot_seconds):
        self.status, self.up_at, self.ran_from = "running", self.clock + boot_seconds, self.clock
        self.restarting, self.idle = True, 0.0
        lease_ends, *ends = self.timers or (0, self.deadline, self.deadline)
        self.timers = (lease_ends, *(max(end, self.up_at + self.order.grace) for end in ends))

    def _begin(self, step, outcome):
        self.markers[step], self.outcomes[step] = Marker(self.clock), outcome
        self.running[step], self.idle = self.clock + outcome.seconds, 0.0

    def _end_step(self, step):
        del self.running[step]
        self.idle_since = self.clock
        if self.outcomes[step].kills_pod:
            self.end()
            return
        outcome = self.outcomes[step]
        signs = {"disk_full": outcome.disk_full, "out_of_memory": outcome.out_of_memory}
        ending = {"ended": self.clock, "code": outcome.code, "cause": outcome.cause, "preparing": False}
        self.markers[step] = replace(self.markers[step], **ending, **signs)
        if outcome.cause == "outage":
            # The service was its neighbours' too.
            for other in self.running:
                self.outcomes[other], self.running[other] = outcome, self.clock
        if step == "setup" and self.markers[step].passed:
            self._begin("check", Outcome(0.1))
        self.take_next()

    def take_next(self):
        ready = self.runner and not self.halted and self.markers.get("check", Marker(0)).passed
        for step in sorted(self.spool.keys() - self.claims) if ready else ():
            if not self._has_slot_for(step):
                break
            self.claims.add(step)
            if not self.whole_inputs.issuperset(self.staged[step].inputs):
                self.back.add(step)
                continue
            self.caches.enter(step)
            if self.caches.has(step):
                self._begin_cell(step)
            else:
                self._begin(step, Outcome(math.inf))
                self.markers[step] = Marker(self.clock, preparing=True)
        if ready:
            self.caches.look_ahead()

    def _begin_cell(self, step):
        self._begin(step, self.cloud.run_cell(self, self.spool[step], self.restored.get(step, 0)))

    @property
    def _downloading_step(self):
        return next((step for step in self.running if self.markers[step].preparing), None)

    def _end_download(self):
        step = self._downloading_step
        failure = self.caches.finish(step)
        if step and failure:
            self.cloud.ended_in_download.append(self)
            self.outcomes[step] = Outcome(0, code=failure.code, cause="download", log=failure.log)
            self._end_step(step)
            return
        if step and self.caches.has(step):
            waited = self.clock - self.markers[step].began
            del self.running[step]
            self._begin_cell(step)
            self.markers[step] = Marker(self.clock, prepared_in=waited, download_wait=waited)
        self.take_next()

    def _has_slot_for(self, step):
        if self._downloading_step or not self.running.keys() <= self.staged.keys():
            return False
        together = [self.staged[each] for each in (*self.running, step)]
        return len({each.group for each in together}) == 1 and len(together) <= min(each.parallel for each in together)

    def settle(self, cause):
        self.caches = Caches(self)
        was_running, self.running, self.idle_since = self.running, {}, self.clock
        for step, marker in self.markers.items():
            if marker.ended is None:
                # Only a halted cell's checkpoint is left for a last copy.
                if cause == "halt" and step in was_running and self.checkpoint(step):
                    self.markers[step] = Marker(marker.began, self.clock, 0, cause, last_checkpoint="whole")
                else:
                    self.markers[step] = Marker(marker.began, marker.began, 0, cause)

    def stop(self, step):
        if step in self.running:
            if self.markers[step].preparing:
                self.cloud.ended_in_download.append(self)
            self.outcomes[step] = replace(self.outcomes[step], code=143, cause="cancel", kills_pod=False, disk_full="")
            self._end_step(step)

    def start_runner(self, setup):
        if not self.runner:
            self.settle("restart")
            self.markers.pop("check", None)
            self.runner = True
            self._begin("setup", setup)

    def hand_over(self, handover, setup):
        if self.handover != handover.id:
            is_set_up = self.runner and "setup" not in handover.runs_again
            self.handover, self.runner, self.halted = handover.id, False, False
            self.start_runner(Outcome(0.01) if is_set_up else setup)

    def checkpoint(self, step):
        """The step's latest checkpoint and when it was saved, or None."""
        marker, outcome = self.markers.get(step), self.outcomes.get(step)
        if not marker or outcome.resumed_from is None:
            return None
        worked = (self.clock if marker.ended is None else marker.ended) - marker.began
        if not (saved := int(worked // SAVE_SECONDS) * SAVE_SECONDS):
            return None
        cell = unit_name(self.spool[step])
        content = b"%s 1234567 %d" % (cell.encode(), outcome.resumed_from + saved)
        self.cloud.checkpoints.add((f"id-{cell}", content))
        return content, int(marker.began + saved)

    def report(self):
        report = Report(self.clock, self.runner, dict(self.markers), frozenset(self.back), caches=self.caches.report())
        cells = {step: Progress(saving=bool(self.checkpoint(step))) for step in self.running if step.isdigit()}
        if self.gpu_use is not None or any(progress.saving for progress in cells.values()):
            return replace(report, periodic=True, progress=cells, gpu_use=self.gpu_use)
        return report
