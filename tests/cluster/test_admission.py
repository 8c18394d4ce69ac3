"""What the API server accepts, and in which words it refuses the rest."""

import dataclasses
import json
import re

import pytest

import replaymesh as rm
from replaymesh.model.settings import table as settings
from replaymesh.model.settings.declaration import camel_case
from replaymesh.model.settings.expose import EXPOSE_RULES
from replaymesh.model.settings.field import FIELD_RULES
from replaymesh.model.settings.recovery import BACKUP_RULES, LOCATION_RULES
from replaymesh.model.settings.resource import SPEC_RULES, spec_from_manifest
from tests.cluster.cluster import Refused, kubectl, manifest

DRY = ("--dry-run=server", "-ojson")
SEQUENCE = {"item": "sequence", "length": 4}
STAGED = {"stages": ["score"], "fields": {"reward": {"dtype": "float32", "stage": "score"}}}


def table(**given):
    return {"tables": [{"capacity": 100, **given}]}


def exposed(**given):
    return {"encryption": True, "expose": given}


def backup(**given):
    return {"backup": {"schedule": "@daily", **given}}


BREAKING_RULES = [
    backup(),
    backup(url="s3://bucket", claimName="backups"),
    backup(url="/backups"),
    backup(url="file:///backups"),
    backup(url="s3://key:secret@bucket/pong"),
    backup(url="https://host/pong?signature=1"),
    backup(url="ftp://host/pong"),
    backup(url="https://host/pong"),
    backup(url="s3://bucket//pong"),
    backup(url="s3://bucket/pong\n"),
    backup(url="s3://bucket", path="pong"),
    backup(claimName="backups", schedule="0 * * *"),
    backup(claimName="backups", schedule="61 * * * *"),
    {"initFrom": {"claimName": "backups", "path": "a/../.."}},
    table(minSize=101),
    table(whenFull="block"),
    table(samplesPerInsert=2.5, maxTimesSampled=2),
    table(tolerance=5),
    table(nStep=3, **SEQUENCE),
    table(item="sequence"),
    table(stride=2),
    table(tdLambda=1),
    table(defaultPriority="advantage"),
    table(priorityDecay=0.5, sampler="uniform"),
    table(fields={"state": {"at": "first"}}),
    table(fields={"cost": {"nStep": "sum"}}),
    table(nStep=2, fields={"cost": {"nStep": "sum", "dtype": "int32"}}),
    table(fields={"obs": {"stack": 2, "ragged": True}}),
    table(fields={"text": {"dtype": "str", "shape": [2]}}),
    table(fields={"obs": {"mutable": True, "stack": 2}}),
    table(fields={"text": {"mutable": True, "dtype": "str"}}),
    table(fields={"goal": {"future": True, "mutable": True}}),
    table(fields={"goal": {"future": True}}, **SEQUENCE),
    table(fields={"goal": {"future": True}}, maxTimesSampled=1),
    table(tdLambda=1, item="group"),
    table(fields={"chat": {"dtype": "json", "ragged": True}}),
    table(fields={"chat": {"dtype": "json", "shape": [2]}}),
    table(fields={"chat": {"dtype": "json", "stack": 2}}),
    table(fields={"chat": {"dtype": "json", "mutable": True}}),
    table(**STAGED, **SEQUENCE),
    table(**STAGED, item="episode"),
    table(**STAGED, nStep=2),
    {"storage": {"size": "1Gi"}, **table(**STAGED, spill=True)},
    table(maxAttempts=3),
    table(maxAttempts=3, stages=[]),
    table(fields={"prompt": {"shared": True}}),
    {"memory": "191Mi"},
    {"memory": 1024},
    {"suspend": True},
    {"expose": {}},
    exposed(type="NodePort", sourceRanges=["192.0.2.0/24"]),
    exposed(sourceRanges=["192.0.2.0/24", "192.0.2.7/24"]),
    exposed(sourceRanges=["192.0.2.128/24"]),
    exposed(sourceRanges=["128.0.0.0/0"]),
]
OUT_OF_RANGE = {
    "shards": {"shards": 257},
    "keep": backup(claimName="backups", keep=0),
    "secretName": backup(url="s3://bucket", secretName="S3 keys"),
    "onVolumeLost": {"recovery": {"onVolumeLost": "wait"}},
    "allowedNamespaces": {"allowedNamespaces": ["Team A"]},
    "labels.*team": {"inheritedMetadata": {"labels": {"team": "two words"}}},
    "a key of labels": {"inheritedMetadata": {"labels": {"two words": "x"}}},
    "memory": {"memory": "512m"},
    "size": {"storage": {"size": "0Gi"}},
    "tables": {"tables": []},
    "capacity": {"shards": 101, **table()},
    "sampler": table(sampler="random"),
    "samplesPerInsert": table(samplesPerInsert=0),
    "compress": table(fields={"obs": {"compress": "lz4"}}),
    "quality": table(fields={"obs": {"compress": "jpeg", "quality": 101}}),
    "compress.*jpeg": table(fields={"obs": {"quality": 80}}),
    "uint8": table(fields={"obs": {"compress": "jpeg", "dtype": "float32"}}),
    "ragged": table(fields={"obs": {"compress": "jpeg", "ragged": True}}),
    "obs": table(fields={"obs": {"compress": "jpeg", "shape": [2, 8, 8, 3]}}),
    "nStep": table(nStep=2, fields={"cost": {"nStep": "mean"}}),
    "rewards": table(roles={"rewards": "rew"}),
    "roles.next": table(roles={"next": "next_obs"}),
    "roles.reward": table(roles={"reward": ""}),
    "two roles to one path": table(roles={"terminated": "end", "truncated": "end"}),
    "policy_version twice": table(roles={"policy_version": "a", "policyVersion": "b"}),
    "stages": table(stages=["two words"]),
    "stages.*at most 16": table(stages=[f"s{n}" for n in range(17)]),
    "stages has a name twice": table(**STAGED | {"stages": ["score", "score"]}),
    "maxAttempts": table(**STAGED, maxAttempts=0),
    "capcity": table(capcity=1),
    "defaultTable 'online' is no table": {"defaultTable": "online"},
    "type": exposed(type="ClusterIP"),
    "sourceRanges": exposed(sourceRanges=["192.0.2.7"]),
    "sourceRanges.*2001": exposed(sourceRanges=["2001:db8::/32"]),
    "sourceRanges.*256": exposed(sourceRanges=["192.0.256.0/24"]),
    "sourceRanges.*at most 64": exposed(sourceRanges=[f"192.0.2.{n}/32" for n in range(65)]),
    "annotations.*internal": exposed(annotations={"internal": True}),
    "annotations.*4096": exposed(annotations={"a": "x" * 4097}),
    "annotations.*at most 48": exposed(annotations={f"a{n}": "" for n in range(49)}),
    "a key of annotations": exposed(annotations={"two words": "x"}),
    "defaultTable": {"defaultTable": ""},
    "replay": {"tables": [{"capacity": 1}, {"capacity": 2}]},
}
ACCEPTED = [
    table(),
    table(samplesPerInsert=2, maxTimesSampled=2, whenFull="block", tolerance=0, priorityDecay=1),
    table(tdLambda=0.9, defaultPriority="advantage", fields={"h": {"at": "first"}}, **SEQUENCE),
    table(fields={"a.b": {"compress": False}, "c": {"dtype": "str", "shape": []}, "d": {}}),
    table(fields={"a": {"compress": "jpeg", "quality": 75, "shape": [3, 8, 8], "stack": 2}}),
    table(roles={"reward": "next.reward", "done": "next.done", "next": "next.*"}),
    table(roles={"policyVersion": "info.version", "next": "*_next"}),
    table(roles={}, nStep=3, fields={"cost": {"nStep": "sum"}, "masks": {"nStep": "last"}}),
    table(boundary="overhang", fields={"h": {"mutable": True, "future": False}}, **SEQUENCE),
    table(fields={"goal": {"future": True, "mutable": False}}),
    table(fields={"chat": {"dtype": "json"}, "turns": {"dtype": "str", "ragged": True}}),
    table(**STAGED, maxAttempts=3, spill=False),
    table(**STAGED, item="group"),
    table(item="group", fields={"prompt": {"shared": True, "ragged": True}}),
    table(stages=[], fields={"prompt": {"shared": False}}, **SEQUENCE),
    {"defaultTable": "replay"},
    backup(url="az://container/runs/.pong@1/", schedule="*/5 0-6 * * MON"),
    backup(claimName="backups", path="a..b/", keep=1, podTemplate={"spec": {"priority": 0}}),
    {"initFrom": {"url": "https://host:8443/pong.archive"}},
    {"initFrom": {"url": "s3://bucket/pong", "secretName": "keys"}, "recovery": {}},
    {"allowedNamespaces": ["team-a"], "inheritedMetadata": {"labels": {"a.b/c": ""}}},
    exposed(),
    exposed(type="NodePort", annotations={"example.com/A_b.c": "true", "plain": ""}),
    exposed(sourceRanges=["0.0.0.0/0", "192.0.2.128/25", "255.255.255.255/32"]),
    exposed(
        sourceRanges=[f"192.0.2.{n}/32" for n in range(64)],
        annotations={f"{'d' * 189}/{n:063}": "x" * 4096 for n in range(48)},
    ),
    {"memory": 2**30, "suspend": True, "storage": {"size": "1.5Gi"}},
]


def test_the_server_refuses_each_broken_rule_in_pythons_words(module_namespace):
    seen = set()
    for spec in BREAKING_RULES:
        resource = manifest("bad", **spec)
        with pytest.raises(rm.InvalidInput) as locally:
            spec_from_manifest(resource["spec"])
        with pytest.raises(Refused) as remotely:
            module_namespace.apply(resource, flags=DRY)
        rules = (*settings.TABLE_RULES, *FIELD_RULES, *SPEC_RULES, *EXPOSE_RULES)
        rules += LOCATION_RULES + BACKUP_RULES
        (rule,) = (rule for rule in rules if rule.message in str(locally.value))
        assert rule.message in str(remotely.value)
        seen.add(rule)
    assert seen == set(rules), "a rule has no example here"


def test_the_server_refuses_spilling_without_storage(module_namespace):
    with pytest.raises(Refused, match="a table with spill needs storage"):
        module_namespace.apply(manifest("bad", **table(spill=True)), flags=DRY)
    module_namespace.apply(manifest("good", **table(spill=False)), flags=DRY)


def test_both_refuse_values_out_of_range_by_name(module_namespace):
    for name, spec in OUT_OF_RANGE.items():
        resource = manifest("bad", **spec)
        with pytest.raises(rm.InvalidInput, match=name):
            spec_from_manifest(resource["spec"])
        with pytest.raises(Refused, match=name):
            module_namespace.apply(resource, flags=DRY)


def test_the_servers_defaults_are_pythons(module_namespace):
    for spec in ACCEPTED:
        resource = manifest("good", **spec)
        stored = json.loads(module_namespace.apply(resource, flags=DRY))["spec"]
        assert stored["tables"][0]["alpha"] == 0.6
        assert spec_from_manifest(stored) == spec_from_manifest(resource["spec"])


def test_names_that_would_get_no_pods_are_refused(module_namespace):
    for name in ("a" * 53, "with.dot", "1st"):
        with pytest.raises(Refused, match="at most 52 lower-case"):
            module_namespace.apply(manifest(name), flags=DRY)


def test_only_live_settings_can_be_edited(module_namespace):
    fields = {"obs": {"compress": True}}
    first = {"name": "replay", "capacity": 100, "tdLambda": 0.5, "fields": fields, **SEQUENCE}
    storage = {"size": "1Gi"}
    buffer = module_namespace.buffer("edited", suspend=True, storage=storage, tables=[first])

    def edit(**spec):
        module_namespace.patch("rb", buffer.name, {"spec": spec}, *DRY)

    fixed = {
        "roles": {"reward": "rew"},
        "sampler": "uniform",
        "remover": "lifo",
        "whenFull": "block",
        "defaultPriority": "advantage",
        "maxTimesSampled": 3,
        "item": "episode",
        "nStep": 2,
        "gamma": 0.5,
        "length": 5,
        "stride": 2,
        "boundary": "drop",
        "tdLambda": None,
        "spill": True,
        "stages": ["score"],
        "fields": {"obs": {"compress": False}},
    }
    names = {f.name for f in dataclasses.fields(rm.Table)} - {"name", *settings.LIVE_SETTINGS}
    assert set(fixed) == set(map(camel_case, names))
    for name, value in fixed.items():
        with pytest.raises(Refused, match=f"{name} cannot be changed: add a table"):
            edit(tables=[first | {name: value}])
    for change, message in [
        ({"initFrom": {"claimName": "backups"}}, "initFrom cannot be added"),
        ({"encryption": True}, "encryption cannot be changed: make a new ReplayBuffer"),
        ({"storage": None, "suspend": False}, "storage cannot be added or removed"),
        ({"storage": {"storageClassName": "fast"}}, "storageClassName cannot be changed"),
    ]:
        with pytest.raises(Refused, match=message):
            edit(**change)
    for shards, message in [(101, "capacity is below shards"), (0, "spec.shards")]:
        with pytest.raises(Refused, match=message):
            buffer.scale(shards)

    live = {"capacity": 50, "alpha": 1, "minSize": 9, "samplesPerInsert": 2, "maxPolicyLag": 1}
    edit(tables=[{"name": "added", "capacity": 5}, first | live], memory="1Gi", shards=2)


def test_stages_keep_their_order_and_max_attempts_is_live(module_namespace):
    fields = {name: {"dtype": "int8", "stage": name} for name in "ab"}
    first = {"name": "replay", "capacity": 100, "stages": ["a", "b"], "fields": fields}
    buffer = module_namespace.buffer(
        "staged", suspend=True, storage={"size": "1Gi"}, tables=[first]
    )

    def edit(**change):
        module_namespace.patch("rb", buffer.name, {"spec": {"tables": [first | change]}}, *DRY)

    edit(maxAttempts=3)
    with pytest.raises(Refused, match="stages cannot be changed: add a table"):
        edit(stages=["b", "a"])


def test_kubectl_explains_and_lists_buffers(module_namespace):
    assert "replay ratio" in kubectl("explain", "rb.spec.tables.samplesPerInsert")
    module_namespace.buffer("listed", suspend=True, storage={"size": "1Gi"}, shards=3).settled()
    listing = module_namespace.kubectl("get", "rb", "listed")
    assert re.match(r"NAME +READY +SHARDS +SERVING +ITEMS +MEMORY +STATE +AGE\n", listing)
    assert re.search(r"listed +False +3 +0 +0 +256Mi +AsSpecified", listing)
