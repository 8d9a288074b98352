"""The provider and the link, faked. Faults are drawn from the history's seed at the rates in `Faults`."""

import hashlib
import io
import math
import tarfile
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import anyio

from fleetd.providers.base import Provider
from fleetd.shared.boot_log import read_boot_log
from fleetd.shared.cards import Card
from fleetd.shared.errors import AtLimit, BadKey, LinkDown, NoFunds, SoldOut, StopTimeRefused, Unavailable, Unclear
from fleetd.shared.link import Hello
from fleetd.shared.offers import Address, Listed, Offer, Status
from fleetd.shared.saved import Saved
from fleetd.shared.tasks import Wakeup
from tests.sim.inputs import Inputs, SimInputs
from tests.sim.pod import Outcome, SimPod
from tests.sim.shards import unit_name
from tests.sim.updates import check_version, files_in

PRICE = 3.6
HEARTBEAT = 9
OTHER = "other"
STOP_LAG = 90
OVERSIZED_BYTES = 2**50


@dataclass
class Faults:
    """Chances, for each call, pod or step."""

    crash: float = 0
    api_error: float = 0  # a 429, a 5xx or a broken listing
    lost_reply: float = 0
    lagging_listing: float = 0
    link_drop: float = 0
    corrupt: float = 0
    pod_loss: float = 0
    pod_restart: float = 0
    never_boots: float = 0
    bad_host: float = 0
    no_mount: float = 0
    wont_start: float = 0
    markup: float = 0


class Cloud:
    storage_rate = PRICE * 0.02

    def __init__(self, history):
        self.history, self.faults, self.random = history, history.faults, history.random
        self.pods, self.stock, self.down_until = [], 99, 0.0
        self.funded, self.keys, self.bills = True, {"key"}, True
        # A second provider, which is cheaper. An outage of `down_until` takes both, as being offline does.
        self.other_stock, self.other_down_until, self.spot_life = 99, 0.0, 600
        self.ignores_starts = self.creates_fail = False
        # The first provider can be like RunPod: it has stop times, and gives addresses and logs only pod by pod.
        self.like_runpod, self.account_limit = False, math.inf
        self.takes_stop_times = self.moves_stop_times = True
        self.calls = Counter()
        self.fetched_models = []  # the pod and the model of each download
        self.ended_in_download = []  # the pod of each attempt that failed or was stopped before its cell began
        self.on_create = lambda pod: None
        self.setup, self.setups = Outcome(10), 0
        # A download site that every cell and every `setup` needs.
        self.site_down_until, self.site_error = 0.0, b"HTTPError: 429 Client Error: Too Many Requests\n"
        self.downloads_per_disk = math.inf
        self.inputs = Inputs(history)
        self.met = set()  # which of an outage, a full pod and an oversized result have happened
        self.runs = []  # (cell, pod, output) for each start of a cell
        self.cells_save = False  # checkpoints
        self.checkpoints = set()  # (cell id, content) of each that was saved
        self.resumed = []  # (cell, seconds of work) for each start from a checkpoint

    def hit(self, fault):
        return self.random.random() < getattr(self.faults, fault)

    def advance(self):
        for pod in self.pods:
            pod.advance(self.history.now())

    def listing_lag(self):
        return self.random.uniform(0, 40) if self.hit("lagging_listing") else 0

    @property
    def ours(self):
        self.advance()
        return [pod for pod in self.pods if pod.order]

    @property
    def live(self):
        return [pod for pod in self.ours if pod.status != "gone"]

    def is_sold_out(self, provider):
        stock = self.other_stock if provider == OTHER else self.stock
        return sum(pod.provider == provider for pod in self.live) >= stock

    def create(self, order):
        now, random = self.history.now(), self.random
        rate = order.offer.rate * (1.2 if self.hit("markup") else 1)
        pod = SimPod(self, f"id{len(self.pods)}", order.name, rate, now, order)
        pod.up_at = math.inf if self.hit("never_boots") else now + random.uniform(10, 50)
        pod.listed_at, pod.can_park = now + self.listing_lag(), not self.hit("no_mount")
        if self.hit("pod_loss"):
            pod.dies_at = now + random.uniform(0, 400)
        if self.hit("pod_restart"):
            pod.restarts_at = pod.up_at + random.uniform(0, 300)
        if self.hit("bad_host"):
            pod.gpus, pod.breaks_cells = random.choice([(0, False), (1, True)])
        if order.offer.spot:
            pod.can_park, pod.outbid_at = False, now + random.expovariate(1 / self.spot_life)
        pod.grid = self.history.spec_of(order.name).name
        pod.provider, pod.watchdog = order.offer.provider, self.history.stops_itself(order.offer.provider)
        if order.stop_at is not None:
            pod.stop_at, pod.stop_lag = order.stop_at, random.uniform(0, STOP_LAG)
        self.pods.append(pod)
        self.on_create(pod)
        return pod

    def run_setup(self, pod):
        self.setups += 1
        if pod.clock < self.site_down_until:
            self.met.add("an outage")
            return Outcome(1, code=1, log=self.site_error)
        return self.setup

    def run_cell(self, pod, variables, resumed_from):
        cell = unit_name(variables)
        self.history.check_start(pod, cell)
        self.inputs.check_start(pod, variables["cell"])
        check_version(self.history, pod, variables["cell"])
        seconds, kind = self.history.cells[variables["cell"]]
        seconds /= int(variables["FLEETD_SHARDS"])
        if variables["FLEETD_SHARD"] not in ("0", "1"):
            kind = "good"  # so that a cell can have both shards that fail and shards that pass
        seconds = max(1e-3, seconds * pod.slowness - resumed_from)
        if resumed_from:
            self.resumed.append((cell, resumed_from))
        output = b'{"cell": "%s", "run": %d, "score": 1234567}' % (cell.encode(), len(self.runs))
        self.runs.append((cell, pod, output))
        if pod.clock < self.site_down_until:
            self.met.add("an outage")
            return Outcome(min(1, seconds), code=1, log=self.site_error)
        pod.downloads += 1
        if pod.downloads > self.downloads_per_disk or kind == "fills the disk":
            self.met.add("a full pod")
            pod.downloads = math.inf
            return Outcome(seconds / 10, code=1, disk_full="work")
        if kind == "fills the results disk":
            return Outcome(seconds / 10, output, disk_full="results")
        if kind == "oversized":
            self.met.add("an oversized result")
            return Outcome(seconds, output, is_oversized=True)
        if pod.running:
            self.met.add("cells at once")
        if kind == "needs a larger GPU" or (kind in ("needs the whole GPU", "needs all the RAM") and pod.running):
            self.met.add("too little memory")
            if kind == "needs all the RAM":
                return Outcome(seconds / 10, code=137, out_of_memory=True)
            return Outcome(seconds / 10, code=1, log=b"torch.OutOfMemoryError: CUDA out of memory.\n")
        if kind == "has a typo":
            return Outcome(0.1, code=127, log=b"bash: line 1: pyhton: command not found\n")
        if kind == "meets a 503":
            return Outcome(seconds / 10, code=1, log=b"503 Service Unavailable\n")
        if kind == "fails at once":
            return Outcome(0.001, code=1)
        if kind == "kills its service":
            return Outcome(seconds / 10, code=1, cause="outage")
        if pod.breaks_cells or kind == "fails" or (kind == "flaky" and variables["FLEETD_ATTEMPT"] == "1"):
            return Outcome(seconds / 10, output, code=1)
        return Outcome(
            seconds,
            None if kind == "writes nothing" else output,
            kills_pod=kind == "poison",
            resumed_from=resumed_from if self.cells_save else None,
        )


class SimProvider(Provider):
    listing_lag = 45

    def __init__(self, cloud, life, key, name):
        self._cloud, self._life, self._key, self._name = cloud, life, key, name
        self._like_runpod = cloud.like_runpod and name != OTHER
        self.stop_time_lag = STOP_LAG if self._like_runpod else None

    async def _call(self, name, effect, lost=Unavailable):
        cloud = self._cloud
        self._life.step()
        await anyio.sleep(cloud.random.uniform(0.05, 0.5))
        cloud.calls[name] += 1
        down_until = max(cloud.down_until, cloud.other_down_until * (self._name == OTHER))
        if cloud.history.now() < down_until or cloud.hit("api_error"):
            cloud.history.lost_touch()
            raise (lost if cloud.random.random() < 0.3 else Unavailable)("the cloud answered 503")
        if self._key not in cloud.keys:
            raise BadKey("the cloud answered 401")
        cloud.advance()
        reply = effect()
        cloud.history.trace.append((round(cloud.history.now(), 3), name))
        self._life.step()
        await anyio.sleep(cloud.random.uniform(0.05, 0.5))
        if cloud.hit("lost_reply"):
            cloud.history.lost_touch(25)
            await anyio.sleep(cloud.random.choice([0, 0, 25]))
            raise lost("the cloud did not answer")
        return reply

    def _find(self, pod_id):
        return next(pod for pod in self._cloud.pods if (pod.id, pod.provider) == (pod_id, self._name))

    def _listed(self, pod):
        listed = self._in_full(pod)
        if not self._like_runpod:
            return listed
        return replace(listed, address=None, ask_for_address=pod.up, ask_for_log=True, stop_at=pod.stop_at)

    def _in_full(self, pod):
        if pod.status == "stopped":
            return Listed(pod.id, pod.name, Status.TAKEN if pod.outbid else Status.STOPPED, self._cloud.storage_rate)
        address = Address(pod.id, port=pod.boots) if pod.up else None
        return Listed(
            pod.id, pod.name, Status.BROKEN if pod.broken else Status.UP, pod.rate, address, "A40", "here", pod.created
        )

    async def offers(self, needs):
        def look():
            stock, other = "none" if cloud.is_sold_out(self._name) else "low", self._name == OTHER
            spot = [Offer("bid", "A40", 1, 48, PRICE / 2, stock=stock, spot=True)] * (other and needs.spot)
            price = PRICE * (0.8 if other else 1) - cloud.storage_rate
            return [*spot, Offer("A40", "A40", 1, 48, price, cloud.storage_rate, stock)]

        cloud = self._cloud
        return await self._call("offers", look)

    async def rent(self, order):
        def create():
            cloud.history.check_create(order.name)
            if cloud.creates_fail:
                raise Unclear("the cloud answered 500")
            if not cloud.funded:
                raise NoFunds("the cloud answered 402")
            if order.stop_at is not None and not cloud.takes_stop_times:
                raise StopTimeRefused("the cloud answered 422")
            if len(cloud.live) >= cloud.account_limit:
                raise AtLimit("the cloud answered 409")
            if cloud.is_sold_out(self._name):
                raise SoldOut("no instances available")
            return self._listed(cloud.create(order))

        cloud = self._cloud
        listed = await self._call("rent", create, Unclear)
        cloud.history.raise_bug("create", self._find(listed.id).grid)
        return listed

    async def pods(self, expected):
        def look():
            now = self._cloud.history.now()
            pods = (pod for pod in self._cloud.pods if pod.provider == self._name)
            return [self._listed(pod) for pod in pods if pod.listed_at <= now < pod.unlisted_at]

        return await self._call("pods", look)

    async def release(self, pod_id):
        def terminate():
            if pod.status == "gone":
                return False
            self._cloud.history.check_terminate(pod)
            pod.end()
            return True

        pod = self._find(pod_id)
        return await self._call("release", terminate)

    async def resume(self, pod_id):
        def start():
            if pod.status == "stopped" and not self._cloud.ignores_starts:
                if self._cloud.hit("wont_start"):
                    raise Unavailable("its host has no free GPU")
                pod.gpus = self._cloud.random.choice([0, 1])
                pod.resume(self._cloud.random.uniform(5, 20))

        pod = self._find(pod_id)
        pod.start_calls.append(self._cloud.history.now())
        await self._call("resume", start, Unclear)

    async def address(self, listed):
        if not listed.ask_for_address:
            return listed.address
        pod = self._find(listed.id)
        return await self._call("address", lambda: self._in_full(pod).address)

    async def boot_progress(self, pod_id):
        pod = self._find(pod_id)
        return await self._call("log", lambda: read_boot_log(pod.log()))

    async def set_stop_time(self, pod_id, moment):
        def update():
            if not (self._cloud.takes_stop_times and self._cloud.moves_stop_times):
                raise StopTimeRefused("the cloud answered 422")
            pod.stop_at = moment

        pod = self._find(pod_id)
        await self._call("stop time", update)

    async def billed(self, pod_id, since):
        def look():
            # Records lag by up to an hour.
            unrecorded = max(
                0, pod.ran_until - max(pod.ran_from, self._cloud.history.now() - self._cloud.random.uniform(0, 3600))
            )
            return max(0, pod.cost - unrecorded * pod.rate / 3600) if self._cloud.bills else None

        pod = self._find(pod_id)
        return await self._call("billed", look)


def _pack(files):
    """A tar file and its checksums, from each step's files. A file whose content is None is left out.

    A number stands for a file of that size. The archive ends after its header, which is as far as anyone reads.
    """
    archive, sums = io.BytesIO(), {step: Counter() for step in files}
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for step, contents in files.items():
            for name, data in contents.items():
                if isinstance(data, int):
                    member = tarfile.TarInfo(f"{step}/{name}")
                    member.size = data
                    return archive.getvalue() + member.tobuf(tarfile.GNU_FORMAT), sums
                if data is not None:
                    member = tarfile.TarInfo(f"{step}/{name}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                    sums[step][hashlib.sha256(data).hexdigest()] += 1
    return archive.getvalue(), sums


class SimLink:
    def __init__(self, cloud, life, address):
        self._cloud, self._life = cloud, life
        self._pod = next(pod for pod in cloud.pods if pod.id == address.host)
        self._boots, self._naps = address.port, cloud.history.naps
        self._news = Wakeup()
        self.inputs = SimInputs(cloud, self)

    async def _travel(self, seconds=0.05):
        cloud, pod = self._cloud, self._pod
        self._life.step()
        await anyio.sleep(cloud.random.uniform(0, seconds))
        pod.advance(cloud.history.now())
        if not pod.up or pod.boots != self._boots or self._naps != cloud.history.naps or cloud.hit("link_drop"):
            raise LinkDown("the connection was lost")
        if pod.clock < pod.cut_until:
            await anyio.sleep(15)
            raise LinkDown("it did not answer in time")

    async def _call(self, effect, seconds=0.05):
        await self._travel()
        reply = effect(self._pod)
        self._news.set()
        await self._travel(seconds)
        self._cloud.history.raise_bug("link", self._pod.grid)
        return reply

    async def hello(self):
        def greet(pod):
            pod.nonce = pod.nonce or f"{pod.id}-{pod.boots}"
            return Hello(
                pod.nonce, pod.report(), pod.free_gb, pod.parked_at and pod.clock - pod.parked_at, pod.handover
            )

        return await self._call(greet)

    async def cards(self):
        return await self._call(lambda pod: [Card("0", "A40", 48)] * pod.gpus)

    async def start(self, job):
        def start(pod):
            pod.files |= files_in(job.bundle)
            pod.code = pod.code if pod.runner else job.scripts["run"]
            pod.start_runner(self._cloud.run_setup(pod))

        await self._call(start)

    async def update_files(self, bundle, names, version):
        def take(pod):
            pod.files = pod.files - set(names) | files_in(bundle) & set(names)

        await self._travel(20)
        await self._call(take)

    async def hand_over(self, job, handover):
        def hand_over(pod):
            pod.files, pod.code = files_in(job.bundle), job.scripts["run"]
            pod.hand_over(handover, self._cloud.run_setup(pod))

        await self._call(hand_over)

    @asynccontextmanager
    async def watch(self):
        link = self

        class Reports:
            first = True

            def __aiter__(self):
                return self

            async def __anext__(self):
                if not self.first:
                    await link._news.wait(min(HEARTBEAT, link._pod.next_event() - link._cloud.history.now() + 0.001))
                self.first = False
                await link._travel()
                return link._pod.report()

        yield Reports()

    async def send(self, orders):
        def obey(pod):
            if orders.timers:
                self._cloud.history.check_timers(pod, orders.timers)
                pod.restarting = False
                pod.timers = tuple(pod.clock + math.floor(seconds) for seconds in orders.timers)
                pod.last_share_ends = pod.timers[1]
            for step in orders.forget:
                self._cloud.history.check_forget(pod, step)
                pod.spool.pop(step, None), pod.markers.pop(step, None), pod.back.discard(step)
            for step in set(orders.take_back) - pod.claims:
                pod.claims.add(step), pod.back.add(step)
            pod.spool |= {
                step: {**each.shared, **each.variables} for step, each in orders.stage.items() if step not in pod.claims
            }
            pod.staged |= {step: each for step, each in orders.stage.items() if step not in pod.claims}
            for step in orders.stop:
                pod.stop(step)
            if orders.halt:
                pod.halted, pod.runner = True, False
                pod.settle("halt")
            pod.take_next()
            return pod.report()

        return await self._call(obey)

    async def saved(self, step):
        def look(pod):
            if not (found := pod.checkpoint(step)):
                return {}
            content, saved_at = found
            return {"state": Saved(len(content), saved_at, content.decode(), renamed=True, open=False)}

        return await self._call(look)

    async def fetch_saved(self, step, names, unpack):
        def files(pod):
            found = pod.checkpoint(step)
            return {step: {"out/state": found and found[0]}}

        return await self._download(files, unpack, lambda: None)

    async def restore(self, step, source):
        def fill(pod):
            self._cloud.history.check_restore(step, content)
            if step not in pod.spool:
                pod.restored[step] = int(content.split()[-1])

        # The cell may have ended on another pod, and its checkpoint been deleted.
        if (source / "state").exists():
            content = (source / "state").read_bytes()
            await self._call(fill, seconds=1)

    async def fetch(self, steps, unpack):
        def files(pod):
            return {
                step: {
                    "log.txt": pod.outcomes[step].log,
                    "out/metrics.json": pod.outcomes[step].output,
                    "out/weights": OVERSIZED_BYTES if pod.outcomes[step].is_oversized else None,
                }
                for step in steps
            }

        return await self._download(files, unpack, lambda: self._cloud.history.corrupted.update(steps))

    async def _download(self, files, unpack, on_corrupt):
        archive, sums = await self._call(lambda pod: _pack(files(pod)), seconds=1)
        if self._cloud.hit("corrupt"):
            # One kind leaves valid JSON, which only the checksum can catch.
            archive = self._cloud.random.choice([archive.replace(b"1234567", b"1234568"), archive[:1030]])
            on_corrupt()
        return unpack(io.BytesIO(archive)), sums

    async def read_log(self, step, offset):
        return await self._call(lambda pod: pod.outcomes[step].log)

    async def read_service_logs(self, offsets, *, is_final):
        return await self._call(lambda _pod: [])

    async def output_size(self, step):
        return await self._call(lambda pod: OVERSIZED_BYTES if pod.outcomes[step].is_oversized else 100)
