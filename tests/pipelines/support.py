"""The pipeline of the manual, whose values all follow from a prompt's number."""

import numpy as np

ROLLOUTS = {
    "item": "group",
    "capacity": 384,
    "sampler": "fifo",
    "max_times_sampled": 1,
    "when_full": "block",
    "stages": ["generate", "score"],
    "fields": {
        "number": {"shared": True},
        "prompt": {"dtype": "int32", "ragged": True, "shared": True},
        "tokens": {"dtype": "int32", "ragged": True, "stage": "generate"},
        "policy_version": {"dtype": "int64", "stage": "generate"},
        "reward": {"dtype": "float32", "stage": "score"},
    },
}


def prompt(number, rows=None):
    rows = rows or 1 + number % 3
    return {"number": number, "prompt": np.full(2 + number % 5, number), "n": np.arange(rows)}


def submit(buffer, numbers):
    for number in numbers:
        buffer.extend(prompt(number))
        buffer.flush()


def _keys(batch):
    """One for each row."""
    return batch["number"].repeat(batch.lengths) * 10 + batch["n"]


def generated(batch, length=3, version=0):
    tokens = [np.full(length + key % 7, key, np.int32) for key in _keys(batch)]
    return {"tokens": tokens, "policy_version": np.full(len(tokens), version)}


def scored(batch):
    return {"reward": _keys(batch) / 4}


def generate(buffer, count, **how):
    work = buffer.claim("generate", count)
    assert buffer.update(work.ids, generated(work, **how)) == len(work)
    return work


def score(buffer, count):
    work = buffer.claim("score", count)
    assert buffer.update(work.ids, scored(work)) == len(work)
    return work


def finish(buffer, numbers):
    submit(buffer, numbers)
    generate(buffer, len(numbers))
    score(buffer, len(numbers))


def checked(batch):
    """The groups' numbers, once all the fields that the batch has have been compared."""
    numbers, keys = batch["number"], _keys(batch)
    assert (batch["prompt"].values == numbers.repeat(2 + numbers % 5)).all()
    stages = batch.stages.repeat(batch.lengths)
    if "tokens" in batch:
        assert ((batch["tokens"].lengths > 0) == (stages > 0)).all()
        assert (batch["tokens"].values == keys.repeat(batch["tokens"].lengths)).all()
    if "reward" in batch:
        assert (batch["reward"] == keys / 4 * (stages > 1)).all()
    return numbers.tolist()


def stages_by_number(buffer):
    return {
        number: stage
        for batch in buffer.scan()
        for number, stage in zip(checked(batch), batch.stages.tolist(), strict=True)
    }
