"""What a slow link must not cause."""

import contextlib
import logging

#: Headers add 5%, and encryption and framing a little. A second copy would add far more.
_OVERHEAD = 1.15
#: Handshakes, probes and requests.
_SMALL_TALK_BYTES = 150_000


class _Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        # A long wait is logged, and on a slow link that is right.
        if not record.getMessage().startswith("waiting: "):
            self.messages.append(record.getMessage())


@contextlib.contextmanager
def complaints():
    """A list that collects this process's logged warnings, such as those about skipped shards."""
    handler, log = _Complaints(), logging.getLogger("replaymesh")
    log.addHandler(handler)
    try:
        yield handler.messages
    finally:
        log.removeHandler(handler)


@contextlib.contextmanager
def no_shard_skipped():
    with complaints() as messages:
        yield
    assert not messages


def assert_crossed_once(counted, payload_bytes, opposite_bytes=0):
    """`opposite_bytes` went the other way, and TCP's acknowledgements of them came this way."""
    allowed = _OVERHEAD * payload_bytes + 0.05 * opposite_bytes + _SMALL_TALK_BYTES
    assert counted <= allowed, f"{counted:,} bytes crossed the link to carry {payload_bytes:,}"
