"""Generates the CustomResourceDefinition from the declared settings: `make crd`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import yaml

from replaymesh import _manifest as manifest
from replaymesh.model.config import MAX_TABLES
from replaymesh.model.settings import expose, metadata, recovery, roles
from replaymesh.model.settings import resource as spec
from replaymesh.model.settings import table as settings
from replaymesh.model.settings.declaration import Rule, Setting, camel_case
from replaymesh.model.settings.field import FIELD_RULES, MAX_AXES, Field
from replaymesh_operator import crd_status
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
    return {k: v for k, v in (schema | {"x-kubernetes-validations": rules}).items() if v}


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
        # Not a list of type set, whose order would not count when it is compared or merged.
        "x-kubernetes-validations": [
            _rule("self.all(a, self.exists_one(b, a == b))", "stages has a name twice")
        ],
    }
    custom = {"fields": fields, "roles": _roles(), "stages": stages}
    return _object(settings.Table, custom, _rules(settings.TABLE_RULES) + fixed)


def _entries(name: str, value: Json) -> Json:
    """Labels or annotations."""
    return {
        "type": "object",
        "maxProperties": metadata.MAX_ENTRIES,
        "additionalProperties": {"type": "string", **value},
        "x-kubernetes-validations": [_rule(metadata.KEY_CEL, metadata.key_message(name))],
    }


_ANNOTATIONS = _entries("annotations", {"maxLength": metadata.MAX_ANNOTATION_LENGTH})
_LABELS = _entries(
    "labels", {"maxLength": metadata.MAX_LABEL_LENGTH, "pattern": metadata.LABEL_PATTERN}
)
_POD_TEMPLATE = {
    "type": "object",
    "properties": {
        part: {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        for part in ("metadata", "spec")
    },
}


def _expose() -> Json:
    custom: dict[str, Json] = {
        "annotations": _ANNOTATIONS,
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
    inherited = {"labels": _LABELS, "annotations": _ANNOTATIONS}
    location_rules, template = _rules(recovery.LOCATION_RULES), {"podTemplate": _POD_TEMPLATE}
    custom: dict[str, Json] = {
        "memory": _QUANTITY,
        "storage": _object(spec.Storage, {"size": _QUANTITY}, storage_rules),
        "expose": _expose(),
        "podTemplate": _POD_TEMPLATE,
        "allowedNamespaces": {
            "type": "array",
            "maxItems": spec.MAX_ALLOWED_NAMESPACES,
            "items": _scalar(spec.NAMESPACE),
        },
        "inheritedMetadata": _object(metadata.InheritedMetadata, inherited, []),
        "recovery": _object(recovery.Recovery, {}, []),
        "backup": _object(
            recovery.Backup, template, location_rules + _rules(recovery.BACKUP_RULES)
        ),
        "initFrom": _object(recovery.Location, template, location_rules),
        "tables": {
            "type": "array",
            "minItems": 1,
            "maxItems": MAX_TABLES,
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["name"],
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
        _rule(
            "!has(self.initFrom) || has(oldSelf.initFrom)",
            "initFrom cannot be added to a buffer that exists: use `replaymesh load`",
        ),
        _fixed("encryption", _NEW_BUFFER),
        _rule(
            "has(self.storage) == has(oldSelf.storage)",
            f"storage cannot be added or removed: {_NEW_BUFFER}",
        ),
    ]
    described = {"description": "The shards to run, and the tables that they hold."}
    return described | _object(spec.BufferSpec, custom, rules)


def definition() -> Json:
    name_rule = (
        f"size(self.metadata.name) <= {manifest.MAX_NAME_LENGTH}"
        f" && self.metadata.name.matches('{manifest.NAME_PATTERN}')"
    )
    schema = {
        "description": "An experience replay buffer, sharded over pods.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": _spec(), "status": crd_status.schema()},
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
                    "additionalPrinterColumns": crd_status.columns(),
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
