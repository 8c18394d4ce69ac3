"""Writing a backup, and then pruning the old ones."""

from __future__ import annotations

import time

from replaymesh import _archive
from replaymesh._backup.folder import Backup, Folder
from replaymesh._backup.report import Outcome
from replaymesh._places import Place, naming, replacing
from replaymesh._whole_buffer import all_tables
from replaymesh.model.errors import Error


def take(place: Place, buffer: str, keep: int, timeout: float) -> Outcome:
    folder = Folder(place, timeout)
    with naming(f"back up to {place}"):
        folder.prepare(buffer)
        earlier = [backup for backup in folder.backups() if backup.buffer == buffer]
    while (backup := Backup.now(buffer)) in earlier:
        time.sleep(0.1)
    target, restarts = folder.place_of(backup), _Restarts()
    with all_tables(None, timeout) as tables, replacing(target, "back up", timeout) as file:
        session = tables[0].session
        session.on_restart(restarts.note)
        saved = _archive.write_all(file, tables, timeout, topics=True)
        if saved.left and restarts.shards:
            raise Error(
                f"shard {min(restarts.shards)} restarted during the backup, which may lack its"
                " items: take another"
            )
    warnings = [_archive.describe_left(table, count) for table, count in saved.left.items()]
    warnings += session.notices.pending
    if later := [each for each in earlier if each > backup]:
        warnings.append(
            f"a restore would take {later[-1].file_name}, whose time is later: check the clocks"
        )
    try:
        with naming(f"prune {place}"):
            warnings += _prune(folder, earlier, keep - 1)
    except Error as error:
        warnings.append(str(error))
    return Outcome(str(target), saved.items, saved.topics, saved.bytes, warnings)


class _Restarts:
    def __init__(self) -> None:
        self.shards: set[int] = set()

    def note(self, shard: int) -> None:
        self.shards.add(shard)


def _prune(folder: Folder, backups: list[Backup], keep: int) -> list[str]:
    """Returns warnings."""
    if len(backups) <= keep:
        return []
    complete = list(filter(folder.is_complete, backups))
    for backup in complete[: max(0, len(complete) - keep)]:
        folder.delete(backup)
    return [
        f"the file {backup.file_name} is no complete backup, so it is not counted or pruned"
        for backup in backups
        if backup not in complete
    ]
