"""`initFrom`: one pod loads the archive, and only then do clients get their Secret.

It is a pod of a fixed name and not a Job, so that there are never two. Once the status says that
the load is done, nothing starts it again.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from replaymesh.model.membership import Membership
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.recovery import Location
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import archive_pod, names
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.names import Json
from replaymesh_operator.nodes import is_on_lost_node, lost_node_advice
from replaymesh_operator.observed import Observed, dig, digest, is_deleted, may_hold_data
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import merged
from replaymesh_operator.problem import Problem

LOADING, LOADED, SKIPPED = "Loading", "Loaded", "Skipped"
_WAITING = Problem("Initializing", "initFrom is loaded once every shard runs.", passing=True)


def recorded_state(observed: Observed, spec: BufferSpec, membership: Membership) -> Json | None:
    """As `status.initFrom`. The StatefulSet has a mark too, for when the status is erased."""
    if state := observed.status.get("initFrom"):
        return dict(state)
    shard_set = observed.children.get(names.SHARDS)
    if dig(shard_set, "metadata", "annotations", names.INITIALIZING):
        return {"phase": LOADING}
    if spec.init_from is None:
        return None
    has_run = shard_set or "membership" in observed.status or names.CONFIG in observed.children
    has_adopted = membership.uid != observed.uid and any(
        map(may_hold_data, observed.claims.values())
    )
    return {"phase": SKIPPED if has_run or has_adopted else LOADING}


def is_loading(state: Json | None) -> bool:
    return state is not None and state["phase"] == LOADING


def is_open(observed: Observed, state: Json | None) -> bool:
    """Whether clients may come. A pod that is still there could yet be started again."""
    return not is_loading(state) and observed.init_pod is None


class Initialization:
    """One pass's part in a load that has not ended."""

    def __init__(
        self,
        observed: Observed,
        spec: BufferSpec,
        options: Options,
        membership: Membership,
        reports: Mapping[int, ShardReport],
    ) -> None:
        self._observed, self._spec, self._options = observed, spec, options
        self._reports = [reports[o] for o in range(membership.members) if o in reports]
        self._are_serving = len(self._reports) == membership.members == spec.shards and all(
            report.restoring is None and report.epoch == membership.epoch
            for report in self._reports
        )

    def _wanted_pod(self, place: Location) -> Json:
        observed = self._observed
        arguments = (observed, self._spec, self._options, place, names.INIT, ["restore"])
        pod = archive_pod.template(*arguments)
        pod["spec"]["restartPolicy"] = "OnFailure"
        # A shard that starts without its data has lost its part of the load, which begins anew.
        stores = [report.volume_id or report.incarnation for report in self._reports]
        inputs = digest([observed.buffer["spec"], stores])
        metadata = {
            "name": f"{observed.name}-{names.INIT}",
            "annotations": {names.TEMPLATE_INPUTS: inputs},
            "ownerReferences": [observed.owner_reference() | {"controller": True}],
        }
        return dict(merged(pod, {"metadata": metadata}))

    def _current_pod(self, place: Location) -> Json | None:
        found, path = self._observed.init_pod, ("metadata", "annotations", names.TEMPLATE_INPUTS)
        return found if dig(found, *path) == dig(self._wanted_pod(place), *path) else None

    def next_state(self) -> Json:
        place = self._spec.init_from
        if not self._are_serving:
            return {"phase": LOADING}
        if place is None:
            is_empty = self._observed.init_pod is None and not any(
                report.topics or any(table.size for table in report.tables.values())
                for report in self._reports
            )
            return {"phase": SKIPPED if is_empty else LOADING}
        pod = self._current_pod(place)
        done = archive_pod.result(pod, place) if pod else None
        if done and not self._has_other_topics(done):
            return done | {"phase": LOADED}
        return {"phase": LOADING}

    def _has_other_topics(self, done: Json) -> bool:
        """Those of an earlier try with another archive, since a topic cannot be taken back."""
        return len({name for r in self._reports for name in r.topics}) > int(done.get("topics", 0))

    def advance(self, api: Api) -> Problem | None:
        place, found = self._spec.init_from, self._observed.init_pod
        if lost := why_pod_stays(self._observed):
            return lost
        if self._spec.suspend:
            delete_pod(api, self._observed)
            return None
        if place is None:
            delete_pod(api, self._observed)
            return _WAITING if found or not self._are_serving else _abandoned()
        if not self._are_serving:
            return _WAITING
        if found is None:
            return self._start(api, place)
        if self._current_pod(place) is None or dig(found, "status", "phase") == "Failed":
            delete_pod(api, self._observed)
        elif cause := archive_pod.failure(found, place):
            return _failed(cause)
        elif (done := archive_pod.result(found, place)) and self._has_other_topics(done):
            return _abandoned()
        return Problem("Initializing", f"Pod {found['metadata']['name']} loads initFrom.", True)

    def _start(self, api: Api, place: Location) -> Problem:
        try:
            api.create(names.POD, self._wanted_pod(place))
        except ApiError as error:
            if error.passing and error.status != 409:
                raise
            return _failed(str(error))
        return _WAITING


def why_pod_stays(observed: Observed) -> Problem | None:
    """It is never forced out: if it came back, it would load over what clients have written."""
    pod = observed.init_pod
    if pod is None or not is_on_lost_node(pod, time.time()):
        return None
    name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
    message = f"Pod {name} loads initFrom on node {node}, which is lost. {lost_node_advice(node)}"
    return Problem("NodeLost", message)


def delete_pod(api: Api, observed: Observed) -> None:
    if observed.init_pod is not None and not is_deleted(observed.init_pod):
        api.delete(names.POD, observed.init_pod)


def _failed(cause: str) -> Problem:
    return Problem(
        "InitFromFailed",
        f"initFrom cannot be loaded, so no client is served: {cause.rstrip('. ')}. It is tried"
        " again every few minutes, and at once if you edit initFrom. To start empty, remove it.",
    )


def _abandoned() -> Problem:
    return Problem(
        "InitFromFailed",
        "initFrom was changed or removed when a part of it had been loaded, so no client is served."
        " Put it back, or delete the resource and its claims and make it anew.",
    )
