"""Manages the shards' volume claims, which the StatefulSet makes but never changes."""

from __future__ import annotations

from collections.abc import Set

from kubernetes.utils.quantity import parse_quantity

from replaymesh.model.membership import Membership
from replaymesh.model.settings.resource import BufferSpec, Storage, parse_bytes
from replaymesh_operator import inherited, names
from replaymesh_operator.adoption import stamp_of
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.names import VOLUME_CLAIM, Json
from replaymesh_operator.observed import Observed, describing, dig, is_deleted, is_owned_by
from replaymesh_operator.pod_template import merged
from replaymesh_operator.problem import Problem, worst


def tend_volumes(
    api: Api, observed: Observed, spec: BufferSpec, membership: Membership, answering: Set[int]
) -> Problem | None:
    """Delete drained volumes, and give the others their marks, their owner and their size."""
    problems, storage = [], spec.storage
    for ordinal, claim in observed.claims.items():
        if is_deleted(claim) or storage is None:
            continue
        if membership.members <= ordinal < membership.retired:
            api.delete(VOLUME_CLAIM, claim)
            continue
        if stamp_of(claim) != membership.uid and ordinal not in answering:
            continue  # Left by an earlier buffer of this name, and not ours to touch.
        marks = inherited.for_claims(spec)
        # So that a later buffer that adopts them can tell whether one is missing.
        own = {names.DATA_UID: membership.uid, names.MEMBERS: str(membership.members)}
        claim = inherited.mark(api, VOLUME_CLAIM, claim, merged(marks, {"annotations": own}))
        claim = _with_owner(api, observed, claim, owned=storage.when_deleted == "Delete")
        observed.claims[ordinal] = claim
        problems.append(_grow(api, claim, storage) or why_not_grown(claim))
    return worst(problems)


def why_not_grown(claim: Json) -> Problem | None:
    """The API server takes a larger size at once, and the storage follows or fails later."""
    name, asked = claim["metadata"]["name"], claim["spec"]["resources"]["requests"]["storage"]
    size = dig(claim, "status", "capacity", "storage")
    if size is None or parse_quantity(size) >= parse_quantity(asked):
        return None
    conditions = dig(claim, "status", "conditions") or ()
    errors = [c.get("message", "") for c in conditions if c["type"].endswith("ResizeError")]
    state = dig(claim, "status", "allocatedResourceStatuses", "storage") or ""
    if errors or state.endswith(("Infeasible", "Failed")):
        advice = "Ask for a size that the storage can give, in storage.size and on the claim."
        why = errors[0] if errors else state
        return Problem("VolumeNotResized", f"Claim {name} cannot grow to {asked}: {why}. {advice}")
    message = (
        f"Claim {name} has {size} of the {asked} that it asks for. If that lasts, see"
        f" `{describing('pvc', claim)}`: some storage grows only while the buffer is suspended."
    )
    return Problem("VolumeNotResized", message, passing=True)


def _with_owner(api: Api, observed: Observed, claim: Json, *, owned: bool) -> Json:
    if is_owned_by(claim, observed.uid) == owned:
        return claim
    owners = [o for o in claim["metadata"].get("ownerReferences", ()) if o["uid"] != observed.uid]
    if owned:
        owners.append(observed.owner_reference())
    return api.replace_part(VOLUME_CLAIM, claim, "/metadata/ownerReferences", owners)


def _grow(api: Api, claim: Json, storage: Storage) -> Problem | None:
    size = parse_quantity(claim["spec"]["resources"]["requests"]["storage"])
    if dig(claim, "status", "phase") != "Bound" or size >= parse_bytes(storage.size):
        return None
    try:
        api.replace_part(VOLUME_CLAIM, claim, "/spec/resources/requests/storage", str(storage.size))
    except ApiError as error:
        if error.passing:
            raise
        return Problem(
            "VolumeNotResized",
            f"{error}. Set allowVolumeExpansion on the storage class, or set storage.size back.",
        )
    return None
