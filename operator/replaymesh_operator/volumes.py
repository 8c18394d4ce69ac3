"""Manages the shards' volume claims, which the StatefulSet makes but never changes."""

from __future__ import annotations

from collections.abc import Set

from kubernetes.utils.quantity import parse_quantity

from replaymesh.model.membership import Membership
from replaymesh.model.settings.resource import Storage, parse_bytes
from replaymesh_operator import names
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.children import owner_reference
from replaymesh_operator.names import VOLUME_CLAIM, Json
from replaymesh_operator.observed import Observed, dig, is_deleted, is_owned_by
from replaymesh_operator.problem import Problem


def tend_volumes(
    api: Api, observed: Observed, storage: Storage, membership: Membership, answering: Set[int]
) -> Problem | None:
    """Delete drained volumes, and give the others their owner and size."""
    problem = None
    for ordinal, claim in observed.claims.items():
        if is_deleted(claim):
            continue
        if membership.members <= ordinal < membership.retired:
            api.delete(VOLUME_CLAIM, claim)
            continue
        stamp = dig(claim, "metadata", "annotations", names.DATA_UID)
        if stamp != membership.uid:
            if ordinal not in answering:
                continue  # Left by an earlier buffer of this name, and not ours to touch.
            annotations = claim["metadata"].get("annotations", {}) | {
                names.DATA_UID: membership.uid
            }
            claim = api.replace_part(VOLUME_CLAIM, claim, "/metadata/annotations", annotations)
        claim = _with_owner(api, observed, claim, owned=storage.when_deleted == "Delete")
        problem = problem or _grow(api, claim, storage)
    return problem


def _with_owner(api: Api, observed: Observed, claim: Json, *, owned: bool) -> Json:
    if is_owned_by(claim, observed.uid) == owned:
        return claim
    owners = [o for o in claim["metadata"].get("ownerReferences", ()) if o["uid"] != observed.uid]
    if owned:
        owners.append(owner_reference(observed))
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
