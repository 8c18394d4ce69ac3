"""Host names and ports. Names are resolved here, since a slow look-up would stall all of ZeroMQ."""

from __future__ import annotations

import ipaddress
import socket
import threading
from collections.abc import Callable

from replaymesh.model.config import DATA_PORT
from replaymesh.model.errors import InvalidInput


def split_address(address: object) -> tuple[str, int]:
    """The host and port of "host:port", "[v6]:port" or "host", with or without "tcp://"."""
    text = address.removeprefix("tcp://") if isinstance(address, str) else "/"
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(DATA_PORT)
    is_port = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
    if not is_port or not host.isprintable() or "/" in host or " " in host or not text:
        raise InvalidInput(f"an address looks like host:port, got {address!r}")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Lookup:
    """A host's IP addresses, found on another thread if that could take time."""

    def __init__(self, host: str, on_done: Callable[[], None]) -> None:
        #: None until the look-up has ended; then empty if it failed.
        self.addresses: list[str] | None = None
        try:
            self.addresses = [str(ipaddress.ip_address(host))]
        except ValueError:
            arguments = (host, on_done)
            threading.Thread(
                target=self._run, args=arguments, name="replaymesh-dns", daemon=True
            ).start()

    def _run(self, host: str, on_done: Callable[[], None]) -> None:
        try:
            found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            found = []
        self.addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        on_done()
