"""Every combination of settings works, or is refused by name in Python and in a manifest alike."""

import itertools
import json
import random

import numpy as np
import pytest

import replaymesh as rm
from replaymesh._manifest import read_manifest

SELECTORS = ["prioritized", "uniform", "fifo", "lifo", "highest", "lowest"]
#: Values other than the default, by the name in a manifest.
CHOICES = {
    "sampler": SELECTORS[1:],
    "remover": SELECTORS[1:],
    "whenFull": ["block"],
    "alpha": [0, 2],
    "epsilon": [0],
    "defaultPriority": ["advantage"],
    "priorityDecay": [0.5],
    "maxTimesSampled": [1, 3],
    "minSize": [0, 6, 1000],
    "samplesPerInsert": [0.5, 2],
    "tolerance": [0],
    "item": ["sequence", "episode"],
    "nStep": [1, 3],
    "gamma": [0, 1],
    "length": [1, 3],
    "stride": [2],
    "boundary": ["drop", "cross"],
    "tdLambda": [0, 0.9],
    "maxPolicyLag": [0],
    "fields": [{"obs": field} for field in ({"stack": 2}, {"at": "first"}, {"ragged": True})],
}
#: So that pairs are also tried where the settings that need these are allowed.
BASES = [{}, {"item": "sequence", "length": 2, "tdLambda": 1, "maxTimesSampled": 2}]
OPTIONS = [(name, value) for name, values in CHOICES.items() for value in values]


def snake_case(entry):
    return {"".join(f"_{c.lower()}" if c.isupper() else c for c in k): v for k, v in entry.items()}


def write_manifest(path, entry):
    head = {"apiVersion": "replaymesh.dev/v1alpha1", "kind": "ReplayBuffer"}
    path.write_text(json.dumps(head | {"metadata": {"name": "x"}, "spec": {"tables": [entry]}}))
    return path


def combinations():
    """All pairs of options, and a seeded sample of larger sets."""
    pairs = [dict(pair) for pair in itertools.combinations(OPTIONS, 2)]
    draw = random.Random(0).sample
    larger = [dict(draw(OPTIONS, count)) for count in (4, 6, 9) for _ in range(150)]
    return [{"capacity": 12} | base | each for base in BASES for each in pairs + larger]


def use(buffer):
    times = np.arange(64)
    buffer.publish(buffer.settings.policy_topic, b"", version=1)
    steps = {"obs": times[:, None], "next_obs": times[:, None] + 1, "reward": times + 1.0}
    steps |= {"value": -times, "terminated": times % 4 == 3, "policy_version": times * 0 + 1}
    buffer.extend(steps)
    batch = buffer.sample(2, timeout=30)
    assert len(batch) == 2 and batch.weights.max() == 1 and (batch.probabilities > 0).all()
    buffer.update_priorities(batch.ids, [1, 2])
    assert 0 < len(buffer) <= 12


@pytest.mark.load
def test_every_combination_works_or_is_refused_by_name():
    worked, refusals = 0, set()
    for entry in combinations():
        try:
            buffer = rm.Buffer(**snake_case(entry))
        except rm.InvalidInput as error:
            named = [name for name in entry if name.removesuffix("s") in str(error)]
            assert named, (entry, error)
            refusals.add(str(error))
            continue
        try:
            with buffer:
                use(buffer)
        except Exception as error:
            error.add_note(f"with {entry}")
            raise
        worked += 1
    assert worked > 500 and len(refusals) > 8


def test_a_sample_of_the_combinations_works_on_shards(buffer_on, topic):
    worked = 0
    for entry in random.Random(0).sample(combinations(), 60):
        try:
            rm.Table(**snake_case(entry))
        except rm.InvalidInput:
            continue
        use(buffer_on(3, policy_topic=topic, **snake_case(entry)))
        worked += 1
    assert worked > 15


def test_a_manifest_gives_the_same_table_or_the_same_refusal(tmp_path):
    for entry in random.Random(1).sample(combinations(), 200):
        path = write_manifest(tmp_path / "buffer.yaml", entry)
        try:
            table = rm.Table(**snake_case(entry))
        except rm.InvalidInput as error:
            with pytest.raises(rm.InvalidInput) as caught:
                read_manifest(path)
            assert str(caught.value).endswith(str(error))
        else:
            assert read_manifest(path).spec.tables == (table,)


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"minSize": 13}, "minSize.*capacity"),
        ({"whenFull": "block"}, "whenFull.*maxTimesSampled"),
        ({"samplesPerInsert": 3, "maxTimesSampled": 2}, "samplesPerInsert.*maxTimesSampled"),
        ({"nStep": 2, "item": "sequence", "length": 2}, "nStep.*sequence"),
        ({"item": "sequence"}, "length"),
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1.5}, "capacity"),
        ({"capacity": True}, "capacity"),
        ({"alpha": float("nan")}, "alpha"),
        ({"gamma": 1.5}, "gamma"),
        ({"sampler": "prioritised"}, "sampler.*prioritized"),
        ({"capcity": 1}, "capcity.*capacity"),
        ({"fields": {"obs": {"stak": 4}}}, "obs.*stak.*stack"),
        ({"fields": {"obs": {"dtype": "float128"}}}, "obs.*dtype"),
    ],
)
def test_a_setting_that_cannot_work_is_named(entry, names):
    with pytest.raises(rm.InvalidInput, match=names):
        rm.Buffer(**snake_case({"capacity": 12} | entry))


def test_the_defaults():
    with pytest.raises(rm.InvalidInput, match="capacity"):
        rm.Buffer()
    given = {name: value for name, value in vars(rm.Table(capacity=5)).items() if value is not None}
    assert given == {
        "name": "replay",
        "capacity": 5,
        "sampler": "prioritized",
        "remover": "fifo",
        "when_full": "evict",
        "alpha": 0.6,
        "epsilon": 1e-6,
        "default_priority": "max",
        "priority_decay": 1,
        "min_size": 1,
        "item": "step",
        "gamma": 0.99,
        "stride": 1,
        "boundary": "pad",
        "policy_topic": "policy",
        "fields": {},
    }
