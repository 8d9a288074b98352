"""What must hold in every history. The checks read the fake cloud and the database, never the daemon's memory."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

from fleetd.billing.ledger import Interval, Ledger
from fleetd.store.shown import shown
from tests.sim.broken import Broken, require
from tests.sim.shards import check_sharded_cells, unit_name

__all__ = ["Broken", "Promises", "require"]

_START_ERROR_SECONDS = 0.1  # a cell's start is known only to within a report's time on the link


class Promises:
    """The checks of `History`."""

    def spec_of(self, pod_name):
        query = "select run.name from run join lease on run_id = run.id where pod = ? order by lease.id desc"
        return self.specs[self.query(query, pod_name)[0][0]]

    def ledger_of(self, name, run_id="%"):
        """The daemon's, as it is stored."""
        query = (
            f"select {', '.join(Interval._fields)} from billing_interval where pod = ? and run_id like ? order by id"
        )
        rows = self.query(query, name, run_id)
        return Ledger(tuple(Interval(*row) for row in rows))

    def bill_of(self, name):
        """By the cloud's own ledger."""
        return sum(pod.cost for pod in self.cloud.ours if pod.name == name)

    def pods_of(self, run_id):
        names = {name for (name,) in self.query("select pod from lease where run_id = ?", run_id)}
        return [pod for pod in self.cloud.ours if pod.name in names]

    def _done_cells(self):
        query = """select cell.id, run.results || '/' || folder, metrics, json_extract(spec, '$.verify')
            from cell join run on run.id = run_id
            where (cell.state = 'done' or (cell.state = 'removed' and metrics != '{}'))
            and sharded_cell is not cell.id"""
        return self.query(query)

    def _stored(self, folder):
        joined = re.fullmatch(r"(.*/cells/[^/]+)/shards/(shard-\d+)", folder)
        path = Path(joined[1], "out", joined[2], "metrics.json") if joined else Path(folder, "out/metrics.json")
        return path.read_bytes() if path.exists() else None

    def check_create(self, name):
        require(self.query("select 1 from pod where name = ?", name), "promise 1: a create call with no row")
        require(all(pod.name != name for pod in self.cloud.pods), "promise 1: a name was used twice")

    def check_commit(self):
        live = {pod.name for pod in self.cloud.live} - self.late
        closed = {name for (name,) in self.query("select name from pod where state = 'gone'")}
        require(not live & closed, "promise 2: a pod is recorded as gone, and still bills")
        self.check_kept_pods()
        done = self._done_cells()
        require(self._verified.keys() <= {cell for cell, *_ in done}, "promise 3: a verified result was lost")
        for cell, folder, _, verify in done:
            if cell not in self._verified:
                stored = self._verified[cell] = self._stored(folder)
                made = [output for name, _, output in self.cloud.runs if f"id-{name}" == cell]
                require(stored in made, "promise 3: a cell is done, and its pod's output is not on this disk")
                require(
                    not verify or stored in self.passed_verify, "promise 3: a cell is done, and never passed verify"
                )
        check_sharded_cells(self, self._verified, at_end=False)

    def check_start(self, pod, cell):
        # A parked pod that starts after all can be fetched just as its replacement begins the same cell.
        late = any(
            name == cell and other is not pod and len(other.start_calls) > 1 for name, other, _ in self.cloud.runs
        )
        require(late or f"id-{cell}" not in self._verified, "a cell that is done ran again")
        fetched = "select 1 from attempt a join cell c on c.key = cell_key where a.state = 'fetched' and c.id = ?"
        require(late or not self.query(fetched, f"id-{cell}"), "a cell that waits for verify ran again")
        for other in self.cloud.pods:
            # A pod that is behind in time may have ended the cell already.
            running = other.running if other is pod or other.clock >= pod.clock else ()
            names = [unit_name(other.spool[step]) for step in running if step in other.spool]
            require(cell not in names, "a cell ran twice at once")

    def check_restore(self, step, checkpoint):
        ((cell,),) = self.query("select c.id from cell c join attempt a on cell_key = c.key where a.id = ?", int(step))
        require((cell, checkpoint) in self.cloud.checkpoints, "a cell was given a checkpoint that it never saved")

    def check_timers(self, pod, timers):
        spec = self.spec_of(pod.name)
        longest = max(spec.lease, spec.keep) + 1e-6 if pod.kept_until else spec.lease
        require(timers.lease <= longest, "an idle pod has no deadline: its lease is too long")

    def check_idle(self, pod):
        """With the daemon away, a pod's own timers are its deadline. With the daemon there, it must not wait long."""
        limit = pod.order.boot_timeout + pod.order.lease + self.idle_allowance
        require(pod.idle <= limit, f"an idle pod has no deadline: {pod.name} did nothing for {pod.idle:.0f} s")

    def _attempt_state(self, step):
        return self.query("select state from attempt where id = ?", int(step))[0][0]

    def _cell_state(self, step):
        query = "select c.state from cell c join attempt a on a.cell_key = c.key where a.id = ?"
        return self.query(query, int(step))[0][0]

    def _awaits_verify_here(self, pod, step):
        """The attempt is recorded as fetched, and its output really is on this disk."""
        if self._attempt_state(step) != "fetched":
            return False
        copies = Path(self.spec_of(pod.name).results).glob("[csu]*/**/out/metrics.json")
        return any(copy.read_bytes() == pod.outcomes[step].output for copy in copies)

    def _unfetched(self, pod, step):
        if not pod.markers[step].passed or self.corrupted[step] >= 5 or self._cell_state(step) == "done":
            return False
        return self._attempt_state(step) not in ("done", "failed") and not self._awaits_verify_here(pod, step)

    def _failed_elsewhere(self, pod, step):
        """The pod would not start for a whole lease, and the step's cell then failed on another pod."""
        # The daemon hears of a refusal up to half a minute after the call.
        if not pod.start_calls or pod.start_calls[-1] - pod.start_calls[0] < pod.order.lease - 30:
            return False
        return self._cell_state(step) in ("failed", "cancelled", "removed")

    def check_forget(self, pod, step):
        is_closed = self._attempt_state(step) in ("done", "failed", "lost", "returned")
        require(
            is_closed or self._awaits_verify_here(pod, step), "promise 4: an attempt's files were deleted unfetched"
        )

    def check_terminate(self, pod):
        require(pod.order, "promise 6: another's pod was terminated")
        if any(self._unfetched(pod, step) and not self._failed_elsewhere(pod, step) for step in pod.results):
            query = """select reason, share, margin, run_id from pod join lease on pod = name
                where name = ? and ended_at is null"""
            ((reason, share, margin, run_id),) = self.query(query, pod.name)
            lost = pod.cut_until - pod.cut_since >= pod.order.boot_timeout
            # By the cloud's ledger, not the daemon's. A create call's wait is counted, and not billed.
            broke = self.bills_of(run_id)[pod].cost + (2 * margin + 60) * pod.rate / 3600 >= share
            require(lost or broke or "--force" in reason, f"promise 4: terminated with results on it: {reason}")

    def check_end(self):
        require(not self.cloud.live, "promise 2: the run has ended, and a pod still bills")
        for run_id, name, state, results in self.query("select id, name, state, results from run"):
            self._check_run(run_id, self.specs[name].budget, state, results)
        for name, rate, nonce in self.query("select name, rate, nonce from pod"):
            self._check_bill(name, rate, nonce)
        self._check_cell_costs()
        self._check_tables()
        for cell, folder, metrics, _ in self._done_cells():
            require(self._stored(folder) == self._verified[cell], "promise 3: a verified result changed")
            require(json.loads(metrics) == json.loads(self._verified[cell]), "promise 3: the table is not the result")
        check_sharded_cells(self, self._verified, at_end=True)
        unfinished = "select 1 from attempt where state in ('waiting', 'running', 'ended', 'fetched')"
        require(not self.query(unfinished), "an open attempt")

    def _check_tables(self):
        """Each folder's tables show the cells of its latest run as they ended, in order, and then only carried rows."""
        for run_id, results, _ in self.query("select id, results, max(number) from run group by results"):
            rows, stored = json.loads(Path(results, "results.json").read_bytes())["rows"], self._rows_of(run_id)
            require(rows[: len(stored)] == stored, "the table does not show the cells as they ended")
            ((carried,),) = self.query("select json_extract(spec, '$.carried') from run where id = ?", run_id)
            others = Counter(row["id"] for row in rows[len(stored) :])
            require(others <= Counter(json.loads(carried)), "the table shows a cell that the run does not have")
            with Path(results, "results.csv").open(encoding="utf-8", newline="") as file:
                lines = [(line["id"], line["state"], line["attempts"]) for line in csv.DictReader(file)]
            same = lines == [(row["id"], row["state"], str(row["attempts"])) for row in rows]
            require(same, "results.csv and results.json differ")

    def _rows_of(self, run_id):
        names = ("id", "params", "state", "metrics", "folder", "seconds", "cost", "attempts", "error", "gpu", "notes")
        cells = "from cell where run_id = ? and shard is null and state != 'removed' order by key"
        rows = []
        for values in self.query(f"select {', '.join(map(shown, names))} {cells}", run_id):
            row = dict(zip(names, values, strict=True))
            folder, parsed = row.pop("folder"), {name: json.loads(row[name]) for name in ("params", "metrics", "notes")}
            rows.append(row | parsed | {"dir": folder and f"{folder}/out", "gpu": row["gpu"] or None})
        return rows

    def _check_bill(self, name, known_rate, nonce):
        (low, high), bill = self.ledger_of(name).cost(self.now()), self.bill_of(name)
        if not nonce:
            # A pod can be dearer than its offer. If it went unseen, nobody was ever told by how much.
            high *= max([1, *(pod.rate / known_rate for pod in self.cloud.ours if pod.name == name)])
        require(low - 1e-6 <= bill <= high + 1e-6, f"{name} cost {bill:.4f}, not {low:.4f} to {high:.4f}")

    def _check_cell_costs(self):
        ((cost,),) = self.query("select total(cost) from cell where key in (select cell_key from attempt)")
        billed = sum(pod.cost_of_cells for pod in self.cloud.ours)
        starts = [*(pod for _, pod, _ in self.cloud.runs), *self.cloud.ended_in_download]
        error = sum(pod.rate * _START_ERROR_SECONDS / 3600 for pod in starts)
        require(cost <= billed + error, f"promise 7: the cells cost {cost:.4f}, and their pods' time {billed:.4f}")

    def _check_run(self, run_id, budget, state, results):
        bills = self.bills_of(run_id)
        owed = sum(bill.cost - bill.storage - bill.unguarded for bill in bills.values())
        require(
            owed <= budget + 1e-9, f"promise 5: {sum(bill.cost for bill in bills.values()):.4f} of {budget:.4f} spent"
        )
        for pod, bill in bills.items():
            low, high = self.ledger_of(pod.name, run_id).cost(self.now())
            is_right = not pod.adoptions or low - 1e-6 <= bill.cost <= high + 1e-6
            require(is_right, f"{pod.name} cost run {run_id} {bill.cost:.4f}, not {low:.4f} to {high:.4f}")
        require(not Path(results, "replaced").exists(), "promise 3: a result was stored twice")
        query = "select distinct state, score_state from cell where run_id = ? and state != 'removed'"
        rows = self.query(query, run_id)
        # A split cell that is not at its merge has a shard that is not done, and that shard's row stands for it.
        cells = {score_state or state for state, score_state in rows} - {"split"}
        require(state != "done" or all(each != "split" for each, _ in rows), "a run is done, and a cell is not merged")
        require("running" not in cells and (state == "over_budget" or "queued" not in cells), "an open cell")
        require((state == "done") == (cells == {"done"}), "the run's state is not its cells'")
