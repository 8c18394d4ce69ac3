"""A ReplayBuffer's `spec`. The CRD is generated from these declarations."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from replaymesh.model.config import MAX_SHARDS, USUAL_TABLE, check_tables
from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.settings.declaration import (
    Rule,
    Setting,
    camel_case,
    check_rules,
    check_settings,
    keyword_arguments,
    setting,
)
from replaymesh.model.settings.expose import Expose
from replaymesh.model.settings.field import MAX_NAME_LENGTH
from replaymesh.model.settings.metadata import DNS_LABEL, InheritedMetadata
from replaymesh.model.settings.recovery import OBJECT_NAME_PATTERN, Backup, Location, Recovery
from replaymesh.model.settings.table import Table, table_from_manifest

MIN_MEMORY = "192Mi"
MAX_BYTES = 2**60
MAX_ALLOWED_NAMESPACES = 256
NAMESPACE = Setting("string", "", pattern=f"^{DNS_LABEL}$", max_length=63)
#: Kubernetes quantities, without the units that are mistakes for bytes: 512m is half a byte.
QUANTITY_PATTERN = r"^([0-9]{1,19}(\.[0-9]{1,9})?)([KMGTP]i|[kMGTP])?$"
_UNITS: dict[str | None, int] = {
    None: 1,
    **{unit: 1000**power for power, unit in enumerate("kMGTP", 1)},
    **{unit + "i": 1024**power for power, unit in enumerate("KMGTP", 1)},
}


def parse_bytes(quantity: object, name: str = "memory") -> int:
    """The bytes in a quantity such as "1Gi", "500M" or 1000000. `name` is for the message."""
    count: Any = None
    if isinstance(quantity, str) and (match := re.fullmatch(QUANTITY_PATTERN, quantity)):
        count = math.ceil(Fraction(match[1]) * _UNITS[match[3]])
    elif isinstance(quantity, numbers.Real) and not isinstance(quantity, bool):
        count = quantity
    if count is None or not 0 < count <= MAX_BYTES or count != int(count):
        raise InvalidInput(
            f"{name} must be a number of bytes or a quantity such as 512Mi, 4Gi or 500M,"
            f" above 0 and at most 1024Pi; got {shown(quantity)}"
        )
    return int(count)


def _quantity(name: str, quantity: object) -> str | int:
    count = parse_bytes(quantity, name)
    return quantity if isinstance(quantity, str) else count


def _section(name: str, cls: type, given: object) -> object:
    """A group of settings as its class, from a manifest's mapping."""
    if given is None or isinstance(given, cls):
        return given
    try:
        return cls(**keyword_arguments(cls, given, camel=True))
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """A volume for each shard."""

    size: str | int = setting(
        "custom", "Each shard's volume, such as 20Gi. It can grow if its storage class allows."
    )
    storage_class_name: str | None = setting(
        "string",
        "The volumes' storage class. Default: the cluster's.",
        None,
        pattern=OBJECT_NAME_PATTERN,
        max_length=253,
    )
    when_deleted: str = setting(
        "string",
        "Whether the volumes outlive this resource.",
        "Retain",
        choices=("Retain", "Delete"),
    )

    def __post_init__(self) -> None:
        check_settings(self)
        object.__setattr__(self, "size", _quantity("size", self.size))


#: The settings of a spec that are groups of settings.
SECTIONS: dict[str, type] = {
    "storage": Storage,
    "expose": Expose,
    "inherited_metadata": InheritedMetadata,
    "recovery": Recovery,
    "backup": Backup,
    "init_from": Location,
}


def _namespaces(given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or len(given) > MAX_ALLOWED_NAMESPACES:
        raise InvalidInput(
            f"allowedNamespaces must be a list of at most {MAX_ALLOWED_NAMESPACES} names, as in"
            " [team-a]"
        )
    return tuple(NAMESPACE.checked("allowedNamespaces", name) for name in given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BufferSpec:
    """The shards to run, and the tables that they hold."""

    shards: int = setting(
        "integer",
        "How many processes share the tables. Items are handed over when it changes.",
        1,
        minimum=1,
        maximum=MAX_SHARDS,
    )
    memory: str | int = setting(
        "custom",
        f"Each shard's memory limit, at least {MIN_MEMORY}. The store's budget follows from it."
        " Editing it restarts the shards one by one.",
        "1Gi",
    )
    storage: Storage | None = setting(
        "custom", "A volume for each shard. Without it, data lives in memory only.", None
    )
    encryption: bool = setting(
        "boolean", "Encrypt traffic with ZeroMQ CURVE. A token is required either way.", False
    )
    expose: Expose | None = setting(
        "custom",
        "A Service for clients outside the cluster, named <name>-external. Needs encryption.",
        None,
        live=True,
    )
    suspend: bool = setting("boolean", "Run no pods, and keep the volumes. Needs storage.", False)
    pod_template: Mapping[str, Any] = setting(
        "custom",
        "Merged over the generated pod template, whose container is named shard."
        " Editing it restarts the shards one by one.",
        {},
    )
    tables: tuple[Table, ...] = setting(
        "custom",
        "The buffer's tables. More may be added later. One is removed only if the annotation"
        " replaymesh.dev/remove-tables names it.",
    )
    default_table: str | None = setting(
        "string",
        "The table for clients that name none. Default: the only one, or else the one named"
        f" {USUAL_TABLE}.",
        None,
        live=True,
        max_length=MAX_NAME_LENGTH,
    )
    allowed_namespaces: tuple[str, ...] | None = setting(
        "custom", "Other namespaces whose pods the NetworkPolicy admits.", None, live=True
    )
    inherited_metadata: InheritedMetadata | None = setting(
        "custom", "Put on every object that is made for the buffer.", None, live=True
    )
    recovery: Recovery | None = setting(
        "custom", "What the operator does about a lost volume.", None, live=True
    )
    backup: Backup | None = setting(
        "custom", "Saves the tables and the topics on a schedule.", None, live=True
    )
    init_from: Location | None = setting(
        "custom",
        "An archive, or a folder of backups for its newest. It is loaded once, before any client"
        " is served.",
        None,
    )

    def __post_init__(self) -> None:
        check_settings(self)
        object.__setattr__(self, "memory", _quantity("memory", self.memory))
        for name, cls in SECTIONS.items():
            object.__setattr__(self, name, _section(camel_case(name), cls, getattr(self, name)))
        object.__setattr__(self, "allowed_namespaces", _namespaces(self.allowed_namespaces))
        if not isinstance(self.pod_template, Mapping):
            raise InvalidInput(f"podTemplate must be a mapping, got {shown(self.pod_template)}")
        if not isinstance(self.tables, list | tuple):
            raise InvalidInput("tables must be a list: in YAML, start each table with '- '")
        tables = tuple(t if isinstance(t, Table) else table_from_manifest(t) for t in self.tables)
        object.__setattr__(self, "tables", tables)
        check_tables(tables, self.shards, self.default_table)
        check_rules(self, SPEC_RULES)

    @property
    def volume_bytes(self) -> int | None:
        """For the config."""
        is_needed = self.storage is not None and any(table.spill for table in self.tables)
        return parse_bytes(self.storage.size) if is_needed and self.storage else None


SPEC_RULES = (
    Rule(
        f"memory must be at least {MIN_MEMORY}, as a shard's own code takes much of that",
        lambda spec: parse_bytes(spec.memory) >= parse_bytes(MIN_MEMORY),
        f"type(self.memory) == int ? self.memory >= {parse_bytes(MIN_MEMORY)}"
        f" : !quantity(self.memory).isLessThan(quantity('{MIN_MEMORY}'))",
    ),
    Rule(
        "suspend needs storage, or the data would be lost",
        lambda spec: not spec.suspend or spec.storage is not None,
        "!self.suspend || has(self.storage)",
    ),
    Rule(
        "expose needs encryption: true, or the data and the token would leave the cluster in the"
        " clear",
        lambda spec: spec.expose is None or spec.encryption,
        "!has(self.expose) || self.encryption",
    ),
)


#: Not for `serve`, whose `directory` may stand for storage.
CLUSTER_RULES = (
    Rule(
        "a table with spill needs storage",
        lambda spec: spec.storage is not None or not any(table.spill for table in spec.tables),
        "has(self.storage) || self.tables.all(t, !has(t.spill) || !t.spill)",
    ),
)


def spec_from_manifest(spec: object) -> BufferSpec:
    """Build the settings from a manifest's `spec`."""
    return BufferSpec(**keyword_arguments(BufferSpec, spec, camel=True))
