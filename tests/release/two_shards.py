"""Run by a fresh installation, with nothing else in it: fills two shards and draws from both."""

import numpy as np

import replaymesh as rm

frames = np.arange(100, dtype=np.uint8)[:, None, None] * np.ones((32, 32), np.uint8)
with rm.serve([rm.Table(capacity=100)], shards=2) as server, rm.connect(server.address) as buffer:
    for shard, half in enumerate(np.split(np.arange(100), 2)):
        with buffer.writer(shard=shard) as writer:
            writer.extend({"number": half, "frame": frames[half]})
    batch = buffer.sample(512)
    assert len(set(server.pids)) == 2 and len(buffer) == 100
    assert batch["number"].min() < 50 <= batch["number"].max()
    assert (batch["frame"] == frames[batch["number"]]).all()
print(rm.__file__)
