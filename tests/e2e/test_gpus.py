"""Cards that are in use, and drivers that are too old, as nvidia-smi shows them on a real pod."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.e2e.anywhere import grid_on
from tests.standins.box import nvidia_smi
from tests.user import SCORE


def install_cards(user, cards, **options):
    subprocess.run(["sh", "-c", nvidia_smi(cards, user.folder / "bin", **options)], check=True)
    user.env["PATH"] = f"{user.folder}/bin:{user.env['PATH']}"


@pytest.mark.slow
def test_a_rented_pod_with_a_busy_card_or_an_old_driver_is_replaced_before_setup(user, clouds):
    modal = clouds("modal")
    faults = [{"cards": [("NVIDIA L4", 23034, 9000)]}, {"cuda": "12.8"}]
    modal.on_create = lambda pod: vars(pod).update(faults.pop(0) if faults else {})
    pods = {"image": "vllm/vllm-openai:latest"}
    grid_on(user, 1, SCORE, pods, provider="modal", gpu="L4", setup="echo setup ran")
    said = user.submit().stderr
    assert "9.4 GB of the memory of GPU 0 is already in use" in said
    assert "its driver supports CUDA 12.8, and the grid's image or packages seem to need 13.0" in said
    assert (user.scores(), len(modal.ours), modal.live) == ([2], 3, [])
    assert sum("setup ran" in log.read_text() for log in user.project.glob("results/g/**/fleetd-*.log")) == 1


@pytest.mark.slow
def test_on_ones_own_machine_a_busy_card_is_taken_only_when_no_other_will_do(user):
    install_cards(user, [("NVIDIA A40", 46068, 40000), ("NVIDIA A40", 46068, 3000)])
    user.grid(2, f'{SCORE}; echo "$CUDA_VISIBLE_DEVICES" >"$FLEETD_OUT/card"')
    done = user.submit()
    assert "42 GB of GPU 0 on local is in use" in done.stdout + done.stderr
    assert {Path(row["dir"], "card").read_text() for row in user.results()} == {"1\n"}
    user.env["CUDA_VISIBLE_DEVICES"] = "0"
    assert "41.9 GB of the memory of GPU 0 is already in use" in user.submit("--rerun").stderr
    assert {Path(row["dir"], "card").read_text() for row in user.results()} == {"0\n"}


@pytest.mark.slow
def test_min_cuda_is_checked_on_a_driver_from_610_on(user):
    install_cards(user, [("NVIDIA A40", 46068)], cuda="13.3")
    user.grid(pods={"min_cuda": "13.3"})
    assert json.loads(user("plan", "grid.yaml", "--json").stdout)["offers"]
    user.grid(pods={"min_cuda": "13.4"})
    assert "supports CUDA 13.4" in user.submit(code=2).stderr
