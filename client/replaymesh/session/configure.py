"""Changing a table's live settings for everyone. It needs the session's lock."""

from __future__ import annotations

import dataclasses
from typing import Any

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.settings.declaration import camel_case, keyword_arguments
from replaymesh.model.settings.table import LIVE_SETTINGS, Table
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.protocol.config_change import change_config
from replaymesh.session.session import Session
from replaymesh.session.table_handle import TableHandle

_RETRY_SECONDS = 0.002


def configure(table: TableHandle, changes: dict[str, Any], wait: Wait) -> None:
    session = table.session
    if session.config.managed:
        raise Error(
            "this buffer is run by the operator: change spec.tables in its ReplayBuffer instead,"
            " for example with kubectl edit"
        )
    keyword_arguments(Table, dict.fromkeys(["capacity", *changes], 1), camel=False)
    if fixed := [camel_case(name) for name in changes if name not in LIVE_SETTINGS]:
        raise InvalidInput(
            f"{', '.join(fixed)} cannot change in a table that exists; the live settings are"
            f" {', '.join(LIVE_SETTINGS)}"
        )
    for name, value in changes.items():
        if value is None and getattr(Table, name, ...) is not None:
            raise InvalidInput(f"{camel_case(name)} cannot be unset: give a value, or leave it out")
    layout = table.find_layout(wait)

    def edit(config: BufferConfig) -> BufferConfig:
        settings = dataclasses.replace(config.table(table.name), **changes)
        if settings.max_policy_lag is not None and layout and not layout.has_policy_version:
            raise InvalidInput(
                "maxPolicyLag needs a field 'policy_version', which this table lacks"
            )
        tables = tuple(settings if old.name == table.name else old for old in config.tables)
        return dataclasses.replace(config, tables=tables)

    table.send_updates()
    change_config(_SessionShards(session, wait), edit, table.unique)


@dataclasses.dataclass
class _SessionShards:
    """Implements `config_change.Shards`."""

    session: Session
    wait: Wait

    def read_config(self) -> BufferConfig:
        self.session.ask_reachable(m.Hello(), self.wait)
        return self.session.config

    def ask_first(self, request: m.Request) -> m.Answer | None:
        session = self.session

        def why() -> str:
            return f"a change of settings needs shard 0: {session.describe_trouble([0])}"

        session.wait(lambda: 0 in session.reachable, self.wait, why=why)
        call = session.post(0, request)
        session.await_answers([call], self.wait)
        answer: m.Answer | None = call.answer if call.succeeded() else None
        return answer

    def spread(self, config: BufferConfig) -> None:
        self.session.adopt(config)
        self.session.ask_reachable(m.Configure(config.to_json()), self.wait)

    def pause(self, why: str) -> None:
        self.session.pause(_RETRY_SECONDS, self.wait, lambda: why)
