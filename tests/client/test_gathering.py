"""Small writes that nobody waits for are gathered, by the actor and by the shard."""

import threading
import time

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from replaymesh_shard import naps
from tests.failures.support import eventually


def sent_by(buffer, monkeypatch):
    """Each write, with when it left."""
    writes, send = [], buffer._session.channel.send

    def note(shard, call, request, payload):
        if type(request) is m.Write:
            writes.append((request, time.monotonic()))
        return send(shard, call, request, payload)

    monkeypatch.setattr(buffer._session.channel, "send", note)
    return writes


def test_steps_that_keep_coming_share_messages_and_leave_within_50_ms(buffer_on, monkeypatch):
    buffer = buffer_on(1, capacity=1000)
    buffer.add({"x": 0})
    buffer.flush()
    writes, added_at = sent_by(buffer, monkeypatch), []
    for _ in range(70):
        added_at.append(time.monotonic())
        buffer.add({"x": 0})
        time.sleep(0.02)
    writes = writes.copy()  # The background thread may add the last one at any moment.
    assert all(write.is_unhurried for write, _ in writes)
    assert max(write.count for write, _ in writes) > 1
    left_at = np.repeat([at for _, at in writes], [write.count for write, _ in writes])
    assert np.median(left_at - added_at[: len(left_at)]) < 0.05


def test_steps_for_several_shards_are_gathered_only_once(buffer_on):
    buffer, steps = buffer_on(4, capacity=400_000), {"x": np.zeros(100, np.float32)}
    writer, added_at, ages = buffer.writer(), [], []
    writer.extend(steps)
    for _ in range(400):
        added_at += [time.monotonic()] * 100
        writer.extend(steps)
        time.sleep(0.004)
        with buffer._session.lock:
            if 0 < (unsent := writer._delivery.outbox.unsent_items()) <= len(added_at):
                ages.append(time.monotonic() - added_at[-unsent])
    assert np.median(ages) < 0.05


def test_an_idle_background_thread_does_not_put_the_exit_off(buffer_on):
    buffer = buffer_on(1, capacity=1000)
    buffer.add({"x": 0})
    buffer.flush()
    time.sleep(0.1)
    [thread] = [t for t in threading.enumerate() if buffer._session in getattr(t, "_args", ())]
    buffer.close()
    thread.join(0.3)
    assert not thread.is_alive()


def test_a_write_that_is_waited_for_says_so(buffer_on, monkeypatch):
    buffer = buffer_on(1, capacity=1000)
    writes = sent_by(buffer, monkeypatch)
    buffer._session.on_work = None  # or the background thread could be first
    buffer.add({"x": 0})
    buffer.flush()
    assert [write.is_unhurried for write, _ in writes] == [False]


UNHURRIED = m.Write("table", 0, 0, 0, "writer", 0, 1, False, False, 0, is_unhurried=True)


@pytest.mark.parametrize(
    ("arrivals", "is_napping"),
    [
        ([(UNHURRIED, 1.0), (UNHURRIED, 1.0005)], True),
        ([(UNHURRIED, 1.0), (UNHURRIED, 1.005)], False),
        ([(UNHURRIED, 1.0), (UNHURRIED, 1.0005), (m.Hello(), 1.0006)], False),
        ([(m.Hello(), 0.99), (UNHURRIED, 1.0), (UNHURRIED, 1.0005)], False),
        ([(m.Hello(), 0.9), (UNHURRIED, 1.0), (UNHURRIED, 1.0005)], True),
    ],
)
def test_a_shard_naps_only_among_many_writes_that_nobody_waits_for(
    arrivals, is_napping, monkeypatch
):
    events = []
    monkeypatch.setattr(naps, "time", type("Clock", (), {"sleep": events.append}))
    shard = naps.Naps(events.append)
    for request, now in arrivals:
        shard.note(request, now)
    if shard.is_active:
        shard.rest(may_nap=True)
    assert (events[-2:] == [naps.NAP_SECONDS, True]) == is_napping
    if is_napping:  # With nothing after it, it holds no reply and does not nap again.
        shard.rest(may_nap=True)
        assert (events[-2:], shard.is_active) == ([True, False], False)


def test_an_actor_that_never_flushes_sends_small_writes_and_one_that_does_a_large_one(monkeypatch):
    steps = {"x": np.ones((10, 5000), np.uint8)}
    # A shared shard may have given all its credit to earlier tests' connections.
    with rm.serve(rm.Table(capacity=1000)) as server, server.connect() as buffer:
        buffer.extend(steps)
        eventually(lambda: not buffer._session.has_work())
        assert len(buffer) == 10  # Its answer comes after the credit.
        # No more background sends.
        monkeypatch.setattr(buffer._session, "has_waiters", lambda: True)
        writes = sent_by(buffer, monkeypatch)
        for _ in range(2):
            for _ in range(16):
                buffer.extend(steps)
            buffer.flush()
    assert writes[0][0].count < 50 and writes[-1][0].count == 160
