"""An archive beyond 2 GiB is saved and loaded by a client whose memory stays small."""

import subprocess
import sys

import numpy as np
import pytest

import replaymesh as rm

ITEMS, ITEM_BYTES = 9000, 2**18
CLIENT = """
import sys, replaymesh as rm
address, call, path = sys.argv[1:]
with rm.connect(address) as buffer:
    getattr(buffer, call)(path, timeout=300)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def peak_bytes_of(server, call, path):
    command = [sys.executable, "-c", CLIENT, server.address, call, str(path)]
    return 1024 * int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.timeout(1200)
def test_an_archive_beyond_two_gibibytes_streams(tmp_path):
    path, tables = tmp_path / "archive", [rm.Table(capacity=ITEMS)]
    noise = np.random.default_rng(0).integers(256, size=ITEM_BYTES + ITEMS, dtype=np.uint8)
    try:
        with rm.serve(tables, shards=2, memory="2Gi") as server:
            with rm.connect(server.address) as buffer, buffer.writer() as writer:
                for x in range(ITEMS):
                    writer.add({"x": x, "noise": noise[x : x + ITEM_BYTES]}, priority=x)
            saving = peak_bytes_of(server, "save", path)
        size = path.stat().st_size

        with rm.serve(tables, shards=3, memory="2Gi") as server:
            loading = peak_bytes_of(server, "load", path)
            seen = []
            with rm.connect(server.address) as buffer:
                for batch in buffer.scan(32):
                    assert (batch.priorities == batch["x"]).all()
                    for x, row in zip(batch["x"], batch["noise"], strict=True):
                        assert np.array_equal(row, noise[x : x + ITEM_BYTES])
                    seen += batch["x"].tolist()
    finally:
        path.unlink(missing_ok=True)

    print(f"{size >> 20} MiB; peak {saving >> 20} MiB to save and {loading >> 20} MiB to load")
    assert size > 2**31
    assert sorted(seen) == list(range(ITEMS))
    assert max(saving, loading) < 256 << 20
