"""The methods of a `Buffer` for topics."""

from __future__ import annotations

from typing import Any

from replaymesh._buffer_base import BufferBase, Seconds
from replaymesh._subscription import LocalFeed, Subscription
from replaymesh.model.arrays import whole_number
from replaymesh.model.values import EncodedValue
from replaymesh.protocol.messages import MAX_VERSION
from replaymesh.session.topics import Message, check_topic, message_in, stamp_of


class TopicMethods(BufferBase):
    def publish(
        self, topic: str, value: Any, version: int | None = None, timeout: Seconds = 60
    ) -> int:
        """Replace the topic's value, and return its version: by default the last one plus 1."""
        self._check_writable()
        check_topic(topic)
        if version is not None:
            version = whole_number("version", version, -MAX_VERSION, MAX_VERSION)
        encoded = EncodedValue(value)
        with self._session.lock:
            return self._topics.publish(topic, encoded, version, self._begin(timeout))

    def fetch(
        self, topic: str, after: Message | None = None, timeout: Seconds = 60, into: Any = None
    ) -> Message:
        """The topic's latest message, waiting for one published later than `after`.

        `into` is nested like the value, and its arrays or CPU tensors are given the value's.
        """
        check_topic(topic)
        with self._session.lock:
            download = self._topics.fetch(
                topic, stamp_of(after), self._session.begin_wait(timeout), into
            )
        return message_in(download, into)

    def poll(self, topic: str, after: Message | None = None) -> Message | None:
        """The same as `fetch`, but None if there is no such message. It costs a round trip."""
        check_topic(topic)
        with self._session.lock:
            download = self._topics.poll(topic, stamp_of(after), self._session.begin_wait(None))
            self._session.warn_of_obstacle()
        return None if download is None else message_in(download)

    def version(self, topic: str, timeout: Seconds = 60) -> int | None:
        """The topic's latest version, or None if it has none. The value is not downloaded."""
        check_topic(topic)
        with self._session.lock:
            return self._topics.version(topic, self._session.begin_wait(timeout))

    def subscribe(self, topic: str) -> Subscription:
        """Follow the topic in the background. Reading the result's `.latest` never waits."""
        check_topic(topic)
        self._session.check_open()
        if self._remote is None:
            read = LocalFeed(lambda after: self.poll(topic, after)).latest
            return Subscription(topic, self, read, lambda _: None)
        assert self._feeds is not None
        return self._feeds.subscribe(topic, self, self._note_feeds)

    def _note_feeds(self) -> None:
        self._session.serves_control_loop = bool(self._feeds and self._feeds.by_topic)
