"""Ctrl-C at any moment of a training loop leaves the buffer whole and usable."""

import os
import random
import signal
import threading

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A program that is started in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_interrupted_loops_store_every_step_once(new_buffer):
    buffer = new_buffer(capacity=1_000_000)
    buffer.add({"number": 0})
    delays, number, certain = random.Random(0), 0, [0]
    for _ in range(100):
        timer = threading.Timer(delays.uniform(0.001, 0.005), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                number += 1
                buffer.add({"number": number})
                certain.append(number)
                batch = buffer.sample(4, timeout=20)
                buffer.update_priorities(batch.ids, np.ones(4))
        timer.join()

    buffer.flush(timeout=20)
    stored = np.concatenate([batch["number"] for batch in buffer.scan()]).tolist()
    assert len(stored) == len(set(stored))
    assert set(certain) <= set(stored)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
