"""Two hosts, as network namespaces that reach each other and nothing else."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from conftest import missing
from support import run

_CLONE_NEWNET = 0x40000000


class Host(NamedTuple):
    namespace: str
    address: str

    def environment(self):
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": "eth0"}

    def enter(self):
        """Moves this thread, and so all that it starts."""
        with Path("/run/netns", self.namespace).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def two_hosts():
    hosts = first, second = [Host(f"telpher-{os.getpid()}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as undo:
        try:
            for host in hosts:
                subprocess.run(["ip", "netns", "add", host.namespace], check=True)
                undo.callback(run, "ip", "netns", "delete", host.namespace)
        except (OSError, subprocess.CalledProcessError) as error:
            missing("netns", str(error))
        run(*f"ip -n {first.namespace} link add eth0 type veth peer name eth0 netns {second.namespace}".split())
        for host in hosts:
            for command in f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up":
                run("ip", "-n", host.namespace, *command.split())
        yield hosts
