"""A buffer's membership on Kubernetes: where it is recorded, and how it is told in the status.

The steps themselves are in `replaymesh.model.membership`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from replaymesh.model.config import DATA_PORT, BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.membership import Awaiting, Membership, Misfit, Obstacle, Silent
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import names
from replaymesh_operator.adoption import adopted_count, may_adopt
from replaymesh_operator.observed import (
    Observed,
    dig,
    digest,
    is_running,
    may_hold_data,
    shard_container,
    volume_owner,
)
from replaymesh_operator.pod_template import CONFIG_FILE
from replaymesh_operator.problem import Problem, size_text


def recorded_config(observed: Observed) -> BufferConfig | None:
    """As the ConfigMap has it, unless that is missing or spoilt."""
    text = dig(observed.children.get(names.CONFIG), "data", CONFIG_FILE)
    try:
        return BufferConfig.from_json(text) if text else None
    except InvalidInput:
        return None


def recorded_membership(observed: Observed, spec: BufferSpec) -> Membership:
    """Its uid is the resource's, or that of the data that the resource has taken over."""
    adopted = observed.annotation(names.ADOPT_VOLUMES_OF).strip() if spec.storage else ""
    if record := observed.status.get("membership"):
        known = Membership(**{f.name: record[f.name] for f in dataclasses.fields(Membership)})
        is_refused = adopted in map(volume_owner, observed.pods.values())
        if not (is_refused and may_adopt(observed, known.uid, adopted)):
            return known
        count = max(known.members, adopted_count(observed, adopted))
        return dataclasses.replace(known, uid=adopted, shards=count, members=count)
    # The status was erased, as by a restore of the cluster. Any pod that exists may hold items.
    config = recorded_config(observed)
    uid = config.uid if config else adopted or observed.uid
    replicas = dig(observed.children.get(names.SHARDS), "spec", "replicas") or 0
    count = max(replicas, len(config.endpoints) if config else adopted_count(observed, uid))
    count, epoch = count or spec.shards, config.epoch if config else 0
    return Membership(uid=uid, shards=count, members=count, epoch=epoch)


def vacant_ordinals(observed: Observed, membership: Membership) -> set[int]:
    """Members with no running pod and no volume, which a scale-down need not wait for."""
    if not observed.shard_set_is_current():
        return set()  # The StatefulSet may not have adopted all its pods yet.
    return {
        ordinal
        for ordinal in range(membership.members)
        if not is_running(observed.pods.get(ordinal))
        and not may_hold_data(observed.claims.get(ordinal))
    }


def resize_problem(obstacle: Obstacle, spec: BufferSpec) -> Problem:
    match obstacle:
        case Misfit(setting=setting, room_bytes=room):
            return Problem(
                "ScaleDownRefused",
                f"The buffer holds more than the {size_text(room)} that fit with shards:"
                f" {spec.shards}, so nothing was moved. Raise {setting} or lower a table's"
                " capacity, and the scale-down starts by itself; or set shards back.",
            )
        case Awaiting.NEW_SHARDS:
            return Problem("ScalingUp", f"Waiting for {spec.shards} shards to run.", passing=True)
        case Silent(ordinal):
            message = f"Waiting for shard {ordinal}, as a scale-down needs all that hold items."
        case Awaiting.HANDOVER:
            message = "The leaving shards hand their items over."
        case Awaiting.REMOVAL:
            message = "The drained shards are being removed."
    return Problem("ScalingDown", message, passing=True)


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
    *,
    replaced: tuple[int, ...] = (),
    removed: tuple[tuple[str, int], ...] = (),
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
        default_table=spec.default_table,
        volume_bytes=spec.volume_bytes,
        replaced=replaced,
        removed=removed,
    )
    content = digest(config.to_json())
    if spec.default_table is not None:
        # A shard of 0.1.0 logs the config without it, so its successor needs a later epoch.
        images = {shard_container(pod).get("imageID", "") for pod in observed.pods.values()}
        content = digest([content, sorted(images - {""})])
    highest = max([membership.epoch, *(report.epoch for report in reports.values())])
    if content != membership.digest or highest > membership.epoch:
        # The clock keeps epochs rising even where the status was lost, as after a restore.
        epoch = max(highest + 1, int(now))
        membership = dataclasses.replace(membership, epoch=epoch, digest=content)
    return membership, dataclasses.replace(config, epoch=membership.epoch)
