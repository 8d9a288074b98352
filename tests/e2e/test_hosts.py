"""The `ssh` provider, against stock OpenSSH servers."""

import json
import os
import subprocess
import time
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

from fleetd.remote.link import Dialer
from fleetd.remote.logins import Logins
from fleetd.shared.errors import LinkDown
from fleetd.shared.offers import Address
from fleetd.shared.ssh import ensure_key
from tests.standins.host import Host
from tests.user import SCORE
from tests.waiting import wait_for

GATED = f"until [ -e /tmp/gate ]; do sleep 0.05; done; {SCORE}"


@pytest.fixture
def add_host(user, boxes, tmp_path):
    ssh = Path(user.env["HOME"], ".ssh")
    ssh.mkdir()
    hosts = []

    def add(**options):
        hosts.append(Host(tmp_path / f"host{len(hosts)}", ensure_key(ssh / "lab"), **options))
        with (ssh / "known_hosts").open("a") as known:
            known.write(hosts[-1].known_host)
        return hosts[-1]

    yield add
    for host in hosts:
        host.stop()


def use(user, *hosts):
    names = [f"root@127.0.0.1:{host.port}" for host in hosts]
    user.configure(lab={"kind": "ssh", "hosts": names, "identity_file": "~/.ssh/lab"})


@pytest.mark.slow
def test_one_pod_for_each_gpu_and_only_its_own_is_cleaned_up(user, add_host):
    hosts = [add_host(gpus=2), add_host(gpus=1, image="busybox")]
    use(user, *hosts)
    hosts[0].path("/root/thesis.tex").write_text("mine")
    user.grid(
        6, f'{GATED}; echo "$CUDA_VISIBLE_DEVICES" >"$FLEETD_OUT/card"', setup="sleep 1000 &", pods={"provider": "lab"}
    )
    user.submit("--detach")
    assert user.until(lambda status: status["cells"]["running"] == 3)["pods"]["live"] == 3
    for host in hosts:
        host.path("/tmp/gate").touch()
    user("wait")
    assert user.scores() == [2, 4, 6, 8, 10, 12]
    assert {Path(row["dir"], "card").read_text() for row in user.results()} == {"0\n", "1\n"}
    assert hosts[0].path("/root/thesis.tex").read_text() == "mine"
    for host in hosts:
        assert not host.path("/root/.fleetd").exists()
        assert [command for command in host.commands() if "sleep" in command or ".fleetd" in command] == []


@pytest.mark.slow
def test_a_run_goes_on_with_the_login_of_its_submit_and_the_next_submit_logs_in_afresh(user, add_host):
    use(user, host := add_host())
    user.grid(1, GATED, pods={"provider": "lab"})
    user.start("serve")
    user.page()
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    # One is the provider's, and the other is the pod's link.
    assert host.log.read_text().count("Accepted publickey") == 2
    host.path("/root/.ssh/authorized_keys").write_text("")
    user.grid(1, name="next", pods={"provider": "lab"})
    said = user.submit(code=2).stderr
    assert f"can't use root@127.0.0.1:{host.port}" in said and "Nothing was rented" in said


@pytest.mark.slow
def test_aliases_proxyjump_and_the_agent(user, add_host, tmp_path):
    host, ssh = add_host(), Path(user.env["HOME"], ".ssh")
    # Seen from the jump host, the target is its own port 22.
    (ssh / "config").write_text(
        f"Host gate\n HostName 127.0.0.1\n Port {host.port}\n User root\n"
        "Host gpu1\n HostName 127.0.0.1\n User root\n ProxyJump gate\n IdentityFile ~/.ssh/long_gone\n"
        " UserKnownHostsFile ~/.ssh/known_hosts ~/.ssh/missing\n"
    )
    with (ssh / "known_hosts").open("a") as known:
        known.write(f"127.0.0.1 {host.host_key}\n")
    user.env["SSH_AUTH_SOCK"] = str(tmp_path / "agent")
    with subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for((tmp_path / "agent").exists)
            subprocess.run(["ssh-add", "-q", ssh / "lab"], env=user.env, check=True)
            (ssh / "lab").unlink()
            user.configure(lab={"kind": "ssh", "hosts": ["gpu1"]})
            user.grid()
            user.submit("--provider", "lab")
        finally:
            agent.kill()
    assert user.scores() == [2, 4]


@pytest.fixture
def start_agent(tmp_path):
    """Starts an ssh-agent that holds the given keys. Returns its process and the path of its socket."""
    agents = []

    def start(*keys):
        path = tmp_path / f"agent{len(agents)}"
        agents.append(subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL))
        wait_for(path.exists)
        for key in keys:
            subprocess.run(["ssh-add", "-q", key], env=os.environ | {"SSH_AUTH_SOCK": str(path)}, check=True)
        return agents[-1], str(path)

    yield start
    for agent in agents:
        agent.kill()
        agent.wait()


@pytest.mark.slow
def test_each_run_keeps_its_own_agent_whatever_other_commands_use(user, add_host, start_agent):
    key = Path(user.env["HOME"], ".ssh/lab")
    hosts, agents = {}, {}
    for name in ("first", "second"):
        hosts[name], agents[name] = add_host(), start_agent(key)[1]
        key.unlink()
        key.with_suffix(".pub").unlink()
    for name, host in hosts.items():
        user.configure(**{name: {"kind": "ssh", "hosts": [f"root@127.0.0.1:{host.port}"]}})
        user.env["SSH_AUTH_SOCK"] = agents[name]
        user.grid(1, GATED, name=name, pods={"provider": name})
        user.submit("--detach")
        user.until(lambda status: status["cells"]["running"])
    # After a restart, both runs must log in again. The shell now has an agent that neither host accepts.
    user.env["SSH_AUTH_SOCK"] = start_agent()[1]
    user.kill_daemon()
    user("status")
    assert "did not accept the SSH key" in user("pods", code=1).stderr
    for name, host in hosts.items():
        host.path("/tmp/gate").touch()
        assert "1/1" in user("wait", name).stderr


@pytest.mark.slow
def test_a_run_whose_agent_has_ended_takes_the_agent_of_the_next_submit(user, add_host, start_agent):
    host, key = add_host(), Path(user.env["HOME"], ".ssh/lab")
    (first, user.env["SSH_AUTH_SOCK"]), (_, second) = start_agent(key), start_agent(key)
    key.unlink()
    user.configure(lab={"kind": "ssh", "hosts": [f"root@127.0.0.1:{host.port}"]})
    user.grid(1, GATED, pods={"provider": "lab"})
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"])
    first.kill()
    user.kill_daemon()
    host.path("/tmp/gate").touch()
    user.env["SSH_AUTH_SOCK"] = second
    assert "Attaching" in user.submit().stderr
    assert user.scores() == [2]


@pytest.mark.slow
def test_an_unknown_host_key_is_refused(user, add_host):
    use(user, add_host())
    Path(user.env["HOME"], ".ssh/known_hosts").write_text("")
    user.grid()
    assert "host key" in user.submit("--provider", "lab", code=2).stderr


@pytest.mark.slow
def test_ssh_reaches_a_pod_on_a_host_as_the_daemon_does(user, add_host):
    Path(user.env["HOME"], ".ssh/config").write_text(
        f"Host gate\n Port {add_host().port}\n"
        "Host gpu1\n ProxyJump gate\n StrictHostKeyChecking accept-new\n RemoteCommand tmux attach\n RequestTTY force\n"
        "Host *\n HostName 127.0.0.1\n User root\n IdentityFile ~/.ssh/lab\n"
    )
    user.configure(lab={"kind": "ssh", "hosts": ["gpu1"]})
    user.grid(1, "sleep 100", pods={"provider": "lab"})
    user.submit("--detach")
    (pod,) = user.until(lambda status: status["cells"]["running"])["pods"]["each"]
    assert user("ssh", pod["name"], "pwd").stdout.endswith(f"{pod['name']}/work\n")


@pytest.mark.slow
def test_a_host_that_dies_gives_its_cells_to_the_other(user, add_host):
    doomed, other = add_host(), add_host()
    use(user, doomed, other)
    user.grid(4, GATED, pods={"provider": "lab", "boot_timeout": "3s"}, retries=0)
    user.submit("--detach")
    user.until(lambda status: status["cells"]["running"] == 2)
    doomed.stop()
    other.path("/tmp/gate").touch()
    user("wait")
    assert user.scores() == [2, 4, 6, 8]


@pytest.mark.slow
def test_any_login_shell_and_hundreds_of_cells_under_sshds_defaults(user, add_host):
    host = add_host()
    # A shell that takes one plain command, and nothing of sh's syntax.
    host.path("/bin/plain").write_text(
        '#!/bin/sh\necho hello\ncase $2 in *[\\;\\&\\|\\$]*) exit 99 ;; esac\neval "$2"\n'
    )
    host.path("/bin/plain").chmod(0o755)
    passwd = host.path("/etc/passwd")
    passwd.write_text(passwd.read_text().replace("/root:/bin/bash", "/root:/bin/plain"))
    use(user, host)
    user.grid(200, pods={"provider": "lab"})
    user.submit()
    assert user.scores() == list(range(2, 402, 2))
    assert "link lost" not in user.home.log.read_text()


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_disk_that_is_slower_than_the_link_costs_no_memory(user, boxes, tmp_path):
    def read_slowly(stream):
        while stream.read(2**20):
            time.sleep(0.03)  # a disk that writes about 30 MB a second
        return tracemalloc.get_traced_memory()[1]

    host = Host(tmp_path / "host", ensure_key(user.home.ssh_key))
    try:
        (out := host.path("/pod/data/attempts/0000000001/out")).mkdir(parents=True)
        (out / "big").write_bytes(bytes(2**27))
        async with Dialer(user.home).dial(Address("127.0.0.1", "/pod", host.port, "root", host.host_key)) as link:
            for _ in range(3):
                await link.hello()
            tracemalloc.start()
            peak, _ = await link.fetch(["0000000001"], read_slowly)
    finally:
        tracemalloc.stop()
        host.stop()
    assert peak < 2**26


@pytest.mark.anyio
async def test_a_login_is_kept_and_opened_again_after_a_drop(user, boxes, tmp_path):
    host, logins = Host(tmp_path / "host", ensure_key(user.home.ssh_key)), Logins(user.home)
    run = partial(logins.run_script, Address("127.0.0.1", "", host.port, "root", host.host_key))
    try:
        assert (first := await run("echo $SSH_CONNECTION")) == await run("echo $SSH_CONNECTION")
        host.cut_after = 1
        with pytest.raises(LinkDown):
            await run("true")
        assert await run("echo $SSH_CONNECTION") not in (first, "")
    finally:
        await logins.close()
        host.stop()


@pytest.mark.slow
def test_a_kept_pod_is_adopted_or_gives_up_the_only_slot(user, add_host):
    use(user, add_host())
    for number, pods in enumerate([{}, {}, {"min_ram": "100MB"}]):
        user.grid(1, f"echo {number}; {SCORE}", pods={"provider": "lab"} | pods)
        said = user.submit("--keep", "1h").stderr
        assert ("adopted from" in said, "is not adopted" in said) == (number == 1, number == 2)
    assert len(json.loads(user("pods", "--json").stdout)) == 1
