"""Conditions and Events for states that a test cluster cannot easily be put in."""

import copy
import types

import pytest

import replaymesh as rm
from replaymesh.model.membership import Membership
from replaymesh_operator import diagnosis, names, status
from replaymesh_operator.api import ApiError
from replaymesh_operator.pods import PodKeeper
from replaymesh_operator.problem import Problem
from replaymesh_operator.reporting import Reporter
from replaymesh_operator.status import Verdict
from replaymesh_operator.verdict import PAUSED
from tests.operator.fake_api import FakeApi
from tests.operator.objects import observed, pod, report, spec


def test_a_shard_that_needs_a_person_is_named_before_one_that_is_starting():
    crashed = pod(lastState={"terminated": {"exitCode": 3, "message": "no such file"}})
    problem = diagnosis.why_not_ready(observed(pods={0: pod(), 1: crashed}), range(2), {})
    assert problem.reason == "Crashing"
    assert "pong-1" in problem.message and "no such file" in problem.message


def test_an_oom_kill_is_reported_for_an_hour_after_the_shard_is_back():
    killed = {"terminated": {"reason": "OOMKilled", "finishedAt": "1970-01-01T01:00:00Z"}}
    seen = observed(pods={0: pod(ready=True, lastState=killed)})
    assert diagnosis.why_not_ready(seen, range(1), {}) is None
    assert diagnosis.why_degraded(seen, {}, now=7199).reason == "OOMKilled"
    assert diagnosis.why_degraded(seen, {}, now=7200) is None


def test_a_full_disk_and_a_silent_shard():
    seen = observed(pods={0: pod(ready=True)})
    full = diagnosis.why_degraded(seen, {0: report(storage_problem="no space left")}, now=0)
    assert "storage.size" in full.message and "no space left" in full.message
    assert diagnosis.why_behind(seen, 1, 5, {0: rm.Timeout("silent")}).reason == "Unreachable"
    assert diagnosis.why_behind(seen, 1, 5, {0: report(epoch=4)}).reason == "ApplyingSettings"
    assert diagnosis.why_behind(seen, 1, 5, {0: report(epoch=5)}) is None


def test_an_unchanged_verdict_changes_nothing_and_each_reason_is_told_once():
    seen, problem = observed(), Problem("Unschedulable", "x" * 5000)
    verdict = Verdict(ready=problem, settled=problem)
    (event,) = status.events(seen, verdict, now=0)
    assert (event["type"], len(event["message"])) == ("Warning", 1024)
    seen.buffer["status"] = status.conditions(seen, verdict, now=0)
    assert status.conditions(seen, verdict, now=60) == seen.buffer["status"]
    assert status.events(seen, verdict, now=60) == []

    well = Verdict(ready=None, settled=None)
    times = [c["lastTransitionTime"][-6:] for c in status.conditions(seen, well, 60)["conditions"]]
    assert times == ["01:00Z", "01:00Z", "00:00Z", "00:00Z", "01:00Z", "00:00Z"]
    assert [e["reason"] for e in status.events(seen, well, now=60)] == ["Serving", "AsSpecified"]


def test_a_tables_size_stands_while_a_shard_is_away():
    seen, membership = observed(), Membership(uid="u1", shards=2, members=2)
    seen.buffer["status"] = {"tables": [{"name": "replay", "size": 9, "bytes": 90}]}
    assert status.figures(seen, spec(), membership, {0: report(0)})["items"] == 9
    assert status.figures(seen, spec(), membership, {0: report(0), 1: report(1)})["items"] == 0


def test_a_status_is_written_past_a_strangers_annotation_and_not_past_one_that_counts():
    def recorded_after(annotations):
        seen = observed()
        latest = copy.deepcopy(seen.buffer)
        latest["metadata"]["annotations"] = annotations

        def replace_part(kind, version, path, value):
            if version is not latest:
                raise ApiError(409, "the object has been modified")
            return latest | {"status": value}

        api = FakeApi(replaybuffers=[latest])
        api.replace_part = replace_part
        Reporter(api).record(seen, {"shards": 2})
        return seen.status

    assert recorded_after({"example.com/note": "1"}) == {"shards": 2}
    with pytest.raises(ApiError):
        recorded_after({names.PAUSED: "true"})


@pytest.mark.parametrize(
    ("obstacle", "true"),
    [
        (None, set()),
        (Problem("ScalingUp", "", passing=True), {"Reconciling"}),
        (Problem("ScaleDownRefused", ""), {"Stalled"}),
        (PAUSED, set()),
    ],
)
def test_reconciling_and_stalled_are_true_as_kstatus_expects(obstacle, true):
    written = status.conditions(observed(), Verdict(ready=None, settled=obstacle), now=0)
    found = {each["type"] for each in written["conditions"] if each["status"] == "True"}
    assert (found & {"Reconciling", "Stalled"}, written["observedGeneration"]) == (true, 1)


@pytest.mark.parametrize(
    ("field", "reason"),
    [("volume_problem", "StorageFailing"), ("background_problem", "BackgroundWorkFailing")],
)
def test_a_shards_other_problems_degrade_the_buffer(field, reason):
    seen = observed(pods={0: pod(ready=True)})
    problem = diagnosis.why_degraded(seen, {0: report(**{field: "the cause"})}, now=0)
    assert problem.reason == reason and "pong-0" in problem.message
    assert problem.message.endswith("The shard says: the cause")
    assert diagnosis.why_degraded(seen, {0: report()}, now=0) is None


@pytest.mark.parametrize("found", [{}, {0: Problem("VolumeLost", "Its node does not take it.")}])
def test_an_edit_that_no_node_takes_is_named_and_undoing_it_replaces_the_pod(found):
    refusal = {"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient memory"}
    pods = {0: pod() | {"status": {"conditions": [refusal]}}, 1: pod(ready=True)}
    for each, revision in zip(pods.values(), ("new", "old"), strict=True):
        each["metadata"]["labels"] = {"controller-revision-hash": revision}

    def seen(current, update):
        revisions = {"observedGeneration": 2, "currentRevision": current, "updateRevision": update}
        shard_set = {"metadata": {"generation": 2}, "status": revisions}
        return observed(pods=pods, children={names.SHARDS: shard_set})

    def advises_undoing(state):
        return "undo the edit" in diagnosis.why_not_ready(state, range(2), {}, found).message

    assert advises_undoing(seen("old", "new"))
    assert not advises_undoing(seen("new", "new")) and not advises_undoing(seen("old", "old"))

    deleted = []
    keeper = PodKeeper(types.SimpleNamespace(delete=lambda _, doomed: deleted.append(doomed)))
    keeper.tend(seen("old", "new"), spec(), {1})
    assert deleted == []
    keeper.tend(seen("old", "old"), spec(), {1})
    assert deleted == [pods[0]]
