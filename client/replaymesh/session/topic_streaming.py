"""Reads topics' values as bytes, a piece at a time, for archives. All need the session's lock."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

from replaymesh.model.errors import Error
from replaymesh.model.values import manifest_in
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.download import Download
from replaymesh.session.gathering import Gathering, Unavailable
from replaymesh.session.session import EXCHANGE_GRACE_SECONDS, Session

#: How often a value may be dropped by the shards after a part of it has been passed on.
MAX_FRESH_STARTS = 8
_RETRY_SECONDS = 0.05


class Sink(Protocol):
    """It is called without the session's lock."""

    def begin(self, topic: str, version: int, size: int) -> None:
        """This voids the pieces of an unfinished value of that topic."""

    def write(self, piece: m.Payload) -> None: ...


def topic_names(session: Session, wait: Wait) -> list[str]:
    # Not Inspect, which a shard that is still reading its log answers with no topics.
    calls = session.ask_all(m.Summarize(), wait).values()
    return sorted({name for call in calls for name in call.answer.topics})


class TopicStream:
    """Passes on one version whole: the latest, or a later one if the shards drop that."""

    def __init__(self, session: Session, topic: str, sink: Sink, timeout: float | None) -> None:
        self._session, self._topic, self._sink, self._timeout = session, topic, sink, timeout
        self._starts = 0
        self._trouble = f"topic {topic!r} was replaced each time that it was read"

    def run(self, new_key: Callable[[], int]) -> None:
        session = self._session
        wait = session.begin_wait(self._timeout)
        while True:
            starts = self._starts
            try:
                return self._try(new_key(), wait)
            except Unavailable as error:
                self._trouble = str(error) or self._trouble
            if self._starts > MAX_FRESH_STARTS:
                raise Error(f"{self._trouble}: give the shards more memory, or publish less often")
            if self._starts > starts:
                wait = session.begin_wait(self._timeout)
            session.time_left(wait, why=lambda: self._trouble)
            session.pause(_RETRY_SECONDS, wait, lambda: self._trouble)

    def _try(self, reader: int, wait: Wait) -> None:
        session, topic = self._session, self._topic
        # Any shard may be the only one that has the latest value.
        calls = session.ask_all(m.Fetch(topic, m.NO_LIMIT, 0), wait)
        shard = max(calls, key=lambda each: calls[each].answer.stamp)
        if not calls[shard].answer.stamp:
            raise Error(f"the shards have lost topic {topic!r} meanwhile: start again")
        download = Download(session, topic, 0, only_start=True)
        download.ask(shard, waits=False)
        session.wait(download.has_stopped, wait, EXCHANGE_GRACE_SECONDS)
        if (about := download.about) is None or not download.is_complete():
            raise Unavailable
        manifest = manifest_in(download.value)
        size, starts = manifest.bytes if manifest else about.bytes, self._starts

        def write(piece: m.Payload) -> None:
            if self._starts == starts:
                self._starts += 1
                self._sink.begin(topic, about.version, size)
            self._sink.write(piece)

        Gathering(session, topic, about, manifest or shard, reader).stream(
            b"" if manifest else download.value,
            lambda piece: session.lock.run_unlocked(functools.partial(write, piece)),
            lambda: session.begin_wait(self._timeout),
        )
