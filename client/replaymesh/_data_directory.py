"""The folder in which `serve` keeps its shards' files.

shard-N/                  the log of shard N, if the buffer has storage
inventory/shard-N.json    what that shard last held, which outlives the log
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import re
import shutil
from pathlib import Path

import msgspec

from replaymesh.model.config import MAX_SHARDS, BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inventory import Inventory
from replaymesh.transport.descriptors import is_shortage

_REMOVED_PREFIX = ".removed-"
#: A running shard's inventory is never this far behind its log.
_MAX_INVENTORY_LAG_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class DataDirectory:
    path: Path

    def log_path(self, ordinal: int) -> Path:
        return self.path / f"shard-{ordinal}"

    def inventory_path(self, ordinal: int) -> Path:
        return self.path / "inventory" / f"shard-{ordinal}.json"

    def logged_ordinals(self) -> list[int]:
        """The shards that have at least one segment."""
        return [o for o in _ordinals_in(self.path, "") if any(self.log_path(o).glob("*.log"))]

    def read_inventories(self, uid: str) -> dict[int, Inventory]:
        """Leaves out those that are damaged or of another buffer."""
        found = {}
        for ordinal in _ordinals_in(self.path / "inventory", ".json"):
            with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
                text = self.inventory_path(ordinal).read_bytes()
                inventory = msgspec.json.decode(text, type=Inventory)
                if BufferConfig.from_json(inventory.config).uid == uid:
                    found[ordinal] = inventory
        return found

    def is_inventory_behind(self, ordinal: int) -> bool:
        """Whether the log went on without it, as under 0.1.0 or on a full disk."""
        try:
            logged_at = max(each.stat().st_mtime for each in self.log_path(ordinal).glob("*.log"))
            noted_at = self.inventory_path(ordinal).stat().st_mtime
        except OSError:
            return True
        return logged_at > noted_at + _MAX_INVENTORY_LAG_SECONDS

    def check_unused(self) -> None:
        """A shard checks only its own log, and new shards would start beside a running buffer's."""
        for path in map(self.log_path, _ordinals_in(self.path, "")):
            try:
                with open(path / "lock", "rb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    fcntl.flock(lock, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
            except BlockingIOError:
                raise InvalidInput(f"{path} is in use by a running shard") from None
            except OSError:
                continue  # The shard says what is wrong with its folder.

    def check_not_a_log(self) -> None:
        """Or an empty buffer would start beside the data that its user meant to serve."""
        if any(self.path.glob(f"{'[0-9]' * 12}.log")) and not self.logged_ordinals():
            raise InvalidInput(
                f"{self.path} is the log of one shard: as directory, give the folder that has such"
                " logs under the names shard-0, shard-1, and so on"
            )

    def remove(self, ordinal: int) -> None:
        """Delete the files of a shard that is drained and stopped. A crash may cut this short.

        An inventory without its log would tell of a loss, so it goes first. Part of a log would
        bring back items that were handed over, so the log goes in one rename.
        """
        try:
            self.inventory_path(ordinal).unlink()
        except FileNotFoundError:
            return  # The shard never started, so the folder may hold someone else's files.
        self._delete_renamed_logs()
        log = self.log_path(ordinal)
        if log.exists():
            _sync(self.inventory_path(ordinal).parent)
            log.rename(log.with_name(_REMOVED_PREFIX + log.name))
            _sync(self.path)
            self._delete_renamed_logs()

    def remove_leftovers(self, members: int) -> None:
        """Delete what a crash, or a run of 0.1.0, left of shards that are no longer members."""
        self._delete_renamed_logs()
        for ordinal in _ordinals_in(self.path / "inventory", ".json"):
            if ordinal >= members:
                self.inventory_path(ordinal).unlink()

    def _delete_renamed_logs(self) -> None:
        for path in self.path.glob(f"{_REMOVED_PREFIX}shard-*"):
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)


def latest_config(inventories: list[Inventory]) -> BufferConfig | None:
    configs = map(BufferConfig.from_json, {inventory.config for inventory in inventories})
    return max(configs, key=lambda config: config.epoch, default=None)


def _ordinals_in(folder: Path, suffix: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError as error:
        if is_shortage(error):
            raise  # or a folder with data would pass for an empty one
        return []
    matches = (re.fullmatch(rf"shard-(0|[1-9][0-9]*){re.escape(suffix)}", name) for name in names)
    return sorted(int(match[1]) for match in matches if match and int(match[1]) < MAX_SHARDS)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
