"""A stateful stand-in for Vast.ai, after its own client. Vast runs sshd, and then the `onstart` script."""

import operator
import re
import secrets
from dataclasses import dataclass

from fleetd.shared.ssh import new_key
from tests.standins import cloud
from tests.standins.box import Box, nvidia_smi
from tests.standins.host import SSHD, with_sshd
from tests.standins.images import IMAGES
from tests.standins.runpod_pod import IMAGE_ENV

KEY = "0123456789abcdef0123456789abcdefVAST"
_TESTS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le, "in": lambda value, some: value in some}
_NOT_FILTERS = ("type", "order", "limit", "allocated_storage")
_FIELDS = {"client_id", "image", "disk", "label", "env", "onstart", "runtype", "cancel_unavail", "price"}
_STORAGE = 0.15 / 720  # dollars for a GB and an hour


def problem(status, message, error="invalid_args"):
    return status, {"success": False, "error": error, "msg": message}


@dataclass
class Ask:
    id: int
    gpu_name: str = "A40"
    dph_base: float = 0.30
    min_bid: float = 0.10
    gpu_ram: int = 46068
    num_gpus: int = 1
    reliability: float = 0.99
    inet_down: float = 900
    inet_down_cost: float = 0.004
    geolocation: str = "Sweden, SE"
    rentable: bool = True

    def json(self, disk, bid):
        base = self.min_bid if bid else self.dph_base
        fixed = {"verified": True, "rented": False, "direct_port_count": 50, "disk_space": 500, "cpu_ram": 64000}
        prices = {"dph_base": base, "storage_total_cost": disk * _STORAGE, "dph_total": base + disk * _STORAGE}
        return vars(self) | fixed | prices | {"machine_id": self.id + 9000, "cuda_max_good": 12.8}


class Instance(cloud.Pod):
    def __init__(self, owner, ask, body):
        price = body.get("price") or ask.dph_base
        super().__init__(owner, 7000 + len(owner.pods), body["label"], price, [(f"NVIDIA {ask.gpu_name}", ask.gpu_ram)])
        self.ask, self.body, self.key, self._host_key = ask, body, secrets.token_hex(16), new_key()

    @property
    def rate(self):
        return self.price * (self.status == "RUNNING") + self.body["disk"] * _STORAGE * (self.status != "TERMINATED")

    def _boot(self):
        env = IMAGE_ENV | self.body["env"] | {"CONTAINER_ID": self.id, "CONTAINER_API_KEY": self.key}
        prepare = with_sshd(self._host_key, "") + nvidia_smi(self.cards, "/opt/nvidia/bin")
        prepare += IMAGES.get(self.body["image"], IMAGES["stock"])
        # A stopped instance keeps its whole disk. Here that is the part that fleetd writes to.
        command = ["/bin/sh", "-c", f'env -i {SSHD} & bash -c "$0"; wait', self.body["onstart"]]
        return Box(self.folder, command, env, prepare, (self.folder / "volume", "/fleetd"))

    def json(self):
        stopped, storage = self.status == "EXITED", self.body["disk"] * _STORAGE
        ports = {"ports": {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(self.box.port)}]}} if self.box else {}
        return ports | {
            "id": self.id,
            "label": self.name,
            "machine_id": self.ask.id + 9000,
            "gpu_name": self.ask.gpu_name,
            "actual_status": "exited" if stopped else "running" if self.box else "loading",
            "intended_status": "stopped" if stopped else "running",
            "status_msg": None if self.boots else "Pulling fs layer",
            "is_bid": "price" in self.body,
            "dph_total": self.price + storage,
            "storage_total_cost": storage,
            "public_ipaddr": "127.0.0.1\n",
            "start_date": self.created,
            "extra_env": list(self.body["env"].items()),
        }


class Vast(cloud.Cloud):
    key, base, problem = KEY, "/api", staticmethod(problem)

    def __init__(self, folder, containers=True):
        super().__init__(folder, containers)
        self.asks = [Ask(number, dph_base=0.30 + number / 100) for number in range(1, 5)]
        self.asks += [Ask(5, "H100 SXM", 1.9, 1.0, 81559), Ask(6, "A100 SXM4", 1.1, 0.5, 81920)]
        self.searches_left = 100

    def add_pod(self, name):
        self.pods.append(pod := Instance(self, Ask(0), {"label": name, "disk": 10, "env": {}}))
        pod.status, pod.theirs = "RUNNING", True
        return pod

    def sell_out(self):
        for ask in self.asks:
            ask.rentable = False

    def _answer(self, method, path, query, body, key, _headers):
        own = next((pod for pod in self.live if pod.key == key), None)
        if key not in self.keys and not (own and path == f"/api/v0/instances/{own.id}/"):
            return problem(404, "Invalid user key", "auth_error")
        if (method, path) == ("POST", "/api/v0/bundles/"):
            return self._search(body)
        if (method, path) == ("GET", "/api/v1/instances/"):
            return self._list(query)
        if (method, path) == ("GET", "/api/v0/users/current"):
            return 200, {"credit": self.balance}
        if method == "PUT" and (match := re.fullmatch(r"/api/v0/asks/(\d+)/", path)):
            return self._create(int(match[1]), body)
        if match := re.fullmatch(r"/api/v0/instances/(\d+)/(ssh/)?", path):
            pod = next((pod for pod in self.pods if pod.id == int(match[1]) and pod.status != "TERMINATED"), None)
            return self._act(pod, method, body, "itself" if own else "account")
        self.violations.append(f"there is no {method} {path}")
        return problem(404, "Not found", "not_found")

    def _act(self, pod, method, body, by):
        if method == "GET":
            return 200, {"instances": pod and pod.json()}
        if pod is None:
            return problem(404, "Instance not found", "no_such_instance")
        if method == "DELETE" or (method == "PUT" and body["state"] == "stopped"):
            pod.halt("TERMINATED" if method == "DELETE" else "EXITED", by)
        elif method == "PUT" and pod.status == "EXITED":
            pod.restart()
        return 200, {"success": True}

    def _is_free(self, ask):
        return ask.rentable and all(pod.ask is not ask for pod in self.live)

    def _search(self, body):
        if self.searches_left <= 0:
            return problem(429, "Daily search quota exceeded", "search_quota_exceeded")
        self.searches_left -= 1
        filters = [(field, *test) for field in body.keys() - {*_NOT_FILTERS} for test in body[field].items()]
        rows = [ask.json(body["allocated_storage"], body["type"] == "bid") for ask in filter(self._is_free, self.asks)]
        rows = [row for row in rows if all(_TESTS[test](row[field], value) for field, test, value in filters)]
        return 200, {"offers": sorted(rows, key=operator.itemgetter(body["order"][0][0]))[: body["limit"]]}

    def _list(self, query):
        if int(query["limit"]) > 25:
            return problem(400, "limit must be at most 25")
        pods = [pod for pod in self.pods if pod.status != "TERMINATED" and pod.id > int(query.get("after_token", 0))]
        page = pods[: min(self.page_size, int(query["limit"]))]
        token = str(page[-1].id) if len(page) < len(pods) else None
        return 200, {"success": True, "instances": [pod.json() for pod in page], "next_token": token}

    def _create(self, ask_id, body):
        if len(body["onstart"]) > 4048 or body.keys() - _FIELDS:
            self.violations.append("onstart is too long, or a field is unknown")
            return problem(400, "invalid arguments")
        if self.balance <= 0:
            return problem(400, "Your account lacks credit; see the billing page.", "insufficient_credit")
        if not (ask := next((ask for ask in self.asks if ask.id == ask_id and self._is_free(ask)), None)):
            return problem(404, f"error 404/3603: no_such_ask Instance type by id {ask_id} is not available.")
        self.pods.append(pod := Instance(self, ask, body))
        if body.get("price", ask.min_bid) < ask.min_bid:
            pod.halt("EXITED")
            return 200, {"success": False, "new_contract": pod.id}
        self.on_create(pod)
        pod.start()
        return 200, {"success": True, "new_contract": pod.id}
