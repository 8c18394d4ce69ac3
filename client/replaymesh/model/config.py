"""What every shard of a buffer must agree on: who the members are, and the tables."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable

from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.table import Table, table_from_manifest, table_to_manifest

MAX_SHARDS = 256
MAX_TABLES = 64
DATA_PORT = 7450
HTTP_PORT = 9450
#: The exit code of a shard that can never start as it is, such as on another buffer's volume.
EXIT_UNUSABLE = 3
#: Of several tables, the one for a client that names none, unless the buffer has a defaultTable.
USUAL_TABLE = "replay"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BufferConfig:
    """One version of a buffer's membership and settings. The highest epoch wins everywhere.

    New versions come from the operator, or else by compare-and-set on shard 0.
    """

    uid: str
    epoch: int
    #: How many shards take writes.
    shards: int
    #: "host:port" by ordinal. Entries past `shards` are leaving, and hand their items over.
    #: An empty host stands for the host at which the client first reached the buffer.
    endpoints: tuple[str, ...]
    tables: tuple[Table, ...]
    #: Whether an operator owns this config, so that only its credential may replace it.
    managed: bool = False
    #: The table for a client that names none. Release 0.1.0 reads a config without it.
    default_table: str | None = None
    #: What each shard's files may take, if that is declared and a table spills.
    volume_bytes: int | None = None
    #: The incarnations of shards that were replaced while they may still run, on a node that is
    #: cut off. Nobody takes an answer from them.
    replaced: tuple[int, ...] = ()
    #: Tables that were removed, each with an epoch after the last that had it. A later table may
    #: have the same name.
    removed: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        check_tables(self.tables, self.shards, self.default_table)
        if not self.shards <= len(self.endpoints) <= MAX_SHARDS:
            raise InvalidInput(f"{len(self.endpoints)} endpoints do not suit {self.shards} shards")

    def table(self, name: str | None) -> Table:
        """The table of that name, or for None the buffer's default."""
        names = [table.name for table in self.tables]
        if name is None:
            name = self.default_table or (names[0] if len(names) == 1 else USUAL_TABLE)
            if name not in names:
                raise InvalidInput(
                    f"this buffer has several tables: pass table=, one of {names}, or give the"
                    " buffer a defaultTable"
                )
        if name not in names:
            raise InvalidInput(f"this buffer has no table {name!r}: {suggestion(name, names)}")
        return self.tables[names.index(name)]

    def removed_since(self, epoch: int) -> set[str]:
        """The names of the tables that a config of that epoch may have, and that are gone."""
        return {name for name, removed_at in self.removed if epoch < removed_at}

    def capacity_part(self, table: Table, ordinal: int) -> int:
        """How many of the table's items belong on one shard."""
        if ordinal >= self.shards:
            return 0
        return table.capacity // self.shards + (ordinal < table.capacity % self.shards)

    def to_json(self) -> str:
        return self._json

    @functools.cached_property
    def _json(self) -> str:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        # So that the digests of existing configs stay.
        fields = {name: value for name, value in fields.items() if value not in (None, ())}
        tables = [table_to_manifest(table) for table in self.tables]
        return json.dumps({**fields, "tables": tables}, sort_keys=True)

    @staticmethod
    def from_json(text: str | bytes) -> BufferConfig:
        try:
            given = json.loads(text)
            config = BufferConfig(
                uid=str(given["uid"]),
                epoch=int(given["epoch"]),
                shards=given["shards"],
                endpoints=tuple(map(str, given["endpoints"])),
                tables=tuple(map(table_from_manifest, given["tables"])),
                managed=bool(given["managed"]),
                default_table=given.get("default_table"),
                volume_bytes=int(given["volume_bytes"]) if "volume_bytes" in given else None,
                replaced=tuple(map(int, given.get("replaced", ()))),
                removed=tuple((str(name), int(at)) for name, at in given.get("removed", ())),
            )
        except InvalidInput:
            raise
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"not a buffer's config: {error!r}") from None
        if not 0 <= config.epoch < 2**62:
            raise InvalidInput(f"not a buffer's config: its epoch is {config.epoch}")
        return config


def refuse_spilling(tables: Iterable[Table], cure: str) -> None:
    """For a buffer that has no storage."""
    for table in tables:
        if table.spill:
            raise InvalidInput(f"table {table.name!r}: spill needs storage: {cure}")


def check_tables(tables: tuple[Table, ...], shards: int, default: str | None) -> None:
    """Refuse tables that cannot be spread over this many shards, or that lack the default one."""
    if isinstance(shards, bool) or not isinstance(shards, int) or not 1 <= shards <= MAX_SHARDS:
        raise InvalidInput(f"shards must be a whole number from 1 to {MAX_SHARDS}, got {shards!r}")
    if not 1 <= len(tables) <= MAX_TABLES:
        raise InvalidInput(f"a buffer has 1 to {MAX_TABLES} tables, got {len(tables)}")
    names = [table.name for table in tables]
    for table in tables:
        if names.count(table.name) > 1:
            raise InvalidInput(f"two tables are named {table.name!r}")
        if table.capacity < shards:
            raise InvalidInput(
                f"table {table.name!r}: capacity is below shards, so a shard would hold nothing"
            )
    if default is not None and default not in names:
        raise InvalidInput(f"defaultTable {default!r} is no table: {suggestion(default, names)}")
