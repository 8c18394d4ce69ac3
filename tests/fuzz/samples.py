"""Small tables of every kind, and real traffic for them, which the targets take as seeds."""

import contextlib
import functools
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import replaymesh as rm
from replaymesh.model import _store
from replaymesh.model.budget import Budget
from replaymesh.model.config import BufferConfig
from replaymesh.model.schema import Schema
from tests.storage.embedded import clients_of, config_of

BUDGET = Budget(store_bytes=4 << 20, transit_bytes=1 << 20)
#: Fixed, so that the ids in a seed mean the same in every run.
UNIX_TIME = 1_800_000_000
#: An input is a list of parts, each a head and a payload. Lengths would not survive mutation.
_BETWEEN_PARTS, _BEFORE_PAYLOAD = b"<part>", b"<load>"
#: Syncing to a real disk would take most of the time.
_SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None

TABLES = (
    rm.Table(name="steps", capacity=6, n_step=2, fields={"obs": {"stack": 2, "compress": True}}),
    rm.Table(
        name="windows", capacity=6, item="sequence", length=3, td_lambda=0.9, remover="lowest"
    ),
    rm.Table(name="episodes", capacity=6, item="episode", max_policy_lag=2, sampler="uniform"),
    rm.Table(name="queue", capacity=20, sampler="fifo", max_times_sampled=1, when_full="block"),
    rm.Table(
        name="latents",
        capacity=6,
        item="sequence",
        length=3,
        boundary="overhang",
        fields={"latent": {"mutable": True}},
    ),
    rm.Table(name="goals", capacity=6, fields={"obs": {"future": True, "compress": True}}),
    rm.Table(
        name="groups",
        item="group",
        capacity=20,
        sampler="fifo",
        max_times_sampled=2,
        when_full="block",
        stages=["generate", "score"],
        max_attempts=2,
        fields={
            "chat": {"dtype": "json", "shared": True},
            "tokens": {"dtype": "int32", "ragged": True, "stage": "generate"},
            "score": {"dtype": "float32", "shared": True, "stage": "score"},
        },
    ),
)
CONFIG = config_of(*TABLES)


def join(parts):
    return _BETWEEN_PARTS.join(bytes(head) + _BEFORE_PAYLOAD + bytes(load) for head, load in parts)


def split(data):
    return [part.partition(_BEFORE_PAYLOAD)[::2] for part in data.split(_BETWEEN_PARTS)]


@contextlib.contextmanager
def remembering_configs():
    """Most inputs leave these texts alone, and checking them again would take most of the time."""
    with contextlib.ExitStack() as patches:
        for kind in (BufferConfig, Schema):
            remembering = staticmethod(functools.lru_cache(64)(kind.from_json))
            patches.enter_context(mock.patch.object(kind, "from_json", remembering))
        yield


@contextlib.contextmanager
def scratch_file(name, content):
    """In a directory of its own."""
    with tempfile.TemporaryDirectory(dir=_SCRATCH) as directory:
        path = Path(directory, name)
        path.write_bytes(content)
        yield path


@contextlib.contextmanager
def no_logging():
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def seeded_clients_of(state, *after_request):
    """Their lanes and stamps are the same in every run, and so are the seeds."""
    buffers = clients_of(state, *after_request)
    for buffer in buffers.values():
        buffer._table.unique.seed(0)
        buffer._table.holdings.holder = 1
        buffer._topics._unix_time = lambda: UNIX_TIME
    return buffers


def _step(table, number):
    step = {"reward": 1.0, "terminated": number % 4 == 3}
    if table == "latents":
        return step | {"latent": np.full(300, number, np.uint8)}
    if table in ("steps", "goals"):
        frames = np.zeros((2, 16, 16), np.uint8)
        frames[:, 3], frames[0, 9, number], frames[1, 9, number + 1] = np.arange(16), 1, 1
        return step | {"obs": frames[0], "next_obs": frames[1]}
    if table == "windows":
        return step | {"value": 0.5, "state": {"hidden": np.full(2, number, np.float16)}}
    return step | {"text": "é" * number, "policy_version": number}


def _fill_pipeline(buffer):
    """Leaves groups at every stage, and some of them on lease."""
    for number in range(8):
        buffer.extend({"chat": [{"turn": number}], "reward": np.ones(1 + number % 2, np.float32)})
    buffer.flush()
    work = buffer.claim("generate", 6)
    buffer.update(work.ids, {"tokens": [np.arange(row) for row in range(work.lengths.sum())]})
    buffer.update(buffer.claim("score", 5).ids, {"score": np.ones(5)})
    buffer.renew(buffer.claim("score").ids, 600)
    buffer.ack(buffer.sample(2, lease=600).ids[:1])
    buffer.release(buffer.claim("generate").ids)


def fill(buffer):
    if buffer.settings.stages:
        return _fill_pipeline(buffer)
    for number in range(8):
        buffer.add(_step(buffer.settings.name, number), priority=number % 3 or None)
        if number % 3 == 0:
            buffer.flush()
    buffer.flush()


def exercise(buffer):
    fill(buffer)
    ids = next(iter(buffer.scan(4))).ids
    buffer.get(ids[:1])
    buffer.get(ids, ["reward"])
    buffer.update_priorities(ids, np.arange(len(ids)))
    if buffer.settings.name == "latents":
        buffer.update_priorities(ids, np.ones((len(ids), 3)))
        buffer.update(ids[:2], {"latent": np.ones((2, 2, 300), np.uint8)}, start=1)
    buffer.sample(1)
    buffer.sample(1, fields=["reward"])
    buffer.delete(ids[:1])
    buffer.publish("policy", b"weights", version=2)
    buffer.fetch("policy")
    buffer.configure(alpha=0.5)


def check_readable(state, part):
    """Whatever a table has let in, a learner can be sent and a log can hold."""
    if part.layout is None:
        return
    store, everything = part.store, (0, 2**63 - 1)
    ids = store.ids_in_order(*everything, 2**62)
    assert len(ids) // 8 == store.measure()[0]
    batch, provenance, exported, rest = store.export_streams(_store.ALL_STREAMS, 4, 2**62, 2**62)
    assert len(exported) == min(32, len(ids)) and bool(rest) == (len(ids) > 32)
    copy = _store.Table(part.layout.store, "uniform", "fifo", 0, _store.IdCounter(0), 0)
    assert copy.insert(batch, 0, 0, 2**62, True, 0.0, provenance) == len(exported) // 8
    columns = part.layout.project(None).columns
    assert copy.get(copy.ids_in_order(*everything, 4), columns, 2**62) is not None
