"""Keeps a shard's inventory in its file."""

from __future__ import annotations

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from replaymesh.model.config import BufferConfig
from replaymesh.model.inventory import Inventory

log = logging.getLogger("replaymesh")

_WARNING_SECONDS = 600.0


class InventoryFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: Inventory | None = None
        self._warn_at = -math.inf
        # Even a small file can take long while the disk is busy, which must not stall requests.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="replaymesh-inventory")
        self._writing: Future[None] | None = None

    def read(self, uid: str, ordinal: int) -> Inventory | None:
        """None if there is none of this very shard."""
        try:
            found = msgspec.json.decode(self._path.read_bytes(), type=Inventory)
            owner = (BufferConfig.from_json(found.config).uid, found.ordinal)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            log.warning("%s cannot be read, so a loss could go unnoticed: %s", self._path, error)
            return None
        return found if owner == (uid, ordinal) else None

    def write_soon(self, inventory: Inventory) -> None:
        """Does nothing while an earlier one is being written."""
        if inventory != self._written and (self._writing is None or self._writing.done()):
            self._writing = self._thread.submit(self._write, inventory)

    def write(self, inventory: Inventory) -> None:
        self._thread.submit(self._write, inventory).result()

    def _write(self, inventory: Inventory) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial = self._path.with_name(f".{self._path.name}.partial")
            partial.write_bytes(msgspec.json.encode(inventory))
            partial.replace(self._path)
            self._written = inventory
        except OSError as error:
            # The earlier one stays, which can only understate a loss.
            if (now := time.monotonic()) >= self._warn_at:
                self._warn_at = now + _WARNING_SECONDS
                log.warning(
                    "%s cannot be written, so if this shard starts again without some of its items,"
                    " the loss could go unnoticed: %s",
                    *(self._path, error),
                )
