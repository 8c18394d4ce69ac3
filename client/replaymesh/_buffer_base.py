"""What all the methods of a `Buffer` share."""

from __future__ import annotations

import os
import random
import time
import weakref

import numpy as np
from numpy.typing import NDArray

from replaymesh import _interrupts
from replaymesh._cores import usable_cores
from replaymesh._remote import Remote
from replaymesh._subscription import Feeds
from replaymesh.model import jpeg_decoding
from replaymesh.model.errors import Error
from replaymesh.model.settings.table import Table
from replaymesh.protocol.calls import Wait
from replaymesh.session import notices
from replaymesh.session.claimer import Claimer
from replaymesh.session.lock import SessionLock
from replaymesh.session.prefetch import Prefetcher
from replaymesh.session.rounded_ids import RoundedIds
from replaymesh.session.sampler import Sampler
from replaymesh.session.session import Session
from replaymesh.session.stages import StageWriter
from replaymesh.session.table_handle import TableHandle
from replaymesh.session.topics import TopicClient
from replaymesh.session.writer_group import WriterGroup
from replaymesh.transport.in_process import LocalChannel

Seconds = float | None
_CURE = "share one between processes with rm.serve and rm.connect"
FORKED = (
    "this in-process buffer was inherited through fork, so the parent would never see the change:"
    f" {_CURE}"
)
_SPAWNED = (
    "this in-process buffer is a copy that was sent to a spawned process, so the parent will never"
    f" see the change: {_CURE}"
)


class BufferBase:
    _local: LocalChannel | None = None
    _remote: Remote | None = None
    _feeds: Feeds | None = None

    def _attach(self, session: Session, table: str | None, draws: random.Random) -> None:
        _interrupts.install()
        jpeg_decoding.set_threads(os.environ, usable_cores(), SessionLock)
        self._session = session
        self._local = session.channel if isinstance(session.channel, LocalChannel) else None
        self._table = TableHandle(session, table, random.Random())
        self._sampler = Sampler(
            self._table, draws, self._local.draw_in_place if self._local else None
        )
        self._claimer = Claimer(self._table, self._sampler.leases)
        self._stage_writer = StageWriter(self._table)
        self._ids_of_priorities, self._other_ids = RoundedIds(self._table), RoundedIds(self._table)
        self._topics = TopicClient(session, self._table.new_key, time.time)
        self._writers = WriterGroup(self._table)
        self._this_thread = self._writers.this_thread
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._is_inherited = False
        #: Whether it was copied to a spawned process, and has yet to warn of that.
        self._is_spawned_copy = False

    @property
    def settings(self) -> Table:
        """The table's settings, as last heard."""
        return self._table.settings

    @property
    def address(self) -> str | None:
        """Where the shards were found, or None in-process."""
        return None if self._remote is None else self._remote.address

    def _begin(self, timeout: Seconds, warns: bool = False) -> Wait:
        """Start a call that must see this thread's writes, or in-process everyone's."""
        session = self._session
        wait = session.begin_wait(timeout, None, warns)
        if self._remote is not None:
            session.await_returning_shards(wait)
        elif session.has_work():
            session.advance()
        self._writers.catch_up_this_thread(wait)
        return wait

    def _doubt_ids(self, ids: NDArray[np.int64]) -> None:
        self._table.doubt_ids(ids)
        if self._other_ids.calls_left:
            self._other_ids.check(ids)

    def _check_writable(self) -> None:
        if self._is_inherited:
            raise Error(FORKED)
        if self._is_spawned_copy:
            self._is_spawned_copy = False
            notices.warn(_SPAWNED)
