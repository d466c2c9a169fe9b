"""Two hosts on one Linux machine: network namespaces that a virtual cable joins, and nothing else.

They are inside a user namespace of their own, so this needs no root and leaves the machine's network alone.
"""

import os
import subprocess
import sys

from ..support import ROOT

ADDRESSES = ("10.0.0.1", "10.0.0.2")
_HOLD = ["sh", "-c", "echo ready; exec cat"]  # Keeps a namespace until its input is closed.


class Hosts:
    def __init__(self):
        self._holders, self._jobs, self._port = [], [], 29500
        self._hold(["unshare", "--user", "--map-root-user", "--net", "--uts"])
        self._hold([*self._on(0), "unshare", "--net", "--uts"])
        self.run(0, "ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", self._holders[1].pid)
        for host, address in enumerate(ADDRESSES):
            self.run(host, sys.executable, "-c", f"import socket; socket.sethostname('host{host}')")
            self.run(host, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            self.run(host, "ip", "link", "set", "lo", "up")
            self.set_link(host, "up")

    def _hold(self, prefix):
        self._holders.append(subprocess.Popen([*prefix, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert self._holders[-1].stdout.readline(), "This machine does not allow user namespaces."

    def _on(self, host):
        return ["nsenter", f"--target={self._holders[host].pid}", "--user", "--net", "--uts", "--preserve-credentials"]

    def run(self, host, *command):
        subprocess.run([*self._on(host), *map(str, command)], check=True)

    def set_link(self, host, state):
        self.run(host, "ip", "link", "set", "eth0", state)

    def torchrun(self, logs, *arguments):
        """One process on each host. Killing one kills all that it has started, as each has its own process ids."""
        self._port += 1
        self._jobs = []
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        for host in range(2):
            place = [
                "--nnodes=2",
                f"--node-rank={host}",
                f"--master-addr={ADDRESSES[0]}",
                f"--master-port={self._port}",
            ]
            command = [sys.executable, "-m", "torch.distributed.run", *place, *map(str, arguments)]
            with open(logs / f"log-{host}", "w") as log:
                contained = [*self._on(host), "unshare", "--pid", "--kill-child", *command]
                self._jobs.append(subprocess.Popen(contained, env=environment, stdout=log, stderr=log))
        return self._jobs

    def close(self):
        for job in self._jobs:
            job.kill()
            job.wait()
        for holder in self._holders:
            holder.communicate()
