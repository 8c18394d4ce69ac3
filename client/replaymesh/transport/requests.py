"""Single requests to given addresses, for those who have no session yet or need none."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import Error, Timeout, Unauthorized
from replaymesh.model.report import ShardReport
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Call, FailureKind, Wait, check_timeout
from replaymesh.transport.addresses import Lookup, join_address, read_address, split_address
from replaymesh.transport.credentials import Credentials, find_slip
from replaymesh.transport.zeromq import ZmqChannel

#: A headless Service has an address for each shard, and some of them may be down.
_CONTACTS_AT_ONCE = 4
#: For the first attempt, and at most. With encryption one takes five round trips.
_CONTACT_SECONDS, _MAX_CONTACT_SECONDS = 2.0, 8.0


class Inquiry:
    """One request for each of some addresses, on connections of its own."""

    def __init__(
        self,
        requests: Mapping[int, tuple[str, m.Request]],
        uid: str | None,
        credentials: Credentials,
        any_shard: bool = False,
    ) -> None:
        self.calls = {
            shard: Call(shard, request, b"", 0.0, 0.0) for shard, (_, request) in requests.items()
        }
        #: By shard: its revision, and the seconds between sending and the answer.
        self.answered: dict[int, tuple[int, float]] = {}
        self._addresses = {shard: address for shard, (address, _) in requests.items()}
        self._channel = ZmqChannel(credentials, watches_bytes=False)
        self._channel.route_to(self._addresses, uid, any_shard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def wait(self, seconds: float, is_done: Callable[[], bool]) -> None:
        """Raises if this process could not open a connection, which is no fault of that shard."""
        channel, deadline = self._channel, time.monotonic() + seconds
        while True:
            for arrival in channel.receive():
                self._take(*arrival)
            if is_done():
                return
            if (left := deadline - time.monotonic()) <= 0:
                break
            # Send last: receiving consumes the event that says a connection has become ready.
            for call in self.calls.values():
                if not call.was_sent and channel.send(call.shard, 1, call.request, b""):
                    call.was_sent, call.posted_at = True, time.monotonic()
            channel.block(min(left, 0.05))
        for shard, address in self._addresses.items():
            if obstacle := channel.obstacle(shard):
                raise Error(f"cannot connect to {address}: {obstacle}")

    def _take(self, shard: int, _: int, reply: m.Reply | None, payload: m.Payload) -> None:
        call = self.calls[shard]
        if call.answer is not None:
            return
        if reply is None:
            call.was_sent = False
        elif type(reply.answer) is not m.Progress:
            call.answer, call.reply_payload = reply.answer, payload
            if type(reply.answer) is m.Report:
                reply.answer.report.incarnation = reply.incarnation
            self.answered[shard] = (reply.revision, time.monotonic() - call.posted_at)

    def has_ended(self) -> bool:
        return len(self.answered) == len(self.calls)

    def is_awaited(self, shard: int) -> bool:
        """Whether something has taken the request, and not yet answered."""
        return self.calls[shard].was_sent and shard not in self.answered

    def has_reached(self, shard: int) -> bool:
        """Whether the answer is from the shard that was meant, be it a refusal."""
        answer = self.calls[shard].answer
        return answer is not None and getattr(answer, "kind", "") != FailureKind.ELSEWHERE

    def has_succeeded(self, shard: int) -> bool:
        return shard in self.answered and type(self.calls[shard].answer) is not m.Failure


def exchange(
    addresses: Mapping[int, str],
    uid: str,
    credentials: Credentials,
    request: m.Request,
    timeout: float,
) -> dict[int, Call]:
    """Send `request` to each address, and return the calls, answered or not."""
    requests = {shard: (address, request) for shard, address in addresses.items()}
    with Inquiry(requests, uid, credentials) as inquiry:
        inquiry.wait(timeout, inquiry.has_ended)
    return inquiry.calls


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


class Contact(NamedTuple):
    """What came of asking whichever shard is at an address."""

    answer: Any
    payload: m.Payload
    revision: int
    #: The IP address that answered.
    host: str
    #: With the handshake, and without.
    seconds: float
    round_trip_seconds: float


def ask_any(
    address: str, credentials: Credentials, request: m.Request, timeout: float | None
) -> tuple[Any, m.Payload]:
    """The answer of whichever shard is at `address`, and its payload."""
    return find_contact(address, credentials, request, timeout)[:2]


def find_contact(
    address: str, credentials: Credentials, request: m.Request, timeout: float | None
) -> Contact:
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
        requests = {place: (join_address(each, port), request) for place, each in enumerate(chosen)}
        started_at = time.monotonic()
        with Inquiry(requests, None, credentials) as inquiry:
            inquiry.wait(min(left, seconds), lambda: bool(inquiry.answered) or not inquiry.calls)
        calls, took = inquiry.calls, time.monotonic() - started_at
        for call in calls.values():
            error, token = call.error(), credentials.token
            if isinstance(error, Unauthorized) and token and (slip := find_slip(token)):
                raise Unauthorized(f"{error}; it {slip}")
            if call.succeeded():
                revision, round_trip = inquiry.answered[call.shard]
                host = chosen[call.shard]
                # A shard that was frozen or still starting says nothing of the link.
                took, round_trip = min(took, _CONTACT_SECONDS), min(round_trip, took / 3, 1.0)
                return Contact(call.answer, call.reply_payload, revision, host, took, round_trip)
        if calls:
            trouble = _explain(list(calls.values()), credentials)
        seconds = min(2 * seconds, _MAX_CONTACT_SECONDS)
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
