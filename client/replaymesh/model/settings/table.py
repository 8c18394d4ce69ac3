"""A table's settings: snake_case in Python, camelCase in manifests and messages."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from replaymesh.model.containers import as_mapping, unwrapped
from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.paths import dotted_key
from replaymesh.model.settings.combinations import Declarations
from replaymesh.model.settings.declaration import (
    Rule,
    Setting,
    camel_case,
    check_rules,
    check_settings,
    explains_arguments,
    keyword_arguments,
    setting,
)
from replaymesh.model.settings.field import (
    MAX_NAME_LENGTH,
    NAME_PATTERN,
    Field,
)
from replaymesh.model.settings.roles import MAX_PATH_LENGTH as MAX_PATH_LENGTH
from replaymesh.model.settings.roles import checked_roles

MAX_FIELDS = 1024
MAX_STAGES = 16
MAX_CAPACITY = 10**12
SELECTORS = ("prioritized", "uniform", "fifo", "lifo", "highest", "lowest")
STAGE_NAME = Setting("string", "", pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)


@explains_arguments
@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """Items with one schema and one set of rules."""

    name: str = setting(
        "string",
        "What clients call the table.",
        "replay",
        pattern=NAME_PATTERN,
        max_length=MAX_NAME_LENGTH,
    )
    capacity: int = setting(
        "integer",
        "Items in the whole buffer. Each shard holds an equal part.",
        live=True,
        minimum=1,
        maximum=MAX_CAPACITY,
    )
    sampler: str = setting("string", "Which items are drawn.", "prioritized", choices=SELECTORS)
    remover: str = setting(
        "string", "Which item leaves when the table is full.", "fifo", choices=SELECTORS
    )
    when_full: str = setting(
        "string", "evict makes room; block makes writers wait.", "evict", choices=("evict", "block")
    )
    alpha: float = setting(
        "number",
        "An item's mass is (abs(priority) + epsilon) ** alpha.",
        0.6,
        live=True,
        minimum=0,
        maximum=5,
    )
    epsilon: float = setting(
        "number",
        "Keeps items of priority 0 drawable: see alpha.",
        1e-6,
        live=True,
        minimum=0,
        maximum=10**9,
    )
    default_priority: str = setting(
        "string",
        "For an item written without a priority. max: the highest set on its shard, else 1."
        " advantage: from lambda_return - value.",
        "max",
        choices=("max", "advantage"),
    )
    priority_decay: float = setting(
        "number",
        "Each draw multiplies the item's mass by this, until its priority is next set.",
        1.0,
        live=True,
        minimum=0,
        maximum=1,
    )
    max_times_sampled: int | None = setting(
        "integer", "An item leaves after this many deliveries.", None, minimum=1, maximum=10**9
    )
    min_size: int = setting(
        "integer",
        "Sampling waits until the whole buffer has first held this many items.",
        1,
        live=True,
        minimum=0,
        maximum=MAX_CAPACITY,
    )
    samples_per_insert: float | None = setting(
        "number",
        "The replay ratio. Writers or samplers wait to keep it.",
        None,
        live=True,
        minimum=0,
        above_minimum=True,
        maximum=10**9,
    )
    tolerance: float | None = setting(
        "number",
        "How many sampled items the ratio may be off by."
        " Default: samplesPerInsert times a tenth of minSize, or times 100, and at least 1024.",
        None,
        live=True,
        minimum=0,
        maximum=10**15,
    )
    item: str = setting(
        "string",
        "What is drawn. A group is the rows of one call of extend.",
        "step",
        choices=("step", "sequence", "episode", "group"),
    )
    n_step: int | None = setting(
        "integer", "Return rewards summed over this many steps.", None, minimum=1, maximum=10_000
    )
    gamma: float = setting(
        "number", "The discount for nStep and tdLambda.", 0.99, minimum=0, maximum=1
    )
    length: int | None = setting(
        "integer", "The steps in a sequence item.", None, minimum=1, maximum=1_000_000
    )
    stride: int = setting(
        "integer", "A sequence starts at every stride-th step.", 1, minimum=1, maximum=1_000_000
    )
    boundary: str = setting(
        "string",
        "At an episode's end, sequences are padded, dropped, or cross into the next. With overhang"
        " they are padded, and go on starting up to its last step.",
        "pad",
        choices=("pad", "drop", "cross", "overhang"),
    )
    td_lambda: float | None = setting(
        "number", "Sequences and episodes gain lambda_return.", None, minimum=0, maximum=1
    )
    max_policy_lag: int | None = setting(
        "integer",
        "Items leave once their policy_version is further than this behind policyTopic's.",
        None,
        live=True,
        minimum=0,
        maximum=10**15,
    )
    policy_topic: str = setting(
        "string", "The topic that maxPolicyLag follows.", "policy", live=True, max_length=256
    )
    spill: bool | None = setting(
        "boolean",
        "Keep large values on the volume, which then bounds the table. Needs storage.",
        None,
    )
    stages: tuple[str, ...] | None = setting(
        "custom", "An item is claimed and updated at each of these, and only then drawn.", None
    )
    max_attempts: int | None = setting(
        "integer",
        "An item is dropped once this many claims of it at one stage have ended with no update.",
        None,
        live=True,
        minimum=1,
        maximum=10**9,
    )
    fields: Mapping[str, Any] = setting(
        "custom", "Settings by dotted path. The first step decides what they leave open.", {}
    )
    roles: dict[str, str] | None = setting(
        "custom", "Gives the reserved meanings, such as the reward's, to other paths.", None
    )

    def __post_init__(self) -> None:
        try:
            check_settings(self)
            object.__setattr__(self, "fields", _checked_fields(self.fields))
            # Unset, it stays out of configs, which release 0.1.0 can then read.
            object.__setattr__(self, "spill", self.spill or None)
            object.__setattr__(self, "roles", checked_roles(self.roles))
            object.__setattr__(self, "stages", _checked_stages(self.stages))
            check_rules(self, TABLE_RULES)
            declarations(self).check(self.stages or ())
        except InvalidInput as error:
            raise InvalidInput(f"table {self.name!r}: {error}") from None


TABLE_RULES = (
    Rule(
        "minSize is above capacity, so sampling could never start",
        lambda t: t.min_size <= t.capacity,
        "self.minSize <= self.capacity",
    ),
    Rule(
        "whenFull: block needs maxTimesSampled, or no item would ever leave",
        lambda t: t.when_full != "block" or t.max_times_sampled is not None,
        "self.whenFull != 'block' || has(self.maxTimesSampled)",
    ),
    Rule(
        "samplesPerInsert is above maxTimesSampled, so the ratio could never be reached",
        lambda t: (t.samples_per_insert or 0) <= (t.max_times_sampled or float("inf")),
        "!has(self.samplesPerInsert) || !has(self.maxTimesSampled)"
        " || double(self.samplesPerInsert) <= double(self.maxTimesSampled)",
    ),
    Rule(
        "tolerance needs samplesPerInsert",
        lambda t: t.tolerance is None or t.samples_per_insert is not None,
        "!has(self.tolerance) || has(self.samplesPerInsert)",
    ),
    Rule(
        "nStep needs item: step; a sequence or an episode has tdLambda instead",
        lambda t: t.n_step is None or t.item == "step",
        "!has(self.nStep) || self.item == 'step'",
    ),
    Rule(
        "item: sequence needs length",
        lambda t: t.item != "sequence" or t.length is not None,
        "self.item != 'sequence' || has(self.length)",
    ),
    Rule(
        "length, stride and boundary need item: sequence",
        lambda t: t.item == "sequence" or (t.length, t.stride, t.boundary) == (None, 1, "pad"),
        "self.item == 'sequence'"
        " || (!has(self.length) && self.stride == 1 && self.boundary == 'pad')",
    ),
    Rule(
        "tdLambda needs item: sequence or item: episode",
        lambda t: t.td_lambda is None or t.item in ("sequence", "episode"),
        "!has(self.tdLambda) || self.item in ['sequence', 'episode']",
    ),
    Rule(
        "defaultPriority: advantage needs tdLambda",
        lambda t: t.default_priority != "advantage" or t.td_lambda is not None,
        "self.defaultPriority != 'advantage' || has(self.tdLambda)",
    ),
    Rule(
        "priorityDecay needs sampler: prioritized",
        lambda t: t.priority_decay == 1 or t.sampler == "prioritized",
        "double(self.priorityDecay) == 1.0 || self.sampler == 'prioritized'",
    ),
    Rule(
        "a field with at: first needs item: sequence",
        lambda t: t.item == "sequence" or not any(f.at for f in t.fields.values()),
        "self.item == 'sequence' || !has(self.fields)"
        " || self.fields.all(path, !has(self.fields[path].at))",
    ),
    Rule(
        "a field with nStep needs a table with nStep",
        lambda t: t.n_step is not None or not any(f.n_step for f in t.fields.values()),
        "has(self.nStep) || !has(self.fields)"
        " || self.fields.all(path, !has(self.fields[path].nStep))",
    ),
    Rule(
        "a field with future needs item: step, and no maxTimesSampled",
        lambda t: (t.item == "step" and t.max_times_sampled is None) or not has_future(t),
        "(self.item == 'step' && !has(self.maxTimesSampled)) || !has(self.fields)"
        " || self.fields.all(path, !has(self.fields[path].future) || !self.fields[path].future)",
    ),
    Rule(
        "stages need item: step or item: group, and cannot be used with nStep or spill",
        lambda t: not t.stages or (t.item in ("step", "group") and not (t.n_step or t.spill)),
        "!has(self.stages) || size(self.stages) == 0 || (self.item in ['step', 'group']"
        " && !has(self.nStep) && !(has(self.spill) && self.spill))",
    ),
    Rule(
        "maxAttempts needs stages",
        lambda t: t.max_attempts is None or bool(t.stages),
        "!has(self.maxAttempts) || (has(self.stages) && size(self.stages) > 0)",
    ),
    Rule(
        "a shared field needs item: group",
        lambda t: t.item == "group" or not any(f.shared for f in t.fields.values()),
        "self.item == 'group' || !has(self.fields)"
        " || self.fields.all(path, !has(self.fields[path].shared) || !self.fields[path].shared)",
    ),
)

LIVE_SETTINGS = tuple(f.name for f in dataclasses.fields(Table) if f.metadata["setting"].live)


def _checked_fields(given: object, camel: bool | None = None) -> dict[str, Field]:
    if (fields := as_mapping(given)) is None or len(fields) > MAX_FIELDS:
        raise InvalidInput(f"fields must map at most {MAX_FIELDS} dotted paths to their settings")
    checked = {}
    for path, field in fields.items():
        path = dotted_key(path) or path
        if path in checked:
            raise InvalidInput(f"fields names {path!r} twice")
        if not isinstance(path, str) or not 0 < len(path) <= MAX_PATH_LENGTH:
            raise InvalidInput(
                f"a path in fields must be text of 1 to {MAX_PATH_LENGTH} characters,"
                f" got {shown(path)}"
            )
        try:
            if not isinstance(field, Field):
                field = Field(
                    **keyword_arguments(Field, {} if field is None else field, camel=camel)
                )
        except InvalidInput as error:
            raise InvalidInput(f"field {path!r}: {error}") from None
        checked[path] = field
    return checked


def _checked_stages(given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not isinstance(names := unwrapped(given), list) or len(names) > MAX_STAGES:
        raise InvalidInput(
            f"stages must be a list of at most {MAX_STAGES} names, got {shown(given)}"
        )
    stages = tuple(STAGE_NAME.checked("a name in stages", name) for name in names)
    if len(set(stages)) < len(stages):
        raise InvalidInput(f"stages has a name twice: {list(stages)}")
    return stages or None


def table_from_manifest(entry: object) -> Table:
    """Build a table from one entry of a manifest's `spec.tables`."""
    try:
        arguments = keyword_arguments(Table, entry, camel=True)
        if "fields" in arguments:
            arguments["fields"] = _checked_fields(arguments["fields"], camel=True)
    except InvalidInput as error:
        name = entry.get("name", "replay") if isinstance(entry, Mapping) else "replay"
        raise InvalidInput(f"table {name!r}: {error}") from None
    return Table(**arguments)


def table_to_manifest(table: Table) -> dict[str, Any]:
    """The reverse of `table_from_manifest`, as JSON-ready values."""
    entry = {camel_case(k): v for k, v in dataclasses.asdict(table).items() if v is not None}
    if table.stages:
        entry["stages"] = list(table.stages)
    entry["fields"] = {
        path: {
            camel_case(k): list(v) if k == "shape" else v for k, v in field.items() if v is not None
        }
        for path, field in entry["fields"].items()
    }
    return entry


def fixed_differences(old: Table, new: Table) -> list[str]:
    """The settings, in camelCase, that differ although they cannot change live."""
    names = (f.name for f in dataclasses.fields(Table) if f.name not in LIVE_SETTINGS)
    return [camel_case(name) for name in names if getattr(old, name) != getattr(new, name)]


def ratio_tolerance(table: Table) -> float:
    """`tolerance`, with its default filled in."""
    if table.tolerance is not None:
        return table.tolerance
    return max(1024.0, (table.samples_per_insert or 0.0) * max(100.0, table.min_size / 10))


def declarations(table: Table) -> Declarations:
    return Declarations(table.fields, table.roles, bool(table.n_step), has_episodes(table))


def next_pattern(table: Table) -> str:
    return declarations(table).next_pattern


def spans_steps(table: Table) -> bool:
    """Whether an item shows several steps of a stream, so that their order matters."""
    return awaits_episodes(table) or (table.length or table.n_step or 1) > 1 or _stacks(table)


def has_episodes(table: Table) -> bool:
    """If not, no field is an end flag, and `next_` fields are like any others."""
    return table.item != "group" and not table.stages


def has_any_length(table: Table) -> bool:
    """Whether a batch has its items' steps end to end."""
    return table.item in ("episode", "group")


def has_future(table: Table) -> bool:
    return any(field.future for field in table.fields.values())


def has_mutable(table: Table) -> bool:
    return any(field.mutable for field in table.fields.values())


def awaits_episodes(table: Table) -> bool:
    """Whether an item exists only once its episode has ended."""
    return table.item == "episode" or has_future(table)


def has_fixed_length(table: Table) -> bool:
    """Whether all items show as many steps."""
    return table.item == "step" or table.boundary in ("drop", "cross")


def needs_episode_ends(table: Table) -> bool:
    """Whether what an item shows depends on where episodes end."""
    if table.n_step or table.td_lambda is not None or _stacks(table):
        return True
    return spans_steps(table) and table.boundary != "cross"


def _stacks(table: Table) -> bool:
    return any((field.stack or 1) > 1 for field in table.fields.values())


def is_ordered(table: Table) -> bool:
    return table.sampler not in ("prioritized", "uniform")


def draws_distinct(table: Table) -> bool:
    """Whether a batch never holds an item twice."""
    return table.max_times_sampled is not None or is_ordered(table)


def block_items(table: Table, shards: int, streams: int) -> int:
    """How many items a block should hold, from a writer with this many streams.

    A block is freed with its last item, or else must be rebuilt without the steps that have left.
    To spare that work, all of a writer's open blocks together are a small part of the shard.
    """
    part = table.capacity // shards
    most = 1024 if shards == 1 or part >= 2**20 else 256
    return max(1 if has_any_length(table) else 8, min(most, part // (16 * streams)))


def is_queue_in_order(table: Table) -> bool:
    """Whether items are used up in order of age, which holds only among those of one shard."""
    return table.max_times_sampled is not None and table.sampler in ("fifo", "lifo")


def holds_writers_back(table: Table) -> bool:
    """Whether a writer may have to wait for a sampler."""
    return table.when_full == "block" or table.samples_per_insert is not None
