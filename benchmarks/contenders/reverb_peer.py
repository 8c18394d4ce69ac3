"""Reverb, in the fastest configuration found for it. Run as a module, this is its server.

Steps go through a StructuredWriter. A vector step is one column, packed before the clock starts.
An Atari frame is written once and an item spans five, of which `obs` and `next_obs` are views.
So is a camera's, and an item spans two. Reverb has no lossy compression, so they are raw.
"""

from __future__ import annotations

import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Generator, Iterator, Mapping
from functools import cached_property
from typing import Any

import reverb
import tensorflow as tf
from reverb import structured_writer

from benchmarks.contenders.base import Contender, Drawn
from benchmarks.timing import resident_bytes
from benchmarks.workloads import ALPHA, BETA, STACK, Array, Atari, Cameras, Vector, WrongData

TABLE = "replay"
STREAMS = 2
#: A writer has no back-pressure, and slows to a crawl once too many items are pending.
FLUSH_EVERY = 500
BATCHES_IN_FLIGHT = 3
#: With only the two that an item needs, a writer sends most camera frames twice.
KEPT_FRAMES = 32


class Reverb(Contender):
    def start(self) -> None:
        if self.has_large_batches:
            self.warm_up_batches = 11  # Its pipeline then holds up to 9.
        command = [sys.executable, "-m", __name__, str(self.capacity)]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.cleanup.enter_context(server)  # Closes its input, which ends it.
        assert server.stdout
        self.contact = {"address": f"127.0.0.1:{int(server.stdout.readline())}"}
        self.server_pids = [server.pid]
        self.empty_server_bytes = resident_bytes(self.server_pids)
        for _ in itertools.islice(self.adder(1, ""), self.capacity):
            pass
        self.flush()
        if self._client.server_info()[TABLE].current_size != self.capacity:
            raise WrongData("the table is not full")

    @cached_property
    def _client(self) -> reverb.Client:
        return reverb.Client(self.contact["address"])

    @cached_property
    def _writers(self) -> list[Any]:
        return []

    @cached_property
    def _datasets(self) -> dict[int, Iterator[Any]]:
        return {}

    def _writer(self, pattern: Any, first_item_at: int = 0) -> Any:
        condition = structured_writer.Condition.step_index() >= first_item_at
        config = structured_writer.create_config(pattern, TABLE, [condition])
        self._writers.append(self._client.structured_writer([config]))
        return self._writers[-1]

    def adder(self, size: int, how: str) -> Iterator[object]:
        if isinstance(self.workload, Atari):
            steps = self._atari_adder(self.workload)
        elif isinstance(self.workload, Cameras):
            steps = self._cameras_adder(self.workload)
        else:
            steps = self._vector_adder()
        # Reverb has no call that writes several items.
        return steps if size == 1 else zip(*[steps] * size, strict=True)

    def _vector_adder(self) -> Iterator[object]:
        writer = self._writer([structured_writer.create_reference_step([None])[0][-1]])
        steps = itertools.cycle([row] for row in self.workload.packed())
        while True:
            yield from map(writer.append, itertools.islice(steps, FLUSH_EVERY))
            writer.flush(block_until_num_items=FLUSH_EVERY)

    def _atari_adder(self, atari: Atari) -> Iterator[object]:
        frame_column, scalar_column = structured_writer.create_reference_step([None, None])
        writer = self._writer([frame_column[-STACK - 1 :], scalar_column[-1]], first_item_at=STACK)
        steps = [
            (atari.frames[frame] if frame == start else None, [atari.frames[frame + 1], row])
            for frame, start, row in zip(
                atari.frame, atari.episode_start, atari.packed(), strict=True
            )
        ]
        for first_frame, step in itertools.cycle(steps):
            if first_frame is not None:
                writer.end_episode()
                for _ in range(STACK):
                    writer.append([first_frame, step[1]])
            yield writer.append(step)

    def _cameras_adder(self, cameras: Cameras) -> Iterator[object]:
        # A StructuredWriter would put two frames into a chunk, and a sample gets whole chunks.
        writer = self._client.trajectory_writer(num_keep_alive_refs=KEPT_FRAMES)
        self._writers.append(writer)
        for column in range(3):
            writer.configure((column,), num_keep_alive_refs=KEPT_FRAMES, max_chunk_length=1)
        steps = list(enumerate(zip(cameras.frame, cameras.packed(), strict=True)))
        for place, (frame, row) in itertools.cycle(steps):
            if place % cameras.episode_length == 0:
                writer.end_episode()  # This also waits for the episode's items.
                writer.append([*cameras.frames[:, frame], row])
            writer.append([*cameras.frames[:, frame + 1], row])
            front, wrist, scalars = writer.history
            yield writer.create_item(TABLE, 1.0, [front[-2:], wrist[-2:], scalars[-1]])

    def _dataset(self, size: int) -> Iterator[Any]:
        specs = [(tf.float32, [42])]
        if isinstance(self.workload, Atari):
            specs = [(tf.uint8, [STACK + 1, 84, 84]), (tf.float32, [4])]
        elif isinstance(self.workload, Cameras):
            specs = [(tf.uint8, [2, *self.workload.frames.shape[2:]])] * 2 + [(tf.float32, [3])]

        # One batch of cameras keeps the link as busy as three.
        in_flight, ahead = (1, 1) if self.has_large_batches else (BATCHES_IN_FLIGHT, 2)

        def stream(_: object) -> tf.data.Dataset:
            return reverb.TrajectoryDataset(
                self.contact["address"],
                TABLE,
                dtypes=tuple(dtype for dtype, _ in specs),
                shapes=tuple(tf.TensorShape(shape) for _, shape in specs),
                max_in_flight_samples_per_worker=in_flight * size,
                num_workers_per_iterator=1,
            ).batch(size, drop_remainder=True)

        streams = tf.data.Dataset.range(STREAMS).interleave(
            stream, cycle_length=STREAMS, num_parallel_calls=STREAMS, deterministic=False
        )
        options = tf.data.Options()
        options.autotune.enabled = False  # Its bookkeeping costs a tenth of the learner's CPU.
        batches: Iterator[Any] = streams.prefetch(ahead).with_options(options).as_numpy_iterator()
        return batches

    def learner(self, size: int, how: str, errors: Iterator[Array]) -> Generator[Drawn, None, None]:
        if size not in self._datasets:
            self._datasets[size] = self._dataset(size)
        for info, data in self._datasets[size]:
            weights = (info.table_size * info.probability) ** -BETA
            weights /= weights.max()
            updates = dict(zip(info.key.tolist(), next(errors).tolist(), strict=True))
            self._client.mutate_priorities(TABLE, updates)
            yield data, weights

    def fields(self, batch: Any) -> Mapping[str, Any]:
        if isinstance(self.workload, Vector):
            return Vector.unpack(batch[0])
        if isinstance(self.workload, Cameras):
            pairs = dict(zip(Cameras.names, batch[:2], strict=True))
            own = {name: pair[:, 0] for name, pair in pairs.items()}
            following = {f"next_{name}": pair[:, 1] for name, pair in pairs.items()}
            return own | following | Cameras.unpack(batch[2])
        frames, scalars = batch
        return {"obs": frames[:, :-1], "next_obs": frames[:, 1:], **Atari.unpack(scalars)}

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()

    def inserted(self) -> int:
        return int(self._client.server_info()[TABLE].rate_limiter_info.insert_stats.completed)


def serve(capacity: int) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Reverb listens on every interface, so it runs only where there is just loopback")
    table = reverb.Table(
        TABLE,
        sampler=reverb.selectors.Prioritized(ALPHA),
        remover=reverb.selectors.Fifo(),
        max_size=capacity,
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    print(server.port, flush=True)
    sys.stdin.read()
    os._exit(0)  # A graceful stop would wait for the learner's open streams.


if __name__ == "__main__":
    serve(int(sys.argv[1]))
