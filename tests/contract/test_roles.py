"""`roles` and a field's `nStep`."""

import pickle

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_same_array, column, only_batch, told

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

RENAMED = {
    "obs": "state.pixels",
    "next_obs": "after.state.pixels",
    "reward": "after.r",
    "terminated": "after.fell",
    "truncated": "late",
    "value": "state.v",
    "next_value": "after.state.v",
    "policy_version": "about.version",
}
ROLES = {role: path for role, path in RENAMED.items() if "obs" not in role and "next" not in role}
ROLES["next"] = "after.*"
TABLES = [
    {"n_step": 3, "gamma": 0.9, "max_policy_lag": 5},
    {"item": "sequence", "length": 4, "stride": 2, "td_lambda": 0.8},
    {"item": "episode", "td_lambda": 0.5, "default_priority": "advantage"},
]


def random_steps(count=60):
    draw = np.random.default_rng(0)
    frames = draw.integers(0, 4, (count + 1, 32, 32), np.uint8)
    values = draw.random(count + 1, np.float32)
    return {
        "obs": frames[:-1],
        "next_obs": frames[1:],
        "reward": draw.integers(0, 5, count),
        "terminated": draw.random(count) < 0.1,
        "truncated": (draw.random(count) < 0.1).astype(np.float32),
        "value": values[:-1],
        "next_value": values[1:],
        "policy_version": np.ones(count, np.int64),
    }


def nested(flat):
    tree = {}
    for path, value in flat.items():
        *parents, key = path.split(".")
        place = tree
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = value
    return tree


def at(tree, path):
    return tree[path] if path in tree else at(tree[path.split(".")[0]], path.split(".", 1)[1])


@pytest.mark.parametrize("arrange", [nested, dict], ids=["nested", "dotted-keys"])
@pytest.mark.parametrize("settings", TABLES, ids=["n-step", "sequences", "episodes"])
def test_roles_give_the_batches_of_the_default_names(new_buffer, topic, settings, arrange):
    settings = settings | {"capacity": 100, "policy_topic": topic}
    plain = rm.Buffer(**settings, fields={"obs": {"stack": 3}})
    renamed = new_buffer(**settings, roles=ROLES, fields={"state.pixels": {"stack": 3}})
    plain.extend(random_steps())
    renamed.extend(arrange({RENAMED[name]: value for name, value in random_steps().items()}))
    plain.end_episode()
    renamed.end_episode()
    expected, actual = only_batch(plain), only_batch(renamed)
    for name in expected:
        assert_same_array(at(actual.data, RENAMED.get(name, name)), expected[name])
    assert actual.priorities.tolist() == expected.priorities.tolist()
    # A following step's frame is stored once.
    assert renamed.stats().bytes == pytest.approx(plain.stats().bytes, rel=0.1)
    if "max_policy_lag" in settings:
        renamed.publish(topic, None, version=7)
        assert len(renamed) == 0


def test_a_default_name_loses_its_meaning_to_a_role():
    buffer = rm.Buffer(capacity=10, n_step=2, gamma=1, roles={"reward": "shaped", "next": "*2"})
    buffer.extend(
        {"s": [0, 1], "s2": [1, 2], "reward": [1, 2], "shaped": [10, 20], "done": [False, True]}
    )
    batch = only_batch(buffer)
    assert_same_array(batch["reward"], np.int64([1, 2]))
    assert (batch["shaped"].tolist(), batch["s2"].tolist()) == ([30, 20], [2, 2])


def test_a_fields_n_step_against_a_model(new_buffer):
    draw, count = np.random.default_rng(1), 50
    steps = {
        "obs": np.arange(count),
        "next_obs": np.arange(count) + 1,
        "done": draw.random(count) < 0.2,
    }
    summed = {"cost": draw.integers(0, 3, count), "hit": draw.random(count) < 0.5}
    summed |= {"map": draw.random((count, 20, 20)), "reward": draw.random((count, 2), np.float32)}
    others = {"legal": draw.random((count, 400)) < 0.5, "note": list(map(str, range(count)))}
    fields = {name: {"nStep": "sum"} for name in summed} | {"info": {"n_step": "last"}}
    fields |= {"info.note": rm.Field(n_step="first"), "next_obs": {"nStep": "first"}}
    buffer = new_buffer(capacity=100, n_step=3, gamma=0.9, fields=fields)
    buffer.extend(steps | summed | {"info": others, "next_cost": np.float32(summed["cost"]) + 1})
    buffer.end_episode()

    batch = only_batch(buffer)
    assert (batch["cost"].dtype, batch["map"].dtype) == (np.float32, np.float64)
    for first in range(count):
        last = first
        while last < min(first + 2, count - 1) and not steps["done"][last]:
            last += 1
        for name, values in summed.items():
            total = sum(0.9 ** (time - first) * values[time] for time in range(first, last + 1))
            np.testing.assert_allclose(batch[name][first], total, rtol=1e-6)
        assert_same_array(batch["info"]["legal"][first], others["legal"][last])
        assert batch["next_cost"][first] == summed["cost"][last] + 1
        assert (batch["info"]["note"][first], batch["next_obs"][first]) == (str(first), first + 1)


STEP = {"obs": 0, "next_obs": 1, "reward": 1.0, "note": "a", "end": {"a": False}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"roles": {"rewards": "r"}}, "no role 'rewards'.*'reward'"),
        ({"roles": {"rew": "reward"}}, "write reward: rew"),
        ({"roles": ["reward"]}, "roles must map"),
        ({"roles": {"reward": 3}}, "roles.reward must be text"),
        ({"roles": {"next": "obs_next"}}, r"roles.next.*\*_next"),
        ({"roles": {"next": "*"}}, "roles.next"),
        ({"roles": {"next": "*_*"}}, "roles.next"),
        ({"roles": {"terminated": "x", "truncated": "x"}}, "two roles.*'x'"),
        ({"roles": {"reward": "rewards"}}, "'rewards'.*lacks.*'reward'"),
        ({"roles": {"truncated": "timeouts"}}, "'timeouts'.*lacks.*optional"),
        ({"roles": {"next": "*_next"}}, r"'\*_next'.*no field"),
        ({"roles": {"done": "note"}}, "'note'"),
        ({"roles": {"policy_version": "end"}}, "'end'.*one field"),
        ({"fields": {"obs": {"nStep": "last"}}}, "a table with nStep"),
        ({"n_step": 2, "fields": {"obs": {"nStep": "mean"}}}, "first, sum, last"),
        ({"n_step": 2, "fields": {"obs": {"nStep": "sum", "stack": 2}}}, "nStep: sum"),
        ({"n_step": 2, "fields": {"note": {"nStep": "sum"}}}, "'note'"),
        ({"n_step": 2, "fields": {"reward": {"nStep": "last"}}}, "'reward'.*sum"),
        ({"n_step": 2, "roles": {"value": "reward"}}, "nStep needs.*roles"),
        ({"item": "episode", "td_lambda": 1, "roles": {"reward": "end"}}, "tdLambda.*vector"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Buffer(capacity=10, **settings).add(STEP)


def test_a_next_field_that_the_pattern_misses_is_told():
    with told("'goal_next'.*roles.*nStep: last"):
        rm.Buffer(capacity=10, n_step=2).add(STEP | {"goal_next": 1})
    for name, roles in (("value_next", None), ("next_value", {"value": "vf"})):
        buffer = rm.Buffer(capacity=10, item="sequence", length=1, td_lambda=1, roles=roles)
        with told(f"'{name}'.*tdLambda.*roles"):
            buffer.add(STEP | {"value": 1.0, "vf": 1.0, name: 2.0})


def test_an_archive_or_a_pickle_keeps_its_meaning(tmp_path):
    settings = {"capacity": 10, "n_step": 2, "gamma": 1, "roles": {"reward": "r"}}
    buffer = rm.Buffer(**settings, fields={"cost": {"nStep": "sum"}})
    buffer.extend({"next_x": [1, 2], "r": [1, 2], "cost": np.ones((2, 99)), "done": [0, 1]})
    copy = pickle.loads(pickle.dumps(buffer))
    assert (column(copy, "r"), only_batch(copy)["cost"][:, 0].tolist()) == ([3, 2], [2, 1])
    buffer.save(tmp_path / "archive")
    for other, cause in (({"roles": None}, "saved with roles"), ({}, "nStep: sum")):
        with pytest.raises(rm.InvalidInput, match=cause):
            rm.Buffer(**settings | other).load(tmp_path / "archive")
