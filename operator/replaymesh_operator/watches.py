"""The kopf handlers, which only tell the scheduler what has changed.

They are event handlers alone: kopf's other kinds write annotations or add a finalizer, and a
finalizer would keep a buffer from being deleted while the operator is away.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import kopf

from replaymesh_operator import names
from replaymesh_operator.scheduler import Scheduler

_WATCHED = {*(child.kind for child in names.CHILDREN), names.POD, names.VOLUME_CLAIM, names.JOB}


class _Backoffs:
    """Without end. kopf would stop for all namespaces once one watch has run out of retries."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((1, 1, 2, 3, 5, 8, 13, 21), itertools.repeat(60))


def settings() -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    chosen.scanning.disabled = True  # It needs cluster-wide permissions.
    chosen.posting.enabled = False
    chosen.networking.connect_timeout = 15
    chosen.networking.error_backoffs = _Backoffs()
    chosen.watching.connect_timeout = 15
    chosen.watching.chunk_size = 100
    chosen.queueing.idle_timeout = 0.5  # kopf holds an object's last event for this long.
    for kind in _WATCHED:
        chosen.watching.label_selectors[kind.api_version, kind.plural] = names.BUFFER_LABEL
    return chosen


def registry(scheduler: Scheduler) -> kopf.OperatorRegistry:
    handlers = kopf.OperatorRegistry()

    @kopf.on.login(registry=handlers)
    def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments)

    @kopf.on.probe(registry=handlers, errors=kopf.ErrorsMode.PERMANENT)
    async def progress(**_: Any) -> str:
        if scheduler.has_hung():
            raise kopf.PermanentError("a pass over a buffer has hung")
        return "ok"

    @kopf.on.event(names.REPLAY_BUFFER.api_version, names.REPLAY_BUFFER.plural, registry=handlers)
    async def buffer_changed(**event: Any) -> None:
        # Status writes start no pass, or a growing table would cause passes without end.
        meta = event["meta"]
        version = (meta["generation"], hash(frozenset(meta.annotations.items())))
        if event["type"] != "MODIFIED" or event["memo"].get("version") != version:
            event["memo"]["version"] = version
            scheduler.wake(event["namespace"], event["name"], event["type"] == "DELETED")

    async def child_changed(**event: Any) -> None:
        # An edited label must not hide whose child this is.
        owners = event["meta"].get("ownerReferences", ())
        buffers = {owner["name"] for owner in owners if owner["kind"] == names.REPLAY_BUFFER.name}
        for name in buffers or filter(None, [event["labels"].get(names.BUFFER_LABEL)]):
            scheduler.wake(event["namespace"], name)

    for kind in _WATCHED:
        kopf.on.event(kind.api_version, kind.plural, registry=handlers)(child_changed)
    return handlers
