"""Both ends of a tunnel that behaves like `ssh -L` or `kubectl port-forward`.

All connections share one TCP stream, the trunk, so a small message waits behind a large one. Each
end acknowledges at once and holds megabytes, so a sender cannot tell from its socket what has
crossed the link.
"""

import asyncio
import contextlib
import itertools
import socket
import struct

#: In each direction, besides what the sockets hold.
HELD_BYTES = 4 << 20
_CHUNK_BYTES = 32 << 10
_OPEN, _DATA, _CLOSE = range(3)
#: What happens, to which connection, and how many bytes follow.
_HEADER = struct.Struct("<BII")


def forward(listener, near_trunk, far_trunk, target):
    """Join each connection that `listener` takes to `target`, a host and a port."""
    asyncio.run(_run(listener, near_trunk, far_trunk, target))


async def _run(listener, near_trunk, far_trunk, target):
    near, far = await _End.on(near_trunk), await _End.on(far_trunk)
    async with await asyncio.start_server(near.accept, sock=listener):
        await asyncio.gather(near.deliver(None), far.deliver(target))


class _End:
    def __init__(self, reader, writer):
        self._from_trunk, self._to_trunk = reader, writer
        self._numbers = itertools.count()
        self._connections = {}
        #: The event loop keeps only weak references to tasks.
        self._tasks = []

    @classmethod
    async def on(cls, trunk):
        trunk.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=trunk)
        writer.transport.set_write_buffer_limits(HELD_BYTES, HELD_BYTES - _CHUNK_BYTES)
        return cls(reader, writer)

    def accept(self, reader, writer):
        number = next(self._numbers)
        self._send(_OPEN, number)
        self._adopt(number, reader, writer)

    def _send(self, event, number, data=b""):
        self._to_trunk.write(_HEADER.pack(event, number, len(data)) + data)

    def _adopt(self, number, reader, writer):
        self._connections[number] = writer
        self._tasks.append(asyncio.create_task(self._collect(number, reader)))

    async def _collect(self, number, reader):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(_CHUNK_BYTES):
                self._send(_DATA, number, data)
                await self._to_trunk.drain()
        if writer := self._connections.pop(number, None):
            writer.close()
            self._send(_CLOSE, number)

    async def deliver(self, target):
        while True:
            event, number, size = _HEADER.unpack(await self._from_trunk.readexactly(_HEADER.size))
            data = await self._from_trunk.readexactly(size)
            if event == _OPEN:
                try:
                    self._adopt(number, *await asyncio.open_connection(*target))
                except ConnectionError:
                    self._send(_CLOSE, number)
            elif event == _CLOSE and number in self._connections:
                self._connections.pop(number).close()
            elif writer := self._connections.get(number):
                writer.write(data)
                with contextlib.suppress(ConnectionError):
                    await writer.drain()
