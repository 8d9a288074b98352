"""One pod of the RunPod stand-in: its container, its bill and its JSON."""

import secrets
import time
from datetime import UTC, datetime

from tests.standins.box import SYSTEM_PATH, Box, nvidia_smi
from tests.standins.images import IMAGES

IMAGE_ENV = {"PATH": f"/opt/nvidia/bin:{SYSTEM_PATH}", "HOME": "/root", "FROM_THE_IMAGE": "two words, and a '"}


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


class Pod:
    def __init__(self, cloud, body, price, cards):
        self._cloud, self.body, self.price, self.cards = cloud, body, price, cards
        self.id, self.name, self.key = secrets.token_hex(7), body["name"], f"pod-key-{secrets.token_hex(8)}"
        self.folder = cloud.folder / self.id
        self.mount = body.get("mounts", {}).get("persistent")
        self.status, self.box, self.boots = "PROVISIONING", None, True
        self.created = self._since = time.time()
        self.ended = self.ended_by = None
        self.centre = (body.get("dataCenterIds") or ["EU-1"])[0]
        self.remains = b""  # every byte that was on it when it stopped
        self._paid = 0.0
        self._servers = []

    @property
    def rate(self):
        mount = self.mount["size"] if self.mount else 0
        if self.status in ("EXITED", "TERMINATED"):
            return mount * 0.2 / 730 * (self.status == "EXITED")
        return self.price + (mount + self.body.get("disk", 0)) * 0.1 / 730

    @property
    def bill(self):
        return self._paid + self.rate * (time.time() - self._since) / 3600

    def _become(self, status):
        self._paid, self._since, self.status = self.bill, time.time(), status

    def start(self):
        self._become("RUNNING")
        if not self.boots:
            return
        volume = ("", "")
        if self.mount:
            (self.folder / "volume").mkdir(parents=True, exist_ok=True)
            volume = (self.folder / "volume", self.mount["path"])
        env = IMAGE_ENV | self.body.get("env", {}) | {"RUNPOD_POD_ID": self.id, "RUNPOD_API_KEY": self.key}
        image = IMAGES.get(self.body["image"], IMAGES["stock"]) + "\n"
        prepare = nvidia_smi(self.cards, "/opt/nvidia/bin") + image
        self.box = Box(self.folder, [*self.body["entrypoint"], *self.body["cmd"]], env, prepare, volume)
        self._servers = [self._cloud.serve(self.box.listen_inside(self._cloud.port))]

    def halt(self, status, by=None):
        self._become(status)
        if status == "TERMINATED":
            self.ended = time.time()
        self.ended_by = by
        if box := self.box:
            self.box = None
            self.remains += box.written() + "\n".join(box.commands()).encode()
            box.stop()
        for server in self._servers:
            server.close()

    def restart(self):
        self.halt("STARTING")
        self.start()

    def json(self):
        direct = self.box and {"host": "127.0.0.1", "port": self.box.port, "username": "root", "command": "ssh"}
        return {
            "id": self.id,
            "name": self.name,
            "status": self.status,
            "actions": ["start", "terminate"] if self.status == "EXITED" else ["stop", "restart", "terminate"],
            "image": self.body["image"],
            "args": "",
            "disk": self.body.get("disk", 20),
            "mounts": self.body.get("mounts", {}),
            "ports": self.body.get("ports", []),
            "env": self.body.get("env", {}),
            "registry": self.body.get("registry"),
            "gpu": {"id": self.body["gpu"]["id"], "count": self.body["gpu"].get("count", 1)},
            "cloud": "SECURE",
            "dataCenterId": self.centre,
            "cudaVersion": "12.8",
            "ssh": {"proxy": None, "direct": direct if "22/tcp" in self.body.get("ports", []) else None},
            "template": None,
            "cost": 0 if self.status == "EXITED" else self.price,
            "locked": False,
            "globalNetworking": {"enabled": False},
            "runtime": {"uptime": int(time.time() - self._since)} if self.box else None,
            "createdAt": stamp(self.created),
            "startedAt": stamp(self._since),
        }
