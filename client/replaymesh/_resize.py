"""Takes the steps of `model.membership` for the shard processes of `serve`.

Each pass starts from the config that the shards have, so a resize that was cut short is continued
or undone by the next.
"""

from __future__ import annotations

import dataclasses
import random
import time

import msgspec

from replaymesh._supervisor import Supervisor
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.membership import Awaiting, Membership, Misfit, next_step, replicas
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.protocol.config_change import change_config
from replaymesh.transport.credentials import Credentials
from replaymesh.transport.requests import ask_shards, exchange

START_SECONDS = 120.0
_ASK_SECONDS = 0.25
#: Shard 0 answers a change of the config only once that is in its log.
_DECIDE_SECONDS = 2.0
_POLL_SECONDS = 0.02


class Resizer:
    """For one thread at a time. It implements `config_change.Shards`."""

    def __init__(
        self, shards: Supervisor, credentials: Credentials, spec: BufferSpec, config: BufferConfig
    ) -> None:
        self._shards, self._credentials, self._spec = shards, credentials, spec
        #: The latest that has been seen.
        self._config = config
        #: Whether shard 0 may yet take a change that was given up on.
        self._is_in_doubt = False
        self._restart_timeout(None)

    def await_start(self) -> dict[int, ShardReport]:
        """The first reports with which all shards serve."""
        self._restart_timeout(START_SECONDS)
        while True:
            reports, trouble = self._read_reports()
            if not trouble:
                return reports
            self.pause(trouble)

    def resize(self, count: int, timeout: float | None) -> None:
        """The timeout is for each step, and runs only while no shard is starting or restoring."""
        self._restart_timeout(timeout)
        now, was_starting = self._membership(), False
        while True:
            config = self.read_config()
            if _counts(config) != (now.shards, now.members):
                now = self._membership()
                self._restart_timeout(timeout)
            spec = dataclasses.replace(self._spec, shards=count, tables=config.tables)
            reports, trouble = self._read_reports()
            # A later epoch has the same members, so `configure` does not hold a resize up.
            reports = {
                ordinal: msgspec.structs.replace(report, epoch=min(report.epoch, now.epoch))
                for ordinal, report in reports.items()
            }
            step, obstacle = next_step(now, spec, reports, set(), self._shards.addresses().keys())
            if isinstance(obstacle, Misfit):
                raise InvalidInput(f"{obstacle.explain(spec)}. First lower a table's capacity")
            if step != now or self._is_in_doubt:
                self._record(now, step)
                continue
            if {len(self._shards.addresses()), len(self._shards.pids())} != {replicas(now, spec)}:
                self._shards.set_count(replicas(now, spec))
                self._shards.start(config)
                continue
            if was_starting != (obstacle is Awaiting.NEW_SHARDS):
                was_starting = not was_starting
                self._restart_timeout(START_SECONDS if was_starting else timeout)
            is_still = all(r.epoch == now.epoch and not r.moving for r in reports.values())
            if is_still and obstacle is None and not trouble:
                return
            self.pause(trouble or "the shards are still handing items over")

    def _membership(self) -> Membership:
        shards, members = _counts(config := self._config)
        return Membership(uid=config.uid, shards=shards, members=members, epoch=config.epoch)

    def _record(self, now: Membership, step: Membership) -> None:
        endpoints = self._shards.endpoints()[: step.members]

        def edit(config: BufferConfig) -> BufferConfig:
            if step == now or _counts(config) != (now.shards, now.members):
                return config  # Only the epoch rises, and the next pass decides again.
            return dataclasses.replace(config, shards=step.shards, endpoints=endpoints)

        self._is_in_doubt = True
        change_config(self, edit, random.Random())
        self._is_in_doubt = False

    def _read_reports(self) -> tuple[dict[int, ShardReport], str]:
        """Offers the config to all shards. The text tells of those that are not serving."""
        addresses, config = self._shards.addresses(), self._config
        answers = ask_shards(
            addresses, config.uid, self._credentials, config=config, timeout=_ASK_SECONDS
        )
        reports = {o: each for o, each in answers.items() if isinstance(each, ShardReport)}
        errors = [str(each) for ordinal, each in answers.items() if ordinal not in reports]
        restoring = [
            f"shard {report.ordinal} has read {report.restoring:.0%} of its log"
            for report in reports.values()
            if report.restoring is not None
        ]
        if restoring and self._timeout is not None:
            self._wait.deadline = time.monotonic() + self._timeout + _ASK_SECONDS
        return reports, "; ".join(errors + restoring)

    def _restart_timeout(self, timeout: float | None) -> None:
        self._timeout, self._wait = timeout, Wait.begin(time.monotonic(), timeout, str)

    # --- For `change_config` ---

    def read_config(self) -> BufferConfig:
        addresses, uid = self._shards.addresses(), self._config.uid
        for call in exchange(addresses, uid, self._credentials, m.Hello(), _ASK_SECONDS).values():
            if isinstance(call.answer, m.Welcome) and call.answer.config != self._config.to_json():
                config = BufferConfig.from_json(call.answer.config)
                self._config = max(self._config, config, key=lambda each: each.epoch)
        return self._config

    def ask_first(self, request: m.Request) -> m.Answer | None:
        seconds = max(_ASK_SECONDS, min(_DECIDE_SECONDS, self._wait.deadline - time.monotonic()))
        first = {0: self._shards.addresses()[0]}
        call = exchange(first, self._config.uid, self._credentials, request, seconds)[0]
        answer: m.Answer | None = call.answer if call.succeeded() else None
        return answer

    def spread(self, config: BufferConfig) -> None:
        self._config = config
        self._read_reports()

    def pause(self, why: str) -> None:
        self._shards.check_health()
        self._wait.time_left(time.monotonic(), why=lambda: why)
        time.sleep(_POLL_SECONDS)


def _counts(config: BufferConfig) -> tuple[int, int]:
    return config.shards, len(config.endpoints)
