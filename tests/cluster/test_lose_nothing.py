"""Numbered items and live traffic, through everything that happens to pods."""

from tests.cluster.traffic import Traffic

CAPACITY = 200_000


def test_pod_deletion_restart_suspension_and_resizing_lose_nothing(namespace):
    tables = [{"capacity": CAPACITY}]
    buffer = namespace.buffer(shards=2, storage={"size": "1Gi"}, tables=tables).settled()
    with Traffic(buffer, prefill=CAPACITY * 9 // 10) as traffic:
        before = buffer.processes()
        namespace.kubectl("delete", "pod", "replay-0")
        buffer.restarted(before, count=1)
        traffic.flows()

        before = buffer.processes()
        buffer.edit(memory="320Mi")
        buffer.restarted(before)
        traffic.flows()

        buffer.edit(suspend=True)
        assert buffer.settled().owned("pods") == []
        buffer.edit(suspend=False)
        buffer.settled()
        traffic.flows()

        for shards in (4, 1):
            buffer.scale(shards)
            status = buffer.settled().status()
            assert status["readyShards"] == len(status["endpoints"]) == shards
            assert len(buffer.owned("pods")) == len(buffer.owned("pvc")) == shards
            traffic.flows()

        assert CAPACITY * 0.9 < traffic.lost_nothing() < CAPACITY * 0.95


def test_a_small_shard_offered_ten_times_its_memory_is_never_oom_killed(namespace):
    buffer = namespace.buffer(memory="256Mi", tables=[{"capacity": 10**7}]).settled()
    processes = buffer.processes()
    printed = buffer.python("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        noise = np.random.default_rng(0).integers(256, size=(16, 65536), dtype=np.uint8)
        forking = multiprocessing.get_context("fork")
        all_connected = forking.Barrier(200)

        def offer_13_mib(_):
            with rm.connect() as buffer, buffer.writer() as writer:
                all_connected.wait(120)
                for _ in range(13):
                    writer.extend({"obs": noise})
                writer.flush(timeout=None)

        def run_ten_writers(_):
            with ThreadPoolExecutor(10) as threads:
                list(threads.map(offer_13_mib, range(10)))

        with ProcessPoolExecutor(20, forking) as processes:
            list(processes.map(run_ten_writers, range(20)))
        with rm.connect() as buffer:
            print(buffer.stats().inserted, len(buffer))
    """)
    inserted, size = map(int, printed.split())
    assert inserted * 65536 == 200 * 13 * 2**20 >= 10 * 256 * 2**20
    assert size > 0
    assert buffer.processes() == processes
    assert buffer.owned("pods")[0]["status"]["containerStatuses"][0]["restartCount"] == 0
