"""A simulated Journal whose flushes can fail, and the check that it rebuilds the live state."""

from typing import NamedTuple

import msgspec
import numpy as np

from replaymesh.engine import restore
from replaymesh.engine.checkpoints import Checkpoints, CopyPass
from replaymesh.engine.machine import new_state
from replaymesh.engine.volume import holes_in
from replaymesh.model import _store

_decode_entry = msgspec.msgpack.Decoder(restore.LoggedEntry).decode
_EVERYTHING = (0, 2**63 - 1, 2**62)
#: Draws change these without a journal entry, so they are exact only after a checkpoint.
_CHECKPOINTED = {"sampled": 0, "stale_updates": 0, "debt": 0.0, "proven_size": 0}

_PIECE_BYTES = 16 << 10


class Crash(BaseException):
    pass


class _Record(NamedTuple):
    entry: bytes
    payload: bytes
    #: The live state right after the entry. None where dropped segments leave a replay behind it.
    expected: dict | None


class Disk:
    """A crash keeps what was flushed, and any number of the entries that follow."""

    def __init__(self, random, volume=None):
        self.volume = volume
        #: The running process's state.
        self.state = None
        self.is_full = self.is_broken = self.is_failing = False
        #: If set, the process dies during the flush that brings this down to 0.
        self.flushes_left = None
        self.retractions = self.crash_points_checked = 0
        self._records = []
        self._flushed = 0
        self._random = random

    @property
    def problem(self):
        return (
            "the disk is broken" if self.is_failing else "the disk is full" * self.is_full or None
        )

    def append(self, entry, payload=b""):
        encoded = msgspec.msgpack.encode(entry)
        self._records.append(_Record(encoded, bytes(payload), durable_view(self.state)))

    def flush(self):
        has_entries = self._flushed < len(self._records)
        if self.flushes_left is not None and has_entries:
            self.flushes_left -= 1
            if self.flushes_left == 0:
                raise Crash
        self.is_failing = self.is_broken and has_entries
        if self.is_failing:
            # A failed flush may have written any of the entries, but for the end of the last.
            self._flushed = self._random.randint(self._flushed, len(self._records) - 1)
        else:
            self._flushed = len(self._records)
        return not self.is_failing

    def retract(self):
        assert self.is_failing and self._flushed < len(self._records)
        self._records.pop()
        self.retractions += 1

    def lose_tail(self):
        if not self.is_failing:
            self._flushed = self._random.randint(self._flushed, len(self._records))
        del self._records[self._flushed :]
        self.flushes_left, self.is_failing = None, False

    def compact(self, checkpoints, piece_bytes=_PIECE_BYTES):
        """Begin a segment, copy everything into it in small pieces, and drop the earlier ones."""
        start = len(self._records)
        checkpoints.begin_segment()
        for name in list(self.state.topics.latest):
            checkpoints.copy_topic(name)
        for key, chunk_set in self.state.chunks.sets.items():
            for index in chunk_set.chunks:
                checkpoints.copy_topic((*key, index))
        for name, part in self.state.parts.items():
            if part.layout is not None:
                copy_all(checkpoints, name, piece_bytes)
        if self.flush():
            *earlier, last = self._records[start:]
            self._records = [*(record._replace(expected=None) for record in earlier), last]
            self._flushed = len(self._records)

    def replay_into(self, state, now, records=None):
        """The process could have crashed after any entry, so the state is compared after each."""
        for number, (entry, payload, expected) in enumerate(records or self._records):
            restore.replay(state, _decode_entry(entry), payload, now)
            if expected is not None:
                self.crash_points_checked += 1
                where = f"entry {number}, {type(_decode_entry(entry)).__name__}"
                _assert_same(durable_view(state), expected, where)

    def check_against_live_state(self, clock=0.0):
        """With a last checkpoint, a replay has every priority, counter and byte too."""
        live, length = self.state, len(self._records)
        checkpoints = Checkpoints(live, self)
        for part in [*live.parts.values()] * 2:
            checkpoints.save_priorities(part, 1 << 20)
            while part.has_unsaved_overwrites:
                checkpoints.save_overwrites(part, 1 << 20)
        records, self._records = self._records, self._records[:length]
        replayed = new_state(live.config, live.ordinal, live.budget, unix_time=2e9, seed=0)
        self.replay_into(replayed, 0.0, records)
        _assert_same(whole_view(replayed, self.volume), whole_view(live, self.volume), "the end")
        _assert_same(_leases(replayed, clock), _leases(live, clock), "the end")


def copy_all(checkpoints, table, piece_bytes=_PIECE_BYTES):
    copy = CopyPass(table, 0, 2**63 - 1)
    while copy.streams:
        checkpoints.copy_items(copy, piece_bytes, piece_bytes)


def _assert_same(replayed, live, where):
    differing = [key for key in live if replayed.get(key) != live[key]]
    assert not differing, f"after {where}, the replayed state differs in {differing}"


def durable_view(state):
    """What each entry promises to keep."""
    departure = state.departure
    view = {
        "config": state.config.to_json(),
        "receipts": (sorted(state.receipts.lanes()), sorted(state.receipts.finished())),
        "topics": {name: topic[:3] for name, topic in state.topics.latest.items()},
        "chunks": {key: sorted(s.chunks) for key, s in state.chunks.sets.items() if s.chunks},
        "departure": departure and departure._replace(batch=len(departure.batch)),
    }
    for name, part in state.parts.items():
        ids = part.store.ids_in_order(*_EVERYTHING) if part.layout else b""
        view[f"{name}'s schema"], view[f"{name}'s items"] = part.fingerprint, hash(ids)
        view[f"{name}'s stages"] = [stage.items for stage in part.stages[:-1]]
        view[f"{name}'s ledger"] = msgspec.structs.replace(part.ledger, **_CHECKPOINTED)
    return view


def whole_view(state, volume=None):
    view = durable_view(state)
    view["topics' values"] = {name: bytes(t.value) for name, t in state.topics.latest.items()}
    view["departing items"] = state.departure and state.departure.batch
    for name, part in state.parts.items():
        view[f"{name}'s counters"] = part.ledger
        if part.layout is not None:
            ids = part.store.ids_in_order(*_EVERYTHING)
            view[f"{name}'s priorities and uses"] = part.store.states_of(ids)
            view[f"{name}'s arrivals"] = part.store.arrivals_of(ids)
            view[f"{name}'s values"] = _values(part, ids, volume)
    return view


def _leases(state, clock):
    """Their ends are not logged, so a replay also has those that are over."""
    view = {}
    for name, part in state.parts.items():
        if part.layout is not None:
            leases = _store.leases_of(part.store, part.store.ids_in_order(*_EVERYTHING))
            every = np.frombuffer(leases, "<u8,<u8,<f8").tolist()
            view[f"{name}'s leases"] = [lease for lease in every if lease[2] > clock + 1e-3]
    return view


def _values(part, ids, volume):
    # Future steps are drawn anew at each read.
    names = [field.path[0] for field in part.layout.outputs if "future_" not in field.path[0]]
    projection, holes = part.layout.project(tuple(names)), part.new_holes()
    excerpt = part.store.get(ids, projection.columns, 2**62, holes=holes)
    if holes is not None:
        volume.fill(excerpt, holes_in(holes.take()))
    replies = _store.Replies(projection.store, [excerpt], [1.0], b"")
    arrays = replies.next_batch(len(ids) // 8).finish(0.0)[0]
    # A ragged field has two.
    return [a.tobytes() for each in arrays for a in (each if isinstance(each, tuple) else [each])]
