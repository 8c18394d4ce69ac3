"""`replaymesh check`: a manifest's validity, and the room that its declared fields imply."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from replaymesh._manifest import read_manifest
from replaymesh.cli._text import counted, printable, size_text
from replaymesh.model.budget import Budget
from replaymesh.model.config import USUAL_TABLE
from replaymesh.model.errors import InvalidInput
from replaymesh.model.inference import declared, infer_schema
from replaymesh.model.layout import MAX_INLINE_BYTES
from replaymesh.model.outline import Outline
from replaymesh.model.paths import twin_of
from replaymesh.model.schema import TEXT_TYPES, FieldSpec
from replaymesh.model.settings.field import Field
from replaymesh.model.settings.resource import BufferSpec, parse_bytes
from replaymesh.model.settings.table import (
    Table,
    has_any_length,
    has_episodes,
    has_future,
    next_pattern,
)
from replaymesh.model.volume_budget import MAX_KEPT_BYTES, STUB_BYTES, room_for_values, volume_for
from replaymesh.protocol.shortage import quantity

#: Where items leave in order of age, they share pages of the index. Otherwise each has its own.
_INDEX_BYTES_PER_ITEM, _SCATTERED_INDEX_BYTES_PER_ITEM = 20, 86
_INDEX_BYTES_PER_STEP = 4
#: A mutable value's stamp, or how far a step's episode goes on.
_MARK_BYTES = 8
#: For a sampler or a remover that goes in order, and for one that draws at random.
_HEAP_BYTES, _SUM_TREE_BYTES = 28, 10
#: An item that passes through stages has a block of its own, which ends with a ghost row.
_STAGED_ITEM_BYTES = 530
#: Blocks repeat a few steps, and keep a few that no item needs.
_VOLUME_MARGIN = 1.15


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The bytes of one item."""

    #: The index, and the fields that are stored as they come.
    plain: int
    #: Before compression, which may take nearly all of it away.
    compressible: int
    #: Why `plain` and `compressible` leave something out, if they do.
    gaps: list[str]
    #: The same two for what a table that spills keeps on the volume.
    spilled_plain: int = 0
    spilled_compressible: int = 0


def check(options: argparse.Namespace) -> None:
    manifest = read_manifest(options.file)
    spec = manifest.spec
    try:
        estimates = [estimate_item(table) for table in spec.tables]
    except InvalidInput as error:
        raise InvalidInput(f"{options.file}: {error}") from None
    room = Budget.for_memory(parse_bytes(spec.memory)).store_bytes
    lines = [
        f"{options.file}: ReplayBuffer {manifest.name} is valid.",
        f"{counted(spec.shards, 'shard')} with memory {spec.memory}:"
        f" room for {size_text(room * spec.shards)} of items and topics.",
    ]
    least = most = 0
    for table, item in zip(spec.tables, estimates, strict=True):
        lines.append(f"Table {table.name}: {_describe(table, item)}.")
        items = table.capacity
        if table.stages and table.when_full == "block":
            lines.append("It needs room for twice that, as unfinished items get half of it.")
            items *= 2
        least += items * item.plain
        most += items * (item.plain + item.compressible)
    if len(spec.tables) > 1:
        lines.append(_describe_default(spec))
    if least > room * spec.shards:
        lines.append(
            f"Warning: the tables need at least {size_text(least)}, so they will not reach their"
            " capacity. Raise memory or shards."
        )
    elif most > room * spec.shards:
        factor = (most - least) / max(1, room * spec.shards - least)
        lines.append(f"They fit only if compression shrinks those fields {factor:,.1f} times.")
    lines += _judge_volume(spec, estimates, held_bytes=min(least // spec.shards, room))
    if any(field.compress == "jpeg" for table in spec.tables for field in table.fields.values()):
        lines.append("JPEG at quality 90 shrinks camera frames about 10 times.")
    print("\n".join(map(printable, lines)))


def _judge_volume(spec: BufferSpec, estimates: list[Estimate], held_bytes: int) -> list[str]:
    if spec.volume_bytes is None:
        return []
    budget, pairs = (
        Budget.for_memory(parse_bytes(spec.memory)),
        zip(spec.tables, estimates, strict=True),
    )
    room = spec.shards * room_for_values(spec.volume_bytes, budget, held_bytes)
    least = compressible = 0
    for table, item in pairs:
        least += table.capacity * item.spilled_plain
        compressible += table.capacity * item.spilled_compressible
    lines = [f"The volumes have room for {size_text(room)} of spilled values."]
    if least > room:
        needed = volume_for(_VOLUME_MARGIN * least / spec.shards, budget, held_bytes)
        lines.append(
            f"Warning: the tables spill at least {size_text(least)}, so they will not reach their"
            f" capacity. Raise storage.size to {quantity(needed)}, or add shards."
        )
    elif least + compressible > room:
        factor = compressible / max(1, room - least)
        lines.append(
            f"They fit only if compression shrinks the spilled fields {factor:,.1f} times."
        )
    return lines


def _describe_default(spec: BufferSpec) -> str:
    name = spec.default_table or USUAL_TABLE
    if any(table.name == name for table in spec.tables):
        return f"A client that names no table gets {name}."
    return "Every client must name its table, as there is no defaultTable."


def _describe(table: Table, item: Estimate) -> str:
    full = size_text(table.capacity * (item.plain + item.compressible))
    text = f"{counted(table.capacity, 'item')} take {'over' if item.gaps else 'about'} {full}"
    if table.spill:
        spilled = table.capacity * (item.spilled_plain + item.spilled_compressible)
        text += f" of memory and {size_text(spilled)} of volume"
    if compressible := item.compressible + item.spilled_compressible:
        text += f", of which {size_text(table.capacity * compressible)} will be compressed"
    return f"{text} ({'; '.join(item.gaps) or 'if a step has only the declared fields'})"


def estimate_item(table: Table) -> Estimate:
    """Raises InvalidInput for a declared field that no step could have."""
    specs, unsized = {}, []
    for key in table.fields:
        path = tuple(key.split("."))
        field = declared(table, path, {})
        if any(other.startswith(f"{key}.") for other in table.fields):
            continue
        has_shape = field.shape is not None or (field.stage and field.compress != "jpeg")
        if field.dtype in (None, *TEXT_TYPES) or not has_shape or field.ragged:
            unsized.append(key)
        else:
            specs[path] = _spec_of(table.name, key, field)
    # A `next_<x>` is the following step's `<x>`, so it takes no room of its own.
    stored = [
        spec
        for path, spec in specs.items()
        if twin_of(path, next_pattern(table)) not in specs
        or declared(table, path, {}).mutable
        or not has_episodes(table)
    ]

    gaps = []
    if not table.fields:
        gaps.append("for an estimate, declare each field's dtype and shape")
    if unsized:
        gaps.append(f"not counting {', '.join(unsized[:8])}, whose size is not declared")
    if has_any_length(table):
        gaps.append(
            f"counting one {'row' if table.item == 'group' else 'step'} for each {table.item}"
        )
    # Overlapping sequences share their steps.
    steps = min(table.stride, table.length or 1)
    spilled = [spec for spec in stored if table.spill and spec.bytes > MAX_KEPT_BYTES]
    mutable = [spec for spec in stored if declared(table, spec.path, {}).mutable]
    spilled = [spec for spec in spilled if spec not in mutable]
    kept = [spec for spec in stored if spec not in spilled]

    def size(specs: list[FieldSpec], is_compressed: bool) -> int:
        return steps * sum(spec.bytes for spec in specs if bool(spec.compress) == is_compressed)

    index = _index_bytes(table) + steps * (_INDEX_BYTES_PER_STEP + len(spilled) * STUB_BYTES)
    index += steps * _MARK_BYTES * (len(mutable) + has_future(table))
    if table.stages:
        in_rows = [spec.bytes for spec in kept if spec.bytes <= MAX_INLINE_BYTES]
        index += _STAGED_ITEM_BYTES + sum(in_rows)
    return Estimate(
        index + size(kept, False), size(kept, True), gaps, size(spilled, False), size(spilled, True)
    )


def _index_bytes(table: Table) -> int:
    is_fifo = table.remover == "fifo"
    leaves_in_order = is_fifo and (table.max_times_sampled is None or table.sampler == "fifo")
    selectors = [table.sampler] if is_fifo else [table.sampler, table.remover]
    return (_INDEX_BYTES_PER_ITEM if leaves_in_order else _SCATTERED_INDEX_BYTES_PER_ITEM) + sum(
        _SUM_TREE_BYTES if name in ("prioritized", "uniform") else _HEAP_BYTES for name in selectors
    )


def _spec_of(table_name: str, key: str, field: Field) -> FieldSpec:
    """What a writer would make of this declaration. Settings that need others are left out."""
    unset: dict[str, Any] = dict.fromkeys(("at", "n_step", "mutable", "future", "shared", "stage"))
    compress = False if field.mutable else field.compress
    plain = dataclasses.replace(field, optional=True, compress=compress, **unset)
    alone = Table(capacity=1, fields={key: plain})
    try:
        return infer_schema(alone, Outline({}, 0)).fields[0]
    except InvalidInput as error:
        raise InvalidInput(f"table {table_name!r}: {error}") from None
