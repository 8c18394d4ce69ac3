"""Writing a backup, and then pruning the old ones."""

from __future__ import annotations

import contextlib
import time

from replaymesh import _archive
from replaymesh._archive.saving import Saved
from replaymesh._backup.folder import Backup, Folder, Owner
from replaymesh._backup.report import Outcome
from replaymesh._places import Place, naming, replacing
from replaymesh._whole_buffer import all_tables
from replaymesh.model.errors import Error
from replaymesh.protocol import messages as m
from replaymesh.session.session import Session
from replaymesh.session.table_handle import TableHandle

#: Each try waits for a hand-over for one timeout, so by default a resize may take half an hour.
_TRIES = 30

#: By shard: its epoch, and how many items it has handed over and taken in.
_Moves = dict[int, tuple[int, int]]


def take(place: Place, owner: Owner, keep: int, timeout: float) -> Outcome:
    folder = Folder(place, timeout)
    with naming(f"back up to {place}"):
        folder.prepare(owner)
        found = folder.backups()
    earlier = [backup for backup in found if backup.owner == owner]
    while (backup := Backup.now(owner)) in earlier:
        time.sleep(0.1)
    target = folder.place_of(backup)
    with all_tables(None, timeout) as tables:
        saved = _write(target, tables, timeout)
    warnings = [_archive.describe_left(table, count) for table, count in saved.left.items()]
    warnings += tables[0].session.notices.pending
    # With a `keep` of 1, those are pruned.
    if keep > 1 and (later := [each for each in earlier if each > backup]):
        warnings.append(
            f"a restore would take {later[-1].file_name}, whose time is later: check the clocks"
        )
    if namesakes := [b for b in found if b.owner.name == owner.name and b.owner != owner]:
        warnings.append(
            f"backups such as {namesakes[-1].file_name} are from another namespace or cluster, so"
            " they are not counted or pruned: give each buffer its own folder, or delete them"
        )
    try:
        with naming(f"prune {place}"):
            warnings += _prune(folder, earlier, keep - 1)
    except Error as error:
        warnings.append(str(error))
    return Outcome(str(target), saved.items, saved.topics, saved.bytes, warnings)


def _write(target: Place, tables: list[TableHandle], timeout: float) -> Saved:
    """A resize moves items past the reader, so the backup waits for its end and begins again."""
    session, restarts, tries = tables[0].session, _Restarts(), 0
    session.on_restart(restarts.note)
    while True:
        before: _Moves = {}
        try:
            with replacing(target, "back up", timeout) as file:
                before = _moves(session, timeout)
                saved = _archive.write_all(file, tables, timeout, topics=True)
                if saved.left and restarts.shards:
                    raise Error(
                        f"shard {min(restarts.shards)} restarted during the backup, which may lack"
                        " its items: take another"
                    )
            return saved
        except Error:
            tries += 1
            if tries == _TRIES or restarts.shards or not _has_moved(session, before, timeout):
                raise


def _moves(session: Session, timeout: float) -> _Moves:
    with session.lock:
        calls = session.ask_reachable(m.Inspect(), session.begin_wait(timeout))
    reports = {shard: call.answer.report for shard, call in calls.items()}
    return {
        shard: (report.epoch, sum(t.moved_in + t.moved_out for t in report.tables.values()))
        for shard, report in reports.items()
    }


def _has_moved(session: Session, before: _Moves, timeout: float) -> bool:
    now: _Moves = {}
    with contextlib.suppress(Error):  # The backup's own error says more.
        now = _moves(session, timeout) if before else {}
    return any(now[shard] != before[shard] for shard in now.keys() & before.keys())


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
