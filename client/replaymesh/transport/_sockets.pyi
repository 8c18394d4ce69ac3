"""The way of a usual message through a ZeroMQ socket. `cpp/sockets` has the details."""

from collections.abc import Callable
from typing import Any

from replaymesh.protocol.channel import Arrival
from replaymesh.protocol.messages import Payload, Reply, Request

#: The number of a connection's first call, whose small answer reveals its TCP connection.
GREETING: int

class Dealers:
    def __init__(
        self,
        version: int,
        encode: Callable[[Request], bytes],
        decode: Callable[[bytes], Reply],
        wakeups: int,
        /,
    ) -> None: ...
    def add(self, shard: int, socket: int, descriptor: int, addressee: bytes, /) -> None: ...
    def remove(self, shard: int, /) -> None:
        """Before its socket is closed."""
    def send(
        self, shard: int, call: int, request: Request, payload: Payload, may_be_first: bool, /
    ) -> bool: ...
    def receive(self) -> tuple[list[Arrival], list[tuple[int, list[Payload] | None, int]] | None]:
        """Also the others: shard, frames or None if its connection has ended, TCP descriptor."""
    def block(self, seconds: float, /) -> None: ...
    def may_sleep(self) -> bool: ...

class Router:
    def __init__(
        self,
        version: int,
        encode: Callable[[Reply], bytes],
        decode: Callable[[bytes], Request],
        socket: int,
        descriptor: int,
        /,
    ) -> None: ...
    def admit(self, addressee: bytes, is_admin: bool, /) -> None: ...
    def watch(self, descriptor: int, /) -> None: ...
    def wait(self, seconds: float, /) -> int:
        """A bit for each watched descriptor that is readable."""
    def receive(self) -> tuple[bytes, int, Any, Any, bool, int] | None:
        """Client, call, request, payload, whether it is the operator's, and TCP descriptor.

        If the message is malformed or was not admitted, it has None and its frames.
        """
    def send(
        self, client: Any, call: int, reply: Reply, payload: Payload, is_counted: bool, /
    ) -> None: ...
    def hold(self, holds: bool, /) -> None: ...
    def unsent_bytes(self) -> int: ...
    def unsent(self) -> list[tuple[bytes, int]]: ...
