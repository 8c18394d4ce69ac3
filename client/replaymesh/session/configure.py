"""Changing a table's live settings for everyone. It needs the session's lock."""

from __future__ import annotations

import dataclasses
from typing import Any

from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.settings.declaration import camel_case, keyword_arguments
from replaymesh.model.settings.table import LIVE_SETTINGS, Table, table_to_manifest
from replaymesh.protocol import messages as m
from replaymesh.protocol.calls import Wait
from replaymesh.session.table_handle import TableHandle


def configure(table: TableHandle, changes: dict[str, Any], wait: Wait) -> None:
    session = table.session
    session.ask_reachable(m.Hello(), wait)
    config = session.config
    if config.managed:
        raise Error(
            "this buffer is run by the operator: change spec.tables in its ReplayBuffer instead,"
            " for example with kubectl edit"
        )
    keyword_arguments(Table, {"capacity": 1, **changes}, camel=False)
    if fixed := [camel_case(name) for name in changes if name not in LIVE_SETTINGS]:
        raise InvalidInput(
            f"{', '.join(fixed)} cannot change in a table that exists; the live settings are"
            f" {', '.join(LIVE_SETTINGS)}"
        )
    settings = dataclasses.replace(table.settings, **changes)
    layout = table.find_layout(wait)
    if settings.max_policy_lag is not None and layout and not layout.has_policy_version:
        raise InvalidInput("maxPolicyLag needs a field 'policy_version', which this table lacks")
    tables = tuple(settings if old.name == table.name else old for old in config.tables)
    # Two clients that configure at once get different epochs, so that all shards follow the same.
    epoch = (
        (config.epoch + 1 + table.new_key() % 1024)
        if len(config.endpoints) > 1
        else config.epoch + 1
    )
    successor = dataclasses.replace(config, epoch=epoch, tables=tables)
    table.send_updates()
    session.ask_reachable(m.Configure(successor.to_json()), wait)
    session.ask_reachable(m.Hello(), wait)
    if table_to_manifest(table.settings) != table_to_manifest(settings):
        configure(table, changes, wait)
