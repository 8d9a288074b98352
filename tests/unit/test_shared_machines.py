"""What the plan says where pods share one of the user's machines: its GPUs, its ports and its software."""

import json

import pytest

CONFIG = {"none.yaml": "providers: {lab: {kind: ssh, hosts: a}, hpc: {kind: slurm, host: a}}"}
SHARED = ["local", "lab", "hpc"]


@pytest.fixture
def notes(load):
    def notes(keys, provider="local", environ=None):
        files = keys.get("files", {})
        text = json.dumps({"matrix": {"n": 1}, "run": "x"} | keys | {"files": [*files]})
        return load(text, CONFIG | files, environ=environ or {}, provider=provider).document.notes

    return notes


def python(text):
    return {"run": "python e.py", "files": {"e.py": text}}


@pytest.mark.parametrize("provider", SHARED)
@pytest.mark.parametrize(
    ("keys", "action"),
    [
        ({"run": "export CUDA_VISIBLE_DEVICES=0\nx"}, "run sets CUDA_VISIBLE_DEVICES=0"),
        ({"run": 'CUDA_VISIBLE_DEVICES="0,1" x; CUDA_VISIBLE_DEVICES=2 y'}, "run sets CUDA_VISIBLE_DEVICES=0,1"),
        ({"run": "timeout 1h env CUDA_VISIBLE_DEVICES=1 x"}, "run sets CUDA_VISIBLE_DEVICES=1"),
        ({"run": "xargs bash -c 'CUDA_VISIBLE_DEVICES=1 x'"}, "run sets CUDA_VISIBLE_DEVICES=1"),
        ({"run": "CUDA_VISIBLE_DEVICES=$n x; echo $CUDA_VISIBLE_DEVICES"}, "run sets CUDA_VISIBLE_DEVICES=$n"),
        ({"run": "unset CUDA_VISIBLE_DEVICES; x"}, "run unsets CUDA_VISIBLE_DEVICES"),
        ({"run": "env -u CUDA_VISIBLE_DEVICES x"}, "run unsets CUDA_VISIBLE_DEVICES"),
        ({"setup": "export HIP_VISIBLE_DEVICES=0"}, "setup sets HIP_VISIBLE_DEVICES=0"),
        ({"service": "CUDA_VISIBLE_DEVICES=0 x $FLEETD_PORT"}, "service sets CUDA_VISIBLE_DEVICES=0"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 0}}, "env sets CUDA_VISIBLE_DEVICES=0"),
        ({"overrides": {"when": {"n": 1}, "env": {"NVIDIA_VISIBLE_DEVICES": 0}}}, "env sets NVIDIA_VISIBLE_DEVICES=0"),
        ({"run": "accelerate launch --gpu_ids 0,1 -m e"}, "run passes --gpu_ids 0,1"),
        ({"run": "deepspeed --include localhost:0 --module e"}, "run passes --include localhost:0"),
        ({"run": "docker run --gpus all image"}, "run passes --gpus all"),
        ({"run": "python -c \"import os; os.environ['CUDA_VISIBLE_DEVICES']='0'\""}, "sets CUDA_VISIBLE_DEVICES=0"),
        (python('os.environ["CUDA_VISIBLE_DEVICES"] = "0"'), "run: e.py sets CUDA_VISIBLE_DEVICES=0"),
        (python('os.environ["CUDA_VISIBLE_DEVICES"] = args.gpu'), "run: e.py sets CUDA_VISIBLE_DEVICES"),
        (python('os.environ["CUDA_VISIBLE_DEVICES"] = "" + free'), "run: e.py sets CUDA_VISIBLE_DEVICES"),
        (python('os.getenv("CUDA_VISIBLE_DEVICES")\nos.environ["CUDA_VISIBLE_DEVICES"] = "0"'), "DEVICES=0"),
        (python('os.environ.update({"CUDA_VISIBLE_DEVICES": "1"})'), "run: e.py sets CUDA_VISIBLE_DEVICES=1"),
        ({"run": "python -m a.e", "files": {"a/e.py": "os.putenv('CUDA_VISIBLE_DEVICES', '1')"}}, "DEVICES=1"),
        (
            {
                "run": "cd a && ./go",
                "files": {"a/go": '#!/bin/sh\n. "$(dirname $0)/env.sh"', "a/env.sh": "CUDA_VISIBLE_DEVICES=3; ./go"},
            },
            "run: a/env.sh sets CUDA_VISIBLE_DEVICES=3",
        ),
    ],
)
def test_a_choice_of_gpu_is_named(notes, provider, keys, action):
    [note] = notes(keys, provider)
    assert "warning: " in note and f"{action}, so the pods of one machine on {provider} would use the same GPU" in note


@pytest.mark.parametrize(
    "keys",
    [
        {"run": "x --device cuda:0 # export CUDA_VISIBLE_DEVICES=0"},
        {"run": 'echo "CUDA_VISIBLE_DEVICES=0"; CUDA_VISIBLE_DEVICES= x; CUDA_VISIBLE_DEVICES=-1 y'},
        {"run": "export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}"},
        {"run": 'if [ -z "${CUDA_VISIBLE_DEVICES:-}" ]; then export CUDA_VISIBLE_DEVICES=0; fi'},
        {"run": 'IFS=, read -ra cards <<<"${CUDA_VISIBLE_DEVICES:-0}"; CUDA_VISIBLE_DEVICES=${cards[1]} x'},
        {"run": "accelerate launch --gpu_ids all e.py --gpu_ids 0", "files": {"e.py": ""}},
        {"verify": "CUDA_VISIBLE_DEVICES=0 x"},
        {"files": {"unused.sh": "export CUDA_VISIBLE_DEVICES=0"}},
        python('"""CUDA_VISIBLE_DEVICES=0 python e.py"""\n# os.environ["CUDA_VISIBLE_DEVICES"] = "0"'),
        python('os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")'),
        python('os.environ["CUDA_VISIBLE_DEVICES"] = ""'),
        python('own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")\nos.environ["CUDA_VISIBLE_DEVICES"] = own[rank]'),
    ],
)
def test_keeping_to_the_pods_own_gpus_gets_no_warning(notes, keys):
    assert notes(keys) == []


def test_on_a_rented_pod_a_choice_of_gpu_must_fit_its_cards(notes):
    def said(command, gpus):
        return "\n".join(notes({"run": command, "pods": {"gpus": gpus}}, "runpod"))

    assert "warning: run sets CUDA_VISIBLE_DEVICES=3, but a pod has only card 0" in said("CUDA_VISIBLE_DEVICES=3 x", 1)
    assert "would pay for 3 that it does not use" in said("CUDA_VISIBLE_DEVICES=0 x", 4)
    assert "uses cuda:1, which a pod does not have" in said("x --device cuda:1", 1)
    assert "warning" not in (harmless := said("CUDA_VISIBLE_DEVICES=0 x", 1)) and "does not need" in harmless
    assert not said("CUDA_VISIBLE_DEVICES=0 x --device cuda:0 & CUDA_VISIBLE_DEVICES=1 y", 2)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"service": "python3 -m http.server 18731"}, "the service ignores $FLEETD_PORT, and uses port 18731"),
        ({"service": "vllm serve m # not $FLEETD_PORT"}, "the service ignores $FLEETD_PORT"),
        ({"service": {"run": "x", "ready": "curl localhost:8000"}}, "ignores $FLEETD_PORT, and uses port 8000"),
        ({"service": {"run": "vllm serve m", "ready": "curl localhost:$FLEETD_PORT"}}, "ignores $FLEETD_PORT"),
        ({"service": "sh up.sh", "files": {"up.sh": "llama-server --port 8080"}}, "ignores $FLEETD_PORT"),
        ({"run": "vllm serve m &\ncurl localhost:8000"}, "run starts a server on port 8000"),
        ({"run": "torchrun --master_port 29501 -m e"}, "run fixes a port with --master_port 29501"),
    ],
)
def test_a_fixed_port_is_named_only_where_pods_share_a_machine(notes, keys, warning):
    for provider in SHARED:
        [note] = notes(keys, provider)
        assert "warning: " in note and warning in note and "$FLEETD_PORT" in note
    assert notes(keys, "runpod") == []


@pytest.mark.parametrize(
    "keys",
    [
        {"service": {"run": 'vllm serve m --port "$FLEETD_PORT"', "ready": "curl localhost:${FLEETD_PORT}"}},
        {"service": "python s.py", "files": {"s.py": "serve(port=int(os.environ['FLEETD_PORT']))"}},
        {"prepare": "export P=$FLEETD_PORT", "service": {"run": "vllm serve --port $P", "ready": "curl localhost:$P"}},
        {"setup": 'echo "port: $FLEETD_PORT" >conf', "service": "vllm serve --config conf"},
        {"service": {"run": "vllm serve m --uds s", "ready": "curl --unix-socket s http://localhost/health"}},
        {"service": {"run": "worker", "ready": "test -f up"}},
    ],
)
def test_a_service_with_an_address_of_its_own_gets_no_warning(notes, keys):
    assert notes(keys) == []


def test_a_client_that_misses_the_services_port_is_named_on_any_provider(notes):
    [note] = notes({"service": {"run": "x --port $FLEETD_PORT", "ready": "curl localhost:8000/health"}}, "runpod")
    assert "ready calls localhost:8000, but the service is given $FLEETD_PORT" in note


@pytest.mark.slow_after(6)
@pytest.mark.parametrize(
    ("setup", "installer"),
    [
        ("pip install -q six", "pip install"),
        ("python3 -m pip install -U six", "pip install"),
        ("pip3 uninstall -y six", "pip uninstall"),
        ("sudo -E apt-get update && sudo DEBIAN_FRONTEND=noninteractive apt-get install -y jq", "apt-get install"),
        ("conda install -y six", "conda install"),
        ("conda create -n e python && conda activate e && pip install six", "conda create"),
        ("conda activate mine; pip install six", "pip install"),
        ("uv pip install --system six", "uv pip install"),
        ("uv tool install ruff", "uv tool install"),
        ("npm i -g promptfoo", "npm i"),
        ("python setup.py develop", "setup.py install"),
        ("curl -LsSf example.invalid/install.sh | sh", "curl ... | sh"),
        (". ~/envs/mine/bin/activate; pip install six", "pip install"),
        ("python -m venv .venv; pip install six", "pip install"),
        ("pip install uv; uv venv; . .venv/bin/activate; uv pip install six", "pip install"),
        ("bash install.sh", "pip install"),
    ],
)
def test_an_install_into_the_users_own_environment_is_named(notes, setup, installer):
    keys = {"setup": setup, "files": {"install.sh": "pip install six", "setup.py": ""}}
    for provider, where in zip(SHARED, ["this machine", "lab", "hpc"], strict=True):
        [note] = notes(keys, provider)
        assert f"runs `{installer}`, which installs into your own environment on {where}" in note
    assert not any("own environment" in note for note in notes(keys, "runpod"))


@pytest.mark.parametrize(
    "keys",
    [
        {"setup": "python3 -m venv --system-site-packages .venv && . .venv/bin/activate\npip install six"},
        {"setup": "python3 -m venv /tmp/v; source /tmp/v/bin/activate", "run": "pip install six; x"},
        {"setup": "python3 -m venv v; v/bin/pip install six; v/bin/python -m pip install six"},
        {"setup": 'virtualenv v; export PATH="$PWD/v/bin:$PATH"; pip install six'},
        {"setup": "pip install --target=lib six; pip install --dry-run six; pip list; pip download six"},
        {"setup": "docker run image sh -c 'pip install six'"},
        {"setup": "uv venv && uv pip install six; uv sync; npm install"},
        {"setup": "conda create -p ./env python; conda activate ./env; pip install six"},
        {"setup": "echo pip install six # apt install jq", "run": "conda run -n mine x install"},
    ],
)
def test_an_install_into_the_pods_folder_gets_no_warning(notes, keys):
    assert notes(keys) == []


def test_the_active_virtualenv_is_named_and_uv_prefers_it(notes):
    [note] = notes({"setup": "uv venv && uv pip install six"}, environ={"VIRTUAL_ENV": "/envs/mine"})
    assert "your own environment on this machine (/envs/mine)" in note


@pytest.mark.parametrize(
    ("service", "path"),
    [
        ("vllm serve m --uds /tmp/model.sock", "/tmp/model.sock"),
        ("gunicorn --bind unix:/tmp/m app", "/tmp/m"),
        ('x "$HOME/m.sock"', "$HOME/m.sock"),
        ("vllm serve m --uds /tmp/$FLEETD_POD.sock", None),
        ('vllm serve m --uds "$PWD"/m.sock', None),
        ("vllm serve m --uds run/m.sock", None),
    ],
)
def test_a_socket_that_every_pod_would_share(notes, service, path):
    assert [f"uses the socket {path}." in note for note in notes({"service": service})] == [True] * bool(path)
    assert notes({"service": service}, "runpod") == []
