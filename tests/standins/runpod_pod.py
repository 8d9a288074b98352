"""One pod of the RunPod stand-in: its container, its bill and its JSON."""

import secrets
import time
from datetime import UTC, datetime

from tests.standins import cloud
from tests.standins.box import SYSTEM_PATH, Box, nvidia_smi
from tests.standins.images import IMAGES

IMAGE_ENV = {"PATH": f"/opt/nvidia/bin:{SYSTEM_PATH}", "HOME": "/root", "FROM_THE_IMAGE": "two words, and a '"}


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


class Pod(cloud.Pod):
    def __init__(self, owner, body, price, cards):
        super().__init__(owner, secrets.token_hex(7), body["name"], price, cards)
        self.body, self.key = body, f"pod-key-{secrets.token_hex(8)}"
        self.mount = body.get("mounts", {}).get("persistent")
        self.centre = (body.get("dataCenterIds") or ["EU-1"])[0]

    @property
    def rate(self):
        mount = self.mount["size"] if self.mount else 0
        if self.status in ("EXITED", "TERMINATED"):
            return mount * 0.2 / 730 * (self.status == "EXITED")
        return self.price + (mount + self.body.get("disk", 0)) * 0.1 / 730

    def _boot(self):
        volume = (self.folder / "volume", self.mount["path"]) if self.mount else ("", "")
        env = IMAGE_ENV | self.body.get("env", {}) | {"RUNPOD_POD_ID": self.id, "RUNPOD_API_KEY": self.key}
        prepare = nvidia_smi(self.cards, "/opt/nvidia/bin") + IMAGES.get(self.body["image"], IMAGES["stock"]) + "\n"
        return Box(self.folder, [*self.body["entrypoint"], *self.body["cmd"]], env, prepare, volume)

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
            "cloud": self.body.get("cloud", "SECURE"),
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
