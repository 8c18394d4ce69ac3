"""Does for the shards' pods what their StatefulSet does not, and finds out why one is not there."""

from __future__ import annotations

import time
from collections.abc import Set

from replaymesh.model.settings.recovery import START_EMPTY
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import admission, lost_volumes, names, nodes
from replaymesh_operator.api import Api
from replaymesh_operator.observed import Observed, dig, is_deleted, is_running, timestamp
from replaymesh_operator.problem import Problem

#: A StatefulSet makes a pod well within this time, unless something refuses it.
_MISSING_SECONDS = 3
#: After refusals it waits for up to 17 minutes, but any edit makes it try at once.
_RETRY_SECONDS = 10
#: A volume must look lost for this long, since a deleted Node may register again.
_LOST_SECONDS = 10


class PodKeeper:
    def __init__(self, api: Api) -> None:
        self._api = api
        #: By ordinal, on the monotonic clock.
        self._missing_since: dict[int, float] = {}
        self._lost_since: dict[int, float] = {}
        self._retry_at = 0.0

    def tend(self, observed: Observed, spec: BufferSpec, answering: Set[int]) -> dict[int, Problem]:
        """Returns, by ordinal, the causes that a pod alone does not show."""
        now = time.time()
        nodes.replace_abandoned_pods(self._api, observed, answering, now)
        causes = self._tend_missing_pods(observed) | self._tend_lost_volumes(observed, spec, now)
        # One that is outdated and not running holds no data, and a new template may mend it.
        for pod in observed.outdated_pods():
            if not is_running(pod) and not is_deleted(pod):
                self._api.delete(names.POD, pod)
        return causes

    def _tend_missing_pods(self, observed: Observed) -> dict[int, Problem]:
        shard_set, now = observed.children.get(names.SHARDS), time.monotonic()
        missing = set(range(dig(shard_set, "spec", "replicas") or 0)) - observed.pods.keys()
        self._missing_since = {o: self._missing_since.get(o, now) for o in sorted(missing)}
        overdue = [o for o, since in self._missing_since.items() if now > since + _MISSING_SECONDS]
        if not overdue or shard_set is None:
            return {}
        if problem := admission.why_not_created(self._api, observed, overdue[0]):
            return {overdue[0]: problem}
        if now >= self._retry_at:
            self._retry_at = now + _RETRY_SECONDS
            mark = {"annotations": {names.RETRIED: timestamp(time.time())}}
            self._api.edit_metadata(names.STATEFUL_SET, shard_set, mark)
        return {}

    def _tend_lost_volumes(
        self, observed: Observed, spec: BufferSpec, unix_time: float
    ) -> dict[int, Problem]:
        findings, now = lost_volumes.examine(self._api, observed, unix_time), time.monotonic()
        lost = [ordinal for ordinal, finding in findings.items() if finding.is_lost]
        self._lost_since = {ordinal: self._lost_since.get(ordinal, now) for ordinal in lost}
        if spec.recovery and spec.recovery.on_volume_lost == START_EMPTY:
            for ordinal, since in self._lost_since.items():
                if now >= since + _LOST_SECONDS:
                    lost_volumes.start_empty(self._api, observed, ordinal)
        return {ordinal: finding.problem for ordinal, finding in findings.items()}
