"""Finds out what a directory holds and what is missing from it, without changing a file."""

from __future__ import annotations

import contextlib
import dataclasses
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from replaymesh._data_directory import DataDirectory, latest_config
from replaymesh._supervisor import shard_command, shard_environment
from replaymesh.model.config import EXIT_UNUSABLE, BufferConfig
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.inventory import Inventory
from replaymesh.model.report import ShardReport
from replaymesh.model.restart import Stored, is_at_risk, plan_restart
from replaymesh.model.settings.resource import BufferSpec, parse_bytes

_CURE = "Put the files back from a copy, or load an archive"


@dataclasses.dataclass(frozen=True)
class Start:
    """How to start a buffer's shards."""

    spec: BufferSpec
    #: How many may hold items. Those past `spec.shards` are started to hand them over.
    members: int
    #: The highest that a stored config has.
    epoch: int = 0
    #: To be issued before any shard starts.
    warnings: tuple[str, ...] = ()
    #: The shards that have a log.
    logged: tuple[int, ...] = ()

    def losses(self, reports: Mapping[int, ShardReport]) -> list[str]:
        """Warnings of the items that the restored shards found missing from their logs."""
        return [
            f"shard {ordinal} has lost {count:,} items, as some of its files are missing or"
            f" damaged. {_CURE}"
            for ordinal in self.logged
            if (count := sum(table.lost for table in reports[ordinal].tables.values()))
        ]


def plan_start(
    directory: DataDirectory, uid: str, declared: BufferSpec, shards: int | None
) -> Start:
    """Raises InvalidInput if the directory cannot be served like this."""
    directory.check_unused()
    directory.check_not_a_log()
    recorded, logged = directory.read_inventories(uid), directory.logged_ordinals()
    replayed: dict[int, Inventory] = {}

    def survey(to_replay: Iterable[int]) -> Stored | None:
        for ordinal, exact in _replay(directory, to_replay, uid, declared).items():
            budget = recorded[ordinal].budget_bytes if ordinal in recorded else 0
            replayed[ordinal] = msgspec.structs.replace(exact, budget_bytes=budget)
        config = latest_config([*recorded.values(), *replayed.values()])
        known = recorded | replayed
        return None if config is None else Stored(config, {o: known[o] for o in logged})

    stored = survey(o for o in logged if o not in recorded or directory.is_inventory_behind(o))
    # After a kill, an inventory lacks the last writes.
    if stored and is_at_risk(stored, declared, shards):
        stored = survey([ordinal for ordinal in logged if ordinal not in replayed])
    if stored is None:
        return Start(declared, declared.shards)
    if not stored.config.epoch:  # No log has got as far as its config.
        return Start(declared, max(declared.shards, stored.members))
    spec, warnings = plan_restart(stored, declared, shards)
    for ordinal in range(len(stored.config.endpoints)):
        if ordinal not in logged:
            warnings.append(_missing_log(directory.log_path(ordinal), recorded.get(ordinal)))
    members = max(spec.shards, stored.members)
    return Start(spec, members, stored.config.epoch, tuple(warnings), tuple(logged))


def _missing_log(path: Path, inventory: Inventory | None) -> str:
    count = "an unknown number of"
    if inventory is not None:
        count = f"{sum(table.size for table in inventory.tables.values()):,}"
    return (
        f"the log in {path} is missing, so its shard starts empty and has lost {count} items."
        f" {_CURE}; to start afresh, delete all of {path.parent}"
    )


def _replay(
    directory: DataDirectory, ordinals: Iterable[int], uid: str, declared: BufferSpec
) -> dict[int, Inventory]:
    """Exact inventories, from processes that read these shards' logs side by side."""
    if not (ordinals := list(ordinals)):
        return {}
    config = BufferConfig(uid=uid, epoch=0, shards=1, endpoints=("",), tables=declared.tables)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="replaymesh-")))
        (scratch / "config.json").write_text(config.to_json())
        processes = {}
        for ordinal in ordinals:
            flags = {
                "config": scratch / "config.json",
                "ordinal": ordinal,
                "memory": parse_bytes(declared.memory),
                "directory": directory.log_path(ordinal),
                "termination-log": scratch / f"exit-{ordinal}",
            }
            # The shard that starts next logs the same damage, so these messages are not shown.
            with open(scratch / f"errors-{ordinal}", "wb") as errors:
                process = subprocess.Popen(
                    [*shard_command(flags), "--print-inventory"],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=shard_environment(),
                )
            processes[ordinal] = stack.enter_context(process)
            stack.callback(process.kill)
        return {o: _read_result(process, o, scratch) for o, process in processes.items()}


def _read_result(process: subprocess.Popen[bytes], ordinal: int, scratch: Path) -> Inventory:
    output, _ = process.communicate()
    if process.returncode == EXIT_UNUSABLE:
        raise InvalidInput((scratch / f"exit-{ordinal}").read_text())
    if process.returncode:
        errors = (scratch / f"errors-{ordinal}").read_text(errors="replace")[-500:].strip()
        raise Error(
            f"reading the log of shard {ordinal} ended with status {process.returncode}: {errors}"
        )
    return msgspec.json.decode(output, type=Inventory)
