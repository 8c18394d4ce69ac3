"""Large requests that are still arriving.

A sender cannot tell how far one has got, since a tunnel or a proxy may take it all at once. So the
shard tells it, and keeps the room that it has granted for as long as bytes come.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

from replaymesh.engine.grants import Grants
from replaymesh.engine.reply_gate import Ticket
from replaymesh.protocol import messages as m

_REPORT_SECONDS = 0.1
_STALLED_SECONDS = 60.0

#: Tells how many bytes a connection has received.
Meter = Callable[[], int]


@dataclasses.dataclass(slots=True)
class _Upload:
    meter: Meter
    grant: Hashable
    #: None until the first report. Most uploads have ended by then, and reading the meter is slow.
    received_bytes: int | None
    moved_at: float


class Uploads:
    def __init__(self, grants: Grants, reply: Callable[[Ticket, m.Answer], None]) -> None:
        #: An upload ends with its client's next message.
        self.by_client: dict[Hashable, _Upload] = {}
        self._grants, self._reply = grants, reply
        self._report_at = 0.0

    def watch(self, client: Hashable, meter: Meter, grant: Hashable, now: float) -> None:
        self.by_client[client] = _Upload(meter, grant, None, now)

    def report(self, now: float) -> None:
        if now < self._report_at:
            return
        self._report_at = now + _REPORT_SECONDS
        for client, upload in list(self.by_client.items()):
            if upload.received_bytes is None:
                upload.received_bytes = upload.meter()
            elif (count := upload.meter() - upload.received_bytes) > 0:
                upload.received_bytes, upload.moved_at = upload.received_bytes + count, now
                self._grants.renew(upload.grant, now)
                self._reply(Ticket(client, m.NOTICE, m.Announce), m.Progress(count))
            elif count < 0 or now > upload.moved_at + _STALLED_SECONDS:
                del self.by_client[client]
