"""What `serve` is asked to run: tables, or a manifest in a file or in a mapping."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from replaymesh._manifest import Manifest, manifest_of, read_manifest
from replaymesh.model.arrays import describe
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.declaration import camel_case
from replaymesh.model.settings.resource import spec_from_manifest
from replaymesh.model.settings.table import Table

_NAME = "local"


def read_declared(given: object) -> Manifest:
    """A mapping is a whole manifest, its `spec`, or one table."""
    if isinstance(given, Manifest):
        return given
    if isinstance(given, str | bytes | os.PathLike):
        return read_manifest(given, for_cluster=False)
    try:
        spec = _plain(given)
    except Exception as error:  # OmegaConf resolves a value as it is read, which may fail.
        raise InvalidInput(f"the settings cannot be read: {error}") from None
    if isinstance(spec, dict) and not spec.keys().isdisjoint(("apiVersion", "kind", "spec")):
        return manifest_of(spec)
    if not (isinstance(spec, dict) and "tables" in spec):
        spec = {"tables": spec if isinstance(spec, list) else [spec]}
    spec = _in_camel_case(spec)
    tables = spec["tables"]
    if not isinstance(tables, list) or not all(isinstance(t, Table | dict) for t in tables):
        raise InvalidInput(
            "serve takes a list of rm.Table or of mappings of settings, a manifest, or a"
            f" manifest's path; got {describe(given)}"
        )
    spec["tables"] = [_table_in_camel_case(table) for table in tables]
    return Manifest(_NAME, spec_from_manifest(spec), has_shards=spec.get("shards") is not None)


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(each) for each in value]
    return value


def _table_in_camel_case(table: Any) -> Any:
    table = _in_camel_case(table)
    if isinstance(table, dict) and isinstance(fields := table.get("fields"), dict):
        table["fields"] = {path: _in_camel_case(field) for path, field in fields.items()}
    return table


def _in_camel_case(settings: Any) -> Any:
    """A program's config may spell settings as `rm.Table` does, or as a manifest does."""
    if not isinstance(settings, dict):
        return settings
    spelt = {}
    for key, value in settings.items():
        if (name := camel_case(str(key))) in spelt:
            raise InvalidInput(f"{name} is given twice, in two spellings; keep one")
        spelt[name] = value
    return spelt
