"""Many clients that arrive at once, as when a job of actors starts."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaymesh as rm
from tests.failures.support import eventually

CLIENTS, LEARNERS, ROWS = 200, 4, 20_000


def learn(variables, must_stop):
    os.environ.update(variables)
    deadline = time.monotonic() + 90
    with rm.connect() as buffer:
        batches = buffer.batches(ROWS, prefetch=8, timeout=60)
        for _ in itertools.takewhile(lambda _: not must_stop.is_set(), batches):
            assert time.monotonic() < deadline


@contextlib.contextmanager
def keeping_busy(server):
    """Learners in processes of their own, so that the shard always has draws waiting."""
    context = multiprocessing.get_context("fork")
    must_stop = context.Event()
    arguments = (server.environment, must_stop)
    learners = [context.Process(target=learn, args=arguments) for _ in range(LEARNERS)]
    for learner in learners:
        learner.start()
    try:
        yield
    finally:
        must_stop.set()
        for learner in learners:
            learner.join(20)
            learner.kill()
    assert [learner.exitcode for learner in learners] == [0] * LEARNERS


@pytest.mark.load
def test_200_encrypted_clients_that_connect_at_once_to_a_busy_shard_all_get_in():
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    spec = {"encryption": True, "tables": [{"capacity": 1_000_000}]}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(rm.serve(spec, token="the-crowds-token"))
        buffer = stack.enter_context(server.connect())
        buffer.extend({"number": np.arange(1_000_000)})
        buffer.publish("policy", "weights")
        buffer.flush()
        stack.enter_context(keeping_busy(server))
        eventually(lambda: buffer.stats().sampled > 20 * LEARNERS * ROWS)
        start = threading.Barrier(CLIENTS)

        def arrive():
            start.wait()
            deadline = time.monotonic() + 15
            client = stack.enter_context(server.connect(timeout=15))
            return client.fetch("policy", timeout=max(0, deadline - time.monotonic())).value

        with ThreadPoolExecutor(CLIENTS) as threads:
            arrivals = [threads.submit(arrive) for _ in range(CLIENTS)]
        errors = [arrival.exception() for arrival in arrivals if arrival.exception()]
        assert not errors, f"{len(errors)} of {CLIENTS} did not get in: {errors[0]}"
        assert {arrival.result() for arrival in arrivals} == {"weights"}
