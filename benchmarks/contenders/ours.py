"""ReplayMesh, through its public API only, with default settings and a token."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import mmap
import os
import random
import secrets
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import replaymesh as rm
from benchmarks import crowd, page_cache
from benchmarks.contenders.base import WARM_UP_SECONDS, Contender, Drawn
from benchmarks.plan import Task
from benchmarks.timing import Reading, disk_bytes, measure, resident_bytes, run_for
from benchmarks.workloads import (
    ALPHA,
    BETA,
    WORK_DIRECTORY,
    Array,
    JpegCameras,
    Tokens,
    WrongData,
    expect,
)

FILL_CHUNK = 1000
TURNOVERS = 6
PAGE_BYTES = 4096
#: So that a shard which has died fails its rows, and does not hang them.
TIMEOUT = 60
TOPIC_BYTES = 100_000_000
#: ReplayMesh's default. It is set all the same, so that the bare library surely gets as many.
DECODE_THREADS = max(2, min(8, len(os.sched_getaffinity(0))))


class InProcess(Contender):
    def _open(self) -> Any:
        return rm.Buffer(capacity=self.capacity, alpha=ALPHA, **self.workload.table)

    @cached_property
    def buffer(self) -> Any:
        return self.cleanup.enter_context(self._open())

    @cached_property
    def _writers(self) -> list[Any]:
        return []

    def start(self) -> None:
        if self.has_large_batches:
            self.warm_up_batches = 5  # Each round has a new iterator, with nothing fetched ahead.
        ragged = isinstance(self.workload, Tokens)
        recording = self.workload.steps() if ragged else self.workload.chunks(FILL_CHUNK)
        with self.buffer.writer(timeout=TIMEOUT) as writer:
            while (stats := self.buffer.stats()).size < self.capacity:
                if stats.inserted > 3 * self.capacity:
                    raise WrongData(f"the table stays at {stats.size} of {self.capacity} items")
                for part in recording:
                    (writer.add if ragged else writer.extend)(part)
                writer.flush()

    def adder(self, size: int, how: str) -> Iterator[object]:
        """`how` is "envs" for a step of `size` environments, or "flushed" to wait for each call."""
        writer = self.buffer.writer(num_envs=size if how == "envs" else None, timeout=TIMEOUT)
        self._writers.append(self.cleanup.enter_context(writer))
        length = self.workload.length
        if how == "envs":
            # Each environment is one step ahead of the last, so a step of all is a slice.
            columns = self.workload.written(np.arange(length + size) % length)
            steps = [{k: v[t : t + size] for k, v in columns.items()} for t in range(length)]
            return map(writer.add, itertools.cycle(steps))
        if how == "flushed":
            adds = map(writer.add, itertools.cycle(self.workload.steps()))
            return (writer.flush() for _ in zip(*[adds] * size, strict=True))
        if size == 1:
            return map(writer.add, itertools.cycle(self.workload.steps()))
        return map(writer.extend, itertools.cycle(self.workload.chunks(size)))

    def add(self, task: Task, seconds: float) -> Reading:
        reading = super().add(task, seconds)
        batch = self.buffer.sample(256, beta=BETA)
        self.check((batch, batch.weights), 256)
        return reading

    def learner(self, size: int, how: str, errors: Iterator[Array]) -> Generator[Drawn, None, None]:
        """`how` is "lock-step" for `sample` in place of `batches`, or "8 ahead" for that depth."""
        if how == "lock-step":
            batches = (self.buffer.sample(size, beta=BETA) for _ in itertools.count())
        else:
            prefetch = 8 if how == "8 ahead" else None
            batches = self.buffer.batches(size, beta=BETA, prefetch=prefetch, timeout=TIMEOUT)
        for batch in batches:
            self.buffer.update_priorities(batch.ids, next(errors))
            yield batch, batch.weights

    @cached_property
    def _own_steps(self) -> Iterator[object]:
        return map(self.buffer.add, itertools.cycle(self.workload.steps()))

    def online(self, task: Task, seconds: float) -> Reading:
        """Turns of `add`, `sample` and `update_priorities`. The rate is of turns."""
        errors = np.abs(np.random.default_rng(0).standard_normal((61, task.size), np.float32))
        buffer, latest = self.buffer, None

        def turns() -> Iterator[None]:
            nonlocal latest
            for each, _ in zip(itertools.cycle(errors), self._own_steps):
                latest = buffer.sample(task.size, beta=BETA)
                yield buffer.update_priorities(latest.ids, each)

        run_for(calls := turns(), WARM_UP_SECONDS)
        before = self.inserted()
        reading = measure(calls, 1, seconds, self.server_pids, self.flush)
        if (arrived := self.inserted() - before) != reading["items"]:
            raise WrongData(f"{reading['items']} steps were added, and {arrived} arrived")
        assert latest is not None
        self.check((latest, latest.weights), task.size)
        return reading

    def dream(self, task: Task, seconds: float) -> Reading:
        """Draws in lock-step. With `how` "write back", it also updates each batch's latents."""
        marks, latest = itertools.count(1), None

        def turn() -> None:
            nonlocal latest
            latest = self.buffer.sample(task.size, timeout=TIMEOUT)
            if task.how == "write back":
                latest["latent"][..., 0] = next(marks)
                self.buffer.update(latest.ids, {"latent": latest["latent"]})

        calls = (turn() for _ in itertools.count())
        run_for(calls, WARM_UP_SECONDS)
        reading = measure(calls, task.size, seconds, self.server_pids)
        assert latest is not None
        self.workload.check(latest.data, task.size)
        expect("the stored latent", self.buffer.get(latest.ids)["latent"], latest["latent"])
        return reading

    def raw_bytes(self, task: Task, seconds: float) -> Reading:
        step = self.workload.written(np.arange(1))
        return {"resident": sum(column.nbytes for column in step.values())}

    def fields(self, batch: Any) -> Mapping[str, Any]:
        weights = (batch.table_size * batch.probabilities) ** -BETA
        if not np.allclose(batch.weights, weights / weights.max(), rtol=1e-4):
            raise WrongData("the importance weights do not follow from the probabilities")
        return dict(batch.data)

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()
        self.buffer.flush()

    def inserted(self) -> int:
        return int(self.buffer.stats().inserted)


class Served(InProcess):
    _recording: crowd.Recording | None = None

    def _open(self) -> Any:
        os.environ.update(self.contact, REPLAYMESH_DECODE_THREADS=str(DECODE_THREADS))
        return rm.connect(direct=False) if self.setup.one_address else rm.connect()

    @cached_property
    def _scratch(self) -> Path:
        # Not under /tmp, which may be memory and not a disk.
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(dir=WORK_DIRECTORY)))

    @contextlib.contextmanager
    def _serve(self, capacity: int, directory: Path | None) -> Iterator[Any]:
        setup = self.setup
        table = {"capacity": capacity, "alpha": ALPHA, "remover": setup.remover}
        table |= {"spill": True} if setup.spill and directory else {}
        manifest = {
            "apiVersion": "replaymesh.dev/v1alpha1",
            "kind": "ReplayBuffer",
            "metadata": {"name": "bench"},
            "spec": {
                "shards": setup.shards,
                "memory": setup.memory,
                "encryption": setup.encryption,
                "tables": [{**table, **self.workload.table}],
            },
        }
        path = self._scratch / "bench.yaml"
        path.write_text(json.dumps(manifest))
        with rm.serve(str(path), directory=directory, token=secrets.token_hex(16)) as server:
            self.contact = dict(server.environment)
            self.server_pids = list(server.pids)
            with self._open() as buffer:
                len(buffer)  # Every shard has answered.
            yield server

    def start(self) -> None:
        if self.setup.shards == 1:
            # Of a tiny table, so that whatever is reserved by capacity counts against the items.
            with self._serve(1, None):
                self.empty_server_bytes = resident_bytes(self.server_pids)
        self._directory = self._scratch / "data" if self.setup.storage else None
        self._running = self.cleanup.enter_context(contextlib.ExitStack())
        self._running.enter_context(self._serve(self.capacity, self._directory))
        if self.setup.spill:
            memory_bytes = int(self.setup.memory.removesuffix("Mi")) << 20
            self._running.enter_context(page_cache.limited(self.server_pids[0], memory_bytes))
        super().start()
        if self.setup.spill and self.buffer.stats().spilled_bytes < 10 * memory_bytes:
            raise WrongData("the table is not ten times as large as its shard's memory")
        if self.setup.remover != "fifo":
            self._churn()

    def learn(self, task: Task, seconds: float) -> Reading:
        before = disk_bytes(self.server_pids[0], "read_bytes") if self.setup.spill else 0
        reading = super().learn(task, seconds)
        if self.setup.spill:
            read = disk_bytes(self.server_pids[0], "read_bytes") - before
            if read < 0.8 * reading["items"] * reading["wire"]:
                raise WrongData("the values came from a cache, and not from the disk")
        return reading

    def crowd(self, task: Task, seconds: float) -> Reading:
        """`size` actors add `pace` steps a second each, to a fresh shard."""

        def connect(address: str) -> Any:
            return rm.connect(address, token=self.contact["REPLAYMESH_TOKEN"])

        if self._recording is None:
            address, steps = self.contact["REPLAYMESH_ADDRESS"], self.workload.steps()
            self._recording = crowd.record(connect, address, steps, task.size, task.pace, seconds)
        recording = self._recording
        with self._serve(self.capacity, None) as server, self._open() as buffer:
            buffer.extend(self.workload.written(np.arange(1)))  # This sets the table's fields.
            buffer.flush()
            addressee = crowd.addressee_at(connect, server.address)
            with crowd.playing(recording, server.address, addressee) as calls:
                before = buffer.stats().inserted
                steps_a_message = recording.steps / len(recording.requests)
                reading = measure(calls, steps_a_message, math.inf, self.server_pids)
            if (arrived := buffer.stats().inserted - before) != recording.steps:
                raise WrongData(f"{recording.steps} steps were sent, and {arrived} arrived")
        return reading | {"steps_a_message": steps_a_message}

    def disk_reads(self, task: Task, seconds: float) -> Reading:
        """The disk's own limit: direct reads of an item's size from the value files, 8 at once."""
        size = 2 * self.buffer.stats().spilled_bytes // self.capacity // PAGE_BYTES * PAGE_BYTES
        sizes = {path: path.stat().st_size for path in self._files() if path.suffix == ".values"}
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as threads:
            places = []
            for path, file_bytes in sizes.items():
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECT))
                places += [(descriptor, at) for at in range(0, file_bytes - size, size)]

            def read(into: mmap.mmap) -> None:
                for descriptor, at in random.choices(places, k=task.size):
                    os.preadv(descriptor, [into], at)

            arrays = [stack.enter_context(mmap.mmap(-1, size)) for _ in range(8)]
            calls = (list(threads.map(read, arrays)) for _ in itertools.count())
            run_for(calls, WARM_UP_SECONDS)
            return measure(calls, 8 * task.size, seconds, ())

    def _files(self) -> set[Path]:
        paths = self._directory.rglob("*") if self._directory else ()
        return {path for path in paths if path.is_file()}

    def _churn(self) -> None:
        """Turn the table over until its log, if it has one, is being compacted."""
        first_files, chunks = self._files(), self.workload.chunks(FILL_CHUNK)
        with self.buffer.writer(timeout=TIMEOUT) as writer:
            for chunk in itertools.islice(
                itertools.cycle(chunks), TURNOVERS * self.capacity // FILL_CHUNK
            ):
                writer.extend(chunk)
        if first_files and first_files <= self._files():
            raise WrongData("the log is not being compacted")

    def restore(self, task: Task, seconds: float) -> Reading:
        """Starts again on the table's files. The time to start with none is taken off."""
        self.buffer.close()
        self._running.close()
        stored = sum(path.stat().st_size for path in self._files())
        with tempfile.TemporaryDirectory(dir=self._scratch) as empty:
            start = time.perf_counter()
            with self._serve(self.capacity, Path(empty)):
                start_up = time.perf_counter() - start
        start = time.perf_counter()
        self._running.enter_context(self._serve(self.capacity, self._directory))
        self.buffer = self.cleanup.enter_context(self._open())
        batch = self.buffer.sample(256, beta=BETA)
        elapsed = time.perf_counter() - start - start_up
        if len(self.buffer) != self.capacity:
            raise WrongData(f"{len(self.buffer)} of {self.capacity} items were restored")
        self.check((batch, batch.weights), 256)
        return {"restore": stored / elapsed / 1e6, "rate": self.capacity / elapsed}

    def plain_file(self, task: Task, seconds: float) -> Reading:
        """The disk's own limit: appends of a megabyte, with an fsync at the end."""
        megabyte = os.urandom(1_000_000)
        with tempfile.TemporaryFile(dir=self._scratch, buffering=0) as file:
            writes = map(file.write, itertools.repeat(megabyte, 1000))
            return {"disk": measure(writes, 1, seconds, (), lambda: os.fsync(file))["rate"]}

    def encoded_bytes(self, task: Task, seconds: float) -> Reading:
        """The bare library's output for one step: a frame of each camera."""
        cameras = self.workload
        assert isinstance(cameras, JpegCameras)
        return {"resident": sum(sum(map(len, each)) / len(each) for each in cameras.encoded)}

    def bare_decode(self, task: Task, seconds: float) -> Reading:
        """The bare library on the distinct frames of real draws, with a batch for each thread."""
        cameras = self.workload
        assert isinstance(cameras, JpegCameras)

        def distinct_frames() -> list[bytes]:
            own = cameras.frame[cameras.places(self.buffer.sample(task.size, fields=["action"]))]
            return [each[frame] for each in cameras.encoded for frame in np.union1d(own, own + 1)]

        def decode(frames: list[bytes], into: Array) -> None:
            for data, place in zip(frames, into, strict=False):
                cameras.codec.decode_jpeg(data, buffer=place)

        draws = itertools.cycle([distinct_frames() for _ in range(16)])
        arrays = np.ones((DECODE_THREADS, 4 * task.size, *cameras.frames.shape[2:]), np.uint8)
        with ThreadPoolExecutor(DECODE_THREADS) as threads:
            calls = (list(threads.map(decode, draws, arrays)) for _ in itertools.count())
            run_for(calls, WARM_UP_SECONDS)
            return measure(calls, DECODE_THREADS * task.size, seconds, ())

    def broadcast(self, task: Task, seconds: float) -> Reading:
        """Publishes weights, which `size` clients then fetch at once, again and again."""
        weights = np.arange(TOPIC_BYTES // 4, dtype=np.int32)

        def fetch(client: Any, version: int) -> None:
            message = client.fetch("policy")
            while message.version != version:
                message = client.fetch("policy", after=message)
            expect("the topic", message.value["weights"][::9973], weights[::9973])

        with contextlib.ExitStack() as stack, ThreadPoolExecutor(task.size) as threads:
            clients = [stack.enter_context(self._open()) for _ in range(task.size)]

            def waves() -> Iterator[object]:
                while True:
                    weights[0] += 1
                    version = self.buffer.publish("policy", {"weights": weights})
                    yield list(threads.map(fetch, clients, itertools.repeat(version)))

            time.sleep(2 * WARM_UP_SECONDS)  # Until the learner beside it is being timed.
            return measure(waves(), task.size, seconds, ())
