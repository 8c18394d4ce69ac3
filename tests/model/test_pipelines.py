"""Random pipelines and calls, on a real buffer and on the model, must give the same items."""

import contextlib
import itertools
import pickle
import random
import time

import numpy as np
import pytest

from tests.model.pipeline_model import Pipeline
from tests.model.test_against_model import EFFORT

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(maxAttempts|have not reached that stage):replaymesh.DataWarning"
)
_CALLS = 60
_SHORT_LEASE = 0.001
#: Each kind of field: its settings, and a random value. A large one lives outside its block.
_KINDS = [
    ({"dtype": "int16"}, lambda random: np.int16(random.integers(9))),
    ({"dtype": "bool"}, lambda random: np.bool_(random.integers(2))),
    ({"dtype": "float32", "shape": [5000]}, lambda random: np.full(5000, random.integers(3), "f4")),
    (
        {"dtype": "uint8", "shape": [24, 24], "compress": True},
        lambda random: np.diag(random.integers(2, size=24, dtype=np.uint8)),
    ),
    (
        {"dtype": "int32", "ragged": True},
        lambda random: random.integers(9, size=random.choice([0, 1, 7, 6000]), dtype=np.int32),
    ),
    ({"dtype": "str"}, lambda random: "é" * random.integers(3)),
    ({"dtype": "json"}, lambda random: {"turns": [None] * random.integers(3)}),
]


def _plain(value):
    """What can be compared with ==."""
    return (
        (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray | np.generic) else value
    )


def _has_content(value):
    return value.any() if isinstance(value, np.ndarray) else bool(value)


class Trial:
    """One table. A call that the model can answer is made on both."""

    def __init__(self, seed, shards, new_buffer, archive):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        pick, self.archive, self.shards = self.random.choice, archive, shards
        self.is_group, self.stages = pick([True, True, False]), ["a", "b", "c"][: pick(range(4))]
        self.makers, fields = {}, {"number": {"shared": self.is_group}}
        for number, stage in enumerate([None, *self.stages]):
            for name in [f"{letter}{number}" for letter in "xyz"[: pick([1, 2, 3])]]:
                settings, self.makers[name] = pick(_KINDS)
                is_shared = self.is_group and pick([False, False, True])
                fields[name] = settings | {"stage": stage, "shared": is_shared}
        self.buffer = new_buffer(
            shards,
            item="group" if self.is_group else "step",
            # On several shards the model does not know which one would evict.
            capacity=pick([5, 12, 1000]) if shards < 2 else 1000,
            sampler=pick(["fifo", "fifo", "uniform", "prioritized"]),
            max_times_sampled=pick([1, 1, 2]),
            stages=self.stages,
            max_attempts=pick([None, 1, 2, 3]) if self.stages else None,
            fields=fields,
        )
        self.table, self.model = self.buffer.settings, Pipeline(self.buffer.settings)
        self.clients = [self.buffer, *([pickle.loads(pickle.dumps(self.buffer))] if shards else [])]
        #: Each has its client, its stage and its items. It outlasts its lease.
        self.batches = []
        self.numbers = itertools.count()

    def run(self):
        calls = [self.write, self.take, self.take, self.finish, self.finish, self.set_leases] * 3
        calls += [self.sample, self.delete, self.update_any, self.save_and_load, self.compare_all]
        with contextlib.ExitStack() as stack:
            for client in self.clients[1:]:
                stack.enter_context(client)
            self.write()
            for _ in range(_CALLS):
                self.random.choice(calls)()
                self.compare_counts()
            self.compare_all()

    # --- Values ---

    def _new_values(self, stage, rows):
        """Those that an item gains on reaching `stage`, each as a list."""
        return {
            name: [make(self.values) for _ in range(1 if self.table.fields[name].shared else rows)]
            for name, make in self.makers.items()
            if int(name[1]) == stage
        }

    def _check(self, batch, items, stage=None):
        """With `stage` the batch has no later fields. Without, those are empty."""
        assert batch["number"].tolist() == [item.number for item in items]
        assert batch["n"].tolist() == [n for item in items for n in range(item.rows)]
        assert not self.is_group or batch.lengths.tolist() == [item.rows for item in items]
        assert not self.stages or batch.stages.tolist() == [item.stage for item in items]
        for name in self.makers:
            assert (name in batch) == (stage is None or int(name[1]) <= stage)
            actual = iter(batch.data.get(name, ()))
            for item in items if name in batch else ():
                count = 1 if self.table.fields[name].shared else item.rows
                values = list(itertools.islice(actual, count))
                if name in item.values:
                    assert [*map(_plain, values)] == [*map(_plain, item.values[name])], name
                else:
                    assert len(values) == count and not any(map(_has_content, values))
            assert not list(actual)
        for item, id in zip(items, batch.ids.tolist(), strict=True):
            assert item.id in (None, id)
            item.id = id

    # --- Calls ---

    def write(self):
        for _ in range(self.random.randint(1, 4)):
            number, rows = next(self.numbers), self.random.randint(1, 4) if self.is_group else 1
            values = self._new_values(0, rows)
            given = {k: v[0] if self.table.fields[k].shared else v for k, v in values.items()}
            given |= {"number": number if self.is_group else [number], "n": np.arange(rows)}
            (client := self.random.choice(self.clients)).extend(given)
            client.flush()
            self.model.add(number, rows, values)

    def take(self):
        client, size = self.random.choice(self.clients), self.random.randint(1, 4)
        stage = self.random.choice([item.stage for item in self.model.items] or [0])
        waiting, lease = self.model.waiting(stage), self.random.choice([_SHORT_LEASE, 600, 600])
        if not waiting:
            return
        if stage < len(self.stages):
            batch, items = client.claim(self.stages[stage], size, lease), waiting[:size]
        else:
            batch, items = self._sample(client, waiting[:size], lease)
        self._check(batch, items, stage)
        self.model.lease(items, client)
        self.batches.append((client, stage, items))
        if lease == _SHORT_LEASE:
            len(client)  # `sample` does not wait for the shards to begin its lease, and this does
            time.sleep(2 * _SHORT_LEASE)
            self.model.end_leases(items)

    def _sample(self, client, oldest, lease):
        if self.table.sampler == "fifo":
            return client.sample(len(oldest), lease=lease), oldest
        self.compare_all()  # for the ids
        by_id = {item.id: item for item in self.model.waiting(len(self.stages))}
        batch = client.sample(len(oldest), lease=lease)
        assert len(batch) == len(oldest)
        return batch, [by_id.pop(id) for id in batch.ids.tolist()]

    def sample(self):
        if waiting := self.model.waiting(len(self.stages))[: self.random.randint(1, 3)]:
            batch, items = self._sample(self.random.choice(self.clients), waiting, None)
            self._check(batch, items)
            self.model.deliver(items)

    def _some_of_a_batch(self):
        client, stage, items = self.random.choice(self.batches[-4:])
        return client, stage, self.random.sample(items, self.random.randint(1, len(items)))

    def finish(self):
        if not self.batches:
            return
        client, stage, items = self._some_of_a_batch()
        if stage < len(self.stages):
            return self._update(client, stage, items)
        assert client.ack([item.id for item in items]) == self.model.ack(items, client)

    def update_any(self):
        """With no claim, and at any stage."""
        if self.stages and self.model.items:
            self.compare_all()
            items = self.random.choices(self.model.items, k=3)
            self._update(
                self.random.choice(self.clients), self.random.randrange(len(self.stages)), items
            )

    def _update(self, client, stage, items):
        values = [self._new_values(stage + 1, item.rows) for item in items]
        given = {name: [value for each in values for value in each[name]] for name in values[0]}
        count = client.update([item.id for item in items], given)
        assert count == self.model.update(items, stage, values, client)

    def set_leases(self):
        if self.batches:
            client, _, items = self._some_of_a_batch()
            client = self.random.choice([client, client, *self.clients])
            ids = [item.id for item in items]
            if self.random.random() < 0.5:
                assert client.renew(ids, 600) == self.model.renew(items, client)
            else:
                assert client.release(ids) == self.model.release(items, client)

    def delete(self):
        if self.batches:
            client, _, items = self._some_of_a_batch()
            assert client.delete([item.id for item in items]) == self.model.remove(items)

    def save_and_load(self):
        """An archive has no leases. Loaded beside its originals, each item is there twice."""
        # Two that are alike can be told apart only by their order, which a scan has for one shard.
        if self.shards > 1 and len({item.number for item in self.model.items}) < len(
            self.model.items
        ):
            return
        append = self.table.capacity > 2 * len(self.model.items) and self.random.random() < 0.5
        self.compare_all()  # for the originals' ids
        self.buffer.save(self.archive)
        assert self.buffer.load(self.archive, append=append).loaded == len(self.model.items)
        self.model.reload(append)
        self.compare_all()

    # --- Comparisons ---

    def compare_counts(self):
        stats, model = self.buffer.stats(), self.model
        counts = [
            (len(model.waiting(n)), len(model.leased(n))) for n in range(len(self.stages) + 1)
        ]
        assert (list(stats.stages.values()), stats.leased) == (counts[:-1], counts[-1][1])
        assert (stats.size, stats.sampled) == (len(model.items), model.sampled)
        assert {cause: n for cause, n in stats.evictions.items() if n} == model.evictions

    def compare_all(self):
        found = [
            each
            for batch in self.buffer.scan(7)
            for each in zip(batch["number"], batch.ids, strict=True)
        ]
        items = self.model.items
        assert len(found) == len(items)
        known = {item.id for item in items}
        new = [each for each in found if each[1] not in known]
        for item in [item for item in items if item.id is None]:
            new.remove(match := next(each for each in new if each[0] == item.number))
            item.id = int(match[1])
        if items:
            self._check(self.buffer.get([item.id for item in items]), items)


@pytest.mark.timeout(120 * EFFORT)
@pytest.mark.parametrize(("shards", "tables"), [(0, 30), (1, 3), (3, 4)])
def test_a_pipeline_holds_what_the_model_holds(buffer_on, tmp_path, shards, tables):
    for seed in range(1000 * shards, 1000 * shards + tables * EFFORT):
        trial = Trial(seed, shards, buffer_on, tmp_path / "archive")
        try:
            trial.run()
        except Exception as error:
            error.add_note(f"seed {seed}: {trial.table}")
            raise
        trial.buffer.close()
