"""Installed away from the checkout, it runs the demo. Its dependencies are this environment's."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.conftest import lacking

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    lacking(not shutil.which("git") and "git is not installed")
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "t"]):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_the_demo_runs(user, tmp_path, package):
    source, environment = tmp_path / "source", tmp_path / "venv"
    for name in ("fleetd", "migrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(environment)
    python = environment / "bin/python"
    # A path in a .pth file is not searched for further .pth files, so the editable checkout stays out of sight.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, package(source))
    shutil.rmtree(source)
    for name in ("grid.yaml", "ngram.py"):
        shutil.copy(ROOT / "configs/demo" / name, user.project)
    user.command = [environment / "bin/fleetd"]
    user("submit", "grid.yaml")
    scores = {tuple(row["params"].values()): row["metrics"]["bits_per_byte"] for row in user.results()}
    assert len(scores) == 12
    assert scores["4", "800"] < scores["2", "800"] < scores["1", "800"]
    where = subprocess.run(
        [python, "-c", "import fleetd; print(fleetd.__file__)"], cwd="/", capture_output=True, text=True
    )
    assert where.stdout.startswith(str(environment))
