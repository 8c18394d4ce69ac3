"""Holds back a lower `memory` while shards that restarted with it would evict stored items."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from kubernetes.utils.quantity import parse_quantity

from replaymesh.model.membership import find_restart_misfit
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec, parse_bytes
from replaymesh_operator import names
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig, is_running
from replaymesh_operator.problem import Problem, size_text


def with_safe_memory(
    observed: Observed, spec: BufferSpec, reports: Mapping[int, ShardReport]
) -> tuple[BufferSpec, Problem | None]:
    """The spec to act on, and why it has the present memory in place of the declared one."""
    present = _memory_of(dig(observed.children.get(names.SHARDS), "spec", "template"))
    if (
        spec.storage is None
        or observed.is_set(names.ALLOW_DATA_LOSS)
        or present is None
        or parse_bytes(present) <= parse_bytes(spec.memory)
    ):
        return spec, None
    problem = _why_unsafe(observed, spec, reports)
    return (dataclasses.replace(spec, memory=present) if problem else spec), problem


def _memory_of(pod: Json | None) -> str | None:
    """Of a pod, or of a pod template."""
    containers = dig(pod, "spec", "containers")
    shard = next((each for each in containers or () if each["name"] == names.CONTAINER), None)
    memory: str | None = dig(shard, "resources", "limits", "memory")
    return memory


def _why_unsafe(
    observed: Observed, spec: BufferSpec, reports: Mapping[int, ShardReport]
) -> Problem | None:
    # A pod that does not run cannot be asked, and less memory may be just what it needs.
    for ordinal in sorted(o for o, pod in observed.pods.items() if is_running(pod)):
        own = _memory_of(observed.pods[ordinal])
        if own and parse_quantity(own) <= parse_bytes(spec.memory):
            continue  # A rise is being undone that never reached this pod.
        name, report = f"{observed.name}-{ordinal}", reports.get(ordinal)
        if report is None or report.restoring is not None:
            message = f"Waiting for pod {name} to say whether its items fit into less memory."
            return Problem("Updating", message, passing=True)
        if misfit := find_restart_misfit(spec, report):
            return Problem(
                "RestartNeedsApproval",
                f"Pod {name} holds more than the {size_text(misfit.room_bytes)} that fit into"
                f" memory {spec.memory}, so the shards keep their memory. Add shards or lower a"
                " table's capacity, and they restart by themselves. To let them evict items:"
                f" `{observed.annotating(f'{names.ALLOW_DATA_LOSS}=true')}`.",
            )
    return None
