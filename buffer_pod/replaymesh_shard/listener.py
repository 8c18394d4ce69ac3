"""The shard's socket: who is let in, and how much has yet to leave. It is the shard's Outlet."""

from __future__ import annotations

import functools
import hmac
import logging
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import zmq
from zmq.utils import z85

from replaymesh.engine.reply_gate import Ticket
from replaymesh.engine.shard import Incoming
from replaymesh.model.budget import Budget
from replaymesh.model.errors import Error, ProtocolError
from replaymesh.protocol import messages as m
from replaymesh.protocol import wire
from replaymesh.transport import credentials as variables
from replaymesh.transport import tcp
from replaymesh.transport.addresses import join_address

log = logging.getLogger("replaymesh")

#: A client that takes nothing for this long loses its connection, and the replies queued for it.
_STUCK_CLIENT_MS = 30_000
_COMPLAINT_SECONDS = 10.0
#: Tracking a reply is slow, so one small reply stands for all those since the last that was.
_TRACKED_EVERY_BYTES = 512 << 10
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_Backend: Any = zmq.backend.Socket


class Listener:
    def __init__(self, uid: str, ordinal: int, budget: Budget, secrets: Mapping[str, str]) -> None:
        self._identity = (ordinal, wire.uid_digest(uid))
        token, admin_token = map(
            secrets.get, (variables.TOKEN_VARIABLE, variables.ADMIN_TOKEN_VARIABLE)
        )
        self._token = token and wire.token_digest(token)
        self._admin_token = admin_token and wire.token_digest(admin_token)
        #: What this shard presents to the others.
        self.credentials = variables.Credentials.from_variables(secrets, admin_token)
        #: Replies that ZeroMQ still holds: the client, and the bytes that each stands for.
        self._unsent: list[tuple[zmq.MessageTracker, Hashable, int]] = []
        self._untracked_bytes = 0
        self._complained_at = -_COMPLAINT_SECONDS

        self._context: zmq.Context[Any] = zmq.Context()
        self._router = router = self._context.socket(zmq.ROUTER)
        router.linger, router.backlog = 500, 4096
        router.maxmsgsize = budget.transit_bytes + wire.MAX_MESSAGE_BYTES
        router.sndhwm, router.rcvhwm = 16_384, 256
        router.tcp_maxrt = _STUCK_CLIENT_MS
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 60, 10
        self._poller = zmq.Poller()
        self._poller.register(router, zmq.POLLIN)
        self._key_checks: zmq.Socket[bytes] | None = None
        if secret_key := secrets.get(variables.SERVER_SECRET_KEY_VARIABLE):
            router.curve_server, router.curve_secretkey = True, secret_key.encode()
            # Without a handler, ZeroMQ would let in any client that knows the public key.
            router.zap_domain = b"replaymesh"
            self._key_checks = self._context.socket(zmq.REP)
            self._key_checks.bind("inproc://zeromq.zap.01")
            self._poller.register(self._key_checks, zmq.POLLIN)

    def open(self, host: str, port: int, listener: int | None) -> None:
        if listener is not None:
            self._router.use_fd = listener
        try:
            # Where there is IPv6, "any address" takes both kinds.
            self._router.ipv6 = ":" in host or (host == "0.0.0.0" and listener is None)
            self._router.bind(f"tcp://{join_address('*' if host == '0.0.0.0' else host, port)}")
        except zmq.ZMQError as error:
            raise Error(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None

    def watch(self, descriptor: int) -> None:
        """Have `wait` end when this is readable."""
        self._poller.register(descriptor, zmq.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Returns whether the watched descriptor is readable."""
        is_readable = False
        for ready, _ in self._poller.poll(int(seconds * 1000)):
            if ready is self._router:
                continue
            if isinstance(ready, zmq.Socket):
                # All of them: a busy shard gets here only now and then, and handshakes time out.
                while _Backend.get(ready, _EVENTS) & _READABLE:
                    self._check_key(ready)
            else:
                is_readable = True
        return is_readable

    def _check_key(self, checks: zmq.Socket[bytes]) -> None:
        version, number, *_, key = checks.recv_multipart()
        is_known = hmac.compare_digest(
            z85.encode(key), (self.credentials.client_public_key or "").encode()
        )
        if not is_known:
            self._complain("a client with an unknown key")
        checks.send_multipart([version, number, b"200" if is_known else b"400", b"", b"", b""])

    def receive(self) -> Incoming | None:
        router = self._router
        if not _Backend.get(router, _EVENTS) & _READABLE:
            return None
        client = _Backend.recv(router, _DONTWAIT)
        frame = _Backend.recv(router, _DONTWAIT, False)
        frames = [frame.buffer]
        while frame.more:
            frame = _Backend.recv(router, _DONTWAIT, False)
            frames[2:] = [frame.buffer]  # a third is enough to tell that there are too many
        call = 0
        try:
            received = wire.open_request(frames)
            call, ordinal, token = received.call, received.ordinal, received.token_digest
            is_admin = bool(self._admin_token and hmac.compare_digest(token, self._admin_token))
            if ordinal != wire.ANY_SHARD and (ordinal, received.uid_digest) != self._identity:
                failure = m.Failure("elsewhere", "another shard has that address now")
            elif self._token and not is_admin and not hmac.compare_digest(token, self._token):
                failure = m.Failure("token", _explain_token(token))
            elif (
                type(request := wire.decode_request(received.message)) is m.Forward
                and received.uid_digest != self._identity[1]
            ):
                failure = m.Failure("elsewhere", "another buffer has that address now")
            else:
                ticket = Ticket(client, call, type(request))
                incoming = Incoming(ticket, request, received.payload, is_admin)
                if type(request) is m.Announce:
                    incoming.meter = functools.partial(tcp.received_bytes, tcp.descriptor_of(frame))
                return incoming
        except ProtocolError as error:
            failure = m.Failure("protocol", str(error))
        self._complain(f"a request: {failure.message}")
        return Incoming(Ticket(client, call, m.Failure), failure, b"", False)

    def _complain(self, about: str) -> None:
        if time.monotonic() - self._complained_at >= _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            log.warning("turned away %s", about)

    def send(self, ticket: Ticket, reply: m.Reply, payload: m.Payload) -> None:
        router = self._router
        leading = wire.encode_reply(ticket.call, reply, payload)
        last = leading.pop()
        _Backend.send(router, ticket.client, _MORE)
        if leading:
            _Backend.send(router, leading[0], _MORE)
        if leading and ticket.operation is m.Fetch:
            # A topic's value is held once for all its readers, and `Downloads` counts it.
            _Backend.send(router, zmq.Frame(last, copy=False), _DONTWAIT, False)
            return
        self._untracked_bytes += len(last)
        if not leading and self._untracked_bytes < _TRACKED_EVERY_BYTES:
            _Backend.send(router, last, _DONTWAIT)
            return
        tracked = zmq.Frame(last, track=True, copy=False)
        _Backend.send(router, tracked, _DONTWAIT, False)
        assert tracked.tracker is not None
        self._forget_sent()
        self._unsent.append((tracked.tracker, ticket.client, self._untracked_bytes))
        self._untracked_bytes = 0

    def _forget_sent(self) -> None:
        self._unsent = [entry for entry in self._unsent if not entry[0].done]

    def unsent_bytes(self) -> int:
        return sum([size for _, _, size in self._unsent]) if self._unsent else 0

    def unsent_by_client(self) -> Counter[Hashable]:
        self._forget_sent()
        held: Counter[Hashable] = Counter()
        for _, owner, size in self._unsent:
            held[owner] += size
        return held

    def close(self) -> None:
        if self._key_checks is not None:
            self._key_checks.close(linger=0)
        self._router.close()
        self._context.term()


def _explain_token(digest: bytes) -> str:
    if digest == wire.token_digest(None):
        return f"this buffer needs a token: pass token=, or set {variables.TOKEN_VARIABLE}"
    return "the token is wrong for this buffer"
