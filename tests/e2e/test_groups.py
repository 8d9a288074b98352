"""`affinity`, `prepare`, `service`, `overrides` and learned times, with real pods."""

import json
from pathlib import Path

import pytest

from tests.e2e.paid import gated, open_gates, paid_grid
from tests.user import SCORE

pytestmark = pytest.mark.usefixtures("own_network")

MATRIX = {"model": [{"id": "a", "size": 1}, {"id": "b", "size": 2}], "n": [1, 2, 3]}
SERVE = (
    'echo "serve $model_id" >>{log}; echo "$model_id $$" >served; trap "rm served" EXIT; while :; do sleep 0.1; done'
)


def lines(user):
    return sorted((user.folder / "log").read_text().splitlines())


def served(user, run, **keys):
    log = user.folder / "log"
    service = {
        "run": SERVE.format(log=log),
        "ready": 'read -r name pid <served && [ "$name" = "$model_id" ] && kill -0 "$pid"',
    }
    prepare = f'echo "prepare $model_id" >>{log}; sleep 2; export WEIGHTS="/models/$model_size"'
    user.grid(run=run, matrix=MATRIX, **{"affinity": "model", "prepare": prepare, "service": service} | keys)


@pytest.mark.slow
@pytest.mark.parametrize("pods", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_each_model_is_prepared_and_served_once(user, pods):
    served(
        user,
        f'read -r name _ <served; test "$name $WEIGHTS" = "$model_id /models/$model_size"; {SCORE}',
        pods={"max": pods},
    )
    user.submit()
    assert lines(user) == ["prepare a", "prepare b", "serve a", "serve b"]
    assert all(row["seconds"] < 2 for row in user.results())
    assert [process.pid for process in user.processes()] == [user.daemon_pid()]


@pytest.mark.parametrize("then", ["exit 1", "sleep 100"])
@pytest.mark.slow
def test_a_service_that_dies_is_restarted_and_costs_no_retry(user, then):
    kill = f'if [ "$model_id$n$FLEETD_ATTEMPT" = a21 ]; then read -r _ pid <served; kill -9 "$pid"; {then}; fi'
    served(user, f"{kill}; {SCORE}", retries=0, pods={"max": 1}, prepare="true")
    assert "the service died" in user.submit().stderr
    assert [row["attempts"] for row in user.results()] == [1, 2, 1, 1, 1, 1]
    assert lines(user).count("serve a") == 2


@pytest.mark.parametrize("key", ["prepare", "service"])
@pytest.mark.slow
def test_a_model_that_cannot_be_had_fails_its_cells_only(user, key):
    command = f'if [ "$model_id" = a ]; then echo try >>{user.folder}/log; echo "no such model"; exit 4; fi; touch up'
    keys = {"prepare": command} if key == "prepare" else {"service": {"run": f"{command}; sleep 100", "ready": "rm up"}}
    user.grid(matrix=MATRIX | {"n": list(range(20))}, affinity="model", pods={"max": 1}, **keys)
    user.submit(code=1)
    rows = user.results()
    assert [row["state"] for row in rows] == ["failed"] * 20 + ["done"] * 20
    assert all(key in row["error"] and "no such model" in row["error"] for row in rows[:20])
    assert len(lines(user)) < 20


@pytest.mark.slow
def test_overrides_make_a_mixed_fleet_in_one_run(user, cloud):
    large = {"pods": {"min_vram": "80GB", "gpus": {"min": 1, "max": 2}, "image": "dash"}, "env": {"TP": 2}}
    paid_grid(
        user,
        run='echo "$FLEETD_GPUS $TP $AT_SETUP" >"$FLEETD_OUT/seen"; [ "$model_id$n" != b3 ] || sleep 100',
        pods={"gpu": [], "min_vram": "40GB", "max": 2},
        matrix=MATRIX,
        env={"TP": 1},
        setup="export AT_SETUP=$TP",
        overrides=[{"when": {"model_size": 2}} | large, {"when": {"n": 3}, "timeout": "2s", "retries": 0}],
    )
    user.submit(code=1)
    *rows, slow = user.results()
    assert [Path(row["dir"], "seen").read_text() for row in rows] == ["1 1 1\n"] * 3 + ["2 2 2\n"] * 2
    assert (slow["error"], slow["attempts"]) == ("hit its timeout of 2s", 1)
    kinds = {(pod.body["gpu"]["id"], pod.body["gpu"]["count"], pod.body["image"] == "dash") for pod in cloud.ours}
    assert kinds == {("NVIDIA A40", 1, False), ("NVIDIA A40", 2, True)}


@pytest.mark.slow
def test_gpus_ranks_offers_for_a_models_size(user, cloud):
    done = user("gpus", "--params", "30B", "--provider", "runpod", "--json")
    assert "min_vram: 73GB" in done.stderr
    assert [(offer["gpus"], offer["gpu"]) for offer in json.loads(done.stdout)] == [
        (2, "A40"),
        (2, "L40S"),
        (1, "H100 SXM"),
    ]


@pytest.mark.parametrize(
    "report", ['echo "1/100" >"$FLEETD_PROGRESS"', r"printf '\rRunning: 1%%|#  | 1/100 [00:03<04:57,  3.0s/it]' >&2"]
)
@pytest.mark.slow
def test_an_eta_comes_from_throughput_before_any_cell_ends(user, report):
    user.grid(3, f"{report}; sleep 100", pods={"max": 1})
    user.submit("--detach")
    status = user.until(lambda status: status["eta_seconds"])
    low, high = status["eta_interval"]
    assert low < status["eta_seconds"] < high
    assert status["eta_seconds"] > 200 and status["pods"]["each"][0]["progress"] == 0.01


@pytest.mark.slow
def test_plan_learns_from_an_earlier_run(user):
    user.grid(2, f"[ $n = 1 ] || sleep 2; {SCORE}", pods={"max": 2})
    assert "not known" in user("plan", "grid.yaml").stdout
    user.submit()
    user.grid(2, f"[ $n = 1 ] || sleep 2; {SCORE} # changed")
    plan = json.loads(user("plan", "grid.yaml", "--json").stdout)
    short, long = (cell["estimate_seconds"] for cell in plan["cells"])
    assert long > 3 * short and "2 earlier results" in plan["guesses"][0]


@pytest.mark.slow
def test_a_restart_in_the_middle_of_prepare_leaves_no_pod_idle(user):
    gate, log = user.folder / "gate", user.folder / "log"
    run = f'echo "$FLEETD_POD" >>{log}; until [ "$(sort -u {log} | wc -l)" = 2 ]; do sleep 0.1; done; {SCORE}'
    prepare = f"until [ -e {gate} ]; do sleep 0.1; done"
    user.grid(
        run=run,
        matrix={"model": ["a"], "n": [1, 2, 3, 4]},
        affinity="model",
        prepare=prepare,
        pods={"max": 2},
        estimate="5m",
    )
    user.submit("--detach")
    user.until(lambda status: any(pod["note"] == "preparing" for pod in status["pods"]["each"]))
    user.kill_daemon()
    gate.touch()
    user("wait")
    assert len(set(lines(user))) == 2


@pytest.mark.slow
def test_an_env_override_does_not_restart_the_service_for_each_cell(user):
    log = user.folder / "log"
    service = {"run": f'echo "$MODE" >>{log}; touch "up$MODE"; sleep 100', "ready": 'rm "up$MODE"'}
    user.grid(
        8,
        service=service,
        env={"MODE": "a"},
        overrides=[{"when": {"n": [2, 4, 6, 8]}, "env": {"MODE": "b"}}],
        pods={"max": 1},
    )
    user.submit()
    assert lines(user) == ["a", "b"]


@pytest.mark.slow
def test_a_kind_of_pod_that_keeps_failing_is_told_of_and_leaves_the_forecast(user, cloud):
    rule = {"when": {"n": 2}, "pods": {"gpu": "H100"}, "env": {"BROKEN": "1"}, "estimate": "1000000 * n"}
    rule["shards"] = 3  # which count as one cell
    paid_grid(user, 2, gated(), {"max": 2}, setup='[ -z "$BROKEN" ]', estimate="n", overrides=[rule], canary=False)
    user.submit("--detach")
    status = user.until(lambda status: status["reason"] and (status["eta_seconds"] or 1e9) < 1000)
    assert status["reason"].startswith("1 cell will not run, because pods could not be set up. The last: its setup")
    open_gates(cloud)
    user("wait", code=1)
    assert user.scores() == [2, None]


@pytest.mark.slow
def test_prepare_and_the_services_start_each_get_setup_timeout(user):
    service = {"run": "sleep 6; touch up; sleep 600", "ready": "test -e up"}
    user.grid(1, prepare="sleep 6", service=service, pods={"setup_timeout": "10s"}, retries=0)
    user.submit()
    assert user.scores() == [2]
