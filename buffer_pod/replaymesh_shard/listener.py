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
from replaymesh.transport import _sockets, tcp
from replaymesh.transport import credentials as variables
from replaymesh.transport.addresses import join_address

log = logging.getLogger("replaymesh")

#: A client that takes nothing for this long loses its connection, and the replies queued for it.
_STUCK_CLIENT_MS = 30_000
_COMPLAINT_SECONDS = 10.0
#: Of `Router.wait`, in the order in which the descriptors are watched.
_KEY_CHECKS, _PEERS = 1, 2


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
        self._complained_at = -_COMPLAINT_SECONDS

        self._context: zmq.Context[Any] = zmq.Context()
        self._router = router = self._context.socket(zmq.ROUTER)
        router.linger, router.backlog = 500, 4096
        router.maxmsgsize = budget.transit_bytes + wire.MAX_MESSAGE_BYTES
        router.sndhwm, router.rcvhwm = 16_384, 256
        router.tcp_maxrt = _STUCK_CLIENT_MS
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 60, 10
        self._messages = _sockets.Router(
            wire.VERSION, wire.encode_message, wire.read_request, router.underlying, router.FD
        )
        for each, is_admin in ((admin_token, True), (token, False)):
            for addressed in (ordinal, wire.ANY_SHARD) if each or not is_admin else ():
                self._messages.admit(wire.addressee(addressed, uid, each), is_admin)
        self._key_checks: zmq.Socket[bytes] | None = None
        if secret_key := secrets.get(variables.SERVER_SECRET_KEY_VARIABLE):
            router.curve_server, router.curve_secretkey = True, secret_key.encode()
            # Without a handler, ZeroMQ would let in any client that knows the public key.
            router.zap_domain = b"replaymesh"
            self._key_checks = self._context.socket(zmq.REP)
            self._key_checks.bind("inproc://zeromq.zap.01")
        self._messages.watch(-1 if self._key_checks is None else self._key_checks.FD)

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
        """Have `wait` end when this is readable. It takes only one."""
        self._messages.watch(descriptor)

    def wait(self, seconds: float) -> bool:
        """Returns whether the watched descriptor is readable."""
        ready = self._messages.wait(seconds)
        if ready & _KEY_CHECKS and (checks := self._key_checks):
            # All of them: a busy shard gets here only now and then, and handshakes time out.
            while checks.poll(0):
                self._check_key(checks)
        return bool(ready & _PEERS)

    def _check_key(self, checks: zmq.Socket[bytes]) -> None:
        version, number, *_, key = checks.recv_multipart()
        is_known = hmac.compare_digest(
            z85.encode(key), (self.credentials.client_public_key or "").encode()
        )
        if not is_known:
            self._complain("a client with an unknown key")
        checks.send_multipart([version, number, b"200" if is_known else b"400", b"", b"", b""])

    def receive(self) -> Incoming | None:
        if (received := self._messages.receive()) is None:
            return None
        client, call, request, payload, is_admin, descriptor = received
        if request is None:
            incoming = self._check(client, payload)
        else:
            incoming = Incoming(Ticket(client, call, type(request)), request, payload, is_admin)
        if type(incoming.request) is m.Announce:
            incoming.meter = functools.partial(tcp.received_bytes, descriptor)
        return incoming

    def _check(self, client: bytes, frames: list[m.Payload]) -> Incoming:
        """For a message that is malformed, or has another addressee than the usual ones."""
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
                return Incoming(ticket, request, received.payload, is_admin)
        except ProtocolError as error:
            failure = m.Failure("protocol", str(error))
        self._complain(f"a request: {failure.message}")
        return Incoming(Ticket(client, call, m.Failure), failure, b"", False)

    def _complain(self, about: str) -> None:
        if time.monotonic() - self._complained_at >= _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            log.warning("turned away %s", about)

    def send(self, ticket: Ticket, reply: m.Reply, payload: m.Payload) -> None:
        # A topic's value is held once for all its readers, and `Downloads` counts it.
        is_counted = ticket.operation is not m.Fetch
        self._messages.send(ticket.client, ticket.call, reply, payload, is_counted)

    def hold_replies(self, holds: bool) -> None:
        """Small ones then leave together: when there are many, or at the next call with False."""
        self._messages.hold(holds)

    def unsent_bytes(self) -> int:
        return self._messages.unsent_bytes()

    def unsent_by_client(self) -> Counter[Hashable]:
        held: Counter[Hashable] = Counter()
        for client, size in self._messages.unsent():
            held[client] += size
        return held

    def close(self) -> None:
        self.hold_replies(False)
        if self._key_checks is not None:
            self._key_checks.close(linger=0)
        self._router.close()
        self._context.term()


def _explain_token(digest: bytes) -> str:
    if digest == wire.token_digest(None):
        return f"this buffer needs a token: pass token=, or set {variables.TOKEN_VARIABLE}"
    return "the token is wrong for this buffer"
