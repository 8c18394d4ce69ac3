"""A session's connections: one ZeroMQ DEALER socket for each shard, opened when first needed.

A socket takes a message only while it is connected, so nothing is ever queued for a shard's
replacement, and a message that was refused is known not to have been sent. ZeroMQ's heartbeats
stay off: the session watches for progress, which also shows a shard that is connected but stuck.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import selectors
import socket
import time
import weakref
from collections.abc import Mapping
from typing import Any

import zmq

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import ProtocolError
from replaymesh.protocol import wire
from replaymesh.protocol.channel import Arrival, Channel, Counters
from replaymesh.protocol.messages import PING, Payload, Request
from replaymesh.transport import _sockets, descriptors, tcp
from replaymesh.transport.addresses import Lookup, join_address, split_address
from replaymesh.transport.credentials import Credentials

_MAX_SOCKETS = 65_536
_LOOKUP_RETRY_SECONDS = 0.25
#: On closing, what has been sent gets this long to leave.
_LINGER_MS = 200

_contexts: dict[int, zmq.Context[Any]] = {}


def _context() -> zmq.Context[Any]:
    """One for each process: one inherited through fork takes messages and never sends them."""
    if os.getpid() not in _contexts:
        _contexts[os.getpid()] = zmq.Context()
        _contexts[os.getpid()].set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return _contexts[os.getpid()]


@dataclasses.dataclass(slots=True, eq=False)
class _Connection:
    socket: zmq.Socket[bytes]
    descriptor: int
    host: str
    has_sent: bool = False
    tcp_descriptor: int | None = None


class ZmqChannel(Channel):
    now = staticmethod(time.monotonic)

    def __init__(self, credentials: Credentials, watches_bytes: bool = True) -> None:
        self._credentials, self._watches_bytes = credentials, watches_bytes
        self._uid = ""
        self._any_shard = False
        self._addresses: dict[int, tuple[str, int]] = {}
        self._lookups: dict[int, tuple[Lookup, float]] = {}
        self._connections: dict[int, _Connection] = {}
        self._obstacles: dict[int, str | None] = {}
        with descriptors.needing(descriptors.PER_CHANNEL, "connect to the shards"):
            # Only `fileno` needs it.
            self._selector = selectors.DefaultSelector()
            self._wakeups = socket.socketpair()
        for end in self._wakeups:
            end.setblocking(False)
        self._selector.register(self._wakeups[0], selectors.EVENT_READ)
        wakeups = self._wakeups[0].fileno()
        self._dealers = _sockets.Dealers(
            wire.VERSION, wire.encode_message, wire.read_reply, wakeups
        )
        owned = (self._connections, self._dealers, self._selector, self._wakeups)
        self._close = weakref.finalize(self, _close_all, os.getpid(), *owned)

    def stay_open_at_exit(self) -> None:
        """For a session, which `atexit` functions may use, and which delivers after them."""
        self._close.atexit = False

    def route(self, config: BufferConfig) -> None:
        self.route_to(dict(enumerate(config.endpoints)), config.uid)

    def route_to(
        self, addresses: Mapping[int, str], uid: str | None, any_shard: bool = False
    ) -> None:
        """With `any_shard`, each of the buffer's may answer. With no `uid`, any buffer's may."""
        self._uid, self._any_shard = uid or "", any_shard or uid is None
        old, self._addresses = self._addresses, {s: split_address(a) for s, a in addresses.items()}
        for shard, address in old.items():
            if self._addresses.get(shard) != address:
                self.reset(shard)
                self._lookups.pop(shard, None)

    def _connect(self, shard: int) -> _Connection | None:
        needed = descriptors.PER_CONNECTION + descriptors.PER_CONTEXT * (
            os.getpid() not in _contexts
        )
        self._obstacles[shard] = descriptors.shortage(needed)
        if self._obstacles[shard]:
            return None
        host, port = self._addresses[shard]
        if shard not in self._lookups:
            self._lookups[shard] = (Lookup(host or "127.0.0.1", self.wake), self.now())
        lookup, started_at = self._lookups[shard]
        if not lookup.addresses:
            if lookup.addresses is not None and self.now() > started_at + _LOOKUP_RETRY_SECONDS:
                del self._lookups[shard]
            return None
        del self._lookups[shard]

        try:
            dealer = _context().socket(zmq.DEALER)
        except zmq.ZMQError as error:
            self._obstacles[shard] = descriptors.explain(OSError(error.errno, error.strerror))
            return None
        host = self._choose_host(lookup.addresses)
        dealer.immediate, dealer.linger, dealer.ipv6 = True, 0, ":" in host
        dealer.sndhwm = dealer.rcvhwm = 0  # the session bounds what is under way
        dealer.reconnect_ivl = 50
        if (keys := self._credentials).server_public_key:
            dealer.curve_serverkey = keys.server_public_key.encode()
            dealer.curve_publickey = (keys.client_public_key or "").encode()
            dealer.curve_secretkey = (keys.client_secret_key or "").encode()
        dealer.connect(f"tcp://{join_address(host, port)}")
        ordinal = wire.ANY_SHARD if self._any_shard else shard
        to = wire.addressee(ordinal, self._uid, keys.token)
        connection = self._connections[shard] = _Connection(dealer, dealer.FD, host)
        self._selector.register(connection.descriptor, selectors.EVENT_READ)
        self._dealers.add(shard, dealer.underlying, connection.descriptor, to)
        self.wake()  # a thread that is blocked does not yet watch this one
        return connection

    def _choose_host(self, hosts: list[str]) -> str:
        """Of a name's IP addresses."""
        return hosts[0]

    def _note_dead_end(self, host: str) -> None:
        """A connection to this IP address is being given up, and never came about."""

    def send(self, shard: int, call: int, request: Request, payload: Payload) -> bool:
        if self._dealers.send(shard, call, request, payload, False):
            return True
        connection = self._connections.get(shard) or self._connect(shard)
        if connection is None:
            return False
        if not connection.has_sent:
            if self._watches_bytes:
                connection.has_sent = self._dealers.send(shard, _sockets.GREETING, PING, b"", True)
            if self._dealers.send(shard, call, request, payload, not self._watches_bytes):
                connection.has_sent, self._obstacles[shard] = True, None
                return True
        self._obstacles[shard] = descriptors.shortage(1)
        return False

    def obstacle(self, shard: int) -> str | None:
        return self._obstacles.get(shard)

    def receive(self) -> list[Arrival]:
        arrivals, others = self._dealers.receive()
        for shard, frames, descriptor in others or ():
            if (connection := self._connections.get(shard)) is None:
                continue
            if frames is not None and _is_greeting(frames):
                connection.tcp_descriptor = descriptor
            else:
                arrivals.append((shard, 0, None, b""))
                self.reset(shard)
        return arrivals

    def counters(self, shard: int) -> Counters:
        connection = self._connections.get(shard)
        if connection is None or connection.tcp_descriptor is None:
            return Counters()
        return tcp.counters(connection.tcp_descriptor)

    def block(self, seconds: float) -> None:
        self._dealers.block(seconds)

    def fileno(self) -> int:
        return self._selector.fileno()  # type: ignore[attr-defined, no-any-return, unused-ignore]

    def may_sleep(self) -> bool:
        return self._dealers.may_sleep()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wakeups[1].send(b"!")

    def reset(self, shard: int) -> None:
        if connection := self._connections.pop(shard, None):
            self._dealers.remove(shard)
            self._selector.unregister(connection.descriptor)
            connection.socket.close()
            if not connection.has_sent:
                self._note_dead_end(connection.host)

    def close(self) -> None:
        self._close()


def _is_greeting(frames: list[Payload]) -> bool:
    """If not, the message is malformed. One of another version raises."""
    try:
        return wire.decode_reply(frames)[0] == _sockets.GREETING
    except wire.IncompatibleVersion:
        raise
    except ProtocolError:
        return False


def _close_all(
    pid: int,
    connections: dict[int, _Connection],
    dealers: _sockets.Dealers,
    selector: selectors.BaseSelector,
    wakeups: tuple[socket.socket, ...],
) -> None:
    for shard in connections:
        dealers.remove(shard)
    # The child of a fork must leave its parent's ZeroMQ sockets alone.
    while connections and pid == os.getpid():
        connections.popitem()[1].socket.close(linger=_LINGER_MS)
    selector.close()
    for end in wakeups:
        end.close()
