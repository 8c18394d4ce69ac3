"""Small documents from files, peers and tables. Each is read, or refused with its reader's error.

A part's head names the reader.
"""

import contextlib
import dataclasses
import warnings

import msgspec
import numpy as np

import replaymesh as rm
from replaymesh._manifest import read_manifest
from replaymesh._parquet import format as parquet_format
from replaymesh.model import jpeg, texts
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput, ProtocolError
from replaymesh.model.inventory import Inventory, TableInventory
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import Schema
from replaymesh_shard.inventory_file import InventoryFile
from tests.fuzz import samples
from tests.fuzz.wire_target import new_shard
from tests.storage.embedded import config_of

_MANIFEST = """\
apiVersion: replaymesh.dev/v1alpha1
kind: ReplayBuffer
metadata: {name: pong, labels: {"team": "a"}}
spec:
  shards: 2
  memory: "1Gi"
  tables:
    - &first {name: "replay", capacity: 1000, nStep: 3, fields: {obs: {stack: 4, compress: true}}}
    - <<: *first
      name: other
      alpha: 0.5
---
{kind: List, items: [{kind: "Secret"}]}
"""
_FRAME = np.arange(16 * 8 * 3).astype(np.uint8).reshape(16, 8, 3)


def _config(text):
    with contextlib.suppress(InvalidInput):
        written = BufferConfig.from_json(text).to_json()
        assert BufferConfig.from_json(written).to_json() == written


def _schema(text):
    with contextlib.suppress(ProtocolError):
        schema = Schema.from_json(text.decode(errors="replace"))
        assert Schema.from_json(schema.to_json()) == schema
        for table in samples.TABLES:
            with contextlib.suppress(InvalidInput):
                TableLayout(table, schema).project(None)


def _parquet_note(text):
    with contextlib.suppress(InvalidInput):
        exported = parquet_format.read_note({b"replaymesh": text})
        assert exported.difference_from(exported) is None


def _inventory(text):
    with samples.scratch_file("inventory.json", text) as path, samples.no_logging():
        InventoryFile(path).read(samples.CONFIG.uid, 0)


def _manifest(text):
    with samples.scratch_file("buffer.yaml", text) as path, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.suppress(InvalidInput):
            read_manifest(path, for_cluster=False)


def _json_cell(text):
    with contextlib.suppress(ProtocolError):
        texts.decode_json(text.decode(errors="replace"))


def _list_cell(stored):
    for as_text in (False, True):
        with contextlib.suppress(ProtocolError):
            lists = texts.decode_lists([stored, b""], as_text)
            assert lists.lengths.sum() == len(lists.values)


def _jpeg(data):
    with contextlib.suppress(InvalidInput):
        jpeg.shape_in_header(data)
    form, dark, light = jpeg.Format(_FRAME.shape), np.zeros_like(_FRAME), np.full_like(_FRAME, 255)
    form.decode(form.encode(_FRAME, 90))  # so that it knows a header
    with contextlib.suppress(ValueError):
        form.decode(data, dark)
        form.decode(data, light)
        assert (dark == light).all()


_READERS = {
    b"config": _config,
    b"schema": _schema,
    b"parquet": _parquet_note,
    b"inventory": _inventory,
    b"manifest": _manifest,
    b"json": _json_cell,
    b"list": _list_cell,
    b"jpeg": _jpeg,
}


def _documents():
    for table in samples.TABLES:
        yield b"config", config_of(table).to_json().encode()
        state = new_shard(None)
        samples.fill(samples.seeded_clients_of(state)[table.name])
        layout = state.part(table.name).layout
        yield b"schema", layout.schema.to_json().encode()
    yield b"parquet", parquet_format.file_schema(layout).metadata[b"replaymesh"]
    small = config_of(rm.Table(name="steps", capacity=6))
    rare = {"default_table": "steps", "volume_bytes": 1, "replaced": (2,), "removed": (("a", 1),)}
    yield b"config", dataclasses.replace(small, **rare).to_json().encode()
    tables = {"steps": TableInventory(size=1, bytes=2, arrived=3, lost=0)}
    inventory = Inventory(ordinal=0, config=small.to_json(), bytes=2, tables=tables)
    yield b"inventory", msgspec.json.encode(inventory)
    yield b"manifest", _MANIFEST.encode()
    yield b"json", texts.encode_json([{"role": "user", "turn": 1.5}, None])
    yield b"list", texts.encode_list(["é", "", "word"], str)
    yield b"jpeg", jpeg.Format(_FRAME.shape).encode(_FRAME, 90)


def seeds():
    return (samples.join([document]) for document in _documents())


def check(data):
    for name, document in samples.split(data):
        if name in _READERS:
            _READERS[name](document)
