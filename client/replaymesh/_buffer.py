"""`Buffer` and `connect`: one set of methods, over an engine in this process or over shards."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from replaymesh import _archive, _fork
from replaymesh._background import Background, report_if_outlived
from replaymesh._buffer_base import FORKED, Seconds
from replaymesh._buffer_sampling import SamplingMethods
from replaymesh._buffer_topics import TopicMethods
from replaymesh._paths import place_to_read, place_to_write
from replaymesh._remote import Remote
from replaymesh._subscription import Feeds
from replaymesh.model import _store
from replaymesh.model.arrays import describe, flat_ids, whole_number
from replaymesh.model.batch import Batch, StepBatch
from replaymesh.model.config import BufferConfig, refuse_spilling
from replaymesh.model.containers import as_mapping
from replaymesh.model.errors import Closed, Error, InvalidInput
from replaymesh.model.layout import field_names
from replaymesh.model.settings.declaration import keyword_arguments
from replaymesh.model.settings.table import Table, table_from_manifest, table_to_manifest
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait, check_timeout
from replaymesh.session import admin, closing, notices
from replaymesh.session.configure import configure
from replaymesh.session.scanner import Scanner
from replaymesh.session.session import Session
from replaymesh.session.step_scanner import StepScanner
from replaymesh.session.writer import CLOSE_SECONDS, INTERRUPTED_CLOSE_SECONDS, Writer
from replaymesh.transport.credentials import ADDRESS_VARIABLE, Credentials
from replaymesh.transport.in_process import LocalChannel

if TYPE_CHECKING:
    from replaymesh._aio import AsyncBuffer


class Buffer(SamplingMethods, TopicMethods):
    """A replay table: in this process, or on shards if it came from `connect`.

    It takes a `Table`, or that class's settings by name. Several threads may share one.
    """

    def __init__(
        self,
        table: Table | Mapping[str, Any] | None = None,
        /,
        *,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        if table is not None and as_mapping(table) is None:
            raise InvalidInput(
                "pass one rm.Table, a mapping of its settings, or settings by name as in"
                f" capacity=1000; got {describe(table)}"
            )
        given = {} if table is None else keyword_arguments(Table, table, camel=None, partial=True)
        table = Table(**given | settings)
        refuse_spilling([table], "use rm.serve with a directory, or leave it out in this process")
        config = BufferConfig(uid="local", epoch=1, shards=1, endpoints=("",), tables=(table,))
        draws = _random(seed)
        channel = LocalChannel(config, seed=draws.getrandbits(62))
        session = Session(channel, config, m.NO_LIMIT)
        session.report_at_end = functools.partial(report_if_outlived, weakref.ref(self))
        self._attach(session, table.name, draws)

    def _attach(self, session: Session, table: str | None, draws: random.Random) -> None:
        super()._attach(session, table, draws)
        _fork.watch(self)

    @property
    def aio(self) -> AsyncBuffer:
        """The same calls, to be awaited on an asyncio event loop."""
        from replaymesh._aio import AsyncBuffer  # asyncio takes long to import

        return AsyncBuffer(self)

    def table(self, name: str, timeout: Seconds = 60) -> Buffer:
        """A new connection to another table of the same buffer."""
        if (remote := self._remote) is None:
            raise InvalidInput("an in-process buffer has one table: use rm.serve for several")
        direct = remote.route.direct
        return _connect(remote.address, remote.credentials, name, None, timeout, direct)

    # --- Writing ---

    def writer(
        self, *, num_envs: int | None = None, shard: int | None = None, timeout: Seconds = None
    ) -> Writer:
        """A writer with a stream for each environment. `timeout` bounds each wait in `add`."""
        self._check_writable()
        with self._session.lock:
            self._session.begin_wait(timeout)
            return self._writers.new(num_envs, shard, timeout)

    def add(self, step: Any, priority: Any = None) -> None:
        """`Writer.add`, on this thread's own writer. The thread's later calls see the step."""
        (self._this_thread.writer or self._new_thread_writer()).add(step, priority)

    def extend(self, steps: Any, priorities: Any = None) -> None:
        """`Writer.extend`, on this thread's own writer."""
        (self._this_thread.writer or self._new_thread_writer()).extend(steps, priorities)

    def end_episode(self) -> None:
        """`Writer.end_episode`, on this thread's own writer."""
        (self._this_thread.writer or self._new_thread_writer()).end_episode()

    def _new_thread_writer(self) -> Writer:
        self._check_writable()
        with self._session.lock:
            self._session.begin_wait(None)
            return self._writers.of_this_thread()

    def flush(self, timeout: Seconds = 60) -> None:
        """Return once the shards have what `add`, `extend` and `update_priorities` were given."""
        with self._session.lock:
            wait = self._session.begin_wait(timeout, warns=True)
            self._writers.flush_threads(wait)
            self._table.flush_updates(wait)
            self._session.issue_warnings()

    # --- Looking after it ---

    def __len__(self) -> int:
        with self._session.lock:
            return admin.size(self._table, self._begin(60))

    def __bool__(self) -> bool:
        return True  # `if buffer:` should not depend on its contents, or ask the shards

    def stats(self, timeout: Seconds = 60) -> admin.Stats:
        with self._session.lock:
            return admin.stats(self._table, self._begin(timeout))

    def scan(
        self, batch_size: int = 1024, fields: Iterable[str] | None = None, timeout: Seconds = 60
    ) -> Iterator[Batch]:
        """Every item once, in batches of at most this size, oldest first within each shard."""
        size, names = whole_number("the batch size", batch_size, 1, m.MAX_ROWS), field_names(fields)
        with self._session.lock:
            scanner = Scanner(self._table, self._begin(timeout))
        return scanner.batches(size, names, timeout)

    def steps(
        self, batch_size: int = 1024, fields: Iterable[str] | None = None, timeout: Seconds = 60
    ) -> Iterator[StepBatch]:
        """Every stored step once and as written, episode by episode, at most this many a batch."""
        size, names = whole_number("the batch size", batch_size, 1, m.MAX_ROWS), field_names(fields)
        with self._session.lock:
            scanner = StepScanner(self._table, self._begin(timeout))
        return scanner.batches(size, names, timeout)

    def get(self, ids: Any, fields: Iterable[str] | None = None, timeout: Seconds = 60) -> Batch:
        """These items, in this order. It is an error if one has left."""
        flat, names = flat_ids(ids), field_names(fields)
        with self._session.lock:
            projection, replies, size = admin.get(self._table, flat, names, self._begin(timeout))
        return projection.finish(replies.next_batch(len(flat)), 0.0, size)

    def delete(self, ids: Any, timeout: Seconds = 60) -> int:
        """Remove these items, and return how many were still there."""
        flat = flat_ids(list(ids) if isinstance(ids, set | frozenset) else ids)
        with self._changing(timeout) as wait:
            self._doubt_ids(flat)
            self._table.holdings.forget(flat)
            return admin.delete(self._table, flat, wait)

    def clear(self, timeout: Seconds = 60) -> None:
        """Remove every item. The fields, the topics and the counters stay."""
        with self._changing(timeout) as wait:
            admin.clear(self._table, wait)

    def configure(self, *, timeout: Seconds = 60, **settings: Any) -> None:
        """Change live settings, such as `alpha` or `capacity`, for everyone."""
        with self._changing(timeout) as wait:
            configure(self._table, settings, wait)

    @contextlib.contextmanager
    def _changing(self, timeout: Seconds) -> Iterator[Wait]:
        self._check_writable()
        with self._session.lock:
            self._sampler.generation += 1
            yield self._begin(timeout)
            self._sampler.generation += 1

    def save(
        self, path: str | os.PathLike[str], timeout: Seconds = 60, *, topics: bool = False
    ) -> None:
        """Write the items and their priorities to an archive, at a path or a URL.

        `timeout` is for each step of it. With `topics`, it also has each topic's latest value.
        """
        with self._session.lock:
            self._begin(timeout)
        saved = _archive.save(place_to_write(path), [self._table], timeout, topics=topics)
        for table, count in saved.left.items():
            with self._session.lock:
                message = _archive.describe_left(table, count)
                self._session.notices.add(notices.Cause.LEFT_DURING_SAVE, table, message)
            self._session.notices.issue()

    def load(
        self,
        path: str | os.PathLike[str],
        append: bool = False,
        timeout: Seconds = 60,
        *,
        topics: bool | None = None,
    ) -> _archive.LoadResult:
        """Replace the items with an archive's, or add those. A damaged one changes nothing.

        Its topics are published only if `topics` is true. If that is None, it warns of them.
        """
        with self._changing(timeout):
            pass
        results, others = _archive.load(
            place_to_read(path), [self._table], append, timeout, topics=topics
        )
        result, messages = results[self._table.name]
        for message in messages + others:
            notices.warn(message)
        return result

    # --- Ending and copying ---

    def close(self, timeout: Seconds = 10) -> None:
        """Close all writers, deliver what they hold, and end the waits of other threads.

        If items cannot be delivered in time they are dropped, and the error says how many.
        """
        self._close(timeout, may_raise=True)

    def _close(self, timeout: Seconds, may_raise: bool) -> None:
        # In-process the table itself ends here, so there is nowhere to deliver to.
        delivers = self._remote is not None
        if timeout is not None:
            check_timeout(timeout)
        if self._feeds is not None:
            self._feeds.stop()
        closing.close(self._table, self._stop_using, timeout, delivers, may_raise)

    def _stop_using(self) -> None:
        """Schedule whatever the shards must still get, or get back, before the buffer closes."""
        for prefetcher in list(self._prefetchers):
            prefetcher.discard_if_idle()
        self._writers.finish_all(table_remains=self._remote is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            return self.close()
        is_interrupted = issubclass(kind, KeyboardInterrupt)
        # An error from closing would hide the one that is on its way.
        self._close(INTERRUPTED_CLOSE_SECONDS if is_interrupted else CLOSE_SECONDS, may_raise=False)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At shutdown, this module's names may be gone, and a dead thread may hold the lock.
        if self._local is not None and not is_finalizing():
            with self._session.lock:
                self._session.hold_tasks_weakly()
            _store.release_idle_arrays()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._remote is not None:
            return _reconnect, self._remote.to_pickle(self._table.name)
        with self._session.lock:
            self._begin(None)
        archive = io.BytesIO()
        _archive.write(archive, [self._table], None)
        from multiprocessing.context import get_spawning_popen  # too slow for `import replaymesh`

        restore = _restore if get_spawning_popen() is None else _restore_in_spawned
        return restore, (table_to_manifest(self.settings), archive.getvalue())

    def __repr__(self) -> str:
        return f"Buffer(table {self._table.name!r}, {self.address or 'in this process'})"

    def _before_fork(self) -> Callable[[], None] | None:
        """An in-process buffer stays readable in the child, so it must not be half changed."""
        if self._remote is not None:
            return None
        lock = self._session.lock
        lock.acquire()
        self._session.try_to_advance()
        return lambda: lock.__exit__(None, None, None)

    def _after_fork(self) -> None:
        session, refusal = self._session, Error(FORKED)
        session.renew_lock()
        if self._remote is not None:
            refusal = Closed(
                "this writer was inherited through fork: get a new one from the buffer"
            )
        self._writers.disown_all(refusal)
        if self._remote is None:
            self._is_inherited = True
            self._sampler.reseed()
        elif not session.is_closed:
            session.channel.close()  # The new channel may need its descriptors.
            self._open(self._remote, self._table.name, None)

    def _open(self, remote: Remote, table: str | None, seed: int | None) -> Self:
        if self._feeds is None:
            self._feeds = Feeds(remote.open_session)
            weakref.finalize(self, self._feeds.stop)
        else:
            self._feeds.after_fork()
        self._remote, remote.session = remote, remote.open_session()
        Background(remote.session)
        self._attach(remote.session, table, _random(seed))
        self._note_feeds()
        return self


def connect(
    address: str | None = None,
    table: str | None = None,
    token: str | None = None,
    seed: int | None = None,
    timeout: Seconds = 60,
    direct: bool | None = None,
) -> Buffer:
    """Connect to a buffer's shards, by default as REPLAYMESH_ADDRESS and REPLAYMESH_TOKEN say.

    With no `table`, it is the only one, or the buffer's `defaultTable`, or the one named "replay".
    `direct` says whether to go to each shard's own address, or to all through this one. By default
    that is found out.
    """
    if address is None and not (address := os.environ.get(ADDRESS_VARIABLE)):
        raise InvalidInput(f"pass the buffer's address, or set {ADDRESS_VARIABLE}")
    credentials = Credentials.from_variables(os.environ, token)
    return _connect(address, credentials, table, seed, timeout, direct)


def _connect(
    address: str,
    credentials: Credentials,
    table: str | None,
    seed: int | None,
    timeout: Seconds,
    direct: bool | None = None,
) -> Buffer:
    remote = Remote.find(address, credentials, direct, timeout)
    return Buffer.__new__(Buffer)._open(remote, table, seed)


def _random(seed: int | None) -> random.Random:
    return random.Random(None if seed is None else whole_number("seed", seed, -(2**128), 2**128))


# Pickles name these functions, so their names and arguments must stay.


def _reconnect(
    address: str,
    secrets: dict[str, Any],
    table: str,
    config: str,
    limit: int,
    direct: bool | None = None,
    is_relayed: bool = False,
) -> Buffer:
    route = Remote.guess_route(direct, is_relayed)
    remote = Remote(address, Credentials(**secrets), BufferConfig.from_json(config), limit, route)
    return Buffer.__new__(Buffer)._open(remote, table, None)


def _restore(settings: dict[str, Any], archive: bytes) -> Buffer:
    buffer = Buffer(table_from_manifest(settings))
    _archive.read(io.BytesIO(archive), [buffer._table], False, None)
    return buffer


def _restore_in_spawned(settings: dict[str, Any], archive: bytes) -> Buffer:
    buffer = _restore(settings, archive)
    buffer._is_spawned_copy = True
    return buffer
