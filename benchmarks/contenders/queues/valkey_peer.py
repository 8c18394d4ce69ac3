"""Valkey: a stream with one entry for each group, read through a consumer group."""

from __future__ import annotations

import contextlib
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import redis

from benchmarks.contenders.queues.base import TIMEOUT, Client, Queue
from benchmarks.rollouts import BATCH, WAVE, Columns
from benchmarks.workloads import WrongData

SERVER = Path(sys.prefix) / "server" / "bin" / "valkey-server"
STREAM, READERS = "rollouts", "trainers"


class ValkeyClient(Client):
    def __init__(self, port: int, password: str) -> None:
        if not redis.utils.HIREDIS_AVAILABLE:
            raise RuntimeError("without hiredis, the client is not at its fastest")
        pool = redis.ConnectionPool(
            host="127.0.0.1", port=port, password=password, protocol=2, socket_timeout=TIMEOUT
        )
        self._redis = redis.Redis(connection_pool=pool, single_connection_client=True)
        self._redis.xgroup_create(STREAM, READERS, mkstream=True)
        self._dtypes: dict[str, Any] = {}

    def pack(self, groups: Sequence[Columns]) -> Any:
        self._dtypes = {name: column.dtype for name, column in groups[0].items()}
        return [{name: column.tobytes() for name, column in group.items()} for group in groups]

    def put(self, puts: Sequence[Any]) -> None:
        for entries in puts:
            if len(entries) == 1:
                self._redis.xadd(STREAM, entries[0])
                continue
            commands = self._redis.pipeline(transaction=False)
            for entry in entries:
                commands.xadd(STREAM, entry)
            commands.execute()

    def take(self, fields: Sequence[str], use: Callable[[Columns], object]) -> None:
        for _ in range(WAVE // BATCH):
            [(_, found)] = self._redis.xreadgroup(READERS, "trainer", {STREAM: ">"}, BATCH)
            ids, entries = zip(*found, strict=True)
            use({name: self._column(name, entries) for name in fields})
            commands = self._redis.pipeline(transaction=False)
            if commands.xack(STREAM, READERS, *ids).xdel(STREAM, *ids).execute() != [BATCH] * 2:
                raise WrongData("an acknowledgement did not count")

    def _column(self, name: str, entries: Sequence[dict[bytes, bytes]]) -> Any:
        key = name.encode()
        return np.frombuffer(b"".join([entry[key] for entry in entries]), self._dtypes[name])

    def held(self) -> int:
        return int(self._redis.xlen(STREAM))


class Valkey(Queue):
    def start(self) -> tuple[int, str]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port, password = free.getsockname()[1], secrets.token_hex(16)
        server = subprocess.Popen([SERVER, "-"], stdin=subprocess.PIPE, text=True)
        self.cleanup.callback(server.wait)
        self.cleanup.callback(server.kill)
        assert server.stdin
        with server.stdin as settings:
            settings.write(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n')
        self.server_pids = [server.pid]
        deadline = time.monotonic() + TIMEOUT
        while server.poll() is None and time.monotonic() < deadline:
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                return port, password
            time.sleep(0.05)
        raise RuntimeError("Valkey did not start")

    def connect(self, address: tuple[int, str]) -> ValkeyClient:
        return ValkeyClient(*address)
