"""One address on loopback that leads to any of several shards, as a Service does."""

import asyncio
import contextlib
import threading

from replaymesh.transport.addresses import split_address


class Balancer:
    """Each connection goes to the first of `targets` that takes it. The list may be changed.

    With a rate, replies share one queue that drains so fast, as in an SSH tunnel. With an
    `upload_rate`, each connection's requests are that slow.
    """

    def __init__(self, targets, bytes_per_second=None, upload_rate=None):
        self.targets = list(targets)
        self._rate, self._free_at = bytes_per_second, 0.0
        self._upload_rate = upload_rate
        self._clients, self._forgotten = [], set()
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

    def forget_all_but_one(self):
        """As a NAT does with idle connections: each is closed when its client next sends."""
        self._forgotten.update([client for client in self._clients if not client.at_eof()][:-1])

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(20)

    async def _stop(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _join(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self._clients.append(reader)
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            for target in self.targets:
                with contextlib.suppress(ConnectionRefusedError):
                    far_reader, far_writer = await asyncio.open_connection(*split_address(target))
                    back = self._queue if self._rate else self._pipe
                    forth = self._pipe(reader, far_writer, self._upload_rate)
                    await asyncio.gather(forth, back(far_reader, writer))
                    return

    async def _pipe(self, reader, writer, rate=None):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << (14 if rate else 20)):
                if reader in self._forgotten:
                    return
                writer.write(data)
                await (asyncio.sleep(len(data) / rate) if rate else writer.drain())

    async def _queue(self, reader, writer):
        def deliver(data):
            if not writer.is_closing():
                writer.write(data)

        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 14):
                self._free_at = max(self._free_at, self._loop.time()) + len(data) / self._rate
                self._loop.call_at(self._free_at, deliver, data)
