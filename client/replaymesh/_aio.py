"""`buffer.aio`: the calls that can wait, for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from replaymesh import _event_loop
from replaymesh._buffer import Buffer
from replaymesh.model.settings.table import has_episodes
from replaymesh.session import writer_group
from replaymesh.session.writer import Writer

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Awaitable = Coroutine[Any, Any, _Result]
_END = object()


def _twin(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], _Awaitable[_Result]]:
    @functools.wraps(method)
    def twin(self: Any, /, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> Any:
        return self._run(functools.partial(method, self._blocking, *arguments, **named))

    return twin


def _iterator_twin(
    method: Callable[Concatenate[Buffer, _Arguments], Iterator[_Result]],
) -> Callable[Concatenate[AsyncBuffer, _Arguments], AsyncGenerator[_Result, None]]:
    @functools.wraps(method)
    async def twin(
        self: AsyncBuffer, /, *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> AsyncGenerator[Any, None]:
        iterator = await self._run(functools.partial(method, self._blocking, *arguments, **named))
        try:
            while (each := await self._run(lambda: next(iterator, _END))) is not _END:
                yield each
        finally:
            if close := getattr(iterator, "close", None):
                close()

    return twin


class AsyncWriter:
    """A `Writer` whose calls are awaited. Get one from `buffer.aio.writer`."""

    def __init__(self, writer: Writer) -> None:
        self._blocking = writer

    def _run(self, call: Callable[[], _Result]) -> _Awaitable[_Result]:
        return _event_loop.run(self._blocking._session, call)

    add = _twin(Writer.add)
    extend = _twin(Writer.extend)
    end_episode = _twin(Writer.end_episode)
    flush = _twin(Writer.flush)
    close = _twin(Writer.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._run(lambda: self._blocking.__exit__(_as_interrupt(kind)))


def _as_interrupt(kind: type[BaseException] | None) -> type[BaseException] | None:
    """Whoever cancels a task is as impatient as whoever presses Ctrl-C."""
    return KeyboardInterrupt if kind is asyncio.CancelledError else kind


class AsyncBuffer:
    """Each method is that of `Buffer`, to be awaited. Each task writes a stream of its own."""

    def __init__(self, buffer: Buffer) -> None:
        _event_loop.require_greenlet()
        self._blocking = buffer

    def _run(self, call: Callable[[], _Result]) -> _Awaitable[_Result]:
        # Not in the coroutine, which `gather` and `wait_for` run as a task of its own.
        writer = self._blocking._writers.of_tasks.get(_current_task())

        def as_this_task() -> _Result:
            writer_group.task_writer.set(writer)
            return call()

        return _event_loop.run(self._blocking._session, as_this_task)

    def _write(self, call: Callable[[Writer], None]) -> _Awaitable[None]:
        if (task := _current_task()) is not None:
            writer = self._writer_of(task)
            return self._run(lambda: call(writer))

        async def once_in_a_task() -> None:
            await self._write(call)

        return once_in_a_task()

    def _writer_of(self, task: asyncio.Task[Any]) -> Writer:
        buffer, writers = self._blocking, self._blocking._writers
        if (writer := writers.of_tasks.get(task)) is None:
            buffer._check_writable()
            with buffer._session.lock:
                buffer._session.begin_wait(None)
                writer = writers.begin_task(task)
            task.add_done_callback(
                functools.partial(_end_task, writers, has_episodes(buffer.settings))
            )
        return writer

    def add(self, step: Any, priority: Any = None) -> _Awaitable[None]:
        """`Writer.add`, on this task's own writer. The task's later calls see the step."""
        return self._write(lambda writer: writer.add(step, priority))

    def extend(self, steps: Any, priorities: Any = None) -> _Awaitable[None]:
        """`Writer.extend`, on this task's own writer."""
        return self._write(lambda writer: writer.extend(steps, priorities))

    def end_episode(self) -> _Awaitable[None]:
        """`Writer.end_episode`, on this task's own writer."""
        return self._write(Writer.end_episode)

    def writer(
        self, *, num_envs: int | None = None, shard: int | None = None, timeout: float | None = None
    ) -> AsyncWriter:
        """It is not awaited."""
        return AsyncWriter(self._blocking.writer(num_envs=num_envs, shard=shard, timeout=timeout))

    async def table(self, name: str, timeout: float | None = 60) -> Buffer:
        """A new connection to another table. Making one takes a thread of the loop's executor."""
        return await asyncio.to_thread(self._blocking.table, name, timeout)

    size = _twin(Buffer.__len__)
    flush = _twin(Buffer.flush)
    sample = _twin(Buffer.sample)
    update_priorities = _twin(Buffer.update_priorities)
    update = _twin(Buffer.update)
    claim = _twin(Buffer.claim)
    renew = _twin(Buffer.renew)
    release = _twin(Buffer.release)
    ack = _twin(Buffer.ack)
    publish = _twin(Buffer.publish)
    fetch = _twin(Buffer.fetch)
    poll = _twin(Buffer.poll)
    version = _twin(Buffer.version)
    stats = _twin(Buffer.stats)
    get = _twin(Buffer.get)
    delete = _twin(Buffer.delete)
    clear = _twin(Buffer.clear)
    configure = _twin(Buffer.configure)  # type: ignore[arg-type]
    save = _twin(Buffer.save)
    load = _twin(Buffer.load)
    close = _twin(Buffer.close)
    batches = _iterator_twin(Buffer.batches)
    scan = _iterator_twin(Buffer.scan)
    steps = _iterator_twin(Buffer.steps)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._run(lambda: self._blocking.__exit__(_as_interrupt(kind)))


AsyncBuffer.__module__ = AsyncWriter.__module__ = "replaymesh"


def _current_task() -> asyncio.Task[Any] | None:
    with contextlib.suppress(RuntimeError):
        return asyncio.current_task()
    return None


def _end_task(writers: writer_group.WriterGroup, has_stream: bool, task: asyncio.Task[Any]) -> None:
    writers.end_task(task, has_stream)
