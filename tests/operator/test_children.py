"""What does and does not change the pod template, and so restart the shards."""

import dataclasses

import pytest

import replaymesh as rm
from replaymesh.model.membership import Membership
from replaymesh_operator import names
from replaymesh_operator.children import Plan, wanted_children
from replaymesh_operator.membership import versioned_config
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import check_override, current_template
from replaymesh_operator.secret_values import secret_values
from tests.operator.objects import observed, pod, spec

OLD = Options(image="image:1", operator_namespace="system")
NEW = dataclasses.replace(OLD, image="image:2")
ENCRYPTED = spec(encryption=True)
SECRETS = secret_values(observed(), ENCRYPTED, remembered={})


def children(seen=None, options=OLD, secrets=SECRETS, replicas=1, **given):
    seen, wish = seen or observed(), spec(**given)
    membership = Membership(uid="u1", shards=wish.shards, members=wish.shards)
    _, config = versioned_config(seen, wish, membership, {}, now=0)
    pods = current_template(seen, wish, options, [config.uid, secrets])
    plan = Plan(config=config, template=pods, replicas=replicas, secrets=secrets)
    return wanted_children(seen, wish, options, plan)


def template(made):
    return made[names.SHARDS]["spec"]["template"]


def image(made):
    return template(made)["spec"]["containers"][0]["image"]


def test_a_new_operator_and_live_edits_keep_the_template():
    first = children()
    running = observed(children=first, pods={0: pod(ready=True)})
    later = children(running, NEW, shards=3, memory="1024Mi", tables=[{"capacity": 7, "alpha": 1}])
    assert template(later) == template(first)


def test_the_new_image_comes_with_the_next_restart_or_while_nothing_runs():
    first = children()
    running = observed(children=first)
    unpulled = pod(state={"waiting": {"reason": "ImagePullBackOff"}})
    for later in (
        children(running, NEW, memory="2Gi"),
        children(running, NEW, podTemplate={"spec": {"priorityClassName": "high"}}),
        children(running, NEW, secrets=secret_values(observed(), ENCRYPTED, {})),
        children(observed({names.RESTART: "now"}, children=first), NEW),
        children(observed(children=children(replicas=0)), NEW),
        children(observed(children=first, pods={0: unpulled}), NEW),
    ):
        assert image(later) == "image:2"


def test_only_storage_or_approval_lets_kubernetes_restart_shards():
    def strategy(made):
        return made[names.SHARDS]["spec"]["updateStrategy"]["type"]

    assert strategy(children()) == "OnDelete"
    assert strategy(children(observed({names.ALLOW_DATA_LOSS: "false"}))) == "OnDelete"
    assert strategy(children(observed({names.ALLOW_DATA_LOSS: "true"}))) == "RollingUpdate"
    assert strategy(children(storage={"size": "1Gi"})) == "RollingUpdate"


def test_a_shard_that_saves_updates_as_it_stops_gets_time_for_all_its_memory():
    def grace(**given):
        return template(children(memory="16Gi", **given))["spec"]["terminationGracePeriodSeconds"]

    tables = [{"capacity": 10, "fields": {"latent": {"mutable": True}}}]
    assert grace(tables=tables, storage={"size": "64Gi"}) == 512
    assert grace(tables=tables) == grace(storage={"size": "64Gi"}) == 60


def test_pod_template_is_merged_by_name_and_cannot_break_the_selector():
    override = {
        "metadata": {"labels": {"team": "rl", names.BUFFER_LABEL: "other"}},
        "spec": {
            "affinity": None,
            "containers": [
                {"name": "sidecar", "image": "other"},
                {"name": "shard", "resources": {"requests": {"cpu": "1"}}},
            ],
        },
    }
    assert "podAntiAffinity" in template(children())["spec"]["affinity"]
    merged = template(children(podTemplate=override))
    shard, sidecar = merged["spec"]["containers"]
    assert (shard["image"], sidecar["image"]) == ("image:1", "other")
    assert shard["resources"]["requests"] == {"cpu": "1", "memory": "1Gi"}
    assert merged["metadata"]["labels"] == names.labels("pong") | {"team": "rl"}
    assert "affinity" not in merged["spec"]


@pytest.mark.parametrize("containers", [{"name": "shard"}, ["shard"], [{"image": "x"}], 5])
def test_malformed_containers_are_refused(containers):
    with pytest.raises(rm.InvalidInput, match="list of containers with names"):
        check_override({"spec": {"containers": containers}})


def test_a_deleted_secret_is_remade_from_what_is_left():
    made = children()
    assert secret_values(observed(children=made), ENCRYPTED, {}) == SECRETS
    del made[names.SHARD_SECRET]
    assert secret_values(observed(children=made), ENCRYPTED, SECRETS) == SECRETS
    remade = secret_values(observed(children=made), ENCRYPTED, {})
    assert {name for name in SECRETS if remade[name] != SECRETS[name]} == {
        "REPLAYMESH_ADMIN_TOKEN",
        "REPLAYMESH_SERVER_PUBLIC_KEY",
        "REPLAYMESH_SERVER_SECRET_KEY",
    }
    assert SECRETS["REPLAYMESH_TOKEN"] not in repr(observed(children=made))
