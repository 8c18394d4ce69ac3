"""The servers of this process, so that a notebook's cell can be run again.

A server runs until it is closed, whether or not anything refers to it. So the second run of a cell
finds its port and its directory taken.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Generic, Protocol, TypeVar

from replaymesh._supervisor import Placement
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.session.notices import warn


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Of one call of `serve`."""

    name: str
    spec: BufferSpec
    has_shards: bool
    token: object = dataclasses.field(repr=False)
    placement: Placement


class _HasAddress(Protocol):
    @property
    def address(self) -> str: ...


_Server = TypeVar("_Server", bound=_HasAddress)


class RunningServers(Generic[_Server]):
    def __init__(self) -> None:
        self._arguments: dict[_Server, Arguments] = {}
        os.register_at_fork(after_in_child=self._arguments.clear)

    def add(self, server: _Server, arguments: Arguments) -> None:
        self._arguments[server] = arguments

    def discard(self, server: _Server) -> None:
        self._arguments.pop(server, None)

    def find(self, wanted: Arguments) -> _Server | None:
        """The server that already does just this. Raises if one stands in the way.

        It is never stopped for a new one, which would lose its items or might be refused.
        """
        is_interactive = hasattr(sys, "ps1")  # Python's prompt, IPython and its kernels set it.
        for server, earlier in list(self._arguments.items()):
            if not (taken := _taken(earlier.placement, wanted.placement)):
                continue
            if is_interactive and earlier == wanted:
                warn(
                    f"the server at {server.address} is still running from an earlier call, and is"
                    " returned as it is, with its items and live settings: for a new one, call its"
                    " close() first"
                )
                return server
            cure = "; the earlier call, repeated, returns it" if is_interactive else ""
            raise InvalidInput(
                f"{taken} is already in use by the server at {server.address}, which this process"
                f" started earlier: call its close() first{cure}"
            )
        return None


def _taken(earlier: Placement, wanted: Placement) -> str | None:
    old, new = earlier.directory, wanted.directory
    if old and new and os.path.realpath(old.path) == os.path.realpath(new.path):
        return str(new.path)
    for port, other in ((wanted.port, earlier.port), (wanted.metrics_port, earlier.metrics_port)):
        if port and port == other and wanted.host == earlier.host:
            return f"port {port}"
    return None
