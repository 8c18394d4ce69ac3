"""Asks the API server, in a dry run, whether it would admit a shard.

A StatefulSet is accepted whatever its pods will meet: a quota, a LimitRange, Pod Security or a
webhook. It finds out only after it has deleted a running pod.
"""

from __future__ import annotations

from collections import Counter
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from replaymesh_operator import names
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.names import Json
from replaymesh_operator.observed import Observed, dig
from replaymesh_operator.pod_template import merged
from replaymesh_operator.problem import Problem

_ADVICE = "Change memory or podTemplate, or the quota or the policy that refuses it."


def why_not_created(api: Api, observed: Observed, ordinal: int) -> Problem | None:
    """For a pod that the StatefulSet should have made by now."""
    shard_set = observed.children[names.SHARDS]["spec"]
    try:
        for claim in shard_set.get("volumeClaimTemplates", ()):
            if ordinal not in observed.claims:
                _try(api, observed, names.VOLUME_CLAIM, claim)
        _try(api, observed, names.POD, _pod(observed, shard_set["template"]))
    except ApiError as error:
        if error.passing:
            raise
        return Problem("Rejected", f"Pod {observed.name}-{ordinal} is refused. {_ADVICE} {error}")
    return None


def why_not_to_restart(api: Api, observed: Observed, template: Json, count: int) -> Problem | None:
    """Why so many pods could not all be made from this template."""
    refusal, over_quota = None, ""
    try:
        _try(api, observed, names.POD, _pod(observed, template))
    except ApiError as error:
        if error.passing:
            raise
        # Quotas are checked last. They count the dry run beside the pod that it would replace.
        if "exceeded quota" in str(error):
            over_quota = str(error)
        else:
            refusal = str(error)
    if refusal := refusal or _excess(api, observed, template, count, over_quota):
        message = f"The shards keep running as they are, as new pods would be refused. {_ADVICE}"
        return Problem("Rejected", f"{message} {refusal}")
    return None


def _try(api: Api, observed: Observed, kind: names.Kind, template: Json) -> None:
    metadata = {key: value for key, value in template["metadata"].items() if key != "name"}
    # The messages quote the name, so a random one would change the status at every pass.
    body = {"metadata": metadata | {"name": f"{observed.name}-dry-run"}, "spec": template["spec"]}
    try:
        api.create(kind, body, dry_run=True)
    except ApiError as error:
        if error.status != 409:  # Names are compared only after admission.
            raise


def _pod(observed: Observed, template: Json) -> Json:
    if "storage" not in observed.buffer["spec"]:
        return template
    claim = {"claimName": f"{names.DATA_VOLUME}-{observed.name}-0"}
    volume = {"name": names.DATA_VOLUME, "persistentVolumeClaim": claim}
    return dict(merged(template, {"spec": {"volumes": [volume]}}))


def _excess(
    api: Api, observed: Observed, template: Json, count: int, over_quota: str
) -> str | None:
    growth: Counter[str] = Counter()
    for pod in observed.pods.values():
        # Laid over the pod, which has the LimitRange's defaults and any injected containers.
        growth.update(_usage(merged(pod["spec"], template["spec"])))
        growth.subtract(_usage(pod["spec"]))
    # New shards are made first, and may take the room that a restarted one needs.
    for _ in range(len(observed.pods), count):
        growth.update(_usage(template["spec"]))
    for quota in api.find(names.QUOTA):
        name, spec = quota["metadata"]["name"], quota.get("spec", {})
        is_scoped = spec.get("scopes") or spec.get("scopeSelector")
        if is_scoped and f"exceeded quota: {name}," not in over_quota:
            continue
        for resource, limit in spec.get("hard", {}).items():
            more = growth[resource if "." in resource else f"requests.{resource}"]
            used = dig(quota, "status", "used", resource) or 0
            # A quota that was lowered below its use refuses even a pod of the same size.
            is_used = more or f"{resource}=" in over_quota
            if is_used and parse_quantity(used) + more > parse_quantity(limit):
                return f"They would exceed the quota {name}, which allows {resource}={limit}."
    return None


def _usage(pod_spec: Json) -> dict[str, Decimal]:
    usage: dict[str, Decimal] = {}
    for container in pod_spec["containers"]:
        for bound in ("requests", "limits"):
            for resource, amount in (dig(container, "resources", bound) or {}).items():
                key = f"{bound}.{resource}"
                usage[key] = usage.get(key, Decimal(0)) + parse_quantity(amount)
    return usage
