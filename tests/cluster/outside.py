"""A machine outside the cluster: a network namespace that reaches the node, and nothing else."""

import contextlib
import ipaddress
import re
import subprocess
import sys

import pytest

from tests.cli.command import environment
from tests.cluster.cluster import CONTEXT, Refused, kubectl, run

#: The node's end of every link. The network is reserved for benchmarks, so nothing else has it.
GATEWAY = ipaddress.ip_address("198.18.0.1")
#: It ends with its input, so a test that is killed leaves nothing behind.
_HOLDER = 'mount --bind "$0" /etc/resolv.conf && echo ready && exec cat'


class Outside(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        #: For its programs. A test adds the address and the credentials.
        self.environment = environment()
        resolver = folder / "resolv.conf"
        resolver.write_text("nameserver 127.0.0.1\n")
        holder = self._start(["unshare", "--net", "--mount", "sh", "-c", _HOLDER, resolver])
        assert holder.stdout.readline() == "ready\n"
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd=."]

        self.ip, link = GATEWAY + 1 + holder.pid % 2**16, f"out{holder.pid}"
        node = kubectl("get", "nodes", "-ojsonpath={..addresses[?(@.type=='InternalIP')].address}")
        run(*f"ip link add {link} up type veth peer name eth0 netns {holder.pid}".split())
        run(*f"ip address add {GATEWAY} peer {self.ip} dev {link}".split())
        for step in (
            "link set lo up",
            "link set eth0 up",
            f"address add {self.ip} peer {GATEWAY} dev eth0",
            f"route add {node} via {GATEWAY}",
        ):
            run(*self._enter, "ip", *step.split())

    def _start(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, env=self.environment, text=True, **pipes)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def python(self, *arguments):
        """The command that runs Python there."""
        return [*self._enter, sys.executable, *map(str, arguments)]

    def start_python(self, *arguments):
        return self._start(self.python(*arguments))

    def replaymesh(self, *arguments):
        command = self.python("-m", "replaymesh", *arguments)
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def forward(self, namespace, target):
        """Run `kubectl port-forward` there, and return its address."""
        where = ("--context", CONTEXT, "--namespace", namespace.name)
        forward = ("port-forward", "--address=127.0.0.1", target, ":7450")
        process = self._start([*self._enter, "kubectl", *where, *forward])
        return re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]

    def use(self, buffer, address):
        secret = buffer.namespace.secret(f"{buffer.name}-connection")
        self.environment |= secret | {"REPLAYMESH_ADDRESS": address}

    def assert_cut_off_from(self, buffer):
        """No shard's name resolves there and no pod can be reached, though both work here."""
        for pod in buffer.owned("pods"):
            ip = pod["status"]["podIP"]
            name = f"{pod['metadata']['name']}.{buffer.status()['address'].partition(':')[0]}"
            look_up = ("getent", "hosts", name)
            assert ip in run(*look_up)
            with pytest.raises(Refused, match=r"^$"):
                run(*self._enter, *look_up)
            connect = ("bash", "-c", f": </dev/tcp/{ip}/7450")
            run(*connect)
            with pytest.raises(Refused, match="Network is unreachable"):
                run(*self._enter, *connect)

    def entry_pods(self, buffer):
        """The names of the pods at which its open connections through a node port end."""
        flows = run("conntrack", "-L", "-p", "tcp", "--state", "ESTABLISHED", "-s", self.ip)
        ends = re.findall(r"src=(\S+) dst=\S+ sport=7450 ", flows)
        pods = buffer.owned("pods")
        return [pod["metadata"]["name"] for pod in pods if pod["status"].get("podIP") in ends]
