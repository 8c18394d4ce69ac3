"""Old volumes and `initFrom`, in states that the test cluster cannot easily be put in."""

import dataclasses

from replaymesh.model.membership import Membership
from replaymesh_operator import admission, adoption, initialization, names
from replaymesh_operator.membership import recorded_membership, vacant_ordinals
from tests.operator.fake_api import FakeApi
from tests.operator.objects import observed, pod, report, spec
from tests.operator.test_children import OLD

STORED = {"storage": {"size": "1Gi"}}
ADOPTING = {names.ADOPT_VOLUMES_OF: "old"}
CLONE = spec(initFrom={"claimName": "backups"}, **STORED)


def claim(stamp, phase="Bound", **claim_spec):
    metadata = {"name": "data", "annotations": {names.DATA_UID: stamp}}
    return {"metadata": metadata, "spec": claim_spec, "status": {"phase": phase}}


def test_claims_that_wait_for_their_snapshots_are_all_adopted_and_waited_for():
    claims = dict.fromkeys(range(3), claim("old", "Pending", dataSource={"name": "snapshot"}))
    seen = observed(ADOPTING, claims=claims)
    membership = recorded_membership(seen, spec(shards=2, **STORED))
    assert membership.members == 3 and adoption.why_not_to_begin(seen, membership) is None
    current = {"metadata": {"generation": 1}, "status": {"observedGeneration": 1}}
    seen.children[names.SHARDS] = current
    assert vacant_ordinals(seen, membership) == set()


def test_a_buffer_that_adopted_too_late_under_the_first_release_gets_its_own_data_back():
    said = "/data holds the data of shard 0 of buffer 'u1', and this is"
    pods = {0: pod(lastState={"terminated": {"exitCode": 3, "message": said}}), 1: pod(ready=True)}
    parts = {"pods": pods, "claims": {0: claim("u1"), 1: claim("old")}}
    status = {"membership": dataclasses.asdict(Membership(uid="old", shards=2, members=2))}
    stuck, cured = observed(ADOPTING, **parts), observed({names.ADOPT_VOLUMES_OF: "u1"}, **parts)
    stuck.buffer["status"] = cured.buffer["status"] = status
    advice = adoption.refused_by_shard(stuck, "pong-0", "u1").message
    assert "adopt-volumes-of=u1" in advice and "delete" not in advice
    assert recorded_membership(cured, spec(**STORED)).uid == "u1"


def test_init_from_is_skipped_over_adopted_data_and_not_for_an_annotation_alone():
    def phase(**parts):
        seen = observed(ADOPTING, **parts)
        return initialization.recorded_state(seen, CLONE, recorded_membership(seen, CLONE))["phase"]

    assert (phase(), phase(claims={0: claim("old")})) == ("Loading", "Skipped")


def test_topics_of_an_earlier_try_keep_a_clone_closed():
    def state(topics):
        seen, membership = observed(), Membership(uid="u1", shards=1, members=1)
        seen.buffer["spec"] = {}
        load = initialization.Initialization(
            seen, CLONE, OLD, membership, {0: report(topics=topics)}
        )
        ended = {"exitCode": 0, "message": '{"topics": 1}', "finishedAt": "now"}
        done = {"containerStatuses": [{"name": "archive", "state": {"terminated": ended}}]}
        seen.init_pod = load._wanted_pod(CLONE.init_from) | {"status": done}
        return load.next_state()["phase"], load.advance(FakeApi()).reason

    assert state({"a": 1})[0] == "Loaded"
    assert state({"a": 1, "b": 1}) == ("Loading", "InitFromFailed")


def test_a_restart_is_held_back_if_new_shards_would_take_its_quota():
    def pod_spec(memory):
        return {"containers": [{"name": "shard", "resources": {"limits": {"memory": memory}}}]}

    quota = {
        "spec": {"hard": {"limits.memory": "6Gi"}},
        "status": {"used": {"limits.memory": "2Gi"}},
    }
    api = FakeApi(resourcequotas=[quota | {"metadata": {"name": "team"}}])
    api.create = lambda *_, **__: None
    seen = observed(pods={ordinal: {"spec": pod_spec("1Gi")} for ordinal in range(2)})
    seen.buffer["spec"], template = {}, {"metadata": {}, "spec": pod_spec("2Gi")}
    assert admission.why_not_to_restart(api, seen, template, 3) is None
    assert "quota team" in admission.why_not_to_restart(api, seen, template, 4).message
