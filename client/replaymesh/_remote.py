"""What a connected buffer needs to open sessions: at first, after a fork, and from a pickle."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from replaymesh.model.config import BufferConfig
from replaymesh.session.session import Session
from replaymesh.transport.addresses import read_address
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.routes import (
    DIRECT_VARIABLE,
    ClientChannel,
    Route,
    find_route,
    read_direct,
)


@dataclasses.dataclass(eq=False, repr=False)
class Remote:
    address: str
    credentials: Credentials
    config: BufferConfig
    max_message_bytes: int
    route: Route
    #: The buffer's own, which knows the latest config and route.
    session: Session | None = None

    @staticmethod
    def find(
        address: str, credentials: Credentials, direct: object, timeout: float | None
    ) -> Remote:
        address = read_address(address)
        choice = read_direct(direct, os.environ.get(DIRECT_VARIABLE, ""))
        return Remote(address, credentials, *find_route(address, credentials, choice, timeout))

    @staticmethod
    def guess_route(direct: bool | None, is_relayed: bool) -> Route:
        """From a pickle. What its maker left open, this process's environment may decide."""
        choice = read_direct(direct, os.environ.get(DIRECT_VARIABLE, ""))
        return Route(choice, is_relayed if choice is None else not choice)

    def _catch_up(self) -> None:
        if (session := self.session) is not None and isinstance(session.channel, ClientChannel):
            self.config, self.max_message_bytes = session.config, session.max_message_bytes
            self.route = session.channel.latest_route

    def open_session(self) -> Session:
        self._catch_up()
        channel = ClientChannel(self.address, self.credentials, self.route)
        channel.stay_open_at_exit()
        return Session(channel, self.config, self.max_message_bytes)

    def to_pickle(self, table: str) -> tuple[Any, ...]:
        """The route is only a guess to whoever opens it, maybe on another machine."""
        self._catch_up()
        secrets, config, route = vars(self.credentials), self.config.to_json(), self.route
        limit = self.max_message_bytes
        return self.address, secrets, table, config, limit, route.direct, route.is_relayed
