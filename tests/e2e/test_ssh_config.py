"""SSH configurations, each tried with the real `ssh` and with fleetd against one real sshd. The two must agree."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fleetd.remote.connection import connect
from fleetd.remote.ssh_config import HostConfig
from fleetd.shared.errors import LinkDown
from fleetd.shared.home import Home
from fleetd.shared.offers import Address
from tests.conftest import lacking
from tests.standins import box
from tests.standins.host import Host
from tests.waiting import wait_for

pytestmark = pytest.mark.anyio

# `key` and `rsa` may log in, `signed` only with its certificate, and `stranger*` not at all.
KEYS = """
for name in key signed ca host stranger1 stranger2 stranger3 stranger4 stranger5 stranger6 stranger7; do
    ssh-keygen -q -t ed25519 -N '' -f $name
done
ssh-keygen -q -t rsa -b 2048 -N '' -f rsa
ssh-keygen -q -t ecdsa -N '' -f host_ecdsa
ssh-keygen -q -s ca -I me -n root signed.pub
ssh-keygen -q -s ca -I host -h -n 127.0.0.1 host.pub
cp key locked; ssh-keygen -q -p -a 1 -N secret -f locked
"""
# Inside the box, a jump leads to its own port 22.
DEFAULTS = """
Host lab gate
    HostName 127.0.0.1
    Port {port}
Host inner inner2
    HostName 127.0.0.1
Host *
    User root
"""
BEFORE = """
cd ~/.ssh; cp "$KEYS"/* .; chmod 600 *; cp key id_ed25519
printf '%s\\n' "[127.0.0.1]:$PORT $HOST_KEY" "127.0.0.1,localhost $HOST_KEY" >known_hosts
"""
NO_KEY = "rm id_ed25519; "
IN_AGENT = "ssh-add -q key; rm id_ed25519 key; "
CROWDED = "ssh-add -q stranger?; "
UNKNOWN = "rm known_hosts; "
CHANGED = 'echo "[127.0.0.1]:$PORT $(cat stranger1.pub)" >known_hosts; '
AUTHORITY = 'echo "@cert-authority * $(cat ca.pub)" >known_hosts; '

# The host, its lines in the config, and shell text that is run in ~/.ssh first.
ACCEPTED = {
    "defaults": ("lab", "", ""),
    "rsa key": ("lab", "IdentityFile ~/.ssh/rsa", ""),
    "tokens in paths": ("lab", "IdentityFile %d/.ssh/%r-${WORD}", "mv key root-word"),
    "spaces in paths": (
        "lab",
        'IdentityFile "~/.ssh/my key"\nUserKnownHostsFile ~/.ssh/gone "~/.ssh/my hosts"',
        "mv key 'my key'; mv known_hosts 'my hosts'",
    ),
    "jump with missing files": (
        "inner",
        "ProxyJump gate\nHost *\nIdentityFile ~/.ssh/gone\nIdentityFile ~/.ssh/key\n"
        "UserKnownHostsFile ~/.ssh/gone ~/.ssh/known_hosts",
        "",
    ),
    "several jumps": ("inner", "ProxyJump root@127.0.0.1:{port},ssh://root@localhost:22,inner2", ""),
    "a jump that jumps": ("inner", "ProxyJump inner2\nHost inner2\nProxyJump gate", IN_AGENT),
    "no jump": ("lab", "ProxyJump none\nHost *\nProxyJump inner", ""),
    "public key file": ("lab", "IdentityFile ~/.ssh/key.pub", IN_AGENT),
    "public key file only": ("lab", "IdentityFile ~/.ssh/key.pub\nIdentitiesOnly yes", CROWDED + IN_AGENT),
    "named key before the agent's others": ("lab", "IdentityFile ~/.ssh/key", CROWDED + IN_AGENT),
    "key file only": ("lab", "IdentitiesOnly yes", CROWDED),
    "passphrase": ("lab", "IdentityFile ~/.ssh/locked\nIdentitiesOnly yes", IN_AGENT),
    "rsa key in the agent": ("lab", "", NO_KEY + "ssh-add -q rsa"),
    "agent by name": ("lab", "IdentityAgent SSH_AUTH_SOCK", IN_AGENT),
    "agent by variable": ("lab", "IdentityAgent $MY_AGENT", IN_AGENT),
    "agent by path": ("lab", 'IdentityAgent "~/.ssh/my agent"', IN_AGENT + 'ln -s "$MY_AGENT" "my agent"'),
    "agent that is gone": ("lab", "IdentityAgent ~/.ssh/gone", ""),
    "user certificate": ("lab", "IdentityFile ~/.ssh/signed", ""),
    "user certificate, key in the agent": (
        "lab",
        "CertificateFile ~/.ssh/paper",
        NO_KEY + "mv signed-cert.pub paper; ssh-add -q signed",
    ),
    "user certificate in the agent": ("lab", "", NO_KEY + "ssh-add -q signed"),
    "shell syntax in a proxy": (
        "lab",
        "ProxyCommand $HOME/.ssh/relay $(echo %h) ${PORT:-%p} 2>/dev/null | cat",
        """printf '#!/bin/sh\\nexec busybox nc "$@"' >relay; chmod +x relay""",
    ),
    "talkative proxy": ("lab", "ProxyCommand sh -c 'yes 100%% | head -n 99999 >&2; exec busybox nc %h %p'", ""),
    "no checking": ("lab", "StrictHostKeyChecking no", UNKNOWN),
    "no checking, changed key": ("lab", "StrictHostKeyChecking no", CHANGED),
    "no checking, no file": ("lab", "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null", CHANGED),
    "no checking for localhost": ("lab", "NoHostAuthenticationForLocalhost yes", UNKNOWN),
    "accept-new": ("lab", "StrictHostKeyChecking accept-new", UNKNOWN),
    "hashed known hosts": ("lab", "", "ssh-keygen -q -H -f known_hosts"),
    "junk in known hosts": ("lab", "", "printf 'junk\\nold 1024 35 123\\n' >>known_hosts"),
    "known without its port": ("lab", "", "sed -i 1d known_hosts"),
    "known by another type": ("lab", "", 'echo "[127.0.0.1]:$PORT $(cat host_ecdsa.pub)" >known_hosts'),
    "known to the site": ("lab", "GlobalKnownHostsFile {home}/.ssh/site", "mv known_hosts site"),
    "known to a command": ("lab", "KnownHostsCommand /bin/cat ${HOME}/.ssh/site", "mv known_hosts site"),
    "host key alias": ("lab", "HostKeyAlias box", 'echo "box $HOST_KEY" >known_hosts'),
    "host certificate": ("lab", "", AUTHORITY),
    "known, with another authority": ("lab", "", 'echo "@cert-authority * $(cat stranger1.pub)" >>known_hosts'),
    "another key is revoked": ("lab", "RevokedHostKeys {home}/.ssh/krl", "ssh-keygen -q -k -f krl stranger1.pub"),
    "include and match": (
        "lab",
        "Include conf.d/*",
        "mkdir conf.d; printf 'Match exec \"test %%r = root\"\\nIdentityFile ~/.ssh/key' >conf.d/a; " + NO_KEY,
    ),
    "a Mac's usual lines": (
        "lab",
        "IgnoreUnknown UseKeychain\nUseKeychain yes\nAddKeysToAgent yes\nControlMaster auto\n"
        "ControlPath /tmp/fleetd-test-%C\nCompression yes\nServerAliveInterval 1m\nConnectTimeout 5\nForwardAgent yes",
        "",
    ),
    "algorithms": ("lab", "Ciphers aes256-ctr\nMACs hmac-sha2-512\nKexAlgorithms ecdh-sha2-nistp384", ""),
}
# And what fleetd says.
REFUSED = {
    "unknown key": ("lab", "", UNKNOWN, "host key is unknown"),
    "no file": ("lab", "UserKnownHostsFile /dev/null", "", "host key is unknown"),
    "file is none": ("lab", "UserKnownHostsFile none", "", "host key is unknown"),
    "changed key": ("lab", "", CHANGED, "host key has changed.*ssh-keygen -R"),
    "changed key, accept-new": ("lab", "StrictHostKeyChecking accept-new", CHANGED, "host key has changed"),
    "changed key of a jump": ("inner", "ProxyJump gate", CHANGED, "jump host.*Host key verification failed"),
    "revoked key": ("lab", "", 'echo "@revoked * $HOST_KEY" >>known_hosts', "revoked"),
    "revoked in a file": ("lab", "RevokedHostKeys {home}/.ssh/bad", 'echo "$HOST_KEY" >bad', "revoked in"),
    "revoked in a KRL": (
        "lab",
        "RevokedHostKeys {home}/.ssh/krl",
        'echo "$HOST_KEY" >bad; ssh-keygen -q -k -f krl bad',
        "revoked in",
    ),
    "another host's certificate": ("lab", "HostKeyAlias other", AUTHORITY, "host key is unknown"),
    "another authority": ("lab", "", AUTHORITY.replace("ca.pub", "stranger1.pub"), "host key is unknown"),
    "missing key": ("lab", "IdentityFile ~/.ssh/gone", "", "no key was found in .*gone"),
    "no agent": ("lab", "IdentityAgent none", IN_AGENT, "did not accept the SSH key"),
    "variable not set": ("lab", "IdentityAgent $UNSET", IN_AGENT, r"\$UNSET is not set"),
    "agent that is gone": ("lab", "IdentityAgent ~/.ssh/gone", IN_AGENT, "no agent answers at"),
    "another key only": ("lab", "IdentityFile ~/.ssh/stranger1\nIdentitiesOnly yes", IN_AGENT, "did not accept"),
    "passphrase": ("lab", "IdentityFile ~/.ssh/locked", "", "locked has a passphrase"),
    "misspelt option": ("lab", "Prot 22", "", "line 2: Bad configuration option: prot"),
    "missing proxy": ("lab", "ProxyCommand no-such-relay %h", "", "no-such-relay: not found"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lacking(box.why_unavailable())
    keys = tmp_path_factory.mktemp("keys")
    subprocess.run(["sh", "-ec", KEYS], cwd=keys, check=True, capture_output=True)
    allowed = "".join((keys / name).read_text() for name in ("key.pub", "rsa.pub"))
    allowed += f"cert-authority {(keys / 'ca.pub').read_text()}"
    options = f"-h {keys}/host_ecdsa -o HostCertificate={keys}/host-cert.pub"
    host = Host(
        tmp_path_factory.mktemp("host"),
        allowed,
        host_key=(keys / "host").read_text(),
        sshd_options=options,
        volume=(keys, keys),
    )
    host.keys = keys
    yield host
    host.stop()


@pytest.fixture
def configure(server, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    (home / ".ssh").mkdir()
    variables = {"HOME": home, "SHELL": "/bin/sh", "SSH_AUTH_SOCK": home / "agent", "MY_AGENT": home / "agent"}
    variables |= {"WORD": "word", "KEYS": server.keys, "PORT": server.port, "HOST_KEY": server.host_key}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def write(host, lines, prepare):
        text = f"Host {host}\n{lines}\n{DEFAULTS}".replace("{port}", str(server.port)).replace("{home}", str(home))
        subprocess.run(["sh", "-ec", BEFORE + prepare], check=True, capture_output=True)
        (home / ".ssh/config").write_text(text)

    with subprocess.Popen(["ssh-agent", "-D", "-a", home / "agent"], stdout=subprocess.DEVNULL) as agent:
        wait_for((home / "agent").exists)
        yield write
        agent.kill()
    wait_for(lambda: not [child for child in psutil.Process().children() if child.name() != "unshare"])


def at_home(*command):
    """Runs it where the passwd entry names $HOME, because that is where OpenSSH looks. It leaves ~/.ssh as it was."""
    ssh, passwd = Path.home() / ".ssh", Path.home() / "passwd"
    passwd.write_text(f"root:x:0:0::{Path.home()}:/bin/sh\n")
    shutil.copytree(ssh, Path.home() / "copy", symlinks=True)
    script = 'mount --bind ~/passwd /etc/passwd && mount --bind ~/copy ~/.ssh && exec "$@"'
    done = run(["unshare", "-m", "sh", "-c", script, "sh", *command])
    shutil.rmtree(Path.home() / "copy")
    return done


def run(command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True)


async def fleetd_says(address):
    async with connect(address, Home(Path.home(), Path.home() / "config.yaml")) as connection:
        return await connection.run_script("echo hello")


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("case", ACCEPTED)
async def test_what_ssh_accepts_works(configure, case):
    host, lines, prepare = ACCEPTED[case]
    configure(host, lines, prepare)
    done = at_home("ssh", host, "echo hello")
    assert done.stdout.endswith("hello\n"), done.stderr
    assert await fleetd_says(Address(host)) == "hello\n"
    # As `fleetd ssh` logs in.
    done = run([*HostConfig.of(Address(host)).command([]), "echo hello"])
    assert done.stdout.endswith("hello\n"), done.stderr


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("case", REFUSED)
async def test_what_ssh_refuses_is_refused(configure, case):
    host, lines, prepare, said = REFUSED[case]
    configure(host, lines, prepare)
    assert at_home("ssh", host, "true").returncode == 255
    with pytest.raises(LinkDown, match=said):
        await fleetd_says(Address(host))


def test_jumps_where_home_is_the_one_in_passwd(configure):
    configure(*ACCEPTED["several jumps"])
    script = f"import anyio; from {__name__} import *; print(anyio.run(fleetd_says, Address('inner')), end='')"
    done = at_home(sys.executable, "-c", script)
    assert done.stdout.endswith("hello\n"), done.stderr


@pytest.mark.parametrize("hashed", ["yes", "no"])
async def test_a_new_key_is_remembered_so_that_ssh_knows_it(configure, hashed):
    configure("lab", f"StrictHostKeyChecking accept-new\nHashKnownHosts {hashed}", "printf '# mine' >known_hosts")
    for _ in range(2):
        await fleetd_says(Address("lab"))
    mine, added = (Path.home() / ".ssh/known_hosts").read_text().splitlines()
    assert mine == "# mine" and added.startswith("|1|" if hashed == "yes" else "[127.0.0.1]")
    assert at_home("ssh", "-o", "StrictHostKeyChecking=yes", "lab", "true").returncode == 0


async def test_jumps_in_a_circle_are_refused(configure):
    configure("inner", "ProxyJump inner2\nHost inner2\nProxyJump inner", "")
    with pytest.raises(LinkDown, match="circle"):
        await fleetd_says(Address("inner"))


async def test_a_rented_pod_ignores_the_config(configure, server):
    configure("*", "Prot 22\nProxyCommand false\nStrictHostKeyChecking no", "")
    pod = {"host": "127.0.0.1", "port": server.port, "user": "root", "identity_file": str(server.keys / "key")}
    proxy = f"sh -c 'echo Connecting >&2; exec busybox nc 127.0.0.1 {server.port}'"
    assert await fleetd_says(Address(**pod, host_key=server.host_key)) == "hello\n"
    assert await fleetd_says(Address(**pod, first_use="pod", proxy=proxy)) == "hello\n"
    with pytest.raises(LinkDown, match="host key"):
        await fleetd_says(Address(**pod, host_key=(server.keys / "stranger1.pub").read_text()))
