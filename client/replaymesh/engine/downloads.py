"""Topic values that are being read.

A value outlives its replacement, or a slow reader of a busy topic would never finish. A range is
normally a view, which keeps the whole value in memory until it has been sent. Slow readers could
keep many versions so. Once replaced values take half the limit, ranges are copies instead.
"""

from __future__ import annotations

import dataclasses
import weakref

from replaymesh.engine.topics import Topic, Topics
from replaymesh.protocol.messages import Fetch, Payload, TopicIs
from replaymesh.protocol.wire import SEPARATE_PAYLOAD_BYTES

#: A reader that asks for no further range in this time has given up.
_DOWNLOAD_SECONDS = 60.0


@dataclasses.dataclass(slots=True)
class _Download:
    topic: Topic
    read_at: float
    #: What its readers have yet to ask for. One that fills arrays in place reads the end early.
    unread_bytes: int = 0
    views: list[weakref.ref[memoryview]] = dataclasses.field(default_factory=list)

    def count(self, fetch: Fetch, given_bytes: int) -> None:
        size = len(self.topic.value)
        if not fetch.stamp:
            self.unread_bytes += size - given_bytes
        elif fetch.stamp != self.topic.stamp:
            # Its version has gone, so each range that it has under way gets this one's start.
            self.unread_bytes = max(self.unread_bytes, size - given_bytes)
        else:
            # With none unread, the reader has begun at another shard.
            self.unread_bytes = max(0, (self.unread_bytes or size - fetch.offset) - given_bytes)


class Downloads:
    def __init__(self, topics: Topics, max_bytes: int) -> None:
        self._topics, self._max_bytes = topics, max_bytes
        #: By name and stamp, oldest first.
        self._open: dict[tuple[str, int], _Download] = {}
        self._replaced_bytes = self._copied_bytes = 0
        self._copies: list[tuple[weakref.ref[memoryview], int]] = []

    def read(self, fetch: Fetch, now: float) -> tuple[TopicIs, Payload]:
        """With no room for the range, the payload is empty."""
        download = self._open.get((fetch.topic, fetch.stamp))
        topic = download.topic if download else self._topics[fetch.topic]
        offset = fetch.offset if topic.stamp == fetch.stamp else 0
        if topic.stamp <= fetch.after or not fetch.max_bytes:
            return topic.describe(), b""
        view = memoryview(topic.value)[offset : offset + fetch.max_bytes]
        if len(view) == len(topic.value) < SEPARATE_PAYLOAD_BYTES:
            return topic.describe(), view
        is_tight = self._replaced_bytes > self._max_bytes // 2
        if is_tight and not self._has_room_to_copy():
            return topic.describe(), b""
        download = self._open.setdefault((fetch.topic, topic.stamp), _Download(topic, now))
        download.read_at = now
        download.count(fetch, len(view))
        if is_tight and len(view) < len(topic.value):
            view = memoryview(bytes(view))
            self._copies.append((weakref.ref(view), len(view)))
            self._copied_bytes += len(view)
        else:
            download.views.append(weakref.ref(view))
        return topic.describe(), view

    def _has_room_to_copy(self) -> bool:
        if self._copied_bytes > self._max_bytes // 4:
            self._forget_sent_copies()
        return self._copied_bytes <= self._max_bytes // 4

    def _forget_sent_copies(self) -> None:
        self._copies = [copy for copy in self._copies if copy[0]() is not None]
        self._copied_bytes = sum(size for _, size in self._copies)

    def forget_replaced(self, now: float) -> None:
        """Call now and then, and after each new value."""
        self._forget_sent_copies()
        self._replaced_bytes = 0
        for key, download in list(self._open.items()):
            download.views = [view for view in download.views if view() is not None]
            size = 0 if download.topic is self._topics[key[0]] else len(download.topic.value)
            is_wanted = download.unread_bytes and now < download.read_at + _DOWNLOAD_SECONDS
            if download.views or (is_wanted and self._replaced_bytes + size <= self._max_bytes):
                self._replaced_bytes += size
            else:
                del self._open[key]
