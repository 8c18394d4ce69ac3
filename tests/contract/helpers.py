"""Small tools that several test files share."""

import concurrent.futures
import contextlib
import re
import threading
import time
import warnings

import numpy as np
import pytest
from scipy import special

import replaymesh as rm


def column(buffer, field):
    """One field of every item, as a list, oldest first within each shard."""
    return [row for batch in buffer.scan() for row in batch[field].tolist()]


@contextlib.contextmanager
def told(*patterns):
    """Exactly these warnings, in this order. With no pattern, none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rm.DataWarning)
        yield
    messages = [str(each.message) for each in caught if each.category is rm.DataWarning]
    assert len(messages) == len(patterns), messages
    for pattern, message in zip(patterns, messages, strict=True):
        assert re.search(pattern, message), message


def only_batch(buffer):
    (batch,) = buffer.scan()
    return batch


def priorities_by(buffer, field="x"):
    return {
        key: priority
        for batch in buffer.scan()
        for key, priority in zip(batch[field].tolist(), batch.priorities.tolist(), strict=True)
    }


def ids_by(buffer, field="x"):
    return {
        key: id
        for batch in buffer.scan()
        for key, id in zip(batch[field].tolist(), batch.ids.tolist(), strict=True)
    }


def fill(buffer, priorities, shard=None, first=0):
    """Write the items x = first, first + 1, ... with these priorities."""
    with buffer.writer(shard=shard) as writer:
        writer.extend({"x": first + np.arange(len(priorities))}, priorities)


def draw_counts(buffer, kinds, draws, batch_size=10_000):
    """How often each x below `kinds` comes in this many draws."""
    batches = [buffer.sample(batch_size)["x"] for _ in range(draws // batch_size)]
    return np.bincount(np.concatenate(batches), minlength=kinds)


def assert_frequencies(counts, masses):
    """Fails by chance once in a million times."""
    counts, masses = np.asarray(counts), np.asarray(masses, float)
    assert len(counts) == len(masses)
    assert not counts[masses == 0].any()
    expected = masses[masses > 0] / masses.sum() * counts.sum()
    chi_square = ((counts[masses > 0] - expected) ** 2 / expected).sum()
    assert special.chdtrc(len(expected) - 1, chi_square) > 1e-6, (counts, expected)


def assert_same_array(actual, expected):
    """The same type, shape and bytes."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), (actual, expected)


def in_thread(function, *arguments, **keywords):
    """A future for a call on a thread that cannot keep the tests from ending."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def still_waiting(future, seconds=0.1):
    return not concurrent.futures.wait([future], seconds).done


def assert_times_out(cause, call, *arguments, **keywords):
    """The call must time out every time. On a busy machine, a shard may need longer to say why."""
    for seconds in (0.03, 0.3, 2, 10):
        with pytest.raises(rm.Timeout) as caught:
            call(*arguments, **keywords, timeout=seconds)
        if re.search(cause, str(caught.value)):
            return
    pytest.fail(f"{cause!r} is not in {caught.value}")


def eventually(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.002)
