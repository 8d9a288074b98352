"""`doctor`, and each assumption that `--live` checks on a real pod."""

import json
import re

import pytest

from tests.standins.runpod import KEY

pytestmark = pytest.mark.mostly_waits


def live_check(user, *flags, code=0):
    """Each subject's verdict."""
    report = user("doctor", "--live", "--yes", *flags, code=code).stdout
    return {subject: verdict for verdict, subject in re.findall(r"^(\w+) +live ([\w -]+):", report, re.MULTILINE)}


def not_ok(verdicts):
    return {subject: verdict for subject, verdict in verdicts.items() if verdict != "ok"}


@pytest.mark.slow
def test_every_assumption_gets_a_line_and_the_calls_are_saved_without_secrets(user, cloud):
    cloud.stop_lag = 2
    cloud.add_pod("secret-project", env={"THEIR_TOKEN": "hunter22"})
    verdicts = live_check(user, "--save", "calls.json")
    subjects = ["address", "SSH", "fetch", "self-stop", "park and resume", "stopAt", "bill", "terminate"]
    assert verdicts == dict.fromkeys(subjects, "ok")
    (pod,) = cloud.ours
    assert (cloud.live, pod.ended_by, cloud.count("POST .*/action")) == ([], "account", 2)

    text = (user.project / "calls.json").read_text()
    calls = {each["call"].replace(pod.id, "ID"): each for each in json.loads(text)["calls"]}
    assert {"GET /v2/catalog/gpus", "PATCH /v2/pods/ID", "GET /v2/billing/pods", "DELETE /v2/pods/ID"} <= calls.keys()
    assert calls["POST /v2/pods"]["request"]["stopAt"] == pod.body["stopAt"]
    assert (calls["POST /v2/pods"]["status"], calls["POST /v2/pods"]["reply"]["status"]) == (201, "PROVISIONING")
    keys = (KEY, pod.key, "PRIVATE KEY", "ssh-ed25519", "hunter22", "THEIR_TOKEN", "secret-project")
    assert [word for word in (*keys, "127.0.0.1", "ssh.runpod", f": {pod.port},") if word in text] == []


@pytest.mark.slow
def test_a_pods_key_that_cannot_stop_it_is_found_out(user, cloud):
    cloud.pod_key_may_use, cloud.stop_lag = set(), 2
    assert not_ok(live_check(user, code=1)) == {"self-stop": "FAIL", "park and resume": "warn"}
    assert (len(cloud.ours), cloud.live) == (1, [])


@pytest.mark.slow
def test_a_stop_time_that_is_shown_and_never_acted_on_is_found_out(user, cloud):
    cloud.stop_times, cloud.missing_scopes = "echoed", {"billing:read"}
    assert not_ok(live_check(user, code=1)) == {"stopAt": "FAIL", "bill": "warn"}
    assert not cloud.live


@pytest.mark.slow
def test_a_refused_stop_time_and_a_late_bill_are_warnings(user, cloud):
    cloud.stop_times, cloud.bills = "refused", False
    assert not_ok(live_check(user)) == {"stopAt": "warn", "bill": "warn"}


@pytest.mark.slow
def test_a_pod_that_does_not_get_its_gpu_back_is_still_terminated(user, cloud):
    cloud.can_start = False
    assert not_ok(live_check(user)) == {"park and resume": "warn", "stopAt": "warn"}
    assert (len(cloud.ours), cloud.live) == (1, [])


@pytest.mark.slow
def test_nothing_is_rented_after_a_failed_check(user, cloud):
    assert "can't write to" in user("doctor", "--live", "--yes", "--save", "no/such/folder", code=2).stderr
    cloud.balance, cloud.clock_ahead = 0, 600
    report = user("doctor", code=1).stdout
    assert "FAIL  runpod balance" in report and "FAIL  clock" in report
    cloud.keys = set()
    refused = user("doctor", "--live", "--yes", "--save", "calls.json", code=2)
    assert "FAIL  runpod key" in refused.stdout and "Nothing was rented" in refused.stderr
    assert [call["status"] for call in json.loads((user.project / "calls.json").read_text())["calls"]] == [401]
    assert not cloud.ours
