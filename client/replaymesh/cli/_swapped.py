"""Notices a path and an address in each other's places.

A file's name is often a valid host name, and a client waits for a name to resolve. A legal pair
of arguments must still pass, so each sign needs evidence from both.
"""

from __future__ import annotations

import ipaddress
import os
import re

from replaymesh.model.config import DATA_PORT
from replaymesh.model.errors import InvalidInput
from replaymesh.transport.addresses import read_address, split_address

_FILE_SUFFIX = re.compile(r"\.(archive|parquet|parq|pq)\Z", re.IGNORECASE)
#: A lower number may be the minutes or seconds in a file's name.
_LOWEST_PORT = 100


def refuse_if_swapped(address: str, path: str, is_read: bool) -> None:
    """`is_read` says whether the path must exist."""
    if os.path.isfile(path) or not (second := _host_and_port(path)):
        return
    # The path is a valid address, so it holds no password and may be shown.
    message = f"the address comes before the path, and {path!r} looks like the address: swap them"
    host, port = second
    is_surely_address = _is_literal(host) or (port or 0) >= _LOWEST_PORT
    if not (first := _host_and_port(address)):
        if is_surely_address or _is_like_path(address, path):
            raise InvalidInput(message)
    elif first[1] is None and not _is_literal(first[0]):
        is_found = is_read and os.path.exists(address) and not os.path.exists(path)
        if is_surely_address or is_found or _is_like_path(address, path):
            raise InvalidInput(f"{message}, or if they are right, add :{DATA_PORT} to the first")


def _host_and_port(text: str) -> tuple[str, int | None] | None:
    """None if it is no address. The port is None if it is left out."""
    try:
        host, port = split_address(text := read_address(text))
    except InvalidInput:
        return None
    return (
        None if host == "-" else (host, port if text.endswith(str(port)) and ":" in text else None)
    )


def _is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


def _is_like_path(text: str, other: str) -> bool:
    has_sign = text == "-" or re.match(r"[.~]*/|(s3|gs|az)://", text) or _FILE_SUFFIX.search(text)
    return bool(has_sign) and not _FILE_SUFFIX.search(other)
