"""Archives: tables' items in one portable file, written atomically and read in bounded memory.

After the magic and the version come records: two lengths, a JSON head, a payload, and the CRC-32
of the whole file so far. Each table has a record with its settings and schema, then one for each
write batch of items. A closing record tells a whole archive from one that was cut short.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from replaymesh._paths import checked_path
from replaymesh.model import _store
from replaymesh.model.errors import Error, InvalidInput, ProtocolError
from replaymesh.model.layout import TableLayout
from replaymesh.model.schema import Schema, check_declarations
from replaymesh.model.settings.declaration import camel_case
from replaymesh.model.settings.table import Table, table_from_manifest, table_to_manifest
from replaymesh.protocol import messages as m
from replaymesh.protocol.outbox import Outbox, PackedItems
from replaymesh.session import admin
from replaymesh.session.scanner import Scanner
from replaymesh.session.table_handle import TableHandle

VERSION = 1
_MAGIC = b"ReplayMesh archive\n"
_VERSION = _CHECKSUM = struct.Struct("<I")
_LENGTHS = struct.Struct("<IQ")
#: These say what an item is, so the stored steps mean something else under other values.
_ITEM_SETTINGS = ("item", "n_step", "length", "boundary")
#: A table is cut into at least this many write batches, so that shards' items interleave by age.
_MIN_BATCHS = 64

#: Called with the items done and the items in all.
Progress = Callable[[int, int], None]
_Timeout = float | None


class _TableHead(msgspec.Struct, tag="table"):
    settings: dict[str, Any]
    schema: str | None


class _Items(msgspec.Struct, tag="items"):
    count: m.Count


class _End(msgspec.Struct, tag="end"):
    pass


_Head = _TableHead | _Items | _End


@dataclasses.dataclass
class _SavedTable:
    settings: Table
    layout: TableLayout | None
    count: int = 0
    largest_batch: int = 0


# --- Saving ---


def save(
    path: str | os.PathLike[str],
    tables: Sequence[TableHandle],
    timeout: _Timeout,
    progress: Progress | None = None,
) -> None:
    """An earlier file at `path` is replaced only once the new one is whole and on disk."""
    target = Path(os.path.realpath(checked_path(path)))
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        if target.exists() and not target.is_file():
            raise InvalidInput(f"cannot save to {os.fspath(path)}: it is not a file")
        with open(partial, "xb") as file:
            write(file, tables, timeout, progress)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
        directory = os.open(target.parent, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot save to {os.fspath(path)}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(
    file: BinaryIO,
    tables: Sequence[TableHandle],
    timeout: _Timeout,
    progress: Progress | None = None,
) -> None:
    checksum = 0

    def put(*pieces: m.Payload) -> None:
        nonlocal checksum
        for piece in pieces:
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)

    def put_record(head: _Head, payload: m.Payload = b"") -> None:
        encoded = msgspec.json.encode(head)
        put(_LENGTHS.pack(len(encoded), len(payload)), encoded, payload)
        file.write(_CHECKSUM.pack(checksum))

    scanners = []
    for table in tables:
        with table.session.lock:
            scanners.append(Scanner(table, table.session.begin_wait(timeout)))
    done, total = 0, sum(scanner.table_size for scanner in scanners)
    put(_MAGIC, _VERSION.pack(VERSION))
    for table, scanner in zip(tables, scanners, strict=True):
        schema = None if scanner.layout is None else scanner.layout.schema.to_json()
        put_record(_TableHead(table_to_manifest(table.settings), schema))
        is_spread = table.session.config.shards > 1
        count = min(m.MAX_ROWS, 1 + scanner.table_size // _MIN_BATCHS if is_spread else m.MAX_ROWS)
        while True:
            with table.session.lock:
                found = scanner.next(None, count, table.session.begin_wait(timeout))
            if found is None:
                break
            put_record(_Items(found[1]), found[0])
            done += found[1]
            if progress is not None:
                progress(done, total)
    put_record(_End())


# --- Reading ---


def _records(file: BinaryIO) -> Iterator[tuple[_Head, bytes]]:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(len(_MAGIC) + _VERSION.size)
    if not start.startswith(_MAGIC) or len(start) < len(_MAGIC) + _VERSION.size:
        raise InvalidInput("it is not a ReplayMesh archive")
    if (version := _VERSION.unpack_from(start, len(_MAGIC))[0]) != VERSION:
        raise InvalidInput(f"it has format version {version}, and this release reads {VERSION}")
    checksum = zlib.crc32(start)

    def take(count: int) -> bytes:
        if count > size - file.tell():
            raise ProtocolError(f"it ends too soon, after {size} bytes")
        return file.read(count)

    while True:
        lengths = take(_LENGTHS.size)
        encoded, payload = map(take, _LENGTHS.unpack(lengths))
        checksum = zlib.crc32(payload, zlib.crc32(lengths + encoded, checksum))
        if take(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
            raise ProtocolError(f"the checksum before byte {file.tell()} is wrong")
        try:
            head: _Head = msgspec.json.decode(encoded, type=_Head)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError(f"a record cannot be read: {error}") from None
        if isinstance(head, _End):
            if file.tell() != size:
                raise ProtocolError("something follows its end")
            return
        yield head, payload


def survey(file: BinaryIO) -> dict[str, _SavedTable]:
    """Check all of an archive, and say what it holds."""
    tables: dict[str, _SavedTable] = {}
    saved = None
    try:
        for head, payload in _records(file):
            if isinstance(head, _TableHead):
                settings = table_from_manifest(head.settings)
                if settings.name in tables:
                    raise ProtocolError(f"it has table {settings.name!r} twice")
                schema = None if head.schema is None else Schema.from_json(head.schema)
                layout = None if schema is None else TableLayout(settings, schema)
                saved = tables[settings.name] = _SavedTable(settings, layout)
            elif isinstance(head, _Items):
                if saved is None or saved.layout is None:
                    raise ProtocolError("it has items of no table")
                trial = _store.Table(
                    saved.layout.store, "uniform", "fifo", 0, _store.IdCounter(0), 0
                )
                if trial.insert(payload, 0, 0, m.NO_LIMIT, True, 0.0) != head.count:
                    raise ProtocolError("a record has another number of items than it claims")
                saved.count += head.count
                saved.largest_batch = max(saved.largest_batch, len(payload))
    except ProtocolError as error:
        raise InvalidInput(f"it is damaged: {error}") from None
    return tables


# --- Loading ---


def load(
    path: str | os.PathLike[str],
    tables: Sequence[TableHandle],
    append: bool,
    timeout: _Timeout,
    progress: Progress | None = None,
    *,
    whole: bool = False,
) -> None:
    """With `whole`, every table of the archive must find its place among `tables`."""
    path = checked_path(path)
    try:
        with open(path, "rb") as file:
            read(file, tables, append, timeout, progress, whole=whole)
    except InvalidInput as error:
        raise InvalidInput(f"cannot load {os.fspath(path)}: {error}") from None
    except Error:
        raise
    except OSError as error:
        raise InvalidInput(f"cannot load {os.fspath(path)}: {error.strerror}") from None


def read(
    file: BinaryIO,
    tables: Sequence[TableHandle],
    append: bool,
    timeout: _Timeout,
    progress: Progress | None = None,
    *,
    whole: bool = False,
) -> None:
    saved = survey(file)
    targets = {table.name: table for table in tables if table.name in saved}
    if len(saved) == len(tables) == 1:
        targets = dict(zip(saved, tables, strict=True))
    if not targets or (whole and len(targets) < len(saved)):
        here = [table.name for table in tables]
        raise InvalidInput(f"it has the tables {list(saved)}, and the buffer has {here}")
    loaders = {
        name: _Loader(table, saved[name], append, timeout) for name, table in targets.items()
    }

    # Up to here nothing has changed.
    done, total = 0, sum(saved[name].count for name in targets)
    loader = None
    for head, payload in _records(file):
        if isinstance(head, _TableHead):
            if loader := loaders.get(table_from_manifest(head.settings).name):
                loader.begin()
        elif isinstance(head, _Items) and loader is not None:
            loader.deliver(payload, head.count)
            done += head.count
            if progress is not None:
                progress(done, total)


class _Loader:
    """Making one checks that the saved table fits the live one."""

    def __init__(self, table: TableHandle, saved: _SavedTable, append: bool, timeout: _Timeout):
        self._table, self._saved, self._append, self._timeout = table, saved, append, timeout
        settings, session = table.settings, table.session
        with session.lock:
            layout = table.find_layout(session.begin_wait(timeout))
            held = admin.size(table, session.begin_wait(timeout)) if append else 0
        self._to_skip = 0
        if saved.layout is None:
            return
        self._check_meaning(saved.layout, layout)
        if saved.largest_batch > session.max_message_bytes:
            raise InvalidInput(f"its items, of up to {saved.largest_batch} bytes, need more memory")
        if settings.when_full == "block" and held + saved.count > settings.capacity:
            raise InvalidInput(f"its {saved.count} items do not fit, and whenFull is block")
        if settings.remover == "fifo" and settings.max_policy_lag is None:
            self._to_skip = max(0, saved.count - settings.capacity)
        self._share = -(-(saved.count - self._to_skip) // session.config.shards)

    def _check_meaning(self, saved: TableLayout, live: TableLayout | None) -> None:
        old, new = self._saved.settings, self._table.settings
        for name in _ITEM_SETTINGS:
            if getattr(old, name) != getattr(new, name):
                raise InvalidInput(
                    f"it was saved with {camel_case(name)} {getattr(old, name)},"
                    f" and table {new.name!r} has {getattr(new, name)}"
                )
        if (old.td_lambda is None) != (new.td_lambda is None):
            raise InvalidInput(f"only one of it and table {new.name!r} has tdLambda")
        if new.max_policy_lag is not None and not saved.has_policy_version:
            raise InvalidInput(f"it has no policy_version for the maxPolicyLag of {new.name!r}")
        check_declarations(new, saved.schema)
        if live is not None and (difference := saved.schema.difference_from(live.schema)):
            raise InvalidInput(f"its fields are not those of table {new.name!r}: {difference}")

    def begin(self) -> None:
        table, saved = self._table, self._saved.layout
        with table.session.lock:
            wait = table.session.begin_wait(self._timeout)
            if saved is not None:
                self._check_meaning(saved, table.agree_on_layout(saved.schema, wait))
            if not self._append:
                admin.clear(table, wait)

    def deliver(self, batch: bytes, count: int) -> None:
        table, session = self._table, self._table.session
        skipped = min(count, self._to_skip)
        self._to_skip -= skipped
        assert table.layout is not None
        with session.lock:
            source = PackedItems(batch, count, delivered=skipped, share=self._share)
            outbox = Outbox(table, table.layout, source, origin="load")
            wait = session.begin_wait(self._timeout, outbox.why_waiting)
            session.wait(lambda: not outbox.advance(), wait)
        if outbox.error is not None:
            raise outbox.error
