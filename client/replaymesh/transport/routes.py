"""How a client reaches the shards: each at its own address, or all through the contact.

The contact is the address that the client was given. Whichever shard answers there is a relay.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import threading
import time
import weakref

from replaymesh.model.arrays import describe
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.protocol import envelopes
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import check_timeout
from replaymesh.protocol.channel import Arrival, Traffic
from replaymesh.transport.addresses import join_address, split_address
from replaymesh.transport.credentials import WRAPPING, Credentials
from replaymesh.transport.requests import Inquiry, find_contact
from replaymesh.transport.zeromq import ZmqChannel

DIRECT_VARIABLE = "REPLAYMESH_DIRECT"
_WORDS = {"": None, "auto": None, "true": True, "1": True, "false": False, "0": False}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SHARDS_PROBED = 4
#: Beyond what the contact took to answer. A firewall says nothing, so this much is always lost.
_PROBE_SECONDS = 0.25
#: For a relay to give up on a shard, and for addresses that seem to work to show that they do.
_SECOND_CHANCE_SECONDS = 2.0
_SEARCH_PAUSE_SECONDS = 2.0

#: By contact. A subscription, or another table's buffer, has a session of its own on the same link.
_traffic: weakref.WeakValueDictionary[str, Traffic] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Route:
    #: The user's choice, or None if the client is to find out.
    direct: bool | None = None
    is_relayed: bool = False
    round_trip_seconds: float = 0.0
    #: Of the contact's IP addresses, one that has answered.
    host: str | None = None
    #: Whether shards have answered at their own addresses. Then one that does not is down, or its
    #: name is new and not yet known to the resolver.
    is_settled: bool = False


def read_direct(direct: object, variable: str) -> bool | None:
    """The argument of `connect`, or else what the environment says."""
    if direct is None:
        if (word := variable.strip(WRAPPING).lower()) not in _WORDS:
            raise InvalidInput(f"{DIRECT_VARIABLE} must be true, false or auto, got {variable!r}")
        return _WORDS[word]
    if not isinstance(direct, bool):
        raise InvalidInput(f"direct must be True, False or None, got {describe(direct)}")
    return direct


def own_addresses(config: BufferConfig, contact: str) -> dict[int, str]:
    host = split_address(contact)[0]
    # A single shard is reached at the contact address, which may be a forwarded port.
    if len(config.endpoints) == 1 and host in _LOOPBACK:
        return {0: contact}
    return {
        shard: join_address(host, split_address(each)[1]) if each.startswith(":") else each
        for shard, each in enumerate(config.endpoints)
    }


def find_route(
    contact: str, credentials: Credentials, direct: bool | None, timeout: float | None
) -> tuple[BufferConfig, int, Route]:
    """The buffer's config, its limit for a message, and the way to its shards."""
    deadline = math.inf if timeout is None else time.monotonic() + check_timeout(timeout)
    found = find_contact(contact, credentials, m.Hello(), timeout)
    welcome: m.Welcome = found.answer
    config = BufferConfig.from_json(welcome.config)
    if direct is False and not found.revision:
        raise Error(
            f"the shard at {contact} is of release 0.1.0, which passes no requests on:"
            " upgrade the buffer, or leave out direct=False"
        )
    is_relayed = None if direct is None else not direct
    if direct is None and found.revision:
        is_relayed = needs_relay(
            config, contact, credentials, found.seconds, welcome.ordinal, deadline
        )
    is_settled = is_relayed is False and len(config.endpoints) > 1
    route = Route(direct, bool(is_relayed), found.round_trip_seconds, found.host, is_settled)
    return config, welcome.max_message_bytes, route


def needs_relay(
    config: BufferConfig,
    contact: str,
    credentials: Credentials,
    seconds: float,
    first: int,
    deadline: float = math.inf,
) -> bool | None:
    """Whether some shard answers through the contact alone. None if nothing answers either way.

    `seconds` is how long an answer on a new connection should take. Shard `first` is asked too.
    """
    own = own_addresses(config, contact)
    shuffled = sorted(random.Random().sample(list(own), len(own)), key=lambda shard: shard != first)
    probed = [shard for shard in shuffled if own[shard] != contact][:_SHARDS_PROBED]
    if not probed:
        return False
    hello = m.Hello()

    def second_chance() -> float:
        return min(_SECOND_CHANCE_SECONDS, max(_PROBE_SECONDS / 5, deadline - time.monotonic()))

    with Inquiry({shard: (own[shard], hello) for shard in probed}, config.uid, credentials) as near:

        def unreached(shards: list[int]) -> list[int]:
            return [shard for shard in shards if not near.has_reached(shard)]

        near.wait(_PROBE_SECONDS + 1.5 * seconds, lambda: not unreached(probed))
        if not (missing := unreached(probed)):
            return False
        asked = {shard: (contact, envelopes.wrap(shard, hello)) for shard in missing}
        with Inquiry(asked, config.uid, credentials, any_shard=True) as far:
            far.wait(second_chance() + 2 * seconds, far.has_ended)
            alive = [shard for shard in missing if far.has_succeeded(shard)]
        # A shard that was only busy has answered both ways by now.
        is_promising = missing != probed or any(near.is_awaited(shard) for shard in alive)
        extra = second_chance() if is_promising else _PROBE_SECONDS / 5
        near.wait(extra + seconds / 2, lambda: not unreached(alive))
        if unreached(alive):
            return True
        return None if unreached(probed) == probed else False


class ClientChannel(ZmqChannel):
    """Looks for a better route, on another thread, when the present one leads nowhere.

    That happens after a pickle has gone to another machine, and when a lone shard gets company.
    """

    def __init__(self, contact: str, credentials: Credentials, route: Route) -> None:
        super().__init__(credentials)
        #: The one in use, or about to be.
        self.latest_route = route
        self.is_relayed, self.round_trip_seconds = route.is_relayed, route.round_trip_seconds
        self._contact = contact
        self.traffic = _traffic.setdefault(contact, Traffic())
        self._config: BufferConfig | None = None
        self._is_settled = route.is_settled or route.direct is not None
        #: At their own addresses. It takes two to settle the route, as one may be the contact.
        self._reached: set[int] = set()
        self._search_at = 0.0

    def route(self, config: BufferConfig) -> None:
        self._config, self.is_relayed = config, self.latest_route.is_relayed
        addresses = own_addresses(config, self._contact)
        if self.is_relayed:
            addresses = dict.fromkeys(addresses, self._contact)
        self.route_to(addresses, config.uid, any_shard=self.is_relayed)

    def describe_way(self, endpoint: str) -> str:
        return f"behind {self._contact}" if self.is_relayed else f"at {endpoint}"

    def has_new_route(self) -> bool:
        return self.latest_route.is_relayed != self.is_relayed

    def reconsider(self) -> None:
        if not self._is_settled and self.now() >= self._search_at:
            self._search_at = float("inf")
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                threading.Thread(target=self._search, name="replaymesh-route", daemon=True).start()

    def _search(self) -> None:
        assert self._config is not None
        seconds = 5 * self.round_trip_seconds
        try:
            with contextlib.suppress(Error):
                found = needs_relay(self._config, self._contact, self._credentials, seconds, 0)
                if found is not None and not self._is_settled:
                    self.latest_route = dataclasses.replace(self.latest_route, is_relayed=found)
        finally:
            self._search_at = self.now() + _SEARCH_PAUSE_SECONDS

    def receive(self) -> list[Arrival]:
        arrivals = ZmqChannel.receive(self)
        if arrivals and len(self._addresses) > 1 and not (self._is_settled or self.is_relayed):
            self._reached.update(shard for shard, _, reply, _ in arrivals if reply and reply.epoch)
            self._is_settled = len(self._reached) > 1
        return arrivals

    def _choose_host(self, hosts: list[str]) -> str:
        if not self.is_relayed:
            return hosts[0]
        if self.latest_route.host not in hosts:
            host = random.Random().choice([h for h in hosts if (":" in h) == (":" in hosts[0])])
            self.latest_route = dataclasses.replace(self.latest_route, host=host)
        return self.latest_route.host or hosts[0]

    def _note_dead_end(self, host: str) -> None:
        if host == self.latest_route.host:
            self.latest_route = dataclasses.replace(self.latest_route, host=None)
