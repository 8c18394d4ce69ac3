"""Accounts for every prompt of a GRPO run whose trainer has ended, from the witnesses' records.

python audit.py EXAMPLES FOLDER
"""

import collections
import contextlib
import pickle
import sys
import time
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import async_grpo as example  # First, since it sets NumPy's number of threads.
import numpy as np

FOLDER = Path(sys.argv[2])


def await_rest(buffer):
    """With no trainer, the table fills with finished groups. Stuck ones would never let it."""
    deadline = time.monotonic() + 60
    while True:
        stats = buffer.stats()
        busy = stats.leased + sum(map(sum, stats.stages.values()))
        if stats.size == example.TABLE.capacity and not busy:
            return stats
        assert time.monotonic() < deadline, f"the pipeline is stuck: {stats}"
        time.sleep(0.1)


def read_events():
    events = collections.defaultdict(list)
    for path in FOLDER.glob("*.log"):
        # A kill may cut a file's last record short, and then nobody has acted on it.
        with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                kind, *event = pickle.load(file)
                events[kind].append(event)
    return events


def trained_on(samples):
    """The prompts in the checkpoint, proved by computing its weights again from their batches."""
    batches, numbers = [], set()
    for _, saved, batch in sorted(samples, key=lambda each: each[0]):
        if saved < len(batches):  # The batch before this one did not reach a checkpoint.
            numbers -= set(batches.pop()["number"].tolist())
        assert saved == len(batches), f"the checkpoint went from {len(batches)} to {saved} updates"
        again = numbers.intersection(batch["number"].tolist())
        assert not again, f"came again after their checkpoint: {again}"
        numbers.update(batch["number"].tolist())
        batches.append(batch)

    state = example.first_state(0)
    assert example.evaluate(state["network"], np.random.default_rng(0)) < 0.2
    for batch in batches:
        state = example.learn(state, batch)
    checkpoint = pickle.loads((FOLDER / "checkpoint").read_bytes())
    np.testing.assert_equal(state["network"], checkpoint["network"])
    assert example.evaluate(state["network"], np.random.default_rng(0)) > 0.85
    return [number for batch in batches for number in batch["number"].tolist()]


def filtered_out(events):
    numbers, all_equal = {}, set()
    for (work,) in events["claimed"]:
        if "tokens" in work:
            reward = example.rewards(example.prompt_of_each_row(work), work["tokens"])
            all_equal.update(work.ids[np.ptp(reward.reshape(len(work), -1), axis=1) == 0].tolist())
        else:
            numbers.update(zip(work.ids.tolist(), work["number"].tolist(), strict=True))
    ids = {id for (each,) in events["filtering"] for id in each.tolist()}
    assert ids == all_equal and ids
    return [numbers[id] for id in ids]


with example.rm.connect() as buffer:
    stats = await_rest(buffer)
    ready = buffer.sample(stats.size, lease=600)["number"].tolist()
events = read_events()
trained, filtered = trained_on(events["sampled"]), filtered_out(events)

counts = collections.Counter(trained + filtered + ready)
assert not (twice := [n for n in counts if counts[n] > 1]), f"accounted for twice: {twice}"
# The driver flushes each batch of prompts before it begins the next.
flushed = max(counts) - max(counts) % example.GROUPS_PER_BATCH
assert not (lost := set(range(flushed)) - counts.keys()), f"lost: {lost}"
assert (stats.inserted, stats.sampled, stats.evicted) == (len(counts), len(trained), 0), stats
print(f"{len(trained)} trained on, {len(filtered)} filtered, {len(ready)} ready for the trainer")
