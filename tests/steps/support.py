"""A slow, obvious account of what was written, and ways to compare a table's steps with it."""

import collections
import itertools

import numpy as np

import replaymesh as rm
from replaymesh.model.batch import map_leaves

Written = collections.namedtuple("Written", "step stream episode index")


def plain(value):
    """Something that is equal only for the same containers, types, shapes and bytes."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return (type(value).__name__, getattr(value, "_fields", ()), *map(plain, value))
    if isinstance(value, str | bytes):
        return value
    array = np.asarray(value)
    return array.dtype.name, array.shape, array.tobytes()


def rows_of(buffer, batch_size=1000, fields=None):
    """Each step's episode, index and values."""
    return [
        (int(batch.episodes[row]), int(batch.indices[row]), _row(batch.data, row))
        for batch in buffer.steps(batch_size, fields)
        for row in range(len(batch))
    ]


def _row(data, row):
    return map_leaves(lambda leaf: leaf[row], data)


def episodes_of(buffer):
    """Lists of indices and values, in an order that does not depend on the episodes' numbers."""
    groups = itertools.groupby(rows_of(buffer), lambda row: row[0])
    return sorted(([(i, plain(step)) for _, i, step in rows] for _, rows in groups), key=repr)


def items_of(buffer, fields=None):
    """Every item's values, in an order that does not depend on ids or shards."""

    def whole(leaf):
        if isinstance(leaf, rm.Ragged):
            return repr([plain(leaf.values), plain(leaf.lengths)])
        return repr(leaf.tolist() if leaf.dtype == object else plain(leaf))

    batches = buffer.scan(1, fields)
    return sorted(repr((map_leaves(whole, each.data), each.lengths)) for each in batches)


class History:
    """Writes a scenario's steps to several streams, and remembers each by its `number`."""

    def __init__(self, scenario, buffer, streams=2):
        self.scenario, self.buffer = scenario, buffer
        self.writers = [buffer.writer() for _ in range(streams)]
        self.streams = [[] for _ in range(streams)]
        self.by_number = {}
        self._is_open = [False] * streams

    def write(self, count):
        scenario = self.scenario
        for _ in range(count):
            number = scenario.random.integers(len(self.streams))
            stream, writer = self.streams[number], self.writers[number]
            step = scenario.step(stream[-1].step if stream else None)
            last = stream[-1] if self._is_open[number] else None
            episode = last.episode if last else int(step["number"])
            stream.append(Written(step, number, episode, last.index + 1 if last else 0))
            self.by_number[int(step["number"])] = stream[-1], len(stream) - 1
            writer.add(step, float(scenario.priorities(())))
            flags = [step.get(flag) for flag in ("terminated", "truncated", "done")]
            self._is_open[number] = not any(flags)
            if scenario.chance(0.03):
                writer.end_episode()
                self._is_open[number] = False
            if scenario.chance(0.1):
                writer.flush()
        for writer in self.writers:
            writer.flush()

    def _shown_by(self, number):
        """The steps of the item that starts at this one, with those in its stacks."""
        settings, (first, place) = self.buffer.settings, self.by_number[number]
        stream = self.streams[first.stream]
        context = max(field.stack or 1 for field in settings.fields.values()) - 1
        is_whole = settings.item == "episode" or any(f.future for f in settings.fields.values())
        span = len(stream) if is_whole else settings.length or settings.n_step or 1
        steps = stream[place - min(context, first.index) : place + span]
        crosses = settings.boundary == "cross"
        return {int(s.step["number"]) for s in steps if crosses or s.episode == first.episode}

    def check(self):
        """The table's steps are exactly those that its items show. Returns how many there are."""
        firsts = [int(batch["number"].flat[0]) for batch in self.buffer.scan(1, ["number"])]
        rows = rows_of(self.buffer, int(self.scenario.pick([1, 7, 1000])))
        numbers = [int(step["number"]) for _, _, step in rows]
        assert sorted(numbers) == sorted(set().union(*map(self._shown_by, firsts)))
        written = [self.by_number[number][0] for number in numbers]
        for (_, index, step), expected in zip(rows, written, strict=True):
            assert (index, plain(step)) == (expected.index, plain(expected.step))
        pairs = {(row[0], each.episode) for row, each in zip(rows, written, strict=True)}
        groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row[0])]
        assert len(pairs) == len({episode for _, episode in pairs}) == len(groups)
        assert all(a[1] < b[1] for group in groups for a, b in itertools.pairwise(group))
        return len(rows)
