"""Kubernetes objects and shard reports, cut down to what the operator's pure functions read."""

from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import spec_from_manifest
from replaymesh_operator.observed import Observed


def spec(**given):
    return spec_from_manifest({"tables": [{"capacity": 1000}], **given})


def observed(annotations=None, **parts):
    metadata = {"name": "pong", "namespace": "rl", "uid": "u1", "generation": 1}
    return Observed({"metadata": metadata | {"annotations": annotations}}, **parts)


def report(ordinal=0, **given):
    usual = {"epoch": 0, "bytes": 0, "budget_bytes": 1000, "tables": {}, "topics": {}}
    return ShardReport(ordinal=ordinal, **usual | given)


def pod(ready=False, **container):
    container = {"name": "shard", "image": "image:1", "state": {"running": {}}, **container}
    conditions = [{"type": "Ready", "status": str(ready)}]
    status = {"containerStatuses": [container], "conditions": conditions}
    return {"metadata": {"name": "pong-0"}, "status": status}
