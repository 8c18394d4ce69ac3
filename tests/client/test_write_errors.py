"""No error of a shard's or of the client's own ends a writer for good, or loses its items."""

import itertools
import time

import msgspec
import numpy as np
import pytest

import replaymesh as rm
from replaymesh.protocol import messages as m
from replaymesh.protocol.outbox import MAX_INTERNAL_ERRORS, Outbox
from replaymesh.protocol.shard_chooser import ShardChooser
from replaymesh.transport.zeromq import ZmqChannel
from tests.contract.helpers import column, eventually

INTERNAL = m.Failure("internal", "the shard failed: see its log")


class Faults:
    """Gives one buffer `answer` in place of a real shard's, to the requests that are `chosen`."""

    def __init__(self, buffer, answer, reaches_shard=True):
        self.chosen, self.count = lambda shard, request: False, 0
        channel, replaced = buffer._session.channel, set()
        send, receive = channel.send, channel.receive

        def faulty_send(shard, call, request, payload):
            if not self.chosen(shard, request):
                return send(shard, call, request, payload)
            replaced.add(call)
            self.count += 1
            return send(shard, call, *((request, payload) if reaches_shard else (m.Inspect(), b"")))

        def faulty_receive():
            return [
                (
                    s,
                    call,
                    msgspec.structs.replace(reply, answer=answer) if call in replaced else reply,
                    p,
                )
                for s, call, reply, p in receive()
            ]

        channel.send, channel.receive = faulty_send, faulty_receive


def other_connection(buffer):
    return rm.connect(buffer.address, buffer.settings.name)


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_write_that_cannot_be_logged_stays_in_doubt_alone(buffer_on, is_stored):
    buffer = buffer_on(3, capacity=100_000)
    faults = Faults(buffer, m.Refused("storage: File too large"), is_stored)
    faults.chosen = lambda shard, request: shard == 1 and isinstance(request, m.Write | m.Recall)
    started, writer = time.monotonic(), buffer.writer()
    with other_connection(buffer) as reader:
        for first in range(0, 6000, 100):
            writer.extend({"x": first + np.arange(100)})
            time.sleep(0.005)
        eventually(lambda: writer._delivery.queue.held()[0] == 0)
        assert len(reader) >= 3000
        with pytest.raises(rm.Timeout, match="shard 1 cannot write to its storage: File too large"):
            writer.flush(timeout=0.3)
        assert 1 <= faults.count <= 2 + 4 * (time.monotonic() - started)

        faults.chosen = lambda shard, request: False
        writer.flush()
        assert sorted(column(reader, "x")) == list(range(6000))


def test_a_lone_shard_that_cannot_log_is_not_asked_in_a_spin(buffer_on):
    buffer = buffer_on(1, capacity=100)
    faults = Faults(buffer, m.Refused("storage: File too large"))
    faults.chosen = lambda shard, request: isinstance(request, m.Write | m.Recall)
    started = time.monotonic()
    buffer.add({"x": 1})
    with pytest.raises(rm.Timeout, match="File too large"):
        buffer.flush(timeout=0.6)
    assert faults.count <= 2 + 4 * (time.monotonic() - started)
    faults.chosen = lambda shard, request: False
    assert column(buffer, "x") == [1]


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("kinds", [m.Write, m.Write | m.Recall, m.Reserve])
def test_a_passing_internal_error_is_got_over(buffer_on, kinds, is_stored):
    buffer = buffer_on(1, capacity=100)
    faults = Faults(buffer, INTERNAL, is_stored)
    faults.chosen = lambda shard, request: isinstance(request, kinds) and faults.count < 2
    for first in (0, 5):
        buffer.extend({"x": first + np.arange(5), "large": np.zeros((5, 1000))})
        buffer.flush()
    assert (faults.count, column(buffer, "x")) == (2, list(range(10)))


def test_a_lasting_internal_error_is_raised_and_the_writer_goes_on(buffer_on):
    buffer = buffer_on(1, capacity=100)
    faults = Faults(buffer, INTERNAL, reaches_shard=False)
    faults.chosen = lambda shard, request: isinstance(request, m.Write)
    buffer.extend({"x": np.arange(3)})
    eventually(lambda: faults.count == MAX_INTERNAL_ERRORS)
    time.sleep(0.2)
    assert faults.count == MAX_INTERNAL_ERRORS
    faults.chosen = lambda shard, request: False
    with pytest.raises(rm.Error, match="the shard failed"):
        buffer.flush()
    buffer.add({"x": 3})
    assert column(buffer, "x") == [0, 1, 2, 3]


def test_closing_counts_the_items_of_a_writer_that_has_failed(buffer_on):
    buffer = buffer_on(1, capacity=100)
    faults = Faults(buffer, m.Failure("token", "wrong token"), reaches_shard=False)
    faults.chosen = lambda shard, request: isinstance(request, m.Write)
    buffer.extend({"x": np.arange(3)})
    with pytest.raises(rm.Unauthorized):
        buffer.flush()
    with pytest.raises(rm.Unauthorized):
        buffer.add({"x": 3})
    with pytest.raises(rm.Unauthorized, match=r"dropped 3 items .* wrong token"):
        buffer.close()


@pytest.mark.parametrize("is_after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("owner", "method"), [(ZmqChannel, "send"), (Outbox, "_pack"), (ShardChooser, "note_taken")]
)
def test_the_background_thread_outlives_any_exception(
    buffer_on, monkeypatch, caplog, owner, method, is_after
):
    buffer = buffer_on(1, capacity=1000, fields={"x": {"stack": 2}})
    with other_connection(buffer) as reader:
        buffer.add({"x": 0})
        buffer.flush()
        real, calls = getattr(owner, method), itertools.count()

        def failing(self, *arguments):
            if self is reader._session.channel or next(calls):
                return real(self, *arguments)
            if is_after:
                real(self, *arguments)
            raise MemoryError

        monkeypatch.setattr(owner, method, failing)
        buffer.extend({"x": np.arange(1, 500)})
        eventually(lambda: len(reader) == 500 and "MemoryError" in caplog.text)
        buffer.add({"x": 500})
        eventually(lambda: len(reader) >= 501)
        assert column(reader, "x") == [[max(0, x - 1), x] for x in range(501)]


def test_a_lasting_exception_is_raised_by_the_next_wait(buffer_on, monkeypatch):
    buffer = buffer_on(1, capacity=100)
    with monkeypatch.context() as patch:
        patch.setattr(Outbox, "_pack", lambda *_: 1 / 0)
        buffer.add({"x": 1})
        with pytest.raises(ZeroDivisionError):
            buffer.flush()
    assert column(buffer, "x") == [1]
