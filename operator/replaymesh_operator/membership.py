"""Which shards belong to a buffer, and the steps by which that changes.

The shards move the items. The operator only takes one step at a time, and records each in the
resource's status before it acts on it, so that it can be killed at any point.

    up:    start pods -> they answer -> shards = members = wanted
    down:  it fits -> shards = wanted -> the rest are drained -> members = shards -> remove them
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Set

from replaymesh.model.config import DATA_PORT, BufferConfig
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec, parse_bytes
from replaymesh_operator import names
from replaymesh_operator.observed import Observed, dig, digest, is_running, volume_owner
from replaymesh_operator.problem import Problem, size_text

#: Shards fill unevenly, and evict at their budget, so a scale-down leaves this much spare.
SCALE_DOWN_MARGIN = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Membership:
    """Kept in `status.membership`."""

    #: What the data is stamped with: the resource's UID, or that of the volumes that it adopted.
    uid: str
    #: Ordinals below this take writes.
    shards: int
    #: Ordinals below this may hold items.
    members: int
    #: Ordinals from `members` up to this are drained, and their pods and volumes are to go.
    retired: int = 0
    epoch: int = 0
    #: Of the config that `epoch` stands for.
    digest: str = ""


def recorded_membership(observed: Observed, spec: BufferSpec) -> Membership:
    adopted = observed.annotation(names.ADOPT_VOLUMES_OF) if spec.storage else ""
    if record := dig(observed.buffer, "status", "membership"):
        membership = Membership(**{f.name: record[f.name] for f in dataclasses.fields(Membership)})
        if adopted and any(map(volume_owner, observed.pods.values())):
            return dataclasses.replace(membership, uid=adopted)
        return membership
    # If the status was erased, any pod that exists may hold items.
    count = dig(observed.children.get(names.SHARDS), "spec", "replicas") or spec.shards
    return Membership(uid=adopted or observed.uid, shards=count, members=count)


def vacant_ordinals(observed: Observed, membership: Membership) -> set[int]:
    """Members that can hold nothing. A buffer that never found room must still be shrinkable."""
    if not observed.shard_set_is_current():
        return set()  # It may have pods still to adopt.
    return {
        ordinal
        for ordinal in range(membership.members)
        if not is_running(observed.pods.get(ordinal))
        and dig(observed.claims.get(ordinal), "status", "phase") in (None, "Pending")
    }


def next_step(
    now: Membership,
    spec: BufferSpec,
    reports: Mapping[int, ShardReport],
    vacant: Set[int],
    existing: Set[int],
) -> tuple[Membership, Problem | None]:
    """One step towards `spec.shards`, and what is still awaited after it.

    `existing` are the ordinals that have a pod or a volume.
    """
    serving = {o: report for o, report in reports.items() if report.restoring is None}
    wanted = spec.shards
    if now.retired:
        if existing.isdisjoint(range(now.members, now.retired)):
            return next_step(dataclasses.replace(now, retired=0), spec, reports, vacant, existing)
        return now, _REMOVING
    if spec.suspend:
        return now, None
    if now.shards < min(wanted, now.members):  # A scale-down is called off, or made smaller.
        return dataclasses.replace(now, shards=min(wanted, now.members)), _HANDING_OVER
    if wanted > now.members:
        if all(ordinal in serving for ordinal in range(now.members, wanted)):
            return dataclasses.replace(now, shards=wanted, members=wanted), None
        return now, Problem("ScalingUp", f"Waiting for {wanted} shards to run.", passing=True)
    if wanted == now.members:
        return now, None

    holders = [ordinal for ordinal in range(now.members) if ordinal not in vacant]
    if silent := [ordinal for ordinal in holders if ordinal not in serving]:
        message = f"Waiting for shard {silent[0]}, as a scale-down needs all that hold items."
        return now, Problem("ScalingDown", message, passing=True)
    refusal = None
    if wanted < now.shards:
        refusal = _misfit(spec, [serving[ordinal] for ordinal in holders])
        if refusal is None:
            return dataclasses.replace(now, shards=wanted), _HANDING_OVER
    # A shard with an older config could still send items to one that is leaving.
    agreed = all(serving[ordinal].epoch == now.epoch for ordinal in holders)
    drained = all(serving[ordinal].drained for ordinal in holders if ordinal >= now.shards)
    if now.shards < now.members and agreed and drained:
        return dataclasses.replace(now, members=now.shards, retired=now.members), _REMOVING
    return now, refusal or _HANDING_OVER


_HANDING_OVER = Problem("ScalingDown", "The leaving shards hand their items over.", passing=True)
_REMOVING = Problem("ScalingDown", "The drained shards are being removed.", passing=True)


def _misfit(spec: BufferSpec, reports: list[ShardReport]) -> Problem | None:
    if not reports:
        return None
    held = sum(report.bytes for report in reports)
    limits = {"memory": min(report.budget_bytes for report in reports)}
    if spec.storage:
        limits["storage.size"] = parse_bytes(spec.storage.size)
    for setting, limit in limits.items():
        room = spec.shards * limit * (1 - SCALE_DOWN_MARGIN)
        if held > room:
            return Problem(
                "ScaleDownRefused",
                f"The buffer holds more than the {size_text(room)} that fit with shards:"
                f" {spec.shards}, so nothing was moved. Raise {setting} or lower a table's"
                " capacity, and the scale-down starts by itself; or set shards back.",
            )
    return None


def replicas(membership: Membership, spec: BufferSpec) -> int:
    if spec.suspend:
        return 0
    # A retired ordinal is used again only once its old volume is gone.
    return membership.members if membership.retired else max(membership.members, spec.shards)


def address(observed: Observed) -> str:
    # Without the cluster's domain, which differs between clusters and is in every search path.
    return f"{observed.name}.{observed.namespace}.svc:{DATA_PORT}"


def endpoints(observed: Observed, membership: Membership) -> tuple[str, ...]:
    return tuple(f"{observed.name}-{o}.{address(observed)}" for o in range(membership.members))


def versioned_config(
    observed: Observed,
    spec: BufferSpec,
    membership: Membership,
    reports: Mapping[int, ShardReport],
    now: float,
) -> tuple[Membership, BufferConfig]:
    """The shards' config, under a new epoch if it differs from the last."""
    config = BufferConfig(
        uid=membership.uid,
        epoch=0,
        shards=membership.shards,
        endpoints=endpoints(observed, membership),
        # During a scale-down, a new capacity may be too small for the shards that are still there.
        tables=tuple(
            dataclasses.replace(table, capacity=max(table.capacity, membership.shards))
            for table in spec.tables
        ),
        managed=True,
    )
    content = digest(config.to_json())
    highest = max([membership.epoch, *(report.epoch for report in reports.values())])
    if content != membership.digest or highest > membership.epoch:
        # The clock keeps epochs rising even where the status was lost, as after a restore.
        epoch = max(highest + 1, int(now))
        membership = dataclasses.replace(membership, epoch=epoch, digest=content)
    return membership, dataclasses.replace(config, epoch=membership.epoch)
