"""Shard processes of any release, started by hand and steered over the wire, as in Kubernetes.

The wire and the log are read here as docs/formats.md describes them, with no release's code.
"""

import hashlib
import json
import os
import signal
import socket
import struct
import subprocess
import time

import msgspec
import zmq

from tests.cli.command import eventually
from tests.compatibility.sides import environment

UID = "pong"
HELLO, CONFIGURE, INSPECT, FAILURE, REPORT = 1, 2, 3, 101, 104
WROTE, COPIED, DEPARTED, PROGRESSED = 4, 5, 9, 10
_ANY_SHARD = 0xFFFF


def ask(address, *request, uid=UID):
    """A shard's answer: a tag, then fields."""
    body = msgspec.msgpack.encode(request)
    digests = hashlib.sha256(uid.encode()).digest(), hashlib.sha256().digest()
    head = struct.pack("<2sHIQH8s16s", b"RM", 1, len(body), 1, _ANY_SHARD, *digests)
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(f"tcp://{address}")
        dealer.send(head + body)
        reply = dealer.recv()
    (length,) = struct.unpack_from("<I", reply, 4)
    return msgspec.msgpack.decode(reply[16 : 16 + length])[2]


def config_at(address):
    return json.loads(ask(address, HELLO)[2])


def log_entries(directory):
    """The entries of a shard's log of version 1, each a tag and then fields."""
    for path in sorted(directory.glob("*.log")):
        data = path.read_bytes()
        offset = 20 + int.from_bytes(data[14:16], "little")
        while offset + 32 <= len(data):
            _, entry_bytes, _, payload_bytes = struct.unpack_from("<4sIIQ", data, offset)
            start, offset = offset + 32, offset + 32 + entry_bytes + payload_bytes
            if offset <= len(data):
                yield msgspec.msgpack.decode(data[start : start + entry_bytes])


class Shards:
    """`count` places for shards, whose logs lie in `folder`/data as those of `rm.serve` do."""

    def __init__(self, folder, tables, count, members=None):
        self.directory, self._config_path = folder / "data", folder / "config.json"
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        self.endpoints = [f"127.0.0.1:{each.getsockname()[1]}" for each in self._listeners]
        self.address = self.endpoints[0]
        self.processes = {}
        for listener in self._listeners:
            listener.setblocking(False)
        config = {
            "uid": UID,
            "epoch": time.time_ns() // 1000,
            "shards": members or count,
            "endpoints": self.endpoints,
            "tables": list(tables.values()),
            "managed": False,
        }
        self._config_path.write_text(json.dumps(config))

    def start(self, ordinal, side):
        listener = self._listeners[ordinal].fileno()
        flags = {
            "config": self._config_path,
            "ordinal": ordinal,
            "memory": 1 << 30,
            "listener": listener,
            "directory": self.directory / f"shard-{ordinal}",
            "parent": os.getpid(),
            "termination-log": self._config_path.with_name(f"exit-{ordinal}"),
            "log-level": "warning",
        }
        command = [side.python, "-P", "-m", "replaymesh_shard"]
        self.processes[ordinal] = subprocess.Popen(
            command + [f"--{name}={value}" for name, value in flags.items()],
            env=environment(),
            pass_fds=[listener],
        )

    def start_all(self, *sides):
        for ordinal, side in enumerate(sides):
            self.start(ordinal, side)
        self.await_steady()

    def stop(self, ordinal):
        process = self.processes.pop(ordinal)
        process.terminate()
        assert process.wait(60) == 0

    def freeze(self, ordinals):
        for ordinal in ordinals:
            self.processes[ordinal].send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, self.processes[ordinal].pid, os.WSTOPPED)

    def thaw(self):
        for process in self.processes.values():
            process.send_signal(signal.SIGCONT)

    def kill_all(self):
        for process in self.processes.values():
            process.kill()
        while self.processes:
            self.processes.popitem()[1].wait()

    def resize(self, members):
        """Shards past `members` hand everything over, and stay as leaving ones."""
        config = config_at(self.address)
        config |= {"epoch": max(config["epoch"] + 1, time.time_ns() // 1000), "shards": members}
        for endpoint in self.endpoints:
            answer = ask(endpoint, CONFIGURE, json.dumps(config))
            assert answer[0] == REPORT, answer
        self.await_steady()

    def await_steady(self):
        def is_steady():
            assert all(process.poll() is None for process in self.processes.values())
            answers = [ask(endpoint, INSPECT) for endpoint in self.endpoints]
            if any(answer[0] != REPORT or answer[1]["restoring"] is not None for answer in answers):
                return False
            reports = [answer[1] for answer in answers]
            leaving = reports[config_at(self.address)["shards"] :]
            return not any(r["moving"] for r in reports) and all(r["drained"] for r in leaving)

        eventually(is_steady)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        for listener in self._listeners:
            listener.close()
