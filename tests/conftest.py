import os

import pytest

from tests.standins import box
from tests.standins.runpod import KEY, RunPod
from tests.user import User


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
def user(tmp_path):
    user = User(tmp_path / "me")
    yield user
    user.leave()
    log = user.home.log.read_text() if user.home.log.exists() else ""
    assert "Traceback" not in log, log[-3000:]


@pytest.fixture
def api(tmp_path):
    """The RunPod stand-in, with pods that never boot."""
    cloud = RunPod(tmp_path / "cloud", containers=False)
    yield cloud
    cloud.close()
    assert not cloud.violations


@pytest.fixture
def cloud(tmp_path, user, boxes):
    """The RunPod stand-in with real pods, and the user set up for it."""
    cloud = RunPod(tmp_path / "cloud")
    user.configure(runpod={"api_url": cloud.url})
    user.env["RUNPOD_API_KEY"] = KEY
    yield cloud
    user.leave()
    cloud.close()
    assert not cloud.violations
