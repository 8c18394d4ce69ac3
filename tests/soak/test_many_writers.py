"""A small shard with storage under 1,000 writers, each with a connection of its own."""

import replaymesh as rm
from tests.failures import crowd
from tests.failures.support import MIB, memory_bytes

WRITERS = 1000
TURNOVERS = 20


def disk_bytes(directory):
    while True:
        try:
            return sum(path.stat().st_size for path in directory.rglob("*"))
        except FileNotFoundError:
            continue  # compaction has just deleted a segment


def test_memory_and_disk_stay_level_over_20_turnovers(tmp_path):
    server = rm.serve(crowd.table(), memory="256Mi", directory=tmp_path)
    with server, server.connect() as buffer:
        (pid,), resident, disk = server.pids, [], []
        with crowd.Crowd(server, WRITERS) as writers:
            writers.offer(256 * MIB)
            turnover = buffer.stats().bytes
            for _ in range(TURNOVERS):
                writers.offer(turnover)
                crowd.check(buffer.sample(8))
                resident.append(memory_bytes(pid, "VmRSS") // MIB)
                disk.append(disk_bytes(tmp_path) // MIB)
            # All at once, and as much as each may send in one message.
            writers.offer(WRITERS * 2 * MIB)
        stats, peak = buffer.stats(), memory_bytes(pid, "VmHWM") // MIB
        print(f"\nMiB: table {turnover // MIB}, peak {peak}\nresident {resident}\ndisk {disk}")

        assert server.pids == [pid]
        assert stats.inserted == writers.steps == stats.size + stats.evicted
        assert peak < 256
        half = TURNOVERS // 2
        assert max(resident[half:]) <= 1.1 * max(resident[:half])
        assert min(disk[half:]) <= 1.25 * max(disk[:half])
        assert max(disk) <= 4 * turnover // MIB
