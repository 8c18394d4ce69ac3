"""Reading a buffer's state through one shard."""

from __future__ import annotations

import os
import time

import msgspec

from replaymesh._whole_buffer import ask_config
from replaymesh.model.errors import ProtocolError
from replaymesh.model.report import ShardReport
from replaymesh.model.summary import Reading
from replaymesh.protocol import messages as m
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.requests import ask_any


def take_reading(address: str, timeout: float) -> Reading:
    config = ask_config(address, timeout)
    _, payload = ask_any(address, Credentials.from_variables(os.environ), m.Survey(), timeout)
    try:
        reports = msgspec.json.decode(payload, type=list[ShardReport | None])
    except msgspec.DecodeError as error:
        raise ProtocolError(f"the shards' reports cannot be read: {error}") from None
    return Reading(time.monotonic(), config, {r.ordinal: r for r in reports if r is not None})
