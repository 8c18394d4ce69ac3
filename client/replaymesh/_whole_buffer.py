"""All the tables of a buffer at once, for the programs that save and load them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from replaymesh._buffer import connect
from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.protocol import messages as m
from replaymesh.session.table_handle import TableHandle
from replaymesh.transport.credentials import ADDRESS_VARIABLE, Credentials
from replaymesh.transport.requests import ask_any


def ask_config(address: str, timeout: float) -> BufferConfig:
    welcome, _ = ask_any(address, Credentials.from_variables(os.environ), m.Hello(), timeout)
    return BufferConfig.from_json(welcome.config)


@contextlib.contextmanager
def all_tables(address: str | None, timeout: float) -> Iterator[list[TableHandle]]:
    if address is None and not (address := os.environ.get(ADDRESS_VARIABLE)):
        raise InvalidInput(f"set {ADDRESS_VARIABLE} to the buffer's address")
    first, *others = (table.name for table in ask_config(address, timeout).tables)
    with connect(address, table=first, timeout=timeout) as buffer:
        # One session serves all tables, so that many tables need no more connections than one.
        table = buffer._table
        with table.session.lock:
            handles = [TableHandle(table.session, name, table.unique) for name in others]
        yield [table, *handles]
