"""The service's log is saved with the pod's, and quoted when a cell fails."""

import pytest

from tests.user import SCORE

pytestmark = pytest.mark.usefixtures("own_network")

SERVICE = {"run": 'echo "loading $n with $TOKEN on $FLEETD_PORT"; touch up$n; exec sleep 600', "ready": "test -f up$n"}


def saved_lines(user):
    (log,) = user.project.glob("results/g/pods/*.log")
    assert user("logs", log.stem).stdout == log.read_text()
    return [line.partition(" on ")[0] for line in log.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--keep", "10m")], ids=["terminated", "kept"])
def test_each_start_is_saved_before_the_run_ends(user, flags):
    user.env["TOKEN"] = "a-secret-token"
    user.grid(2, SCORE, affinity="n", service=SERVICE, secrets=["TOKEN"], pods={"max": 1})
    user.submit(*flags)
    lines = saved_lines(user)
    starts = sorted(zip(lines[::2], lines[1::2], strict=True))
    assert starts == [(f"--- service for n={n}", f"loading {n} with ***") for n in (1, 2)]
    user("reap", "--yes")


@pytest.mark.slow
def test_a_talkative_service_does_not_hide_a_cells_own_error(user):
    service = {"run": "seq -f 'request %g served' 100; touch up; exec sleep 600", "ready": "test -f up"}
    user.grid(1, "echo 'NameError: pritn' >&2; exit 1", service=service, retries=0)
    said = user.submit(code=1).stderr
    assert "NameError: pritn" in said and "request 100 served" in said
    assert "n=1 failed: exited with status 1; NameError: pritn" in user("status").stdout


@pytest.mark.slow
def test_a_service_that_dies_at_once_is_quoted_and_nothing_else(user):
    user.grid(1, "true", service={"run": "echo 'ImportError: vllm'; exit 1", "ready": "false"}, retries=0)
    user.submit(code=1)
    assert user("logs", "n=1").stdout == "--- the end of the service's log\nImportError: vllm\n"
