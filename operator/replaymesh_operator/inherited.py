"""Labels and annotations for the objects of a buffer, put on running pods with no restart."""

from __future__ import annotations

import json
from collections.abc import Mapping

from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import names
from replaymesh_operator.api import Api
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, is_deleted

#: Node autoscalers would evict shards one after another, and without storage each loses its items.
_NOT_TO_BE_DISRUPTED = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_RESERVED = (
    *(f"{names.GROUP}/", "statefulset.kubernetes.io/", "apps.kubernetes.io/"),
    *("batch.kubernetes.io/", "controller-revision-hash"),
)
_PARTS = ("labels", "annotations")


def for_children(spec: BufferSpec) -> Json:
    given, own = spec.inherited_metadata, names.labels("")
    entries: dict[str, Mapping[str, str]] = {
        "labels": given.labels if given else {},
        "annotations": given.annotations if given else {},
    }
    return {
        part: {k: v for k, v in each.items() if k not in own and not k.startswith(_RESERVED)}
        for part, each in entries.items()
    }


def for_pods(spec: BufferSpec) -> Json:
    """Less what podTemplate decides."""
    metadata = for_children(spec)
    if spec.storage is None:
        metadata["annotations"] = _NOT_TO_BE_DISRUPTED | metadata["annotations"]
    for part in _PARTS:
        for key in dig(spec.pod_template, "metadata", part) or ():
            metadata[part].pop(key, None)
    return _with_keys(metadata)


def for_claims(spec: BufferSpec) -> Json:
    return _with_keys(for_children(spec))


def _with_keys(metadata: Json) -> Json:
    """The StatefulSet makes these objects, so only a note on each tells what to take off again."""
    if any(metadata.values()):
        keys = json.dumps({part: sorted(metadata[part]) for part in _PARTS})
        metadata["annotations"][names.INHERITED] = keys
    return metadata


def mark_pods(api: Api, observed: Observed, spec: BufferSpec) -> None:
    wanted = for_pods(spec)
    for ordinal, pod in observed.pods.items():
        observed.pods[ordinal] = mark(api, names.POD, pod, wanted)


def mark(api: Api, kind: names.Kind, found: Json, wanted: Json) -> Json:
    """Returns the object as it then is."""
    try:
        noted = dict(json.loads(dig(found, "metadata", "annotations", names.INHERITED)))
    except (TypeError, ValueError):
        noted = {}
    changes = {}
    for part in _PARTS:
        present = dig(found, "metadata", part) or {}
        entries = dict.fromkeys([*noted.get(part, ()), names.INHERITED]) | wanted[part]
        if differing := {k: v for k, v in entries.items() if present.get(k) != v}:
            changes[part] = differing
    return api.edit_metadata(kind, found, changes) if changes and not is_deleted(found) else found
