"""Writes a buffer's status, and tells of its changes in Events, the log and metrics."""

from __future__ import annotations

import logging
import math
import time

from replaymesh_operator import metrics, names, status
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.losses import why_data_is_lost
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, seconds_of
from replaymesh_operator.status import Verdict

logger = logging.getLogger(__name__)

#: Counts, rates and `Flowing` change all the time, so they alone are written at most this often.
COUNTS_SECONDS = 10


class Reporter:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._written_at = -math.inf

    def record(self, observed: Observed, decisions: Json) -> None:
        """Write what a pass is about to act on. None removes a field."""
        self._write(observed, decisions, with_counts=False)

    def report(self, observed: Observed, verdict: Verdict, figures: Json) -> None:
        now = time.time()
        events = status.events(observed, verdict, now)
        is_due = time.monotonic() >= self._written_at + COUNTS_SECONDS
        self._write(observed, figures | status.conditions(observed, verdict, now), is_due)
        for event in events:
            self._tell(observed, event)

        written, buffer = observed.status, (observed.namespace, observed.name)
        is_lost = why_data_is_lost(observed, written.get("dataLoss", []), now) is not None
        backed_up = dig(written, "lastBackup", "time")
        metrics.DATA_LOST.labels(*buffer).set(is_lost)
        metrics.BACKUP_FAILED.labels(*buffer).set("backupFailure" in written)
        metrics.LAST_BACKUP.labels(*buffer).set(seconds_of(backed_up) if backed_up else 0)

    def _write(self, observed: Observed, changes: Json, with_counts: bool) -> None:
        old = observed.status
        new = {key: value for key, value in (old | changes).items() if value is not None}
        if new == old if with_counts else status.without_counts(new) == status.without_counts(old):
            return
        observed.buffer = self._replace_status(observed, new)
        self._written_at = time.monotonic()
        for problem in status.news(observed, old, new):
            self._tell(observed, status.event(observed, problem, time.time()))

    def _replace_status(self, observed: Observed, new: Json) -> Json:
        """Labels or annotations that are edited faster than a pass runs must not hold it up."""
        api, kind, seen = self._api, names.REPLAY_BUFFER, observed.buffer
        try:
            return api.replace_part(kind, seen, "/status", new)
        except ApiError as error:
            latest = api.get(kind, observed.name) if error.status == 409 else None
            if latest is None or _basis(latest) != _basis(seen):
                raise
        return api.replace_part(kind, latest, "/status", new)

    def _tell(self, observed: Observed, event: Json) -> None:
        level = logging.WARNING if event["type"] == "Warning" else logging.INFO
        about = {"namespace": observed.namespace, "buffer": observed.name}
        logger.log(level, "%s", event["message"], extra=about | {"reason": event["reason"]})
        try:
            self._api.create(names.EVENT, event)
        except ApiError as error:  # The status already says the same, so the pass has not failed.
            logger.warning("Could not record an Event: %s", error, extra=about)


def _basis(buffer: Json) -> list[object]:
    """All of the resource that a pass decides by."""
    metadata = buffer["metadata"]
    annotations = metadata.get("annotations") or {}
    own = {key: value for key, value in annotations.items() if key in names.SWITCHES}
    return [metadata["uid"], metadata["generation"], own, buffer.get("status")]
