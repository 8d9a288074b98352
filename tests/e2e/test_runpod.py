"""The main job on the RunPod stand-in, whose pods are OpenSSH servers started by the real start command."""

import json
from pathlib import Path

import pytest

from tests.e2e.paid import COUNTED, gated, open_gates, paid_grid, starts
from tests.standins.cloud import Fault
from tests.standins.runpod import KEY
from tests.standins.runpod_pod import IMAGE_ENV
from tests.user import SCORE
from tests.waiting import wait_for

SECRET = "hf_s3cr3t 'with' $quotes"


def test_a_grid_with_stock_for_three_of_five_pods(user, cloud):
    cloud.gpus[0].stock, cloud.page_size = 3, 2
    theirs = cloud.add_pod("fleetd-notebook")
    verified_at_create = []
    cloud.on_create = lambda _: verified_at_create.append(
        len(list(user.project.glob("results/g/cells/*/manifest.json")))
    )
    user.env["HF_TOKEN"] = SECRET
    run = gated(f'echo "token $HF_TOKEN"; env >"$FLEETD_OUT/env.txt"; {COUNTED}', after=1)
    paid_grid(user, 14, run, {"max": 5}, estimate="100 * n", secrets=["HF_TOKEN"], outputs=["metrics.json"])

    submit = user.start("submit", "grid.yaml", "--yes")
    status = user.until(lambda status: status["cells"]["running"] == 3)
    assert status["state"] == "running"
    assert status["burn_rate"] == pytest.approx(sum(pod.rate for pod in cloud.live), rel=0.001)
    assert all(SECRET not in command for pod in cloud.live for command in pod.box.commands())
    assert [pod["name"] for pod in json.loads(user("pods", "--json").stdout)] == [pod.name for pod in cloud.live]
    open_gates(cloud)
    done = user.finish(submit)

    assert starts(cloud) == list(range(1, 15))
    assert user.scores() == [2 * n for n in range(1, 15)]
    assert verified_at_create == [0, 1, 1]
    assert not cloud.live
    assert theirs.status == "RUNNING"
    assert "runpod lists no pod of this run: nothing is billing" in done.stderr
    status = user.status()
    assert (status["state"], status["burn_rate"], status["pods"]["live"]) == ("done", 0, 0)
    assert status["spend"] >= cloud.ledger
    assert all(b"FLEETD_POD" in pod.remains and KEY.encode() not in pod.remains for pod in cloud.ours)
    assert KEY.encode() not in user.every_byte() + done.stderr.encode()
    assert user("logs", "n=1").stdout == "token ***\n"
    assert not [path for path in user.home.path.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("image", [pytest.param("stock", marks=pytest.mark.slow), "dash", "busybox"])
def test_commands_see_the_images_env_and_setups_exports(user, cloud, image):
    (user.project / "tool.sh").write_text("echo shipped")
    paid_grid(
        user,
        run='printf "%s\\n" "$FROM_THE_IMAGE" "$MADE" "$A" "$FLEETD_GPUS" "${RUNPOD_API_KEY-none}"'
        ' "$(sh tool.sh)" "$(cat)" >"$FLEETD_OUT/seen.txt"; [ "$n" = 1 ] || sleep 60',
        pods={"image": image},
        files=["tool.sh"],
        env={"A": "b c"},
        setup="export MADE=by-setup",
        check='test "$MADE" = by-setup',
        timeout="2s",
        retries=0,
    )
    user.submit(code=1)
    good, slow = user.results()
    seen = Path(good["dir"], "seen.txt").read_text().splitlines()
    assert seen == [IMAGE_ENV["FROM_THE_IMAGE"], "by-setup", "b c", "1", "none", "shipped", ""]
    assert slow["error"] == "hit its timeout of 2s"


@pytest.mark.slow
def test_an_image_with_no_sshd_gets_one(user, cloud):
    paid_grid(user, pods={"image": "no-sshd"})
    user.submit()
    assert user.scores() == [2, 4] and len(cloud.ours) == 1


@pytest.mark.slow
def test_nothing_is_rented_without_consent_a_key_or_a_budget(user, cloud):
    paid_grid(user)
    refused = user("submit", "grid.yaml", code=2)
    assert "$0.44/h" in refused.stderr and "10 GB for outputs" in refused.stderr
    assert "--yes" in refused.stderr
    user.grid(pods={"provider": "runpod"})
    assert "needs a budget" in user.submit(code=2).stderr
    paid_grid(user, pods={"gpu": "A41"})
    assert "grid.yaml:" in (message := user.submit(code=2).stderr) and 'did you mean "A40"' in message
    paid_grid(user)
    user.env["RUNPOD_API_KEY"] = "rpa_expired_long_ago"
    assert "RUNPOD_API_KEY" in (message := user.submit(code=2).stderr) and "rpa_expired" not in message
    del user.env["RUNPOD_API_KEY"]
    assert "RUNPOD_API_KEY is not set" in user.submit(code=2).stderr
    assert not cloud.count("POST .*")


@pytest.mark.slow
def test_plan_and_gpus_show_prices_and_rent_nothing(user, cloud):
    paid_grid(user, 8, pods={"gpu": [], "min_vram": "40GB", "max": 4}, estimate="10m", canary=False)
    plan = json.loads(user("plan", "grid.yaml", "--json").stdout)
    assert [offer["gpu"] for offer in plan["offers"]] == ["A40", "L40S", "H100 SXM"]
    assert [fleet["pods"] for fleet in plan["fleets"]] == [1, 2, 4]
    for fleet in plan["fleets"]:
        seconds = 120 + 8 * 600 / fleet["pods"]  # a guessed boot, and its part of the work
        assert (fleet["seconds"], fleet["cost"]) == pytest.approx((seconds, seconds * fleet["rate"] / 3600), rel=0.15)
        assert fleet["seconds_interval"][0] < fleet["seconds"] < fleet["seconds_interval"][1]
        assert fleet["cost_interval"][0] < fleet["cost"] < fleet["cost_interval"][1]
    assert sorted(cell for slice_ in plan["slices"] for cell in slice_) == sorted(cell["id"] for cell in plan["cells"])
    assert "$2.99/h" in user("gpus").stdout
    assert not cloud.count("POST .*")


@pytest.mark.slow
def test_the_next_offer_is_taken_when_the_catalogue_was_wrong(user, cloud):
    cloud.gpus[0].stock, cloud.gpus[0].listed_in_stock = 0, True
    paid_grid(user, pods={"gpu": ["A40", "L40S", "H100"]})
    user.submit()
    assert [pod.body["gpu"]["id"] for pod in cloud.ours] == ["NVIDIA L40S"]


@pytest.mark.slow
def test_it_waits_for_stock_and_then_for_funds(user, cloud):
    cloud.gpus[0].stock, cloud.balance = 0, 0
    paid_grid(user)
    user.submit("--detach")
    user.until(lambda status: status["state"] == "waiting" and "stock" in status["reason"])
    cloud.gpus[0].stock = 1
    user.until(lambda status: status["state"] == "waiting" and "funds" in status["reason"])
    cloud.balance = 10
    user("wait")
    assert user.scores() == [2, 4]


@pytest.mark.slow
def test_a_create_that_answers_500_is_adopted(user, cloud):
    cloud.faults += [Fault("POST /v2/pods", 500, after=True), Fault("DELETE .*", None, times=3)]
    paid_grid(user)
    user.submit()
    assert (len(cloud.ours), cloud.live, user.scores()) == (1, [], [2, 4])


@pytest.mark.slow
def test_a_pod_that_never_starts_is_replaced_elsewhere_and_its_log_shown(user, cloud):
    def first_hangs(pod):
        pod.boots = len(cloud.ours) > 1
        pod.say("start container for an/image: begin")

    cloud.on_create = first_hangs
    paid_grid(user, pods={"boot_timeout": "8s"})
    said = user.submit().stderr
    assert "runpod has given it no SSH address" in said and "start container for an/image: begin" in said
    assert [pod.centre for pod in cloud.ours] == ["EU-1", "US-2"]


@pytest.mark.slow
def test_a_pod_with_the_wrong_gpus_runs_nothing(user, cloud):
    wrong = [[], [("NVIDIA A40", 16000)]]
    cloud.on_create = lambda pod: wrong and setattr(pod, "cards", wrong.pop(0))
    paid_grid(user)
    said = user.submit().stderr
    assert "shows 0 GPUs" in said
    assert "17 GB of GPU memory, not 48" in said
    assert [(pod.folder / "volume/starts").exists() for pod in cloud.ours] == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("error", "code", "pods"), [("nvcc: not found", 127, 1), ("the card is too slow", 1, 2)])
def test_a_failing_check_costs_a_second_pod_only_if_the_host_may_be_at_fault(user, cloud, error, code, pods):
    paid_grid(user, 20, pods={"max": 5}, check=f"echo '{error}'; exit {code}")
    assert error in user.submit(code=1).stderr
    assert (len(cloud.ours), cloud.live, starts(cloud), user.status()["state"]) == (pods, [], [], "failed")
    assert error in user("logs", cloud.ours[0].name).stdout


@pytest.mark.slow
def test_a_restarted_and_a_lost_pod_cost_no_retry(user, cloud):
    paid_grid(user, 3, gated(after=1), estimate="n", retries=0)
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] == 1 and status["cells"]["running"] == 1)
    with cloud.lock:
        cloud.ours[0].restart()
    wait_for(lambda: "restarted" in user.home.log.read_text())
    user.until(lambda status: status["pods"]["each"][0]["state"] == "working" and status["cells"]["running"])
    with cloud.lock:
        cloud.ours[0].halt("TERMINATED")
        open_gates(cloud)
    user("wait")
    assert (user.scores(), starts(cloud), len(cloud.ours)) == ([2, 4, 6], [1, 2, 3], 2)


@pytest.mark.slow
@pytest.mark.parametrize("again", ["submit grid.yaml", "retry"])
def test_the_budget_holds_and_the_run_goes_on_with_more(user, cloud, again):
    cloud.gpus[0].price, cloud.markup = 100, 1.8
    paid_grid(user, 3, gated(after=1), limits={"budget": 1.2}, estimate="n")
    user.submit(code=1)
    status = user.status()
    assert (status["state"], status["cells"]["done"], cloud.live) == ("over_budget", 1, [])
    assert cloud.ledger <= status["spend"] <= 1.2
    open_gates(cloud)
    user(*again.split(), "--yes", "--budget", "50")
    assert (user.scores(), starts(cloud)) == ([2, 4, 6], [1, 2, 3])


@pytest.mark.slow
def test_cancel_keeps_what_is_finished_and_retry_runs_the_rest(user, cloud):
    paid_grid(user, 3, gated(after=1), estimate="n")
    user.submit("--detach")
    user.until(lambda status: status["cells"]["done"] == 1 and status["cells"]["running"] == 1)
    assert "nothing is billing" in user("cancel", "--yes").stderr
    assert [row["state"] for row in user.results()] == ["done", "cancelled", "cancelled"]
    assert not cloud.live
    open_gates(cloud)
    user("retry", "--yes")
    assert (user.scores(), starts(cloud)) == ([2, 4, 6], [1, 2, 3])


@pytest.mark.slow
def test_a_link_cut_in_the_middle_of_a_fetch(user, cloud):
    paid_grid(user, 1, gated(f'seq 3000000 >"$FLEETD_OUT/big.txt"; {COUNTED}'))
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    box = cloud.ours[0].box
    box.cut_after = 5_000_000
    open_gates(cloud)
    user("wait")
    assert (box.cuts, starts(cloud)) == (1, [1])
    assert Path(user.results()[0]["dir"], "big.txt").read_text() == "".join(f"{n}\n" for n in range(1, 3000001))


@pytest.mark.slow
def test_a_paid_gpu_that_sits_idle_is_pointed_out(user, cloud):
    paid_grid(user, 1, f"for i in $(seq 32); do echo on the cpu; sleep 0.5; done; {SCORE}", limits={"stall": "8s"})
    assert "GPU sat idle" in user.submit().stderr


@pytest.mark.slow
def test_a_rate_limit_right_after_the_create(user, cloud):
    limit = Fault(".*", 429, times=3, headers={"Retry-After": 1})
    cloud.on_create = lambda _: cloud.faults.append(limit)
    paid_grid(user, retries=0)
    user.submit()
    assert (limit.times, len(cloud.ours), cloud.live, user.scores()) == (0, 1, [], [2, 4])
