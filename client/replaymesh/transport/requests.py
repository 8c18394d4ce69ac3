"""Single requests to given addresses, for those who have no session yet or need none."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Mapping
from typing import Any

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import Error, Timeout, Unauthorized
from replaymesh.model.report import ShardReport
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, Wait, check_timeout
from replaymesh.transport.addresses import Lookup, join_address, read_address, split_address
from replaymesh.transport.credentials import Credentials, find_slip
from replaymesh.transport.zeromq import ZmqChannel

#: A headless Service has an address for each shard, and some of them may be down.
_CONTACTS_AT_ONCE = 4
_CONTACT_SECONDS = 1.0


def exchange(
    addresses: Mapping[int, str],
    uid: str | None,
    credentials: Credentials,
    request: m.Request,
    timeout: float,
    first_only: bool = False,
) -> dict[int, Call]:
    """Send `request` to each address, and return the calls, answered or not.

    Raises if this process could not open a connection, which is no fault of that shard.
    """
    channel = ZmqChannel(credentials)
    channel.route_to(addresses, uid)
    calls = {shard: Call(shard, request, b"", 0.0, 0.0) for shard in addresses}
    deadline = time.monotonic() + timeout
    try:
        while (left := deadline - time.monotonic()) > 0:
            for shard, _, reply, payload in channel.receive():
                if calls[shard].answer is None:
                    calls[shard].was_sent = reply is not None
                    calls[shard].answer, calls[shard].reply_payload = (
                        reply and reply.answer,
                        payload,
                    )
            if (any if first_only else all)(call.answer is not None for call in calls.values()):
                break
            # Send last: receiving consumes the event that says a connection has become ready.
            for call in calls.values():
                call.was_sent = call.was_sent or channel.send(call.shard, 1, request, b"")
            channel.block(min(left, 0.05))
        else:
            for shard, address in addresses.items():
                if obstacle := channel.obstacle(shard):
                    raise Error(f"cannot connect to {address}: {obstacle}")
    finally:
        channel.close()
    return calls


def ask_shards(
    addresses: Mapping[int, str],
    uid: str,
    credentials: Credentials,
    *,
    config: BufferConfig | None = None,
    timeout: float = 2.0,
) -> dict[int, ShardReport | Error]:
    """Each shard's report, after offering it `config` if one is given."""
    request = m.Inspect() if config is None else m.Configure(config.to_json())
    reports: dict[int, ShardReport | Error] = {}
    for shard, call in exchange(addresses, uid, credentials, request, timeout).items():
        if isinstance(call.answer, m.Report):
            reports[shard] = call.answer.report
        else:
            trouble = getattr(call.answer, "message", "does not answer")
            reports[shard] = call.error() or Timeout(
                f"shard {shard} at {addresses[shard]} {trouble}"
            )
    return reports


def ask_any(
    address: str, credentials: Credentials, request: m.Request, timeout: float | None
) -> tuple[Any, m.Payload]:
    """The answer of whichever shard is at `address`, and its payload."""
    host, port = split_address(address := read_address(address))
    trouble, seconds = f"the name {host!r} could not be looked up", _CONTACT_SECONDS

    def why() -> str:
        return f"no ReplayMesh buffer answers at {address}: {trouble}"

    wait = Wait.begin(
        time.monotonic(), None if timeout is None else max(check_timeout(timeout), 0.5), why
    )
    while True:
        left = wait.time_left(time.monotonic())
        found = threading.Event()
        lookup = Lookup(host, found.set)
        if lookup.addresses is None:
            found.wait(min(left, 30))
        hosts = lookup.addresses or []
        chosen = random.Random().sample(hosts, min(len(hosts), _CONTACTS_AT_ONCE))
        addresses = {place: join_address(each, port) for place, each in enumerate(chosen)}
        calls = exchange(addresses, None, credentials, request, min(left, seconds), first_only=True)
        for call in calls.values():
            error, token = call.error(), credentials.token
            if isinstance(error, Unauthorized) and token and (slip := find_slip(token)):
                raise Unauthorized(f"{error}; it {slip}")
            if call.succeeded():
                return call.answer, call.reply_payload
        if calls:
            trouble = _explain(list(calls.values()), credentials)
        seconds = min(2 * seconds, 8 * _CONTACT_SECONDS)
        time.sleep(0.1)


def _explain(calls: list[Call], credentials: Credentials) -> str:
    for call in calls:
        if call.answer is not None:
            return f"the shard there {call.answer.message}"
    if any(call.was_sent for call in calls):
        return "the connection was accepted, but nothing came back"
    keys = "it wants encryption"
    if credentials.server_public_key:
        keys = "these keys are not its own (for a buffer without encryption, set none)"
    return f"nothing listens there, it cannot be reached, or {keys}"
