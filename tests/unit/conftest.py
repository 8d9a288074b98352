import io
import shutil

import pytest

from fleetd.grid.config import load_config
from fleetd.grid.load import Flags, load_grid, open_grid
from tests.conftest import lacking
from tests.folders import Folder
from tests.pods import Pod, busybox_only, install

KEY = {"RUNPOD_API_KEY": "rpa_0123456789"}


@pytest.fixture
def load(tmp_path):
    """`beside` holds the other files of the project."""

    def load(text, beside=None, environ=KEY, archive=None, **flags):
        for name, content in ({"grid.yaml": text} | (beside or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        config = load_config(tmp_path / "none.yaml")
        return load_grid(
            open_grid(tmp_path), Flags(**flags), config, environ, archive or io.BytesIO(), tmp_path / "home"
        )

    return load


@pytest.fixture(params=["dash", "busybox sh", "bash"])
def shell(request):
    command = request.param.split()
    lacking(None if shutil.which(command[0]) else f"{command[0]} is not installed")
    return command


@pytest.fixture
def pod(shell, tmp_path):
    """A pod whose scripts are not installed yet."""
    pod = Pod(shell, tmp_path)
    yield pod
    pod.release()


@pytest.fixture(params=["dash", pytest.param("busybox", marks=pytest.mark.slow)])
def new_pod(request, tmp_path, own_network):
    """Makes pods with the scripts installed: on this machine's programs, or on busybox's alone."""
    lacking(None if shutil.which(request.param) else f"{request.param} is not installed")
    path = busybox_only(tmp_path / "bin") if request.param == "busybox" else None
    pods = []

    def make(name="pod"):
        (tmp_path / name).mkdir(exist_ok=True)
        pods.append(pod := Pod(["sh"] if path else ["dash"], tmp_path / name, path))
        assert install(["sh"], pod.folder).returncode == 0
        return pod

    yield make
    for pod in pods:
        pod.release()


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "one")
