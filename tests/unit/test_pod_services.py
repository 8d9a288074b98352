"""A cell reaches its own service's server and no other, with real pods and servers on this machine's loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fleetd.shared.link import Note
from tests.waiting import wait_for

PYTHON = f"{sys.executable} -IS"
# server.py PORT NAME [shared]: answers each connection with its name.
SERVER = """
import socket, sys
with socket.create_server(("127.0.0.1", int(sys.argv[1])), reuse_port="shared" in sys.argv) as server:
    while True:
        with server.accept()[0] as connection:
            connection.sendall(sys.argv[2].encode())
"""
CLIENT = "import socket, sys; print(socket.create_connection((sys.argv[1], sys.argv[2])).recv(99).decode())"
FILES = {"server.py": SERVER, "client.py": CLIENT}
UNTIL_OPEN = "until [ -e open ]; do sleep 0.05; done"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def outsider():
    """Starts a server that belongs to no pod."""
    started = []

    def start(port, name="stranger", *options):
        started.append(server := subprocess.Popen([sys.executable, "-c", SERVER, str(port), name, *options]))
        wait_for(lambda: is_served(port))
        return server

    yield start
    for server in started:
        server.kill()
        server.wait()


def is_served(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def serve(port, options=""):
    return f'{PYTHON} server.py {port} "$model" {options}'


def ask(port):
    return f"{PYTHON} client.py 127.0.0.1 {port}"


def hidden(port):
    """The port, in a form that only the shell can read."""
    return f"$(expr {port - 1} + 1)"


def start(pod, service, port, **more):
    run = f'eval "$cell"; {ask(port)} >"$FLEETD_OUT/by"'
    pod.start(**{"run": run, "service": service, "ready": ask(port), "files": FILES} | more)
    return pod


def answer(pod, step):
    assert pod.ended(step).passed, pod.log(step)
    return (pod.out(step) / "by").read_text().strip()


def assert_refused(pod, step, port):
    marker = pod.ended(step)
    assert (marker.cause, marker.taken_port) == ("service", port), pod.log(step)
    assert "$FLEETD_PORT" in pod.log(step).splitlines()[-1]
    assert not (pod.out(step) / "by").exists()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", ["", "shared"])
def test_two_pods_that_start_at_once_take_turns_for_a_fixed_port(new_pod, port, options):
    pods = {name: start(new_pod(name), serve(port, options), port) for name in "ab"}
    (step,) = {pod.stage(model=name) for name, pod in pods.items()}
    second = wait_for(lambda: next((name for name, pod in pods.items() if pod.report().notes), None))
    (first,) = pods.keys() - {second}
    assert pods[second].report().notes == (Note("waits", str(port)),)
    assert answer(pods[first], step) == first
    assert pods[second].report().markers[step].preparing
    pods[first].release()
    assert answer(pods[second], step) == second


@pytest.mark.slow
def test_pods_take_turns_for_a_port_that_no_command_names(new_pod, port):
    first = start(new_pod("a"), serve(hidden(port)), hidden(port))
    assert answer(first, first.stage(model="a")) == "a"
    second = start(new_pod("b"), f"sleep 2; {serve(hidden(port))}", hidden(port))
    step = second.stage(model="b")
    wait_for(lambda: second.report().notes)
    first.release()
    assert answer(second, step) == "b"


@pytest.mark.slow
def test_the_wait_for_a_port_is_limited_only_once_its_pod_is_dead(new_pod, port):
    first = start(new_pod("a"), serve(port), port)
    assert answer(first, first.stage(model="a")) == "a"
    second = start(new_pod("b"), serve(port), port, setup_timeout=2)
    step = second.stage(model="b")
    wait_for(lambda: second.report().notes)
    wait_for(lambda: (report := second.report()).now > report.markers[step].began + 4)
    assert second.report().markers[step].ended is None
    os.kill(int((first.folder / "lock.0").read_text()), signal.SIGKILL)
    assert_refused(second, step, port)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("spell", [str, hidden], ids=["named", "hidden"])
def test_a_service_that_fails_to_bind_and_stays_alive_is_refused(new_pod, outsider, port, spell):
    outsider(port)
    pod = start(new_pod(), f"{serve(spell(port))} || sleep 100", spell(port))
    assert_refused(pod, pod.stage(model="a"), port)


@pytest.mark.slow
def test_a_port_that_is_shared_with_a_stranger_is_refused(new_pod, outsider, port):
    outsider(port, "stranger", "shared")
    pod = start(new_pod(), serve(hidden(port), "shared"), hidden(port), ready="sleep 2")
    assert_refused(pod, pod.stage(model="a"), port)


def test_a_stranger_that_binds_while_the_service_loads_is_refused(new_pod, outsider, port):
    pod = start(new_pod(), "touch loading; sleep 100", port)
    step = pod.stage(model="a")
    wait_for((pod.folder / "work/loading").exists)
    stranger = outsider(port)
    assert_refused(pod, step, port)
    assert f"(pid {stranger.pid})" in pod.log(step)


def test_a_cell_does_not_pass_if_a_stranger_joined_its_port(new_pod, port):
    pod = start(new_pod(), serve(port, "shared"), port)
    # After cells of under 0.1 s, the pod looks only once a second.
    step = pod.stage(f"sleep 0.1; touch begun; {UNTIL_OPEN}", model="a")
    wait_for((pod.folder / "work/begun").exists)
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        (pod.folder / "work/client.py").write_text("")
        (pod.folder / "work/open").touch()
        marker = pod.ended(step)
    assert (marker.code, marker.cause, marker.taken_port) == (0, "outage", port)


def test_a_containers_server_is_its_own_and_the_next_group_waits_for_it_to_end(new_pod, outsider, port):
    # The test plays Docker's daemon.
    pod = start(new_pod(), 'docker() { touch "$1"; sleep 100; }; docker "$model"', port)
    first, second = pod.stage(model="a"), pod.stage(group=1, model="b")
    wait_for((pod.folder / "work/a").exists)
    container = outsider(port, "a")
    assert answer(pod, first) == "a"
    wait_for(lambda: second in pod.report().markers)
    container.kill()
    container.wait()
    wait_for((pod.folder / "work/b").exists)
    outsider(port, "b")
    assert answer(pod, second) == "b"


@pytest.mark.slow
def test_a_service_may_end_the_old_server_itself(new_pod, outsider, port):
    old = outsider(port)
    pod = start(new_pod(), f"kill {old.pid}; sleep 1; {serve(port)}", port)
    assert answer(pod, pod.stage(model="a")) == "a"


def test_a_server_that_setup_started_is_the_pods_own(new_pod, port):
    setup = f"model=a; {serve(port)} & until {ask(port)}; do sleep 0.1; done"
    pod = start(new_pod(), "sleep 100", port, setup=setup)
    assert answer(pod, pod.stage()) == "a"


@pytest.mark.slow
def test_services_that_only_write_a_file_run_side_by_side_and_share_a_server(new_pod, outsider, port):
    outsider(port, "judge")
    pods = [start(new_pod(name), "touch up; sleep 100", port, ready="rm up") for name in "ab"]
    assert [answer(pod, pod.stage()) for pod in pods] == ["judge", "judge"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_burst_of_other_calls_to_a_stranger_is_not_blamed_on_ready(new_pod, outsider, port):
    outsider(port, "judge")
    ready = "touch asked; while [ -e asked ]; do sleep 0.05; done"
    pod = start(new_pod(), "sleep 100", hidden(port), ready=ready)
    step, asked, tries = pod.stage(), pod.folder / "work/asked", 0

    # The calls end when the cell runs, or with the fourth try of `ready`, so a pause after the tries would miss them.
    def call_the_stranger():
        nonlocal tries
        is_asked = asked.exists()
        with socket.create_connection(("127.0.0.1", port)) as connection:
            assert connection.recv(99) == b"judge"
        if is_asked:
            tries += 1
            asked.unlink()
        return tries == 4 or (pod.out(step) / "by").exists()

    wait_for(call_the_stranger)
    assert answer(pod, step) == "judge"
    assert tries > 1, "the pod never suspected the port"


def test_each_pod_gets_a_port_that_is_free_and_its_own(new_pod, outsider, port):
    outsider(port)
    own = '"$FLEETD_PORT"'
    pods = {name: start(new_pod(name), serve(own), own, env={"FLEETD_PORT": str(port)}) for name in "abc"}
    (step,) = {pod.stage("echo $FLEETD_PORT", model=name) for name, pod in pods.items()}
    assert [answer(pod, step) for pod in pods.values()] == ["a", "b", "c"]
    assert len({port, *(int(pod.log(step)) for pod in pods.values())}) == 4
    for pod in pods.values():
        pod.release()
        assert not pod.processes()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127/8")
def test_a_stranger_on_another_address_counts_only_if_the_commands_may_call_it(new_pod, port):
    with socket.create_server(("127.0.1.1", port)):
        calling = start(new_pod("a"), "echo address in use; sleep 100", port, ready=f"true 127.0.1.1:{port}")
        assert_refused(calling, calling.stage(model="a"), port)
        other = start(new_pod("b"), serve(port), port)
        assert answer(other, other.stage(model="b")) == "b"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_pods_take_turns_for_a_unix_socket_and_refuse_a_strangers(new_pod):
    server = SERVER.replace('("127.0.0.1", int(sys.argv[1]))', "sys.argv[1], family=socket.AF_UNIX")
    client = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); print(s.recv(9).decode())"
    files = {"server.py": server, "client.py": client}
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = f"{folder}/my-model.sock"
        call = f"{PYTHON} client.py {path}"
        scripts = {"ready": call, "run": f'{call} >"$FLEETD_OUT/by"', "files": files}
        first, second, third = (new_pod(name) for name in "abc")
        for pod in (first, second):
            pod.start(service=f"rm -f {path}; {serve(path)}", **scripts)
        assert answer(first, first.stage(model="a")) == "a"
        step = second.stage(model="b")
        assert wait_for(lambda: second.report().notes) == (Note("waits", path),)
        first.release()
        assert answer(second, step) == "b"
        second.release()
        Path(path).unlink()
        with socket.create_server(path, family=socket.AF_UNIX):
            third.start(service=serve(path), **scripts)
            assert_refused(third, step := third.stage(model="c"), 0)
        assert f"the socket {path} is in use" in third.log(step)
