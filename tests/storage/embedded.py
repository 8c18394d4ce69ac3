"""A real client on an engine in this process, so that a test can reach the shard's insides."""

import random
import threading
import time

import replaymesh as rm
from replaymesh.engine import machine
from replaymesh.engine.engine import Engine
from replaymesh.model.config import BufferConfig
from replaymesh.session.session import Session
from replaymesh.transport.in_process import LocalChannel


def config_of(*tables, uid="test", epoch=1):
    return BufferConfig(uid=uid, epoch=epoch, shards=1, endpoints=("",), tables=tables)


def new_state(config, budget, journal, ordinal=0, unix_time=None):
    unix_time = time.time() if unix_time is None else unix_time
    return machine.new_state(
        config, ordinal, budget, unix_time=unix_time, now=time.monotonic(), seed=0, journal=journal
    )


class _Channel(LocalChannel):
    def __init__(self, state, after_request):
        self._engine = Engine(state, incarnation=0)
        self._tick_at = 0.0
        self._woken = threading.Event()
        self._after_request = after_request

    def send(self, shard, call, request, payload):
        super().send(shard, call, request, payload)
        self._after_request(request, payload)
        return True

    def close(self):
        """The state is the caller's."""


def clients_of(state, after_request=lambda request, payload: None):
    """A buffer for each table, by name."""
    session = Session(_Channel(state, after_request), state.config, state.budget.transit_bytes)
    buffers = {}
    for name in state.parts:
        buffer = buffers[name] = rm.Buffer.__new__(rm.Buffer)
        buffer._remote = None
        buffer._attach(session, name, random.Random(0))
    return buffers
