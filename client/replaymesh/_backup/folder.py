"""The backups in a directory or under a URL, known by their names."""

from __future__ import annotations

import hashlib
import os
import re
import time
from typing import NamedTuple

from replaymesh._archive.file import has_both_ends
from replaymesh._objects import Store, Url
from replaymesh._places import PARTIAL_NAME, Place, is_being_written, opened

#: A name that Kubernetes would give to a ReplayBuffer, or to a namespace.
OBJECT_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,62}")
_FILE_NAME = re.compile(
    rf"({OBJECT_NAME.pattern})-[0-9]{{8}}T[0-9]{{6}}Z"
    rf"(?:-({OBJECT_NAME.pattern}-[0-9a-f]{{8}}))?\.archive"
)


class Owner(NamedTuple):
    """Whose a backup is. Unlike a uid, this stays when a buffer is deleted and made again."""

    name: str
    #: The namespace and a hash for the cluster, or "" if they are not known.
    home: str

    @staticmethod
    def of(name: str, namespace: str | None, cluster: str) -> Owner:
        tag = hashlib.sha256(os.fsencode(cluster)).hexdigest()[:8]
        return Owner(name, "" if namespace is None else f"{namespace}-{tag}")

    def __str__(self) -> str:
        return f"{self.name} in {self.home}" if self.home else self.name


class Backup(NamedTuple):
    """One owner's backups sort by their time."""

    owner: Owner
    file_name: str

    @staticmethod
    def now(owner: Owner) -> Backup:
        parts = (owner.name, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), owner.home)
        return Backup(owner, f"{'-'.join(filter(None, parts))}.archive")

    @staticmethod
    def named(file_name: str) -> Backup | None:
        match = _FILE_NAME.fullmatch(file_name)
        return None if match is None else Backup(Owner(match[1], match[2] or ""), file_name)


class Folder:
    def __init__(self, place: Place, timeout: float) -> None:
        self.place, self._timeout = place, timeout

    def place_of(self, backup: Backup) -> Place:
        if isinstance(self.place, Url):
            return self.place / backup.file_name
        return os.path.join(self.place, backup.file_name)

    def backups(self) -> list[Backup]:
        if isinstance(self.place, Url):
            names = Store(self.place, self._timeout).names_in(self.place)
        else:
            names = [entry.name for entry in os.scandir(self.place) if entry.is_file()]
        return sorted(filter(None, map(Backup.named, names)))

    def is_complete(self, backup: Backup) -> bool:
        """`take` leaves no other kind, but a copy that someone else makes may be cut short."""
        with opened(self.place_of(backup), self._timeout) as file:
            return has_both_ends(file)

    def delete(self, backup: Backup) -> None:
        if isinstance(place := self.place_of(backup), Url):
            Store(place, self._timeout).delete(place)
        else:
            os.unlink(place)

    def prepare(self, owner: Owner) -> None:
        """Makes a directory, and removes from it what killed backups of this owner have left."""
        if isinstance(self.place, Url):
            return
        os.makedirs(self.place, exist_ok=True)
        for entry in list(os.scandir(self.place)):
            partial = PARTIAL_NAME.fullmatch(entry.name)
            backup = Backup.named(partial[1]) if partial else None
            if backup and backup.owner == owner and not is_being_written(entry.path):
                os.unlink(entry.path)
