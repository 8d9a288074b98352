import gc
import os
import signal
import subprocess
from collections import Counter
from contextlib import nullcontext

import pytest

from tests import slurm
from tests.standins import box
from tests.standins.lambda_cloud import Lambda
from tests.standins.runpod import RunPod
from tests.standins.sky import Sky
from tests.standins.vast import Vast
from tests.user import User

# A test run that was started in the background ignores SIGINT, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if limit := item.get_closest_marker("slow_after"):
            cases[item.function] += 1
            if cases[item.function] > limit.args[0]:
                item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.get_closest_marker("mostly_waits") is None)


def pytest_collection_finish():
    """The garbage collector would otherwise scan every imported module again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _modal(folder, containers=True):
    # Its protocol classes take a second to import.
    from tests.standins.modal_cloud import Modal

    return Modal(folder, containers)


REST = {"runpod": RunPod, "vast": Vast, "lambda": Lambda}
STANDINS = REST | {"skypilot": Sky, "modal": _modal}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def lacking(reason):
    """Skip on a user's machine. In CI nothing may be missing."""
    if reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def boxes():
    lacking(box.why_unavailable())


@pytest.fixture
def own_network():
    """Hides other tests' connections from a pod, which watches them all when it starts a service.

    Ask for it before any fixture that opens a socket. It does nothing where the tests with real pods are skipped.
    """
    with nullcontext() if box.why_unavailable() else box.private_loopback():
        yield


@pytest.fixture
def small_disk():
    """Mounts a tmpfs on a folder, with options such as `size=4m`."""
    mounted = []

    def mount(folder, options):
        folder.mkdir(parents=True, exist_ok=True)
        refused = subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", folder], capture_output=True)
        lacking("mounting a tmpfs needs root" if refused.returncode else None)
        mounted.append(folder)
        return folder

    yield mount
    for folder in reversed(mounted):
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path / "me")
    yield user
    user.leave()
    log = user.home.log.read_text() if user.home.log.exists() else ""
    assert "Traceback" not in log, log[-3000:]


@pytest.fixture
def notebook(user, monkeypatch):
    for name in os.environ.keys() - user.env.keys():
        monkeypatch.delenv(name)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(user.project)


@pytest.fixture
def api(tmp_path):
    """The RunPod stand-in, with pods that never boot."""
    cloud = RunPod(tmp_path / "cloud", containers=False)
    yield cloud
    cloud.close()
    assert not cloud.violations


@pytest.fixture
def clouds(tmp_path, user, boxes):
    """Starts a stand-in with real pods, and sets the user up for it."""
    started = []

    def start(kind):
        started.append(cloud := STANDINS[kind](tmp_path / kind))
        user.configure(**{kind: cloud.config})
        if kind == "modal":
            user.env |= {"MODAL_TOKEN_ID": cloud.token_id, "MODAL_TOKEN_SECRET": cloud.key}
        elif kind in REST:
            user.env[f"{kind.upper()}_API_KEY"] = cloud.key
        return cloud

    yield start
    user.leave()
    for cloud in started:
        cloud.close()
    assert not [violation for cloud in started for violation in cloud.violations]


@pytest.fixture
def cluster(tmp_path, user, boxes):
    """A real Slurm cluster, which the user's config calls `hpc`."""
    lacking(slurm.why_unavailable())
    cluster = slurm.Cluster(tmp_path / "slurm")
    user.configure(hpc=cluster.config)
    yield cluster
    user.leave()
    cluster.stop()


@pytest.fixture
def cloud(clouds):
    return clouds("runpod")
