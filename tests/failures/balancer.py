"""One address on loopback that leads to any of several shards, as a Service does."""

import asyncio
import contextlib
import threading

from replaymesh.transport.addresses import split_address


class Balancer:
    """Each connection goes to the first of `targets` that takes it. The list may be changed."""

    def __init__(self, targets):
        self.targets = list(targets)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._tasks = set()

    def __enter__(self):
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._join, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *_):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(20)

    async def _stop(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _join(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            for target in self.targets:
                with contextlib.suppress(ConnectionRefusedError):
                    far_reader, far_writer = await asyncio.open_connection(*split_address(target))
                    await asyncio.gather(_pipe(reader, far_writer), _pipe(far_reader, writer))
                    return


async def _pipe(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()
