"""TransferQueue: SimpleStorage with one row for each group, and no Ray cluster."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.contenders.queues.base import TIMEOUT, PipelineClient, Queue
from benchmarks.contenders.queues.child import Child
from benchmarks.rollouts import BATCH, STAGES, WAVE, Columns

IN_FLIGHT = 8
PARTITION = "rollouts"

# Both libraries read these when they are imported.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # Ray then gives loopback as this machine's address, and seeks no route to the internet.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    TQ_NUM_THREADS="1",
    TQ_CLIENT_ZMQ_IO_THREADS="1",
    TQ_SOCKET_POOL_SIZE=str(IN_FLIGHT),
)

from tensordict import NonTensorStack, TensorDict  # noqa: E402
from transfer_queue.client import AsyncTransferQueueClient  # noqa: E402
from transfer_queue.controller import TransferQueueController  # noqa: E402
from transfer_queue.storage.simple_storage import SimpleStorageUnit  # noqa: E402


class TransferQueueClient(PipelineClient):
    def __init__(self, controller: Any, storage: Any) -> None:
        self._loop = asyncio.new_event_loop()
        self._client = AsyncTransferQueueClient(f"client_{os.getpid()}", controller)
        self._client.initialize_storage_manager("SimpleStorage", {"zmq_info": storage})

    def _run(self, calls: Iterable[Awaitable[object]]) -> None:
        waiting = iter(calls)

        async def lane() -> None:
            for call in waiting:
                await call

        async def lanes() -> None:
            await asyncio.wait_for(asyncio.gather(*(lane() for _ in range(IN_FLIGHT))), TIMEOUT)

        self._loop.run_until_complete(lanes())

    async def _get(self, task: str, fields: Sequence[str], size: int) -> tuple[Any, Columns]:
        rows = await self._client.async_get_meta(list(fields), size, PARTITION, task_name=task)
        data = await self._client.async_get_data(rows)
        return rows, {name: np.concatenate(data.get(name).tolist()) for name in fields}

    def pack(self, groups: Sequence[Columns]) -> Any:
        # NumPy arrays pass through it faster than nested tensors do, whether jagged or strided.
        columns = {name: NonTensorStack(*(group[name] for group in groups)) for name in groups[0]}
        return TensorDict(columns, batch_size=len(groups))

    def put(self, puts: Sequence[Any]) -> None:
        self._run(self._client.async_put(data, partition_id=PARTITION) for data in puts)

    def work(self, stage: str, size: int, answer: Callable[[Columns], Any]) -> None:
        async def turn() -> None:
            rows, columns = await self._get(stage, STAGES[stage][0], size)
            await self._client.async_put(answer(columns), rows)

        self._run(turn() for _ in range(WAVE // size))

    def take(self, fields: Sequence[str], use: Callable[[Columns], object]) -> None:
        async def turn() -> None:
            use((await self._get("train", fields, BATCH))[1])

        self._run(turn() for _ in range(WAVE // BATCH))
        self._run([self._client.async_clear_partition(PARTITION)])

    def held(self) -> int:
        run = self._loop.run_until_complete
        if PARTITION not in run(self._client.async_get_partition_list()):
            return 0
        return len(run(self._client.async_get_meta([], WAVE, PARTITION, mode="force_fetch")))


class TransferQueue(Queue):
    def start(self) -> list[Any]:
        # The classes behind its Ray actors: all their traffic is ZeroMQ's.
        controller, storage = (
            self.cleanup.enter_context(Child(actor.__ray_actor_class__))
            for actor in (TransferQueueController, SimpleStorageUnit)
        )
        controller.begin()
        storage.begin({"num_data_storage_units": 1})
        self.server_pids = [controller.pid, storage.pid]
        return [server.call("get_zmq_server_info") for server in (controller, storage)]

    def connect(self, address: list[Any]) -> TransferQueueClient:
        return TransferQueueClient(*address)
