"""`replaymesh status`, on a buffer whose every table is stalled in another way."""

import contextlib
import json
import os
import re
import signal
import socket
import threading

import pytest

import replaymesh as rm
from tests.cli.command import eventually, output_of, refusal_of, started

QUICKLY = ("--interval", 0.2)
TABLES = [
    rm.Table(name="filling", capacity=1000, min_size=100),
    rm.Table(name="unread", capacity=1000, samples_per_insert=2, tolerance=4),
    rm.Table(name="unfed", capacity=1000, samples_per_insert=2, tolerance=4),
    rm.Table(name="queue", capacity=4, sampler="fifo", max_times_sampled=1, when_full="block"),
    rm.Table(name="massless", capacity=1000, epsilon=0),
    rm.Table(name="outdated", capacity=1000, max_policy_lag=1),
    rm.Table(name="quiet", capacity=10),
    rm.Table(name="busy", capacity=100),
]
NOTES = {
    "filling": "1 sampler waits for items: the table holds 7 of the 100 that minSize asks for",
    "unread": "1 writer waits for samplers to catch up with samplesPerInsert 2",
    "unfed": "1 sampler waits for writers to catch up with samplesPerInsert 2",
    "queue": "1 writer waits for room: the table is full and whenFull is block",
    "massless": "1 sampler waits for items: every item has mass 0",
    "outdated": "1 sampler waits for items: none is left, and maxPolicyLag has removed 7",
    "quiet": "idle: nobody writes, draws or waits",
}


def keep_doing(action):
    def repeat():
        with contextlib.suppress(rm.Closed):
            while True:
                action()

    threading.Thread(target=repeat, daemon=True).start()


@pytest.fixture(scope="module")
def server():
    with rm.serve(TABLES, shards=2, token="secret") as server:
        buffers = {table.name: server.connect(table.name) for table in TABLES}
        seven = {"policy_version": [1] * 7}
        for name in ("filling", "unfed", "massless", "outdated", "quiet"):
            buffers[name].extend(seven, priorities=[float(name != "massless")] * 7)
            buffers[name].flush()
        buffers["quiet"].publish("policy", b"", version=5)
        for name in ("filling", "unfed", "massless", "outdated"):
            keep_doing(lambda buffer=buffers[name]: buffer.sample(4, timeout=None))
        for name in ("unread", "queue"):
            keep_doing(lambda buffer=buffers[name]: buffer.add({"x": 1}))
        server.busy = buffers["busy"]
        yield server
        for buffer in buffers.values():
            with contextlib.suppress(rm.Timeout):
                buffer.close(timeout=0)


def test_it_says_why_each_table_has_stalled(server):
    def has_all_notes():
        text = output_of("status", *QUICKLY, **server.environment)
        print(text)
        return all(f"\n{name}: {note}" in text for name, note in NOTES.items()) and text

    text = eventually(has_all_notes)
    assert re.search(r"\nfilling +7 of 1,000 \(0%\) +0 +0 ", text)
    assert re.search(r"\noutdated .* 7 policy_lag\n", text)
    assert "Topics: policy (version 5)" in text and "secret" not in text


def test_watching_gives_rates_and_survives_a_frozen_shard(server):
    def tables_and_shards():
        summary = json.loads(process.stdout.readline())
        return summary["tables"][-1], [shard["state"] for shard in summary["shards"]]

    def is_at_ratio_3():
        server.busy.extend({"x": range(200)})
        server.busy.sample(600)
        table, _ = tables_and_shards()
        return table["replay_ratio"] == 3 and table

    flags = ("--watch", "--json", "--timeout", 1, *QUICKLY)
    with started("status", server.address, *flags, REPLAYMESH_TOKEN="secret") as process:
        eventually(lambda: tables_and_shards()[1] == ["ready", "ready"])
        table = eventually(is_at_ratio_3)
        assert 0 < table["inserts_per_second"] <= table["inserted"] / 0.2
        assert table["samples_per_second"] == pytest.approx(3 * table["inserts_per_second"])
        assert table["evicted"]["capacity"] == table["inserted"] - table["size"] > 0

        def freeze(shard, is_noticed):
            os.kill(server.pids[shard], signal.SIGSTOP)
            try:
                eventually(is_noticed)
            finally:
                os.kill(server.pids[shard], signal.SIGCONT)
            eventually(lambda: tables_and_shards()[1] == ["ready", "ready"])

        freeze(1, lambda: tables_and_shards()[1] == ["ready", "unreachable"])
        freeze(0, lambda: "no ReplayMesh buffer answers" in process.stderr.readline())
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


def test_a_reader_that_leaves_ends_the_watch_quietly(server):
    with started("status", "--watch", *QUICKLY, **server.environment) as process:
        assert process.stdout.readline().startswith(f"{server.address} at ")
        process.stdout.close()
        assert process.wait() == 0 and "Error" not in process.stderr.read()


def test_it_says_what_is_missing(server):
    assert "set REPLAYMESH_ADDRESS" in refusal_of("status")
    assert "needs a token" in refusal_of("status", server.address)
    assert "expected seconds" in refusal_of("status", server.address, "--interval", "nan")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "nothing listens there" in refusal_of("status", address, "--timeout", 0.1)
