"""The part of the CustomResourceDefinition that describes the status."""

from __future__ import annotations

from typing import Any

from replaymesh_operator.names import Json


def _value(kind: str, description: str, **more: Any) -> Json:
    width = {"format": "int64"} if kind == "integer" else {}
    return {"description": description, "type": kind, **width, **more}


def _keyed_list(description: str, key: str, **properties: Json) -> Json:
    entry = {"type": "object", "required": [key], "properties": properties}
    keyed = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return _value("array", description, items=entry, **keyed)


def _time(description: str) -> Json:
    return _value("string", description, format="date-time")


def _archive() -> Json:
    return {
        "time": _time("When it ended."),
        "location": _value("string", "The archive's URL, or its claim and its path there."),
        "items": _value("integer", "The items of all tables."),
        "topics": _value("integer", "How many topics."),
        "bytes": _value("integer", "The archive's size."),
        "warning": _value("string", "What was left out or dropped, and why."),
    }


def _recovery() -> Json:
    process = _value("string", "The incarnation of the shard's process.")
    loss = {
        "shard": _value("integer", "Its ordinal."),
        "items": _value("integer", "What it held when it was last counted."),
        "time": _time("When the loss was noticed."),
        "process": process,
    }
    failure = {
        "time": _time("When the backup began."),
        "job": _value("string", "The name of its Job."),
        "message": _value("string", "The cause."),
    }
    return {
        "dataLoss": _value(
            "array",
            "The latest shards that started without their data.",
            items={"type": "object", "properties": loss},
        ),
        "lastBackup": _value("object", "The latest complete backup.", properties=_archive()),
        "backupFailure": _value("object", "A failed backup since then.", properties=failure),
        "initFrom": _value(
            "object",
            "What became of spec.initFrom.",
            properties={"phase": _value("string", "Loading, Loaded or Skipped."), **_archive()},
        ),
        "holdings": _keyed_list(
            "The operator's own record of each shard's data, for no one else to rely on.",
            "shard",
            shard=_value("integer", "Its ordinal."),
            process=process,
            claim=_value("string", "The UID of its claim."),
            volume=_value("string", "The id of the log on its volume."),
            items=_value("integer", "What it holds."),
            lost=_value("integer", "What its log has been found to lack."),
        ),
        "removedTables": _keyed_list(
            "The operator's own record of removed tables, for no one else to rely on.",
            "name",
            name=_value("string", "The table's name."),
            epoch=_value("integer", "The first version of the config that may lack it."),
        ),
    }


def schema() -> Json:
    membership = {
        "uid": _value("string", "What the data is stamped with."),
        "shards": _value("integer", "Ordinals below this take writes."),
        "members": _value("integer", "Ordinals below this may hold items."),
        "retired": _value("integer", "Ordinals from members up to this are being removed."),
        "epoch": _value("integer", "The version of the shards' config."),
        "digest": _value("string", "A digest of that config."),
    }
    properties = {
        "conditions": _keyed_list(
            "Ready: every shard serves. Settled: all of the spec is in effect."
            " Degraded: data was lost, a backup has failed, or a shard was OOM-killed or reports"
            " a problem. Reconciling: a change is under way. Stalled: one needs a person. Flowing:"
            " no client waits on a table that stands still.",
            "type",
            type=_value("string", "The condition's name."),
            status=_value("string", "True or False."),
            reason=_value("string", "The cause, in one word."),
            message=_value("string", "What is wrong, and what to do."),
            observedGeneration=_value("integer", "The generation that was judged."),
            lastTransitionTime=_time("When status last changed."),
        ),
        "observedGeneration": _value("integer", "The generation that this status describes."),
        "address": _value("string", "Where clients connect."),
        "externalAddress": _value(
            "string", "Where clients outside the cluster connect, once expose has an address."
        ),
        "endpoints": _value("array", "Each shard's address.", items={"type": "string"}),
        "shards": _value("integer", "The shards that belong to the buffer now."),
        "readyShards": _value("integer", "How many of them are serving."),
        "selector": _value("string", "The label selector of the shards' pods."),
        "image": _value("string", "The image that the shards run."),
        "items": _value("integer", "The items in all tables."),
        "tables": _keyed_list(
            "Each table, as counted when all shards last answered.",
            "name",
            name=_value("string", "The table's name."),
            size=_value("integer", "The items that it holds."),
            capacity=_value("integer", "The items that it may hold."),
            bytes=_value("integer", "The memory that they take."),
            insertsPerSecond=_value("number", "Over the last 10 seconds."),
            samplesPerSecond=_value("number", "Over the last 10 seconds."),
        ),
        **_recovery(),
        "membership": _value(
            "object",
            "The operator's own record of a resize, for no one else to rely on.",
            required=list(membership),
            properties=membership,
        ),
    }
    return _value("object", "What the operator last saw.", properties=properties)


def columns() -> list[Json]:
    def condition(kind: str, part: str) -> str:
        return f'.status.conditions[?(@.type=="{kind}")].{part}'

    columns = [
        ("Ready", "string", condition("Ready", "status"), 0),
        ("Shards", "integer", ".spec.shards", 0),
        ("Serving", "integer", ".status.readyShards", 0),
        ("Items", "integer", ".status.items", 0),
        ("Memory", "string", ".spec.memory", 0),
        ("State", "string", condition("Settled", "reason"), 0),
        ("Age", "date", ".metadata.creationTimestamp", 0),
        ("Address", "string", ".status.address", 1),
        ("External", "string", ".status.externalAddress", 1),
        ("Message", "string", condition("Settled", "message"), 1),
    ]
    return [dict(zip(("name", "type", "jsonPath", "priority"), c, strict=True)) for c in columns]
