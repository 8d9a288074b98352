"""Every grid in configs/ and in the docs, the starter grid, and the schema for editors."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from fleetd.grid.editor import json_schema
from tests.standins.runpod import KEY
from tests.standins.vast import Vast

TOP = Path(__file__).parents[2]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in (TOP / "README.md", *sorted(TOP.glob("docs/*.md")))
    for number, block in enumerate(re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}
# The files that the docs' examples speak of.
BESIDE = {
    "eval.py": "",
    "sane.py": "",
    "score.py": "",
    "requirements.txt": "",
    "revisions.txt": "main\nstep1000\n",
    "adapters/one/weights": "",
    "checkpoints/step-100/weights": "",
    "runs.csv": "model,task\ngpt2,piqa\n",
}


def passes(user, api):
    user.configure(runpod={"api_url": api.url}, vast={"api_url": (vast := Vast(user.folder, containers=False)).url})
    user.env |= {"RUNPOD_API_KEY": KEY, "VAST_API_KEY": vast.key}
    with closing(vast):
        plan = json.loads(user("plan", "grid.yaml", "--json").stdout)
    jsonschema.validate(YAML().load(user.project / "grid.yaml"), json_schema())
    return plan["offers"] and plan["notes"] == []


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("folder", sorted(path.parent.name for path in TOP.glob("configs/*/grid.yaml")))
def test_a_worked_grid(user, api, folder):
    shutil.copytree(
        TOP / "configs" / folder, user.project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("results")
    )
    assert passes(user, api)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", [*BLOCKS, "config.yaml"])
def test_an_example_in_the_docs(user, api, name):
    text = BLOCKS.get(name) or (TOP / "configs" / name).read_text()
    if not re.search("^(run|matrix|cells):", text, re.MULTILINE):
        user.grid()
        user.home.config.write_text(text)
        assert "2 cells" in user("plan", "grid.yaml").stdout
        return
    for file, content in (BESIDE | {"grid.yaml": text}).items():
        (user.project / file).parent.mkdir(parents=True, exist_ok=True)
        (user.project / file).write_text(content)
    assert passes(user, api)


@pytest.mark.slow
def test_the_lm_eval_grid_passes_a_smoke_test_with_no_gpu(user):
    """pip, hf and lm-eval are scripts here, and there is no torch. The results file is one that lm-eval wrote."""
    shutil.copy(TOP / "configs/lm-eval/grid.yaml", user.project)
    (results,) = TOP.glob("tests/fixtures/lm-eval/results_*.json")
    harness = f'echo "$*" >"$FLEETD_OUT/arguments"; cp "{results}" "$FLEETD_OUT"'
    (programs := user.folder / "bin").mkdir()
    for name, script in {"pip": "true", "hf": "true", "lm-eval": harness, "nvidia-smi": "exit 9"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    user.env["PATH"] = f"{programs}:{user.env['PATH']}"
    user.submit("--provider", "local", "--limit", "1")
    (row,) = user.results()
    assert row["metrics"] and "--device cpu --limit 2" in Path(row["dir"], "arguments").read_text()


@pytest.mark.slow
def test_the_starter_grid_runs_and_overwrites_nothing(user):
    user("init")
    user.submit()
    assert len(user.scores()) == 6 and all(isinstance(score, int) for score in user.scores())
    assert "is there already" in user("init", code=2).stderr
    assert json.loads((user.project / "grid.schema.json").read_text()) == json.loads(user("schema").stdout)


@pytest.mark.parametrize(
    "mistake", [{"output": []}, {"pods": {"gpu_type": "A40"}}, {"matrix": {"n": [[1]]}}, {"run": []}]
)
@pytest.mark.slow
def test_the_schema_finds_a_mistake(mistake):
    jsonschema.validate(grid := {"matrix": {"n": [1]}, "run": "x", "retries": 2, "canary": False}, json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(grid | mistake, json_schema())
