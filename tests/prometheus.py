"""A real Prometheus on loopback, with the configuration from deploy/."""

import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from tests.waiting import wait_for

MONITORING = Path(__file__).parents[1] / "deploy/monitoring"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], cwd=MONITORING, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus:
    def __init__(self, folder, target):
        shutil.copytree(MONITORING, folder)
        config, address = folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
        config.write_text(config.read_text().replace("127.0.0.1:9847", target).replace("10s", "1s"))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]
        self._process = subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL)
        self._api = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=30)

    def query(self, expression):
        """The values, or none while it is starting."""
        with suppress(httpx.ConnectError):
            if (reply := self._api.get("/query", params={"query": expression})).status_code != 503:
                assert reply.is_success, reply.text
                return [float(each["value"][1]) for each in reply.json()["data"]["result"]]
        return []

    def until(self, expression):
        return wait_for(lambda: self.query(expression))

    def stop(self):
        self._api.close()
        self._process.kill()
        self._process.wait()
