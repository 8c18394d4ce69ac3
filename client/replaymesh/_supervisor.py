"""Starts, restarts and stops the shard processes of `serve`."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import ipaddress
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from replaymesh._data_directory import DataDirectory, latest_config
from replaymesh.model.config import EXIT_UNUSABLE, BufferConfig
from replaymesh.model.errors import Closed, Error, InvalidInput
from replaymesh.model.volume_budget import stop_seconds
from replaymesh.transport import descriptors
from replaymesh.transport.addresses import join_address

log = logging.getLogger("replaymesh")

_STOP_SECONDS = 30.0
_MAX_RESTART_DELAY_SECONDS = 5.0
#: A shard that has exited by itself this many times in a row, each time at once, cannot start.
_MAX_FAILED_STARTS = 3
_FAILED_START_SECONDS = 10.0
_RESPAWN_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Placement:
    host: str
    port: int
    metrics_port: int | None
    directory: DataDirectory | None


@dataclasses.dataclass
class _Shard:
    #: Each process inherits it, so the port stays taken between restarts.
    listener: socket.socket
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    failed_starts: int = 0
    #: Why no new process could be started for it.
    obstacle: str | None = None


def shard_command(flags: Mapping[str, object]) -> list[str]:
    flags = {**flags, "parent": os.getpid(), "log-level": "warning"}
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return [sys.executable, "-P", "-m", "replaymesh_shard", *arguments]


def shard_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith("REPLAYMESH_")}


class Supervisor:
    def __init__(self, placement: Placement, memory_bytes: int, secrets: dict[str, str]) -> None:
        try:
            found = sorted(socket.getaddrinfo(placement.host, None, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError, TypeError):
            raise InvalidInput(f"the host {placement.host!r} cannot be looked up") from None
        self.host = ipaddress.ip_address(found[0][4][0])
        self._placement, self._memory_bytes = placement, memory_bytes
        self._environment = shard_environment() | secrets
        self._shards: list[_Shard] = []
        self._scratch: Path | None = None
        self._config: BufferConfig | None = None
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._owner = os.getpid()

    def _files(self) -> DataDirectory:
        """Shards without storage have inventories too, which last as long as the server."""
        assert self._scratch is not None
        return self._placement.directory or DataDirectory(self._scratch)

    def set_count(self, count: int) -> None:
        """Take ports for more shards, or stop the later ones and delete their files.

        Those must hold no items, and no longer be members.
        """
        with self._lock:
            self._check_open()
            added: list[_Shard] = []
            try:
                for ordinal in range(len(self._shards), count):
                    added.append(_Shard(self._listen(ordinal)))
            except Error:
                _stop(added, self._memory_bytes)
                raise
            leaving, self._shards = self._shards[count:], self._shards[:count] + added
        _stop(leaving, self._memory_bytes)
        for ordinal in reversed(range(count, count + len(leaving))):
            self._files().remove(ordinal)

    def _listen(self, ordinal: int) -> socket.socket:
        family = socket.AF_INET6 if self.host.version == 6 else socket.AF_INET
        address = (str(self.host), self._placement.port and self._placement.port + ordinal)
        if max(address[1], (self._placement.metrics_port or 0) + ordinal) > 65535:
            raise InvalidInput(f"shard {ordinal} would need a port above 65535: use lower ports")
        try:
            listener = socket.create_server(address, family=family, backlog=4096)
        except OSError as error:
            reason = descriptors.explain(OSError(error.errno, os.strerror(error.errno or 0)))
            raise Error(f"cannot listen on {join_address(*address)}: {reason}") from None
        listener.setblocking(False)
        return listener

    def _check_open(self) -> None:
        if self._is_closed.is_set():
            raise Closed("the server is closed")

    def ports(self) -> list[int]:
        with self._lock:
            self._check_open()
            return [shard.listener.getsockname()[1] for shard in self._shards]

    def endpoints(self) -> tuple[str, ...]:
        """As the config lists them."""
        host = "" if self.host.is_unspecified else str(self.host)
        return tuple(join_address(host, port) for port in self.ports())

    def addresses(self) -> dict[int, str]:
        """At which this process reaches the shards."""
        loopback = "::1" if self.host.version == 6 else "127.0.0.1"
        host = loopback if self.host.is_unspecified else str(self.host)
        return {ordinal: join_address(host, port) for ordinal, port in enumerate(self.ports())}

    def pids(self) -> list[int]:
        with self._lock:
            return [shard.process.pid for shard in self._shards if shard.process]

    def start(self, config: BufferConfig) -> None:
        """Start the shards that are not running. None will boot with an older config."""
        with self._lock:
            self._check_open()
            if self._scratch is None:
                self._scratch = Path(tempfile.mkdtemp(prefix="replaymesh-"))
                threading.Thread(target=self._watch, name="replaymesh-serve", daemon=True).start()
                atexit.register(self.close)
            self._write_boot_config(config)
            for ordinal, shard in enumerate(self._shards):
                if shard.process is None:
                    self._spawn(ordinal, shard)

    def _write_boot_config(self, known: BufferConfig) -> None:
        """Clients change the config without this process, so it is read from the inventories."""
        assert self._scratch is not None
        inventories = self._files().read_inventories(known.uid)
        latest = latest_config(list(inventories.values())) or known
        self._config = latest if latest.epoch > known.epoch else known
        (self._scratch / "next.json").write_text(self._config.to_json())
        (self._scratch / "next.json").replace(self._scratch / "config.json")

    def _spawn(self, ordinal: int, shard: _Shard) -> None:
        assert self._scratch is not None
        metrics_port, directory = self._placement.metrics_port, self._placement.directory
        flags = {
            "config": self._scratch / "config.json",
            "ordinal": ordinal,
            "memory": self._memory_bytes,
            "host": self.host,
            "listener": shard.listener.fileno(),
            "http-port": metrics_port and metrics_port + ordinal,
            "directory": directory and directory.log_path(ordinal),
            "inventory": self._files().inventory_path(ordinal),
            "termination-log": self._scratch / f"exit-{ordinal}",
        }
        shard.started_at = time.monotonic()
        # In a group of its own: Ctrl-C reaches only this process, which stops them in order.
        shard.process = subprocess.Popen(
            shard_command(flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=self._environment,
            pass_fds=[shard.listener.fileno()],
            process_group=0,
        )

    def _watch(self) -> None:
        while not self._is_closed.wait(0.02):
            with self._lock:
                for ordinal, shard in enumerate(self._shards):
                    if shard.process and (code := shard.process.poll()) is not None:
                        self._restart(ordinal, shard, code)

    def _restart(self, ordinal: int, shard: _Shard, code: int) -> None:
        lived = time.monotonic() - shard.started_at
        delay = min(0.25 * 2 ** min(shard.failed_starts, 8), _MAX_RESTART_DELAY_SECONDS)
        if code > 0 and lived < (_MAX_RESTART_DELAY_SECONDS if code == EXIT_UNUSABLE else delay):
            return
        if shard.obstacle is not None:
            if lived >= _RESPAWN_SECONDS:
                self._respawn(ordinal, shard)
            return
        has_failed = code > 0 and lived < _FAILED_START_SECONDS
        shard.failed_starts = shard.failed_starts + 1 if has_failed else 0
        log.warning("shard %d ended with status %d, and is started again", ordinal, code)
        self._respawn(ordinal, shard)

    def _respawn(self, ordinal: int, shard: _Shard) -> None:
        assert self._config is not None
        try:
            self._write_boot_config(self._config)
        except OSError as error:
            if not descriptors.is_shortage(error):
                log.warning("shard %d boots with an older config: %s", ordinal, error)
        try:
            self._spawn(ordinal, shard)
            shard.obstacle = None
        except OSError as error:
            if shard.obstacle is None:
                shard.obstacle = descriptors.explain(error)
                log.warning("shard %d cannot be started yet: %s", ordinal, shard.obstacle)

    def check_health(self) -> None:
        with self._lock:
            for ordinal, shard in enumerate(self._shards):
                code = shard.process and shard.process.poll()
                if code == EXIT_UNUSABLE and self._scratch:
                    raise InvalidInput((self._scratch / f"exit-{ordinal}").read_text())
                is_young = time.monotonic() - shard.started_at < _FAILED_START_SECONDS
                if shard.failed_starts >= _MAX_FAILED_STARTS and is_young:
                    raise Error(f"shard {ordinal} cannot start: see its messages on standard error")

    def close(self) -> None:
        if os.getpid() != self._owner:
            return  # the child of a fork
        with self._lock:
            self._is_closed.set()
            shards, self._shards = self._shards, []
        atexit.unregister(self.close)
        _stop(shards, self._memory_bytes)
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _stop(shards: list[_Shard], memory_bytes: int) -> None:
    processes = [shard.process for shard in shards if shard.process]
    for process in processes:
        process.terminate()
        process.send_signal(signal.SIGCONT)  # in case it was paused
    with contextlib.ExitStack() as stack:  # Ctrl-C during the wait must not leave the ports taken.
        listeners = [stack.enter_context(shard.listener) for shard in shards]
        for process in processes:
            try:
                process.wait(_STOP_SECONDS + len(shards) * stop_seconds(memory_bytes))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for listener in listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # A forked child may hold it too.
