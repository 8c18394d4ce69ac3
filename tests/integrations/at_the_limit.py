"""A program that uses up its file descriptors. It prints what each use of a buffer then gives."""

import contextlib
import json
import os
import resource
import signal
import sys
import time
import warnings

import replaymesh as rm

TABLE = rm.Table(capacity=1000)
LIMIT = 200


@contextlib.contextmanager
def sparing(count):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


def report(use):
    """Other exceptions than ours end the program."""
    with warnings.catch_warnings(record=True, action="always", category=rm.DataWarning) as caught:
        try:
            outcome = {"value": use()}
        except rm.Error as error:
            outcome = {"error": str(error)}
    outcome["warnings"] = [str(each.message) for each in caught]
    os.write(1, f"{json.dumps(outcome)}\n".encode())  # in one piece, as children share the pipe


def in_a_child_each(spares, use):
    """Each child starts with nothing of ZeroMQ's open, as a new program does."""
    children = []
    for spare in spares:
        if (child := os.fork()) == 0:
            with sparing(spare):
                report(use)
            os._exit(0)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)


def connect(address):
    in_a_child_each(range(22), lambda: len(rm.connect(address, timeout=5)))


def serve(folder):
    def count():
        with rm.serve(TABLE, directory=folder) as server, server.connect() as buffer:
            return len(buffer)

    for spare in (0, 8, 12, 30):
        in_a_child_each([spare], count)


def archives(address, path):
    with rm.connect(address) as buffer:
        buffer.save(path)
        with sparing(0):
            report(lambda: buffer.save(path))
            report(lambda: buffer.load(path))
    # The file takes the last descriptor that one of the shards would need.
    with rm.connect(address) as buffer:
        time.sleep(0.1)  # ZeroMQ closes sockets on a thread of its own.
        with sparing(6):
            report(lambda: buffer.load(path, timeout=1.5))
        report(lambda: len(buffer))


def later():
    """Connections that are opened after a resize, and again after a shard's restart."""

    def until_all_answer():
        while buffer.stats().shards < 2:
            time.sleep(0.05)
        return sorted(buffer.stats().per_shard)

    with rm.serve(TABLE) as server, server.connect() as buffer:
        buffer.extend({"x": range(10)})
        buffer.flush()
        time.sleep(0.1)
        with sparing(0):
            report(lambda: server.scale(2))
        server.scale(2)
        time.sleep(0.1)
        with sparing(0):
            report(lambda: [buffer.sample(1) and len(buffer.sample(4)) for _ in range(2)])
        report(until_all_answer)
        report(lambda: len(buffer))


def restart():
    with rm.serve(TABLE) as server:
        time.sleep(0.1)
        with sparing(0):
            os.kill(server.pids[0], signal.SIGKILL)
            time.sleep(0.5)
        report(lambda: len(server.connect(timeout=20)))


def reopen(address, pid):
    with rm.connect(address, timeout=20) as buffer:
        len(buffer)
        time.sleep(0.1)
        with sparing(0):
            os.kill(int(pid), signal.SIGKILL)
            # What the lost connection gives back is taken too, as by a program that leaks.
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, LIMIT))
            report(lambda: buffer.stats(timeout=2).shards)


def fork(address):
    with rm.connect(address) as buffer:
        time.sleep(0.1)
        with sparing(0):
            child = os.fork()
        if child == 0:
            report(lambda: len(buffer))
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
