"""What `serve` is asked to run: tables, or a manifest in a file or in a mapping."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from replaymesh._manifest import Manifest, manifest_of, read_manifest
from replaymesh.model.arrays import describe
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.declaration import keyword_arguments
from replaymesh.model.settings.resource import BufferSpec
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
    tables = spec["tables"]
    if not isinstance(tables, list) or not all(isinstance(t, Table | dict) for t in tables):
        raise InvalidInput(
            "serve takes a list of rm.Table or of mappings of settings, a manifest, or a"
            f" manifest's path; got {describe(given)}"
        )
    spec["tables"] = [t if isinstance(t, Table) else _built(Table, t) for t in tables]
    return Manifest(_NAME, _built(BufferSpec, spec), has_shards=spec.get("shards") is not None)


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(each) for each in value]
    return value


def _built(cls: Any, settings: object) -> Any:
    """A program's config may spell settings as `rm.Table` does, or as a manifest does."""
    return cls(**keyword_arguments(cls, settings, camel=None))
