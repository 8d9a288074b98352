"""A machine of the user's: a stock OpenSSH server in a box."""

import shlex
import socket

from fleetd.shared.ssh import new_key, public_half
from tests.standins.box import SYSTEM_PATH, Box, nvidia_smi
from tests.standins.images import IMAGES
from tests.waiting import wait_for


class Host(Box):
    def __init__(self, folder, client_key, gpus=0, image="stock"):
        private = new_key()
        self.host_key = public_half(private)
        prepare = f"""
            umask 077; mkdir -p /root/.ssh; mkdir -m 755 -p /run/sshd
            printf %s {shlex.quote(private)} >/etc/ssh/test_key
            echo {shlex.quote(client_key)} >/root/.ssh/authorized_keys
            sed -i 's/^root:![^:]*/root:*/' /etc/shadow
            umask 022
            {nvidia_smi([("NVIDIA A40", 46068)] * gpus) if gpus else ""}
            {IMAGES[image]}
        """
        serve = "/usr/sbin/sshd -D -e -f /dev/null -h /etc/ssh/test_key -o PidFile=none & wait"
        super().__init__(folder, ["/bin/sh", "-c", serve], {"PATH": SYSTEM_PATH}, prepare)
        wait_for(self._answers)

    def _answers(self):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            return connection.recv(4) == b"SSH-"

    @property
    def known_host(self):
        return f"[127.0.0.1]:{self.port} {self.host_key}\n"
