"""`serve`: a buffer's shards as processes on this machine, started again if they die."""

from __future__ import annotations

import dataclasses
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import zmq

from replaymesh._buffer import Buffer, _connect
from replaymesh._paths import checked_path
from replaymesh._supervisor import Placement, Supervisor
from replaymesh.model.arrays import whole_number
from replaymesh.model.config import MAX_SHARDS, BufferConfig
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec, parse_bytes
from replaymesh.model.settings.table import Table
from replaymesh.protocol.calls import Wait
from replaymesh.transport import credentials as variables
from replaymesh.transport.addresses import join_address
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.requests import ask_shards

_START_SECONDS = 120.0
_ASK_SECONDS = 0.25
_FULLEST_AFTER_SCALING = 0.9


def serve(
    tables: Sequence[Table] | Table | str | os.PathLike[str],
    shards: int | None = None,
    memory: str | int | None = None,
    directory: str | os.PathLike[str] | None = None,
    token: str | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    metrics_port: int | None = None,
) -> Server:
    """Start shard processes for these tables, or for the manifest at this path.

    `shards` and `memory` default to the manifest's, or to 1 and "1Gi". With `directory`, the data
    outlives the processes. Shard i listens on `port` + i, and has metrics on `metrics_port` + i.
    """
    name = "local"
    if isinstance(tables, str | os.PathLike):
        from replaymesh._manifest import read_manifest

        manifest = read_manifest(checked_path(tables))
        name, spec = manifest.name, manifest.spec
    else:
        listed = [tables] if isinstance(tables, Table) else tables
        if not isinstance(listed, Sequence) or not all(isinstance(t, Table) for t in listed):
            raise InvalidInput(
                f"serve takes a list of rm.Table or a manifest's path, got {tables!r}"
            )
        spec = BufferSpec(tables=tuple(listed))
    overrides: dict[str, Any] = {"shards": shards, "memory": memory}
    spec = dataclasses.replace(spec, **{k: v for k, v in overrides.items() if v is not None})
    for what, first in (("port", port), ("metrics_port", metrics_port or 0)):
        whole_number(what, first, 0, 65536 - spec.shards)
    # A buffer that can come back, with its data or at its address, must be known again by clients.
    uid = name if directory is not None or port else f"{name}-{secrets.token_hex(8)}"
    placement = Placement(
        host,
        port,
        metrics_port,
        None if directory is None else Path(checked_path(directory)).absolute(),
    )
    return Server(spec, uid, token, placement)


class Server:
    """Running shards. They are restarted if they die, and end with this process."""

    def __init__(self, spec: BufferSpec, uid: str, token: str | None, placement: Placement) -> None:
        self._secrets = _make_secrets(token, spec.encryption)
        self._credentials = Credentials.from_variables(self._secrets)
        self._shards = Supervisor(placement, parse_bytes(spec.memory), self._secrets)
        if not token and not self._shards.host.is_loopback:
            raise InvalidInput(
                f"{placement.host} can be reached from other machines, so set a token"
            )
        # Shards that an earlier, larger run left data for are started too, to hand it over.
        count = max(spec.shards, self._shards.count_on_disk())
        try:
            self._config = BufferConfig(
                uid=uid,
                epoch=time.time_ns() // 1000,
                shards=spec.shards,
                endpoints=self._shards.listen(count),
                tables=spec.tables,
            )
            self._shards.start(self._config)
            self._await(lambda reports: all(r.restoring is None for r in reports), _START_SECONDS)
            self._remove_leaving(None)
        except BaseException:
            self.close()
            raise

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
        public = {
            k: v for k, v in self._secrets.items() if k != variables.SERVER_SECRET_KEY_VARIABLE
        }
        return {variables.ADDRESS_VARIABLE: self.address, **public}

    def connect(
        self, table: str | None = None, seed: int | None = None, timeout: float | None = 60
    ) -> Buffer:
        """`rm.connect`, with this server's address, token and keys."""
        return _connect(self._shards.local_addresses()[0], self._credentials, table, seed, timeout)

    def scale(self, shards: int, timeout: float | None = None) -> None:
        """Change the number of shards, and return once the items have been handed over."""
        with self.connect(self._config.tables[0].name) as buffer:
            live = buffer._session.config  # with whatever `configure` has changed
        count = max(whole_number("shards", shards, 1, MAX_SHARDS), len(live.endpoints))
        dataclasses.replace(live, shards=shards, endpoints=("",) * count)  # checks the tables
        reports = self._await(lambda _: True, timeout)
        used, room = sum(report.bytes for report in reports), shards * reports[0].budget_bytes
        if shards < live.shards and used > room * _FULLEST_AFTER_SCALING:
            raise InvalidInput(f"the {used} bytes held would not fit into {shards} shards' memory")
        self._config = live
        endpoints = self._shards.listen(count)
        self._shards.start(live)
        self._await(lambda _: True, _START_SECONDS)
        self._move_on(shards=shards, endpoints=endpoints)
        self._remove_leaving(timeout)

    def _move_on(self, **changes: Any) -> None:
        epoch = max(self._config.epoch + 1, time.time_ns() // 1000)
        self._config = dataclasses.replace(self._config, epoch=epoch, **changes)
        self._shards.start(self._config)

    def _remove_leaving(self, timeout: float | None) -> None:
        count, epoch = self._config.shards, self._config.epoch

        def is_steady(reports: list[ShardReport]) -> bool:
            is_still = all(report.epoch >= epoch and not report.moving for report in reports)
            return is_still and all(report.drained for report in reports[count:])

        self._await(is_steady, timeout)
        if len(self._config.endpoints) > count:
            self._move_on(endpoints=self._config.endpoints[:count])
            self._await(lambda reports: all(r.epoch > epoch for r in reports), timeout)
            self._shards.remove_from(count)

    def _await(
        self, is_done: Callable[[list[ShardReport]], bool], timeout: float | None
    ) -> list[ShardReport]:
        """The timeout runs only while no shard is restoring."""
        why = ""
        wait = Wait.begin(time.monotonic(), timeout, lambda: why)
        while True:
            self._shards.check_health()
            addresses, config = self._shards.local_addresses(), self._config
            answers = ask_shards(
                addresses, config.uid, self._credentials, config=config, timeout=_ASK_SECONDS
            )
            reports = [answer for answer in answers.values() if isinstance(answer, ShardReport)]
            if len(reports) == len(answers) and is_done(reports):
                return reports
            errors = [str(answer) for answer in answers.values() if isinstance(answer, Error)]
            restoring = [
                f"shard {report.ordinal} has read {report.restoring:.0%} of its log"
                for report in reports
                if report.restoring is not None
            ]
            if restoring and timeout is not None:
                wait.deadline = time.monotonic() + timeout + _ASK_SECONDS
            why = "; ".join(errors + restoring) or "the shards are still handing items over"
            wait.time_left(time.monotonic())
            time.sleep(0.02)

    def close(self) -> None:
        """Stop the shards. Without a directory, their data is gone."""
        self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server(at {self.address})" if self.pids else "Server(closed)"


def _make_secrets(token: str | None, encryption: bool) -> dict[str, str]:
    Credentials.from_variables({}, token)  # checks its type
    if token and not token.isprintable():
        raise InvalidInput("a token must be made of printable characters")
    made = {variables.TOKEN_VARIABLE: token} if token else {}
    if encryption:
        names = (variables.SERVER_PUBLIC_KEY_VARIABLE, variables.SERVER_SECRET_KEY_VARIABLE)
        client_names = (variables.CLIENT_PUBLIC_KEY_VARIABLE, variables.CLIENT_SECRET_KEY_VARIABLE)
        keys = [os.environ.get(name, "") for name in names + client_names]
        # Keys from the environment let clients carry on after the whole server is restarted.
        if not all(keys):
            keys = [key.decode() for _ in range(2) for key in zmq.curve_keypair()]
        made |= dict(zip(names + client_names, keys, strict=True))
    return made
