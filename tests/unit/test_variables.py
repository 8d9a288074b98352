"""Variables that this machine has and a pod lacks."""

import json

import pytest

HERE = {"PYTHONPATH": "a", "LD_LIBRARY_PATH": "a", "DATA": "/data", "TMPDIR": "/t", "HF_TOKEN": "x", "HOME": "/h"}
HERE |= {"VIRTUAL_ENV": "/v", "CUDA_VISIBLE_DEVICES": "1", "http_proxy": "p", "USER": "me"}
BESIDE = {
    "none.yaml": "providers: {lab: {kind: ssh, hosts: a}, hpc: {kind: slurm, host: a}}",
    "uses.sh": "ls $DATA",
    "defaults.sh": 'if [ -z "$DATA" ]; then DATA=x; fi; ls $DATA',
    "extends.sh": "export PYTHONPATH=lib:$PYTHONPATH",
    "strict.sh": "set -eu; export PYTHONPATH=lib:$PYTHONPATH",
    "outer.sh": "bash strict.sh",
    "env.sh": "export DATA=/x",
    "needs.py": "import os\nprint(os.environ['DATA'])",
    "gets.py": "import os\nif 'DATA' in os.environ: print(os.environ['DATA'])",
}


@pytest.fixture
def notes(load):
    def notes(provider="runpod", **keys):
        text = json.dumps({"matrix": {"n": 1}, "files": ["*.sh", "*.py"], "run": "x"} | keys)
        return load(text, BESIDE, environ=HERE, provider=provider).document.notes

    return notes


@pytest.mark.slow_after(20)
@pytest.mark.parametrize("provider", ["runpod", "lab", "hpc"])
@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"run": 'x "$DATA"'}, "DATA"),
        ({"run": "export DATA=lib:$DATA; x"}, "DATA"),
        ({"run": 'x "${DATA:?set it}"'}, "DATA"),
        ({"run": 'x "$TMPDIR"'}, "TMPDIR"),
        ({"run": 'x "$http_proxy"'}, "http_proxy"),
        ({"run": 'x "$HF_TOKEN"'}, "HF_TOKEN"),
        ({"run": "bash uses.sh"}, "DATA"),
        ({"run": "bash outer.sh"}, "PYTHONPATH"),
        ({"run": "bash -euo pipefail extends.sh"}, "PYTHONPATH"),
        ({"run": "python needs.py"}, "DATA"),
        ({"setup": 'ls "$DATA"'}, "DATA"),
        ({"setup": ". .venv/bin/activate", "run": 'x "$DATA"'}, "DATA"),
        ({"check": 'ls "$DATA"', "run": "export DATA=1; x"}, "DATA"),
    ],
)
def test_a_variable_that_only_this_machine_has_is_named(notes, provider, keys, name):
    [note] = notes(provider, **keys)
    assert "warning: " in note and f"${name} is set here and not on the pods" in note
    assert notes("local", **keys) == []


@pytest.mark.parametrize(
    "keys",
    [
        {"run": "export PYTHONPATH=lib:$PYTHONPATH LD_LIBRARY_PATH=lib:$LD_LIBRARY_PATH PATH=bin:$PATH; x"},
        {"run": 'x "$HOME" "$USER" "${DATA:-data}" "${DATA?}" "$DATA"'},
        {"run": 'x "$DATA"', "env": {"DATA": "/x"}},
        {"run": 'x "$HF_TOKEN"', "secrets": ["HF_TOKEN"]},
        {"run": 'x "$DATA"', "setup": "export DATA=/x"},
        {"run": 'x "$DATA"', "setup": "DATA=/x; export DATA"},
        {"run": 'x "$DATA"', "setup": "set -a; DATA=/x"},
        {"run": 'x "$DATA"', "setup": ". ./env.sh"},
        {"run": 'source env.sh; x "$DATA"; bash uses.sh'},
        {"run": "bash extends.sh"},
        {"run": "bash strict.sh"},
        {"run": ". extends.sh"},
        {"run": 'export CPATH=a:$CPATH PKG_CONFIG_PATH=a:$PKG_CONFIG_PATH XLA_FLAGS="-a $XLA_FLAGS"'},
        {"run": "DATA=/x python needs.py"},
        {"run": "bash defaults.sh; python gets.py"},
        {"run": 'x "$VIRTUAL_ENV"', "setup": ". .venv/bin/activate"},
        {"setup": "export DATA=lib:$DATA"},
        {"verify": 'ls "$DATA"'},
    ],
)
def test_what_works_on_a_pod_gets_no_warning(notes, keys):
    assert notes(**keys) == []


def test_a_variable_that_only_some_providers_set(notes):
    assert notes("hpc", run='x "$SLURM_JOB_ID" "$CUDA_VISIBLE_DEVICES"') == []
    job, cards = notes("runpod", run='x "$SLURM_JOB_ID" "$CUDA_VISIBLE_DEVICES"')
    assert "nothing in the grid sets $SLURM_JOB_ID" in job and "$CUDA_VISIBLE_DEVICES is set here" in cards


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"setup": "CACHE=/x", "run": 'x "$CACHE"'}, "$CACHE is unset, because setup does not export it"),
        ({"run": 'export ARGS="-x $ARGS"; x'}, 'reads $ARGS before anything sets it; write "${ARGS:-}"'),
        ({"env": {"PYTHONPATH": "lib:$PYTHONPATH"}}, "$PYTHONPATH in PYTHONPATH stays as written"),
        ({"env": {"HF_HOME": "${HOME}/hf"}}, "$HOME in HF_HOME stays as written"),
    ],
)
def test_a_variable_that_does_not_arrive_anywhere(notes, keys, warning):
    [note] = notes(**keys)
    assert warning in note


@pytest.mark.parametrize("provider", ["local", "runpod"])
@pytest.mark.parametrize(
    ("run", "stops"),
    [
        ('source "$PWD/extends.sh"', True),
        ("bash outer.sh", True),
        ("cd sub && bash inner.sh", True),
        ("bash -u extends.sh", True),
        ("bash strict.sh", False),
        ("source extends.sh", False),
        ('bash "$PWD/extends.sh"', False),
        ('set +u; source "$PWD/extends.sh"', False),
        ("export PYTHONPATH=a:$PYTHONPATH; bash outer.sh", False),
    ],
)
def test_a_script_that_gets_no_default_for_its_search_path_is_named(load, provider, run, stops):
    beside = BESIDE | {"sub/inner.sh": BESIDE["strict.sh"]}
    text = json.dumps({"matrix": {"n": 1}, "run": run, "files": [name for name in beside if name.endswith(".sh")]})
    found = load(text, beside, provider=provider).document.notes
    assert ["PYTHONPATH: unbound variable" in note for note in found] == [True] * stops
