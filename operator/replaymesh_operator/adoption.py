"""Volumes that an earlier buffer of the same name has left: all are adopted, or none is used."""

from __future__ import annotations

from replaymesh.model.membership import Membership
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import names
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, is_deleted, may_hold_data, volume_owner
from replaymesh_operator.problem import Problem

#: More would not fit into an Event.
_NAMED_CLAIMS = 8


def stamp_of(claim: Json | None) -> str | None:
    """The UID of the buffer whose data it was made for."""
    stamp: str | None = dig(claim, "metadata", "annotations", names.DATA_UID)
    return stamp


def _claims_with_data(observed: Observed) -> dict[int, Json]:
    return {
        ordinal: claim
        for ordinal, claim in sorted(observed.claims.items())
        if may_hold_data(claim) and not is_deleted(claim)
    }


def adopted_count(observed: Observed, uid: str) -> int:
    """How many shards the buffer with that UID had, or 0 if it has left no volume."""
    claims = {
        o: claim for o, claim in _claims_with_data(observed).items() if stamp_of(claim) == uid
    }
    noted = (
        dig(claim, "metadata", "annotations", names.MEMBERS) or "" for claim in claims.values()
    )
    return max([*(o + 1 for o in claims), *(int(n) for n in noted if n.isdecimal())], default=0)


def may_adopt(observed: Observed, uid: str, owner: str) -> bool:
    """Not once a shard has started on a volume of `uid`, unless the data is this resource's own."""
    return owner == observed.uid or not any(
        stamp_of(claim) == uid and not volume_owner(observed.pods.get(ordinal))
        for ordinal, claim in _claims_with_data(observed).items()
    )


def why_not_to_begin(observed: Observed, first: Membership) -> Problem | None:
    """For a buffer that has no shards yet. Once one has taken a write, it is too late to adopt."""
    claims = _claims_with_data(observed)
    foreign = {o: claim for o, claim in claims.items() if stamp_of(claim) not in (None, first.uid)}
    if any(ordinal < first.members for ordinal in foreign):
        owner = stamp_of(next(iter(foreign.values())))
        return Problem(
            "VolumeRefused",
            "An earlier buffer of this name has left its data on the volumes. To use that data:"
            f" `{observed.annotating(f'{names.ADOPT_VOLUMES_OF}={owner}')}`. To destroy it, and"
            f" start empty: `{_deleting(observed, list(foreign.values()))}`.",
        )
    count = adopted_count(observed, first.uid)
    missing = [ordinal for ordinal in range(count) if ordinal not in claims]
    if missing and not observed.is_set(names.ALLOW_DATA_LOSS):
        return Problem(
            "VolumeRefused",
            f"The earlier buffer had {count} shards, and the claim {names.DATA_VOLUME}-"
            f"{observed.name}-{missing[0]} is missing or empty. Restore it. To adopt the"
            f" others alone: `{observed.annotating(f'{names.ALLOW_DATA_LOSS}=true')}`.",
        )
    return None


def why_not_to_grow(observed: Observed, spec: BufferSpec, membership: Membership) -> Problem | None:
    """A new shard must start empty, or items of an earlier run would flow into this one."""
    made_at = observed.buffer["metadata"].get("creationTimestamp", "")
    old = [
        claim
        for ordinal, claim in _claims_with_data(observed).items()
        if max(membership.members, membership.retired) <= ordinal < spec.shards
        # Times are in whole seconds, so the stamp decides between equal ones.
        and (
            claim["metadata"]["creationTimestamp"] < made_at
            or stamp_of(claim) not in (None, membership.uid, observed.uid)
        )
    ]
    if not old:
        return None
    return Problem(
        "VolumeRefused",
        "The new shards would find data of an earlier buffer on their volumes, so none is started."
        " The running shards are not affected. To destroy that old data, and go on:"
        f" `{_deleting(observed, old)}`. To keep it, set shards back.",
    )


def refused_by_shard(observed: Observed, name: str, owner: str) -> Problem:
    """Where the claim did not show whose data it has, as when a volume is bound to a new one."""
    uid = dig(observed.status, "membership", "uid") or observed.uid
    adopting = f" To use that data: `{observed.annotating(f'{names.ADOPT_VOLUMES_OF}={owner}')}`."
    if owner == observed.uid:
        message = f"Pod {name} has this buffer's own data, and the other shards an earlier one's."
        return Problem("VolumeRefused", message + adopting)
    return Problem(
        "VolumeRefused",
        f"Pod {name} found the data of buffer {owner} on its volume."
        f"{adopting * may_adopt(observed, uid, owner)} To destroy that data, and start this"
        f" shard empty: `kubectl delete --namespace {observed.namespace}"
        f" pvc/{names.DATA_VOLUME}-{name} pod/{name}`.",
    )


def _deleting(observed: Observed, claims: list[Json]) -> str:
    named = " ".join(claim["metadata"]["name"] for claim in claims[:_NAMED_CLAIMS])
    return f"kubectl delete --namespace {observed.namespace} pvc {named}"
