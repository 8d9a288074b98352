"""A container made of namespaces: its own root, processes and loopback, with its port 22 on our loopback."""

import ctypes
import os
import shlex
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue

import psutil

_CLONE_NEWNET = 0x40000000
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LAUNCH = """
set -e
mount -t tmpfs tmpfs "$1"; cd "$1"; mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
mount --rbind /dev root/dev; mount -t proc proc root/proc
if [ -n "$2" ]; then mkdir -p "root$3"; mount --bind "$2" "root$3"; fi
ip link set lo up
chroot root /bin/sh -ec "$4"
shift 4
echo ready
exec chroot root "$@" >&2
"""


@cache
def why_unavailable():
    for program in ("sshd", "unshare", "ip", "busybox"):
        if not shutil.which(program, path=SYSTEM_PATH):
            return f"{program} is not installed"
    if subprocess.run(["unshare", "-mnpf", "true"], capture_output=True, env={"PATH": SYSTEM_PATH}).returncode:
        return "namespaces need root"
    return None


def _enter_network(namespace):
    """Moves this thread to the network namespace that an open file of /proc stands for."""
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def private_loopback():
    """Moves this thread, and all that it starts meanwhile, to a network that has only a loopback of its own."""
    with Path("/proc/thread-self/ns/net").open() as before:
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True, env={"PATH": SYSTEM_PATH})
            yield
        finally:
            _enter_network(before)


def nvidia_smi(cards, folder="/usr/local/bin", cuda="12.8"):
    """Shell text that installs a stand-in for nvidia-smi. `cards` holds (name, MiB), or (name, MiB, MiB in use)."""
    # An idle card shows some memory as used. Drivers from 610, which brought CUDA 13.3, word their banner differently.
    cards = [(*card, 450)[:3] for card in cards]
    if tuple(map(int, cuda.split("."))) >= (13, 3):
        driver, banner = "610.43.02", f"KMD Version: 610.43.02     CUDA UMD Version: {cuda}"
    else:
        driver, banner = "570.86", f"Driver Version: 570.86     CUDA Version: {cuda}"
    listing = "".join(f"{index}, {name}, {total}, {driver}\\n" for index, (name, total, _) in enumerate(cards))
    in_use = "".join(f"{index},{used}\\n" for index, (_, _, used) in enumerate(cards))
    script = f"""#!/bin/sh
only='[0-9]+'
case "$*" in *'-i '*) for only; do :; done ;; esac
chosen() {{ grep -E "^($(echo "$only" | tr , '|')),"; }}
case "$*" in
*utilization*) cat /tmp/gpu-use 2>/dev/null || echo '0, 3' ;;
*memory.used*) printf '{in_use}' | chosen | cut -d, -f2 ;;
*query-gpu*) printf '{listing}' | chosen ;;
*) echo '| NVIDIA-SMI {driver}     {banner}     |' ;;
esac
"""
    return f"mkdir -p {folder}; printf %s {shlex.quote(script)} >{folder}/nvidia-smi; chmod +x {folder}/nvidia-smi\n"


class Box:
    """`prepare` is shell text that makes the image. `volume` is (a folder here, its path inside)."""

    def __init__(self, folder, command, env, prepare="", volume=("", ""), listen=("127.0.0.1", 0)):
        self._scratch = folder / "scratch"
        self._scratch.mkdir(parents=True, exist_ok=True)
        self.log = folder / "console.log"
        variables = [f"{name}={value}" for name, value in env.items()]
        launch = ["sh", "-c", _LAUNCH, "sh", self._scratch, *volume, prepare, "env", "-i", *variables, *command]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                ["unshare", "-mnpf", "--kill-child", *launch],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env={"PATH": SYSTEM_PATH},
                start_new_session=True,
            )
        with self._process.stdout as output:
            assert output.readline() == b"ready\n", self.log.read_text()
        self._inside = ThreadPoolExecutor(1, initializer=self._enter)
        self._sockets = set()
        self.cut_after = None  # bytes that one connection may carry out before it is cut, once
        self.cut_in_after = None  # the same, for what it carries in
        self.cuts = 0
        self.received = 0  # bytes over SSH, without what it fetches by itself
        self.delay = 0  # seconds, each way
        self._listener = socket.create_server(listen)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _enter(self):
        with Path(f"/proc/{self._process.pid}/ns/net").open() as namespace:
            _enter_network(namespace)

    def listen_inside(self, port):
        return self._inside.submit(socket.create_server, ("127.0.0.1", port)).result()

    def let_out(self, port):
        """A port on our loopback becomes one on the box's own."""

        def accept():
            with suppress(OSError):
                while True:
                    inner, _ = listener.accept()
                    try:
                        self._join(socket.create_connection(("127.0.0.1", port)), inner)
                    except ConnectionRefusedError:
                        inner.close()

        self._sockets.add(listener := self.listen_inside(port))
        threading.Thread(target=accept, daemon=True).start()

    def path(self, inside):
        """A file of the box, as seen from here."""
        return Path(f"/proc/{self._process.pid}/root{self._scratch}/root{inside}")

    def has_ended(self):
        return self._process.poll() is not None

    def processes(self):
        return [] if self.has_ended() else psutil.Process(self._process.pid).children(recursive=True)

    def commands(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def written(self):
        """All that was written to its root since it started."""
        upper = Path(f"/proc/{self._process.pid}/root{self._scratch}/upper")
        parts = []
        for folder, _, names in os.walk(upper):
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    parts.append(path.read_bytes() if path.is_file() and not path.is_symlink() else b"")
        return b"".join(parts)

    def _accept(self):
        while True:
            try:
                outer, _ = self._listener.accept()
            except OSError:
                return
            try:
                inner = self._inside.submit(socket.create_connection, ("127.0.0.1", 22)).result()
            except (OSError, RuntimeError):
                outer.close()
                continue
            self._join(outer, inner, is_ssh=True)

    def _join(self, outer, inner, is_ssh=False):
        for end in (outer, inner):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(end)
        threading.Thread(target=self._pump, args=(outer, inner, False, is_ssh), daemon=True).start()
        threading.Thread(target=self._pump, args=(inner, outer, True, is_ssh), daemon=True).start()

    def _arrivals(self, source):
        chunks = iter(partial(source.recv, 2**18), b"")
        if not self.delay:
            yield from chunks
            return
        line = SimpleQueue()

        def read():
            with suppress(OSError):
                for data in chunks:
                    line.put((time.monotonic() + self.delay, data))
            line.put(None)

        threading.Thread(target=read, daemon=True).start()
        for due, data in iter(line.get, None):
            time.sleep(max(0, due - time.monotonic()))
            yield data

    def _pump(self, source, sink, outward, is_ssh):
        carried = 0
        with suppress(OSError):
            for data in self._arrivals(source):
                carried += len(data)
                if outward and self.cut_after and carried > self.cut_after:
                    self.cut_after, self.cuts = None, self.cuts + 1
                    break
                if not outward and self.cut_in_after and carried > self.cut_in_after:
                    self.cut_in_after, self.cuts = None, self.cuts + 1
                    break
                if is_ssh and not outward:
                    self.received += len(data)
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)
        source.close()

    def stop(self):
        if self._process.poll() is None:
            # unshare returns once its child has, and that child outlives every process in the box.
            for first in psutil.Process(self._process.pid).children():
                first.kill()
            self._process.wait()
        for end in (self._listener, *self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._inside.shutdown()
