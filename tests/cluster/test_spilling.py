"""A table that spills, in pods that are far smaller than it."""

WRITE = """
    noise = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    frames = np.lib.stride_tricks.sliding_window_view(noise, 100_000)
    with rm.connect() as buffer, buffer.writer() as writer:
        for number in range({start}, {end}):
            writer.add({{"number": number, "obs": frames[number], "next_obs": frames[number + 1]}})
"""
READ = """
    noise = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    frames = np.lib.stride_tricks.sliding_window_view(noise, 100_000)
    with rm.connect() as buffer:
        numbers = [batch["number"] for batch in buffer.scan(100) if check(batch)]
        check(buffer.sample(256))
        print(sorted(np.concatenate(numbers)) == list(range({end})), buffer.stats().evicted)
"""
CHECK = """
    def check(batch):
        assert np.array_equal(batch["obs"], frames[batch["number"]])
        assert np.array_equal(batch["next_obs"], frames[batch["number"] + 1])
        return True
"""


def restarts(buffer):
    return [pod["status"]["containerStatuses"][0]["restartCount"] for pod in buffer.owned("pods")]


def test_a_table_of_twice_the_pods_memory_goes_through_resizes_and_a_restart(namespace):
    tables = [{"capacity": 100_000, "spill": True}]
    buffer = namespace.buffer(memory="256Mi", storage={"size": "2Gi"}, tables=tables).settled()
    buffer.python(WRITE.format(start=0, end=5000))
    buffer.scale(2)
    buffer.python(WRITE.format(start=5000, end=6000))
    assert buffer.settled().status()["shards"] == 2
    assert restarts(buffer) == [0, 0]

    before = buffer.processes()
    namespace.kubectl("delete", "pod", "replay-0")
    buffer.restarted(before, count=1)
    buffer.scale(1)
    assert buffer.settled().status()["shards"] == 1
    assert buffer.python(CHECK + READ.format(end=6000)) == "True 0"
    assert restarts(buffer) == [0]
