"""Loading a backup into a buffer that no client uses yet."""

from __future__ import annotations

import os
from collections.abc import Iterable

from replaymesh import _archive
from replaymesh._backup.folder import Folder
from replaymesh._backup.report import Outcome
from replaymesh._objects import Store, Url
from replaymesh._places import Place, naming, opened
from replaymesh._whole_buffer import all_tables
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.session import admin
from replaymesh.session.table_handle import TableHandle

#: For emptying the tables after a failure. A pod gets 30 s to end.
_CLEAR_SECONDS = 10.0


def restore(place: Place, timeout: float) -> Outcome:
    with naming(f"restore from {place}"):
        place = place if _is_file(place, timeout) else _newest_in(Folder(place, timeout))
    with (
        all_tables(None, timeout) as tables,
        naming(f"restore from {place}"),
        opened(place, timeout) as file,
    ):
        load = _archive.Load(file, tables, False, timeout, whole=True, topics=True)
        try:
            # What an earlier try has left would take the room that this one needs.
            _clear(load.tables, timeout)
            results = load.run()
            for table in load.tables:
                _check_size(table, results[table.name][0].loaded, timeout)
        except BaseException as error:
            error.add_note(_undo(load.tables, min(timeout, _CLEAR_SECONDS)))
            raise
        size = file.seek(0, os.SEEK_END)
    items = sum(result.loaded for result, _ in results.values())
    warnings = [message for _, messages in results.values() for message in messages]
    return Outcome(str(place), items, len(load.topics), size, warnings)


def _is_file(place: Place, timeout: float) -> bool:
    if isinstance(place, Url):
        return Store(place, timeout).is_object(place)
    return not os.path.isdir(place)


def _newest_in(folder: Folder) -> Place:
    backups = folder.backups()
    if not backups:
        raise InvalidInput(
            "there is no archive there, and no backup with a name like"
            " pong-20260131T210000Z.archive in a folder of that name"
        )
    if len(owners := sorted({backup.owner for backup in backups})) > 1:
        raise InvalidInput(
            f"it has backups of several buffers ({', '.join(map(str, owners))}): name one archive,"
            f" such as {folder.place_of(backups[-1])}"
        )
    return folder.place_of(backups[-1])


def _clear(tables: Iterable[TableHandle], timeout: float) -> None:
    for table in tables:
        with table.session.lock:
            admin.clear(table, table.session.begin_wait(timeout))


def _check_size(table: TableHandle, loaded: int, timeout: float) -> None:
    with table.session.lock:
        statuses = admin.await_steady(table, table.session.begin_wait(timeout)).values()
    if (size := sum(status.size for status in statuses)) != loaded:
        raise Error(
            f"table {table.name!r} has {size:,} items after {loaded:,} were loaded, so a shard has"
            " restarted or a client is at work: restore again"
        )


def _undo(tables: Iterable[TableHandle], timeout: float) -> str:
    try:
        _clear(tables, timeout)
    except Error as error:
        return f"The tables could not be emptied again: {error}"
    return "The tables have been emptied again"
