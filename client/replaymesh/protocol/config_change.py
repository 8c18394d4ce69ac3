"""Changing the config of a buffer that has no operator, by compare-and-set on shard 0.

`configure` edits one table, and `scale` the members. Each edits the latest config, and shard 0
takes the result only if no other change came in between. So neither can undo the other.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable
from typing import Protocol

from replaymesh.model.config import BufferConfig
from replaymesh.protocol import messages as m
from replaymesh.protocol import reasons

#: An epoch rises by a random step up to this. Shards of 0.1.0 do not compare, so two changes at
#: once must differ in their epochs for all shards to end with the same one.
_MAX_EPOCH_STEP = 256


class Shards(Protocol):
    """The caller's way to the shards. Each method raises once the caller's time is up."""

    def read_config(self) -> BufferConfig:
        """The latest config that the caller or any reachable shard has."""

    def ask_first(self, request: m.Request) -> m.Answer | None:
        """Shard 0's answer, or None if none came."""

    def spread(self, config: BufferConfig) -> None:
        """Adopt a config that shard 0 has taken, and give it to the reachable shards."""

    def pause(self, why: str) -> None:
        """Wait a moment before the next attempt."""


def change_config(
    shards: Shards, edit: Callable[[BufferConfig], BufferConfig], unique: random.Random
) -> BufferConfig:
    """Apply `edit` to the latest config, and return the result once shard 0 has it.

    `edit` may be called many times, also on a config that it has changed, if an answer was lost.
    An edit that changes nothing still raises the epoch, so that the request of an earlier call
    that timed out cannot take effect afterwards.
    """
    latest = shards.read_config()
    while True:
        answer = shards.ask_first(m.Hello())
        if isinstance(answer, m.Welcome):
            config = BufferConfig.from_json(answer.config)
            if config.epoch < latest.epoch:  # It has restarted without storage.
                shards.ask_first(m.Configure(latest.to_json()))
            else:
                latest = config
            epoch = latest.epoch + unique.randint(1, _MAX_EPOCH_STEP)
            successor = dataclasses.replace(edit(latest), epoch=epoch)
            answer = shards.ask_first(m.Configure(successor.to_json(), replaces=latest.epoch))
            # A shard that is restoring, or of 0.1.0, also answers Report to what it did not take.
            if isinstance(answer, m.Report) and answer.report.epoch == epoch:
                shards.spread(successor)
                return successor
        shards.pause(f"shard 0, which decides on changes to the config, {_explain(answer)}")


def _explain(answer: m.Answer | None) -> str:
    if answer is None:
        return "does not answer"
    if isinstance(answer, m.Refused):
        reason, details = reasons.parse(answer.reason)
        if reason is not reasons.Reason.EPOCH:
            return f"takes none now: {details or reason}"
    return "has taken other changes first"
