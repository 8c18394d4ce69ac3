"""`serve`: a buffer's shards as processes on this machine, started again if they die."""

from __future__ import annotations

import dataclasses
import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from replaymesh._buffer import Buffer, _connect
from replaymesh._data_directory import DataDirectory
from replaymesh._declared import read_declared
from replaymesh._paths import data_path
from replaymesh._resize import Resizer
from replaymesh._restart import Start, plan_start
from replaymesh._running import Arguments, RunningServers
from replaymesh._secrets import make_secrets
from replaymesh._supervisor import Placement, Supervisor
from replaymesh.model.arrays import whole_number
from replaymesh.model.config import MAX_SHARDS, BufferConfig, refuse_spilling
from replaymesh.model.errors import InvalidInput, Timeout
from replaymesh.model.settings.resource import parse_bytes
from replaymesh.model.settings.table import Table
from replaymesh.protocol.calls import check_timeout
from replaymesh.session.notices import warn
from replaymesh.transport import descriptors
from replaymesh.transport.addresses import join_address, read_host
from replaymesh.transport.credentials import ADDRESS_VARIABLE, Credentials


def serve(
    tables: Sequence[Table | Mapping[str, Any]]
    | Table
    | Mapping[Any, Any]
    | str
    | os.PathLike[str],
    shards: int | None = None,
    memory: str | int | None = None,
    directory: str | os.PathLike[str] | None = None,
    token: str | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    metrics_port: int | None = None,
    default_table: str | None = None,
) -> Server:
    """Start shard processes for these tables, or for a manifest: its path, or a mapping.

    `shards` and `memory` default to the manifest's, or to 1 and "1Gi". With `directory`, the data
    outlives the processes, and a count that is given nowhere is the directory's own. Shard i
    listens on `port` + i, and has metrics on `metrics_port` + i. `default_table`, by default the
    manifest's, is for clients that name no table. `directory` and `host` stand for a manifest's
    `storage` and `expose`, but `storage.size` still bounds the tables that spill.
    """
    with descriptors.needing(_descriptors_for(1), "serve"):
        manifest = read_declared(tables)
        if directory is None:
            refuse_spilling(manifest.spec.tables, "give serve a directory")
        storage = manifest.spec.storage if manifest.spec.volume_bytes else None
        spec = dataclasses.replace(manifest.spec, storage=storage, suspend=False)
        overrides: dict[str, Any] = {
            "shards": shards,
            "memory": memory,
            "default_table": default_table,
        }
        spec = dataclasses.replace(spec, **{k: v for k, v in overrides.items() if v is not None})
        for what, first in (("port", port), ("metrics_port", metrics_port or 0)):
            whole_number(what, first, 0, 65536 - spec.shards)
        files = None if directory is None else DataDirectory(Path(data_path(directory)))
        placement = Placement(read_host(host), port, metrics_port, files)
        has_shards = manifest.has_shards or shards is not None
        arguments = Arguments(manifest.name, spec, has_shards, token, placement)
        return _running.find(arguments) or Server(arguments)


def _descriptors_for(shards: int, listening: int = 0) -> int:
    """The fewest with which shards can be started: a listener and a connection for each."""
    return (
        descriptors.PER_CHANNEL + descriptors.PER_CONNECTION * shards + max(0, shards - listening)
    )


class Server:
    """Running shards. They are restarted if they die, and end with this process."""

    def __init__(self, arguments: Arguments) -> None:
        spec, placement, uid = arguments.spec, arguments.placement, arguments.name
        # A buffer that can come back, with its data or at its address, must keep its uid.
        if placement.directory is None and not placement.port:
            uid += f"-{secrets.token_hex(8)}"
        self._resizing = threading.Lock()
        made = make_secrets(arguments.token, spec.encryption)
        self._credentials = Credentials.from_variables(made)
        self._shards = Supervisor(placement, parse_bytes(spec.memory), made)
        if not self._credentials.token and not self._shards.host.is_loopback:
            raise InvalidInput(
                f"{placement.host} can be reached from other machines, so set a token"
            )
        if spec.expose and spec.expose.source_ranges and not self._shards.host.is_loopback:
            warn(
                "expose.sourceRanges needs a load balancer, so here whoever reaches"
                f" {placement.host} can try to connect: limit that with a firewall"
            )
        if spec.backup:
            warn("only the operator takes backups: here, run `replaymesh save` on a schedule")
        if spec.init_from:
            warn("only the operator loads initFrom: here, run `replaymesh load` once")
        start, directory = Start(spec, spec.shards), placement.directory
        if directory is not None:
            start = plan_start(directory, uid, spec, spec.shards if arguments.has_shards else None)
        for message in start.warnings:
            warn(message)
        try:
            with descriptors.needing(_descriptors_for(start.members), "serve"):
                self._start(start, uid, directory)
            _running.add(self, arguments)
        except BaseException:
            self.close()
            raise

    def _start(self, start: Start, uid: str, directory: DataDirectory | None) -> None:
        self._shards.set_count(start.members)
        config = BufferConfig(
            uid=uid,
            # By the clock, so that it also passes the config that a client has kept.
            epoch=max(start.epoch + 1, time.time_ns() // 1000),
            shards=start.spec.shards,
            endpoints=self._shards.endpoints(),
            tables=start.spec.tables,
            default_table=start.spec.default_table,
            volume_bytes=start.spec.volume_bytes,
        )
        self._shards.start(config)
        self._resizer = Resizer(self._shards, self._credentials, start.spec, config)
        for message in start.losses(self._resizer.await_start()):
            warn(message)
        self._resizer.resize(config.shards, None)
        if directory is not None:
            directory.remove_leftovers(config.shards)

    @property
    def address(self) -> str:
        """What `connect` takes."""
        host = socket.gethostname() if self._shards.host.is_unspecified else str(self._shards.host)
        return join_address(host, self._shards.ports()[0])

    @property
    def pids(self) -> list[int]:
        return self._shards.pids()

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which `connect()` needs no arguments."""
        return {ADDRESS_VARIABLE: self.address, **self._credentials.to_variables()}

    def connect(
        self,
        table: str | None = None,
        seed: int | None = None,
        timeout: float | None = 60,
        direct: bool | None = None,
    ) -> Buffer:
        """`rm.connect`, with this server's address, token and keys."""
        address = self._shards.addresses()[0]
        return _connect(address, self._credentials, table, seed, timeout, direct)

    def scale(self, shards: int, timeout: float | None = None) -> None:
        """Change the number of shards, and return once the items have been handed over.

        Calls from several threads take turns. After a timeout, the next call takes over.
        """
        shards = whole_number("shards", shards, 1, MAX_SHARDS)
        seconds = -1 if timeout is None else min(check_timeout(timeout), threading.TIMEOUT_MAX)
        if not self._resizing.acquire(timeout=seconds):
            raise Timeout("another call of scale is still under way")
        try:
            running = len(self._shards.ports())
            with descriptors.needing(_descriptors_for(max(shards, running), running), "scale"):
                self._resizer.resize(shards, timeout)
        finally:
            self._resizing.release()

    def close(self) -> None:
        """Stop the shards. Without a directory, their data is gone."""
        _running.discard(self)
        self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server(at {self.address})" if self.pids else "Server(closed)"


_running = RunningServers[Server]()
