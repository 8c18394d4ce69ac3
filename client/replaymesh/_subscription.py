"""`buffer.subscribe`: a topic's latest message, kept fresh by a thread."""

from __future__ import annotations

import contextlib
import math
import random
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

from replaymesh.model.errors import Closed, Error
from replaymesh.protocol.calls import Wait
from replaymesh.session.session import Session
from replaymesh.session.topics import Message, TopicClient, message_in, stamp_of

_RETRY_SECONDS = 0.5
_STOP_SECONDS = 1.0


class _Subscriber(Protocol):
    def subscribe(self, topic: str) -> Subscription: ...


class Feed:
    """One topic of one buffer, shared by its subscriptions.

    It has a session of its own, so that no write waits behind a download or for a lock.
    """

    def __init__(self, topic: str, open_session: Callable[[], Session]) -> None:
        self.subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()
        self._topic, self._open_session = topic, open_session
        self._message: Message | None = None
        self._error: Exception | None = None
        self._running: tuple[Session, threading.Thread] | None = None

    def latest(self) -> Message | None:
        if self._running is None:
            self.start()
        if (error := self._error) is not None:
            kind = type(error) if isinstance(error, Error) else Error
            raise kind(f"topic {self._topic!r} cannot be followed: {error}") from error
        return self._message

    def start(self) -> None:
        with _lock:
            if self._running is None:
                session = self._open_session()
                thread = threading.Thread(
                    target=self._run, args=(session,), name="replaymesh-subscription", daemon=True
                )
                thread.start()
                self._running = (session, thread)

    def stop(self) -> None:
        """It takes no lock, since the garbage collector may call it on any thread."""
        if self._running is not None:
            session, thread = self._running
            session.abort()
            if thread is not threading.current_thread():
                thread.join(_STOP_SECONDS)

    def after_fork(self) -> None:
        """The thread is gone. The next read starts another, if the child reads at all."""
        if self._running is not None:
            self._running[0].channel.close()
        self._running = None

    def _run(self, session: Session) -> None:
        with session.lock, contextlib.closing(session), contextlib.suppress(Closed):
            topics = TopicClient(session, lambda: random.Random().getrandbits(62), time.time)
            while True:
                # A topic may rest for hours, so the wait is not logged. Silent shards are.
                wait = Wait(math.inf, math.inf, session.describe_trouble)
                try:
                    after = 0 if self._error else stamp_of(self._message)
                    message = message_in(topics.fetch(self._topic, after, wait))
                except Closed:
                    raise
                except Exception as error:
                    self._error = error
                    session.lock.sleep(time.sleep, _RETRY_SECONDS)
                    session.check_open()
                    continue
                if stamp_of(message) > stamp_of(self._message):
                    self._message = message
                self._error = None


class LocalFeed:
    """In-process, reading a topic waits for nothing, so it needs no thread."""

    def __init__(self, poll: Callable[[Message | None], Message | None]) -> None:
        self._poll = poll
        self._message: Message | None = None

    def latest(self) -> Message | None:
        self._message = self._poll(self._message) or self._message
        return self._message


class Feeds:
    """Those of one connected buffer. They run until their subscriptions or the buffer close."""

    def __init__(self, open_session: Callable[[], Session]) -> None:
        self.by_topic: dict[str, Feed] = {}
        self._open_session = open_session

    def subscribe(
        self, topic: str, buffer: _Subscriber, on_change: Callable[[], None]
    ) -> Subscription:
        with _lock:
            feed = self.by_topic.get(topic) or Feed(topic, self._open_session)
            feed.start()
            self.by_topic[topic] = feed

            def leave(subscription: Subscription) -> None:
                with _lock:
                    feed.subscriptions.discard(subscription)
                    is_last = not feed.subscriptions and self.by_topic.get(topic) is feed
                    if is_last:
                        del self.by_topic[topic]
                if is_last:
                    feed.stop()
                    on_change()

            def read() -> Message | None:
                if self.by_topic.get(topic) is not feed:
                    raise Closed("the buffer is closed")
                return feed.latest()

            feed.subscriptions.add(subscription := Subscription(topic, buffer, read, leave))
        on_change()
        return subscription

    def stop(self) -> None:
        while self.by_topic:
            self.by_topic.popitem()[1].stop()

    def after_fork(self) -> None:
        global _lock
        _lock = threading.RLock()
        for feed in self.by_topic.values():
            feed.after_fork()


#: Held while a feed is added, started or removed.
_lock = threading.RLock()


class Subscription:
    """What `Buffer.subscribe` returns. Any thread may read it."""

    def __init__(
        self,
        topic: str,
        buffer: _Subscriber,
        read: Callable[[], Message | None],
        leave: Callable[[Subscription], None],
    ) -> None:
        # A buffer that nothing refers to ends its feeds.
        self._topic, self._buffer, self._read, self._leave = topic, buffer, read, leave
        self._is_closed = False

    @property
    def latest(self) -> Message | None:
        """The newest message that has arrived whole, or None. It never waits."""
        if self._is_closed:
            raise Closed("the subscription is closed")
        return self._read()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._leave(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._buffer.subscribe, (self._topic,)

    def __repr__(self) -> str:
        return f"Subscription(topic {self._topic!r}, {self._buffer!r})"
