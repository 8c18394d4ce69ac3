"""ReplayMesh, through its public API only, with one shard and a token."""

from __future__ import annotations

import json
import os
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import replaymesh as rm
from benchmarks.contenders.queues.base import TIMEOUT, PipelineClient, Queue
from benchmarks.rollouts import BATCH, COMPLETIONS, STAGES, WAVE, Columns, joined
from benchmarks.workloads import WrongData, expect

_BY_TOKEN = {"tokens": "int32", "log_probs": "float32", "mask": "bool"}


def table(is_pipeline: bool) -> dict[str, Any]:
    fields = {name: {"dtype": dtype, "ragged": True} for name, dtype in _BY_TOKEN.items()}
    fields["reward"] = {"dtype": "float32"}
    settings = {"item": "group", "capacity": 3 * WAVE, "sampler": "fifo", "fields": fields}
    if is_pipeline:
        settings["stages"] = list(STAGES)
        for stage, (_, written) in STAGES.items():
            for name in fields.keys() & written:
                fields[name]["stage"] = stage
        fields["prompt"] = {"dtype": "int32", "ragged": True, "shared": True}
    return settings | {"maxTimesSampled": 1, "whenFull": "block"}


def _values(columns: Columns) -> dict[str, Any]:
    if "prompt" in columns:
        return {"prompt": columns["prompt"], "n": np.arange(COMPLETIONS)}
    return {
        name: rm.Ragged(column, columns["lengths"]) if name in _BY_TOKEN else column
        for name, column in columns.items()
        if name != "lengths"
    }


def _columns(batch: Any) -> Columns:
    columns = {}
    for name, value in batch.data.items():
        if isinstance(value, rm.Ragged):
            lengths = "prompt_length" if name == "prompt" else "lengths"
            expect(
                f"the lengths of {name}", columns.setdefault(lengths, value.lengths), value.lengths
            )
        columns[name] = value.values if isinstance(value, rm.Ragged) else value
    return columns


class OurClient(PipelineClient):
    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def pack(self, groups: Sequence[Columns]) -> Any:
        return list(map(_values, groups))

    def pack_stage(self, groups: Sequence[Columns]) -> Any:
        return _values(joined(groups))

    def put(self, puts: Sequence[Any]) -> None:
        for groups in puts:
            for group in groups:
                self._buffer.extend(group)
            self._buffer.flush()

    def work(self, stage: str, size: int, answer: Callable[[Columns], Any]) -> None:
        fields = [name for name in STAGES[stage][0] if name in ("prompt", *_BY_TOKEN)]
        for _ in range(WAVE // size):
            work = self._buffer.claim(stage, size, fields=fields, timeout=TIMEOUT)
            if self._buffer.update(work.ids, answer(_columns(work))) != size:
                raise WrongData("an update did not count")

    def take(self, fields: Sequence[str], use: Callable[[Columns], object]) -> None:
        for _ in range(WAVE // BATCH):
            batch = self._buffer.sample(BATCH, lease=TIMEOUT, timeout=TIMEOUT)
            use(_columns(batch))
            if self._buffer.ack(batch.ids) != BATCH:
                raise WrongData("an acknowledgement did not count")

    def held(self) -> int:
        return len(self._buffer)


class Ours(Queue):
    def start(self) -> Mapping[str, str]:
        manifest = {
            "apiVersion": "replaymesh.dev/v1alpha1",
            "kind": "ReplayBuffer",
            "metadata": {"name": "bench"},
            "spec": {"shards": 1, "memory": self.setup.memory, "tables": [table(self.is_pipeline)]},
        }
        path = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory())) / "bench.yaml"
        path.write_text(json.dumps(manifest))
        server = self.cleanup.enter_context(rm.serve(str(path), token=secrets.token_hex(16)))
        self.server_pids = list(server.pids)
        return dict(server.environment)

    def connect(self, address: Mapping[str, str]) -> OurClient:
        os.environ.update(address)
        return OurClient(self.cleanup.enter_context(rm.connect()))
