"""Host names and ports. Names are resolved here, since a slow look-up would stall all of ZeroMQ."""

from __future__ import annotations

import ipaddress
import re
import socket
import threading
from collections.abc import Callable

from replaymesh.model.arrays import describe
from replaymesh.model.config import DATA_PORT
from replaymesh.model.errors import InvalidInput
from replaymesh.transport.credentials import WRAPPING

_SLIPS = {
    r"^(?!tcp://)\w+://": "leave out the scheme, as shards speak ZeroMQ over TCP",
    r",": "give one shard's, which tells of the others",
    # The resolver would take the number for an IP address.
    r"^[1-9][0-9]{0,4}\Z": "put the host before the port, as in 127.0.0.1:7450",
    r"=": "give only the variable's value",
    r"\$": "nothing has expanded its variable",
}


def read_address(address: object) -> str:
    """An address as a user gives it, without what a file or copying has left round it."""
    if isinstance(address, bytes):
        address = address.decode(errors="replace")
    if not isinstance(address, str):
        cure = "; pass its .address" if hasattr(address, "address") else ""
        raise InvalidInput(f"an address is text like 'host:port', got {describe(address)}{cure}")
    text = address.strip(WRAPPING).removesuffix("/")
    if "@" in text:  # What comes before it is a secret, and is not quoted.
        raise InvalidInput("an address looks like host:port: give the token apart from it")
    for slip, cure in _SLIPS.items():
        if re.search(slip, text):
            raise InvalidInput(f"an address looks like host:port, got {address!r}: {cure}")
    host = split_address(text)[0]
    if not host or (":" in host and not _is_ip_address(host)):
        cure = ": write an IPv6 address as [::1]:7450" if host else ""
        raise InvalidInput(f"an address looks like host:port, got {address!r}{cure}")
    return text


def read_host(host: object) -> str:
    """The host to listen on, as a user gives it."""
    if not isinstance(host, str):
        raise InvalidInput(f"host must be text such as '127.0.0.1', got {describe(host)}")
    text = host.strip(WRAPPING + "[]")
    if ":" in text and not _is_ip_address(text):
        raise InvalidInput(f"host takes a name or an IP address alone, got {host!r}: see port")
    return text


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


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
            thread = threading.Thread(
                target=self._run, args=(host, on_done), name="replaymesh-dns", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts none at exit, where items are delivered.
                thread.run()

    def _run(self, host: str, on_done: Callable[[], None]) -> None:
        try:
            found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            found = []
        self.addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        on_done()
