"""`DataWarning`s come from the user's own line, once, and cost nothing if they are errors."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.session.notices import Cause
from tests.contract.helpers import column, eventually, in_thread
from tests.failures.support import frozen

QUEUE = {"sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}


@contextlib.contextmanager
def warnings_are(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action, rm.DataWarning)
        yield caught


def notice(buffer, cause=Cause.SHARD_LOST_ITEMS):
    with buffer._session.lock:
        buffer._session.notices.add(cause, buffer.settings.name, "something was lost")


USES = {
    "add": lambda buffer: [buffer.add({"x": 1}) or len(buffer) for _ in range(2)],
    "extend": lambda buffer: [buffer.extend({"x": [1]}) or len(buffer) for _ in range(2)],
    "flush": lambda buffer: buffer.flush(),
    "writer.flush": lambda buffer: buffer.writer().flush(),
    "writer.close": lambda buffer: buffer.writer().close(),
    "sample": lambda buffer: buffer.sample(1),
    "batches": lambda buffer: next(buffer.batches(1)),
    "close": lambda buffer: buffer.close(),
}


@pytest.mark.parametrize("use", USES)
def test_each_use_warns_once_from_the_users_line(new_buffer, use):
    buffer = new_buffer(capacity=100)
    buffer.add({"x": 0})
    buffer.flush()
    with warnings_are("always") as caught:
        for _ in range(2):
            notice(buffer)
            USES[use](buffer)
            assert [(each.filename, each.category) for each in caught] == [
                (__file__, rm.DataWarning)
            ]


def test_a_warning_is_issued_without_the_lock(new_buffer):
    buffer, sizes = new_buffer(capacity=100), []
    with warnings_are("always"):
        warnings.showwarning = lambda *_: sizes.append(in_thread(len, buffer).result(20))
        notice(buffer)
        buffer.flush()
    assert sizes == [0]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_warnings_as_errors_lose_and_repeat_nothing(any_buffer, prefetch):
    buffer = any_buffer(capacity=1000, **QUEUE)
    session, turns, raised = buffer._session, itertools.count(), 0
    post = session.post

    def post_and_notice(*arguments):
        # Less often than a draw from three shards has messages, or none could ever end.
        if (turn := next(turns)) % 11 == 0:
            session.notices.add(Cause.SHARD_LOST_ITEMS, str(turn), "something was lost")
        return post(*arguments)

    def insist(action, *arguments):
        nonlocal raised
        while True:
            try:
                return action(*arguments)
            except rm.DataWarning:
                raised += 1

    session.post, drawn = post_and_notice, []
    with warnings_are("error"):
        for x in range(60):
            insist(buffer.add, {"x": x})
            if x % 3 == 0:
                len(buffer)
        while len(drawn) < 60:
            batch = insist(lambda: next(buffer.batches(2, prefetch=prefetch, timeout=20)))
            drawn += batch["x"].tolist()
        session.post = post
        insist(buffer.flush)
    assert sorted(drawn) == list(range(60))
    assert raised > 5 and len(buffer) == 0


def test_a_close_whose_warning_is_an_error_has_delivered(buffer_on):
    buffer = buffer_on(1, capacity=100)
    buffer.extend({"x": np.arange(5)})
    notice(buffer)
    with warnings_are("error"), pytest.raises(rm.DataWarning):
        buffer.close()
    with rm.connect(buffer.address, buffer.settings.name) as reader:
        assert column(reader, "x") == list(range(5))


def test_updates_for_a_shard_that_is_down_are_not_dropped_in_silence():
    with rm.serve([rm.Table(capacity=100)], shards=2) as server, server.connect() as buffer:
        with buffer.writer(shard=1) as writer:
            writer.add({"x": 1})
        ids = buffer.sample(3).ids
        with frozen(server.pids[1]):
            eventually(lambda: buffer.stats().shards == 1)
            buffer.update_priorities(ids, [1, 2, 3])
            with pytest.warns(rm.DataWarning, match="dropped 3 priority updates .* shard 1"):
                buffer.flush()
