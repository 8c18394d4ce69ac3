import pytest

import replaymesh as rm

TABLES = [rm.Table(capacity=1000, max_policy_lag=2), rm.Table(name="demos", capacity=1000)]


@pytest.fixture(scope="module")
def source():
    with rm.serve(TABLES, shards=2) as server:
        with server.connect() as buffer:
            buffer.publish("policy", b"weights", version=7)
            buffer.publish("notes", {"run": "a"})
            step = {"x": list(range(300)), "policy_version": [5, 7, 9] * 100}
            # So that an archive is larger than the buffer of a file that is being read.
            step["padding"] = [number.to_bytes(1000) for number in range(300)]
            buffer.extend(step, list(range(1, 301)))
        with server.connect("demos") as buffer:
            buffer.add({"x": -1}, priority=0.5)
        yield server


@pytest.fixture(scope="module")
def clone():
    with rm.serve(TABLES) as server:
        yield server
