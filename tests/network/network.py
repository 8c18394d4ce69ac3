"""This process's host, joined to several others by one shaped link.

    client ──(delay line)── router ──┬── server 0
                                     ├── server 1
                                     └── ...

The router shapes both directions, so a queue builds up in the network and not in a sender's own
kernel. Among themselves, the servers talk at full speed.
"""

import contextlib
import dataclasses
import itertools
import os
import socket
import time
from typing import NamedTuple

from tests.network import delay_line, forwarder
from tests.network.hosts import Host, Job, own_host

#: The router drops what would wait longer.
_QUEUE_MS = 100
_QUIET_SECONDS, _QUIET_BYTES = 0.7, 20_000
#: Each network has addresses of its own, so that an earlier one's clients cannot stray into it.
_subnets = itertools.cycle(range(256))


@dataclasses.dataclass(frozen=True)
class Link:
    mbit: int
    #: In each direction.
    delay_ms: int = 0
    #: The share of packets that are lost at random, as on Wi-Fi. It needs a delay.
    loss: float = 0.0

    def bytes_in(self, seconds):
        return int(self.mbit * 125_000 * seconds)

    def __str__(self):
        return f"{self.mbit}Mbit" + (f"-{self.delay_ms}ms" if self.delay_ms else "")


class Bytes(NamedTuple):
    """What has crossed the link, headers included: from the client, and to it."""

    up: int
    down: int

    def __sub__(self, earlier):
        return Bytes(self.up - earlier.up, self.down - earlier.down)


class Network(contextlib.ExitStack):
    def __init__(self, link, servers):
        super().__init__()
        self.link, self.client = link, own_host()
        self._handles = itertools.count(1)
        self._prefix = prefix = f"10.{next(_subnets)}"
        self.addresses = [f"{prefix}.1.{10 + ordinal}" for ordinal in range(servers)]
        #: A second address of server 0, as a NodePort or a load balancer gives.
        self.public_address = f"{prefix}.2.10"

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def _build(self):
        prefix = self._prefix
        self._router = self.enter_context(Host())
        self._lay_cable()
        self.client.ip(
            f"address add {prefix}.0.2/24 dev uplink",
            "link set uplink up",
            f"route add {prefix}.0.0/16 via {prefix}.0.1",
        )
        self._router.ip(
            "link add name far type bridge",
            # Fixed, or the bridge would change its address when a port leaves it.
            "link set far address 02:00:00:00:00:01 up",
            "link set near up",
            f"address add {prefix}.0.1/24 dev near",
            f"address add {prefix}.1.1/24 dev far",
            f"address add {prefix}.2.1/24 dev far",
        )
        self.servers = [self._add_server(*each) for each in enumerate(self.addresses)]
        self.servers[0].ip(f"address add {self.public_address}/32 dev uplink")
        self.set_rate(self.link.mbit)
        self.mend()

    def _lay_cable(self):
        if self.link.delay_ms:
            ends = []
            for host, device in ((self.client, "uplink"), (self._router, "near")):
                ends.append(delay_line.open_end(host, device))
                self.callback(os.close, ends[-1])
            seconds = self.link.delay_ms / 1000
            self.start(self._router, delay_line.carry, *ends, seconds, self.link.loss)
        else:
            self.client.ip(f"link add name uplink type veth peer near netns {self._router.path}")
        self.callback(self.client.ip, "link delete uplink")

    def _add_server(self, ordinal, address):
        server = self.enter_context(Host())
        self._router.ip(
            f"link add name port{ordinal} type veth peer uplink netns {server.path}",
            f"link set port{ordinal} master far up",
        )
        server.ip(
            f"address add {address}/24 dev uplink",
            "link set uplink up",
            f"route add {self._prefix}.0.0/16 via {self._prefix}.1.1",
        )
        return server

    def start(self, host, function, *arguments):
        """A `Job` that ends with the network at the latest."""
        return self.enter_context(Job(host, function, *arguments))

    def set_rate(self, mbit):
        self.link = dataclasses.replace(self.link, mbit=mbit)
        burst = max(4000, self.link.bytes_in(0.004))
        # A new handle makes a new queue. In the old one, a packet above the new burst would stick.
        handle = next(self._handles)
        shape = f"root handle {handle}: tbf rate {mbit}mbit burst {burst} latency {_QUEUE_MS}ms"
        self._router.tc(*(f"qdisc replace dev {device} {shape}" for device in ("near", "far")))

    def cut(self):
        """Packets vanish in both directions, and no connection is closed."""
        self._router.sysctl("net.ipv4.ip_forward", 0)

    def mend(self):
        self._router.sysctl("net.ipv4.ip_forward", 1)

    @contextlib.contextmanager
    def cut_off(self, ordinal):
        """That server's packets vanish, also those to the other servers."""
        self._router.ip(f"link set port{ordinal} nomaster")
        try:
            yield
        finally:
            self._router.ip(f"link set port{ordinal} master far")

    @contextlib.contextmanager
    def losing(self, port, direction):
        """The packets from that port of the client ("up"), or to it ("down"), vanish."""
        rule = f"ipproto tcp {'sport' if direction == 'up' else 'dport'} {port} blackhole"
        self._router.ip(f"rule add {rule}")
        try:
            yield
        finally:
            self._router.ip(f"rule delete {rule}")

    def admit_only_public_address(self):
        """As a firewall does it: the client's other packets vanish, and it is not told."""
        self._router.ip(f"rule add iif near to {self._prefix}.1.0/24 blackhole")

    def connected_pair(self):
        """The client's and server 0's ends of a new TCP connection across the link."""
        with self.servers[0].entered():
            listener = socket.create_server((self.public_address, 0))
        with listener:
            return socket.create_connection(listener.getsockname(), 30), listener.accept()[0]

    def forward(self, port):
        """An address on the client's loopback that leads to this port of server 0, by a tunnel."""
        near, far = self.connected_pair()
        with near, far, socket.create_server(("127.0.0.1", 0)) as listener:
            self.start(self.servers[0], forwarder.forward, listener, near, far, ("127.0.0.1", port))
            return f"127.0.0.1:{listener.getsockname()[1]}"

    def bytes(self):
        return Bytes(self._router.bytes_sent("far"), self._router.bytes_sent("near"))

    def bytes_once_quiet(self, timeout=60):
        """So that what was asked for and then abandoned counts too."""
        deadline, latest = time.monotonic() + timeout, self.bytes()
        while time.monotonic() < deadline:
            time.sleep(_QUIET_SECONDS + 2 * self.link.delay_ms / 1000)
            earlier, latest = latest, self.bytes()
            if sum(latest - earlier) < _QUIET_BYTES:
                return latest
        raise AssertionError(f"the link is still busy after {timeout} s")
