"""Generates the CustomResourceDefinition from the declared settings: `make crd`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import yaml

from replaymesh import _manifest as manifest
from replaymesh.model.config import MAX_TABLES
from replaymesh.model.settings import expose, roles
from replaymesh.model.settings import resource as spec
from replaymesh.model.settings import table as settings
from replaymesh.model.settings.declaration import Rule, Setting, camel_case
from replaymesh.model.settings.field import FIELD_RULES, MAX_AXES, Field
from replaymesh_operator.names import REPLAY_BUFFER, Json

_QUANTITY = {"x-kubernetes-int-or-string": True, "pattern": spec.QUANTITY_PATTERN, "maxLength": 32}
_NEW_BUFFER = "make a new ReplayBuffer, and carry the data over with `replaymesh save` and `load`"


def _rule(cel: str, message: str) -> Json:
    return {"rule": cel, "message": message}


def _rules(rules: Iterable[Rule]) -> list[Json]:
    return [_rule(rule.cel, rule.message) for rule in rules]


def _fixed(name: str, cure: str) -> Json:
    # On the parent, since a rule on the setting itself is skipped when it is added or removed.
    cel = f"has(self.{name}) ? has(oldSelf.{name}) && self.{name} == oldSelf.{name}"
    return _rule(f"{cel} : !has(oldSelf.{name})", f"{name} cannot be changed: {cure}")


def _scalar(setting: Setting) -> Json:
    schema = {
        "type": setting.kind,
        "format": "int64" if setting.kind == "integer" else None,
        "minimum": setting.minimum,
        "exclusiveMinimum": setting.above_minimum or None,
        "maximum": setting.maximum,
        "enum": list(setting.choices) or None,
        "pattern": setting.pattern,
        "minLength": 1 if setting.max_length else None,
        # The API server prices a rule by the longest text that it might see.
        "maxLength": setting.max_length or max(map(len, setting.choices), default=None),
    }
    return {key: value for key, value in schema.items() if value is not None}


def _object(cls: Any, custom: dict[str, Json], rules: list[Json]) -> Json:
    """The schema of a settings class. `custom` has those of the settings that it checks itself."""
    properties, required = {}, []
    for field in dataclasses.fields(cls):
        name, setting = camel_case(field.name), field.metadata["setting"]
        live = " Changes without a restart." if setting.live else ""
        schema = custom[name] if setting.kind == "custom" else _scalar(setting)
        properties[name] = {"description": setting.description + live, **schema}
        if field.default_factory is not dataclasses.MISSING:
            properties[name]["default"] = field.default_factory()
        elif field.default is dataclasses.MISSING:
            required.append(name)
        elif field.default is not None:
            properties[name]["default"] = field.default
    schema = {"type": "object", "required": required, "properties": properties}
    return {k: v for k, v in schema.items() if v} | {"x-kubernetes-validations": rules}


def _roles() -> Json:
    spellings = {role: role for role in roles.ROLES} | roles.ALIASES
    properties = {
        name: {"description": roles.ROLES[role].description, **_scalar(roles.ROLES[role])}
        for name, role in spellings.items()
    }
    paths = [name for name, role in spellings.items() if role in roles.PATH_ROLES]
    are_distinct = " && ".join(
        f"!(has(self.{one}) && has(self.{other}) && self.{one} == self.{other})"
        for one, other in itertools.combinations(paths, 2)
    )
    rules = [_rule(are_distinct, roles.SAME_PATH_MESSAGE)] + [
        _rule(f"!(has(self.{alias}) && has(self.{role}))", f"roles names {role} twice")
        for alias, role in roles.ALIASES.items()
    ]
    return {"type": "object", "properties": properties, "x-kubernetes-validations": rules}


def _table() -> Json:
    axis = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}
    lossless = ["auto", True, False]
    custom = {
        "shape": {"type": "array", "maxItems": MAX_AXES, "items": axis},
        # A schema has no type for "a boolean or a word".
        "compress": {"x-kubernetes-preserve-unknown-fields": True, "enum": [*lossless, "jpeg"]},
    }
    # CEL cannot read a setting that has no type, so these conditions are in the schema.
    image = {
        "compress": {"enum": ["jpeg"]},
        "dtype": {"enum": ["uint8"]},
        "ragged": {"enum": [False]},
        "shape": {"minItems": 2, "maxItems": 3},
    }
    other = {"properties": {"compress": {"enum": lossless}}, "not": {"required": ["quality"]}}
    one_field = _object(Field, custom, _rules(FIELD_RULES))
    fields = {
        "type": "object",
        "maxProperties": settings.MAX_FIELDS,
        "additionalProperties": one_field | {"anyOf": [{"properties": image}, other]},
    }
    fixed = [
        _fixed(camel_case(field.name), "add a table of another name with the new settings")
        for field in dataclasses.fields(settings.Table)
        if field.name not in (*settings.LIVE_SETTINGS, "name")
    ]
    stages = {
        "type": "array",
        "maxItems": settings.MAX_STAGES,
        "items": _scalar(settings.STAGE_NAME),
    }
    custom = {"fields": fields, "roles": _roles(), "stages": stages}
    return _object(settings.Table, custom, _rules(settings.TABLE_RULES) + fixed)


def _expose() -> Json:
    custom: dict[str, Json] = {
        "annotations": {
            "type": "object",
            "maxProperties": expose.MAX_ANNOTATIONS,
            "additionalProperties": {"type": "string", "maxLength": expose.MAX_ANNOTATION_LENGTH},
            "x-kubernetes-validations": [_rule(expose.KEY_CEL, expose.KEY_MESSAGE)],
        },
        "sourceRanges": {
            "type": "array",
            "maxItems": expose.MAX_SOURCE_RANGES,
            "items": {"type": "string", "pattern": expose.RANGE_PATTERN, "maxLength": 18},
        },
    }
    return _object(expose.Expose, custom, _rules(expose.EXPOSE_RULES))


def _spec() -> Json:
    storage_rules = [
        _rule(
            "type(self.size) == int ? self.size > 0"
            " : quantity(self.size).isGreaterThan(quantity('0'))",
            "size must be above 0",
        ),
        _fixed("storageClassName", _NEW_BUFFER),
    ]
    kept = _rule(
        "oldSelf.all(old, self.exists(table, table.name == old.name))",
        "a table cannot be removed or renamed: keep it, and empty it with clear();"
        " or make a new ReplayBuffer",
    )
    custom: dict[str, Json] = {
        "memory": _QUANTITY,
        "storage": _object(spec.Storage, {"size": _QUANTITY}, storage_rules),
        "expose": _expose(),
        "podTemplate": {
            "type": "object",
            "properties": {
                part: {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                for part in ("metadata", "spec")
            },
        },
        "tables": {
            "type": "array",
            "minItems": 1,
            "maxItems": MAX_TABLES,
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["name"],
            "x-kubernetes-validations": [kept],
            "items": _table(),
        },
    }
    rules = [
        *_rules(spec.SPEC_RULES + spec.CLUSTER_RULES),
        _rule(
            "self.tables.all(table, table.capacity >= self.shards)",
            "a table's capacity is below shards, so a shard would hold nothing",
        ),
        {
            "rule": "!has(self.defaultTable) || self.tables.exists(t, t.name == self.defaultTable)",
            "messageExpression": '"defaultTable \'" + self.defaultTable + "\' is no table"',
        },
        _fixed("encryption", _NEW_BUFFER),
        _rule(
            "has(self.storage) == has(oldSelf.storage)",
            f"storage cannot be added or removed: {_NEW_BUFFER}",
        ),
    ]
    described = {"description": "The shards to run, and the tables that they hold."}
    return described | _object(spec.BufferSpec, custom, rules)


def _value(kind: str, description: str, **more: Any) -> Json:
    width = {"format": "int64"} if kind == "integer" else {}
    return {"description": description, "type": kind, **width, **more}


def _keyed_list(description: str, key: str, **properties: Json) -> Json:
    entry = {"type": "object", "required": [key], "properties": properties}
    keyed = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return _value("array", description, items=entry, **keyed)


def _status() -> Json:
    membership = {
        "uid": _value("string", "What the data is stamped with."),
        "shards": _value("integer", "Ordinals below this take writes."),
        "members": _value("integer", "Ordinals below this may hold items."),
        "retired": _value("integer", "Ordinals from members up to this are being removed."),
        "epoch": _value("integer", "The version of the shards' config."),
        "digest": _value("string", "A digest of that config."),
    }
    properties = {
        "conditions": _keyed_list(
            "Ready: every shard serves. Settled: all of the spec is in effect."
            " Degraded: a shard was OOM-killed or cannot write.",
            "type",
            type=_value("string", "Ready, Settled or Degraded."),
            status=_value("string", "True or False."),
            reason=_value("string", "The cause, in one word."),
            message=_value("string", "What is wrong, and what to do."),
            observedGeneration=_value("integer", "The generation that was judged."),
            lastTransitionTime=_value("string", "When status last changed.", format="date-time"),
        ),
        "observedGeneration": _value("integer", "The generation that this status describes."),
        "address": _value("string", "Where clients connect."),
        "externalAddress": _value(
            "string", "Where clients outside the cluster connect, once expose has an address."
        ),
        "endpoints": _value("array", "Each shard's address.", items={"type": "string"}),
        "shards": _value("integer", "The shards that belong to the buffer now."),
        "readyShards": _value("integer", "How many of them are serving."),
        "selector": _value("string", "The label selector of the shards' pods."),
        "items": _value("integer", "The items in all tables."),
        "tables": _keyed_list(
            "Each table, as counted when all shards last answered.",
            "name",
            name=_value("string", "The table's name."),
            size=_value("integer", "The items that it holds."),
            capacity=_value("integer", "The items that it may hold."),
            bytes=_value("integer", "The memory that they take."),
        ),
        "membership": _value(
            "object",
            "The operator's own record of a resize, for no one else to rely on.",
            required=list(membership),
            properties=membership,
        ),
    }
    return _value("object", "What the operator last saw.", properties=properties)


def _columns() -> list[Json]:
    def condition(kind: str, part: str) -> str:
        return f'.status.conditions[?(@.type=="{kind}")].{part}'

    columns = [
        ("Ready", "string", condition("Ready", "status"), 0),
        ("Shards", "integer", ".spec.shards", 0),
        ("Serving", "integer", ".status.readyShards", 0),
        ("Items", "integer", ".status.items", 0),
        ("Memory", "string", ".spec.memory", 0),
        ("State", "string", condition("Settled", "reason"), 0),
        ("Age", "date", ".metadata.creationTimestamp", 0),
        ("Address", "string", ".status.address", 1),
        ("External", "string", ".status.externalAddress", 1),
        ("Message", "string", condition("Settled", "message"), 1),
    ]
    return [dict(zip(("name", "type", "jsonPath", "priority"), c, strict=True)) for c in columns]


def definition() -> Json:
    name_rule = (
        f"size(self.metadata.name) <= {manifest.MAX_NAME_LENGTH}"
        f" && self.metadata.name.matches('{manifest.NAME_PATTERN}')"
    )
    schema = {
        "description": "An experience replay buffer, sharded over pods.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": _spec(), "status": _status()},
        "x-kubernetes-validations": [_rule(name_rule, manifest.NAME_MESSAGE)],
    }
    scale = {
        "specReplicasPath": ".spec.shards",
        "statusReplicasPath": ".status.shards",
        "labelSelectorPath": ".status.selector",
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{REPLAY_BUFFER.plural}.{manifest.GROUP}",
            # Deleting the CRD would delete every buffer.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": manifest.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": manifest.KIND,
                "plural": REPLAY_BUFFER.plural,
                "singular": manifest.KIND.lower(),
                "shortNames": ["rb"],
            },
            "versions": [
                {
                    "name": manifest.VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, "scale": scale},
                    "additionalPrinterColumns": _columns(),
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def as_yaml() -> str:
    header = "# Generated from the settings by `make crd`. Do not edit.\n"
    return header + yaml.safe_dump(definition(), sort_keys=False, width=100)


if __name__ == "__main__":
    print(as_yaml(), end="")
