"""Keys of `fields` that act together: on nested fields, on `next_` twins, and beside roles."""

import collections
import json

import numpy as np
import pytest

import replaymesh as rm
from replaymesh._manifest import read_manifest
from tests.contract.helpers import only_batch

Prompt = collections.namedtuple("Prompt", "task weight")
SHARED = {"shared": True}


@pytest.mark.parametrize(
    ("settings", "fields", "cause"),
    [
        ({}, {"o": {"stack": 4}, "o.x": {"mutable": True}}, "'o' and 'o.x': mutable needs"),
        ({}, {"o": {"compress": "jpeg"}, "o.x": {"dtype": "float32"}}, "'o.x'.*not float32"),
        ({}, {"o": {"compress": "jpeg"}, "o.x": {"mutable": True}}, "'o.x'.*cannot be compressed"),
        ({}, {"o": {"future": True}, "next_o": {"stack": 2}}, "'o' and 'next_o': future cannot"),
        ({"n_step": 2}, {"reward": {"n_step": "last"}}, "'reward' has a role.* sum"),
        ({"n_step": 2}, {"done.a": {"n_step": "first"}}, "'done.a' has a role.* last"),
        ({"roles": {"done": "over"}}, {"over": {"mutable": True}}, "'over' cannot be mutable"),
        ({"stages": ["a"]}, {"o": {"stage": "a", "compress": "jpeg"}}, "'o'.*declare its shape"),
        ({"item": "group"}, {"o": {"mutable": True}, "o.x": SHARED}, "'o.x': mutable cannot"),
    ],
)
def test_what_no_step_could_satisfy_is_refused_when_declared(settings, fields, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.Table(capacity=9, fields=fields, **settings)


def test_what_the_first_release_could_declare_is_still_refused_only_at_the_first_step():
    buffer = rm.Buffer(capacity=9, fields={"o": {"stack": 2}, "o.x": {"ragged": True}})
    with pytest.raises(rm.InvalidInput, match=r"^field 'o.x', with the settings of 'o' and 'o.x'"):
        buffer.add({"o": {"x": [1]}})


def test_a_manifest_spells_the_settings_of_a_field_as_kubernetes_does(tmp_path):
    table = {"capacity": 9, "nStep": 2, "fields": {"cost": {"n_step": "sum"}}}
    head = {"apiVersion": "replaymesh.dev/v1alpha1", "kind": "ReplayBuffer"}
    path = tmp_path / "buffer.yaml"
    path.write_text(json.dumps(head | {"metadata": {"name": "x"}, "spec": {"tables": [table]}}))
    with pytest.raises(rm.InvalidInput, match=r"'cost': unknown setting 'n_step'.*'nStep'"):
        read_manifest(path)


def test_a_stage_keeps_the_roles_of_its_table(any_buffer):
    scores = {"score": "float32", "reward": "json"}
    buffer = any_buffer(
        capacity=9,
        stages=["judge"],
        roles={"reward": "score", "policy_version": "version"},
        fields={name: {"dtype": dtype, "stage": "judge"} for name, dtype in scores.items()},
    )
    buffer.add({"version": 3})
    buffer.update(buffer.claim("judge").ids, {"score": [0.5], "reward": [{"why": "short"}]})
    batch = buffer.sample(1)
    assert (batch["score"][0], batch["reward"][0], batch["version"][0]) == (
        0.5,
        {"why": "short"},
        3,
    )


def test_shared_fields_keep_their_values_and_containers(new_buffer):
    fields = {"pair.0": SHARED, "named": SHARED, "half.task": SHARED}
    fields |= {"most": SHARED, "most.own": {"shared": False}}
    buffer = new_buffer(capacity=9, item="group", fields=fields)
    for _ in range(2):
        buffer.extend(
            {
                "pair": ([7, 8], [1, 2]),
                "named": Prompt(2**40 + 1, 0.5),
                "half": Prompt(3, [4, 5]),
                "most": {"all": 6, "own": [1, 2]},
            }
        )
    batch = only_batch(buffer)
    assert [part.tolist() for part in batch["pair"]] == [[[7, 8]] * 2, [1, 2] * 2]
    assert batch["named"].task.tolist() == [2**40 + 1] * 2
    assert (batch["half"].task.tolist(), batch["half"].weight.tolist()) == ([3, 3], [4, 5] * 2)
    assert (batch["most"]["all"].tolist(), batch["most"]["own"].tolist()) == ([6, 6], [1, 2] * 2)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([{"x": [1]}, {"x": [2]}], "'p' is a list with an entry for each row"),
        ({"x": rm.Ragged([1, 2, 3], [3])}, r"such as ragged\[0\]"),
    ],
)
def test_a_shared_value_that_comes_in_rows_is_refused(value, cause):
    buffer = rm.Buffer(capacity=9, item="group", fields={"p.x": SHARED | {"ragged": True}})
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.extend({"p": value, "n": np.arange(2)})
