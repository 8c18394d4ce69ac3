"""Writes to a table, and says slowly and plainly what each item must then show."""

import copy
import functools

import numpy as np

import replaymesh as rm
from tests.pairs.features import FRAME, KINDS, PARENTS, STAGES, kinds_under, settings_of

EPISODE_LENGTHS = (5, 1, 4, 2, 7, 3)
#: These parents have a `next_` twin.
TWINNED = ("obs", "seen", "goal")
_JPEG_ERROR = 6
_ZEROS = {"json": None, "texts": [], "ragged": []}


@functools.cache
def value(kind, number):
    """Most are too large to stay in the memory of a table that spills."""
    if kind == "floats":
        return np.random.default_rng(number).random(80, np.float32)
    if kind == "jpeg":
        levels = np.random.default_rng(number).integers(0, 256, (2, 2, 1))
        return np.broadcast_to(levels.repeat(8, 0).repeat(8, 1), FRAME).astype(np.uint8)
    if kind == "json":
        return [{"n": number, "say": ["é" * 200, None]}, [number, 0.5], str(number)][number % 3]
    if kind == "texts":
        return [f"{number}ü" * 60 * place for place in range(number % 4)]
    return list(range(number, number + number % 3 * 50))


@functools.cache
def kind_of(path):
    return path.rpartition(".")[2]


def flat(data, prefix=""):
    if not isinstance(data, dict):
        return {prefix[:-1]: data}
    return {k: v for key in data for k, v in flat(data[key], f"{prefix}{key}.").items()}


def nested(values):
    data = {}
    for path, each in values.items():
        *parents, key = path.split(".")
        functools.reduce(lambda node, name: node.setdefault(name, {}), parents, data)[key] = each
    return data


def column(path, rows):
    return list(rows) if kind_of(path) in _ZEROS else np.array(rows)


def zero(path, like):
    return _ZEROS[kind_of(path)] if kind_of(path) in _ZEROS else np.zeros_like(like)


def assert_same(path, got, rows):
    kind = kind_of(path)
    if kind == "json":
        assert got.tolist() == rows, path
    elif kind in _ZEROS:
        assert got.lengths.tolist() == [len(row) for row in rows], path
        assert got.values.tolist() == [each for row in rows for each in row], path
    else:
        expected = np.array(rows)
        assert got.shape == expected.shape, path
        assert got.dtype == KINDS.get(kind, {}).get("dtype", got.dtype), path
        error = np.abs(got.astype(float) - expected).max()
        assert error <= (_JPEG_ERROR if kind == "jpeg" else 0), (path, got, expected)


class Ledger:
    """What one table holds. An item is known by the `number` of its first step."""

    def __init__(self, features, name="replay"):
        self.features = features
        self.settings = settings_of(features) | {"name": name, "policy_topic": f"policy-{name}"}
        self.table = rm.Table(**self.settings)
        self.is_grouped = self.table.item == "group"
        self.has_episodes = not self.is_grouped and not self.table.stages
        self.version_path = "version" if "roles" in features else "policy_version"
        self.version = 1
        #: Every step that was ever written, and the numbers of its episode's steps.
        self.steps, self.episode_of = {}, {}
        #: The items that the table has, oldest first, and how many stages each has finished.
        self.items = {}

    def copy(self):
        other = copy.copy(self)
        other.steps = {number: dict(step) for number, step in self.steps.items()}
        other.episode_of, other.items = dict(self.episode_of), dict(self.items)
        return other

    def finished(self):
        return [key for key, done in self.items.items() if done == len(self.table.stages or ())]

    def forget(self, keys):
        for key in list(keys):
            del self.items[key]

    def drawn(self, batch, fields=None):
        """Checks a batch that was drawn with no lease."""
        keys = self.check(batch, fields)
        assert set(keys) <= set(self.finished())
        if "fifo" in self.features:
            assert keys == self.finished()[: len(keys)]
        if "leases" in self.features:
            self.forget(keys)

    def _setting(self, path, name):
        return getattr(self.table.fields.get(path.partition(".")[0]), name, None)

    def _stage(self, path):
        """How many stages an item has finished once it has this field."""
        stage = self.table.stages and self._setting(path, "stage")
        return STAGES.index(stage) + 1 if stage else 0

    def staged_paths(self):
        return [path for path in self.paths() if self._stage(path)]

    def _twin(self, path):
        return f"next.{path}" if "roles" in self.features else f"next_{path}"

    def _role(self, path):
        return f"next.{path}" if "roles" in self.features else path

    def _step(self, number, episode):
        step = {"number": number, self._role("reward"): np.float32(number % 7)}
        step[self.version_path] = self.version
        for place, parent in enumerate(PARENTS):
            for kind in kinds_under(parent, self.features) if parent in self.table.fields else ():
                at = place + (episode[0] if self._setting(parent, "shared") else number)
                step[f"{parent}.{kind}"] = value(kind, at)
                if parent in TWINNED:
                    step[self._twin(f"{parent}.{kind}")] = value(kind, at + 1)
        if "nStep" in self.features:
            step["cost"] = np.float32(number % 5)
        if "mutable" in self.features:
            step["state"] = np.float32([number, 0])
        ending = "terminated" if self._terminates(episode) else "truncated"
        for flag in ["done"] if "done" in self.features else ["terminated", "truncated"]:
            ends = number == episode[-1] and flag in ("done", ending)
            if "agents" in self.features:
                step[self._role(f"{flag}.a")] = ends
                step[self._role(f"{flag}.b")] = flag != "truncated" and number >= episode[-1] - 1
            else:
                step[self._role(flag)] = ends
        return step

    def _terminates(self, episode):
        return "done" in self.features or len(episode) % 2 == 1

    def new_episode(self, length):
        """Enters an episode, and returns it as `extend` takes it."""
        first = max(self.steps, default=0) + 2
        episode = range(first, first + length)
        for number in episode:
            self.steps[number], self.episode_of[number] = self._step(number, episode), episode
        starts = episode[:: self.table.stride] if self.table.item in ("step", "sequence") else None
        self.items |= dict.fromkeys(starts or [first], 0)
        return self._columns([episode], 0, is_write=True)

    def _columns(self, items, stage, is_write=False):
        columns = {}
        for path in self.steps[items[0][0]]:
            if self._stage(path) == stage:
                is_shared = self._setting(path, "shared")
                numbers = [n for item in items for n in (item[:1] if is_shared else item)]
                columns[path] = column(path, [self.steps[number][path] for number in numbers])
                if is_shared and is_write:
                    (columns[path],) = columns[path]
        return nested(columns)

    def write(self, buffer, shards=0):
        """Episodes go to the shards in turn. With stages, items are left at each of them."""
        for place, length in enumerate(EPISODE_LENGTHS):
            with buffer.writer(shard=place % shards if shards else None) as writer:
                writer.extend(self.new_episode(length))
        for stage in self.table.stages or ():
            self.work(buffer, stage, len(self.waiting(stage)) * 2 // 3 + 1)

    def waiting(self, stage):
        return [key for key, done in self.items.items() if done == STAGES.index(stage)]

    def work(self, buffer, stage, count):
        oldest = self.waiting(stage)[:count]
        work = buffer.claim(stage, count)
        assert self.check(work, upto=STAGES.index(stage)) == oldest
        assert buffer.update(work.ids, self.results(oldest, stage)) == count
        self.items |= dict.fromkeys(oldest, STAGES.index(stage) + 1)

    def results(self, keys, stage):
        return self._columns([self.own_steps(key) for key in keys], STAGES.index(stage) + 1)

    def overwrite(self, buffer, key, item_id, mark):
        """Gives an item a new `state`, and returns whether that counted.

        In a sequence it is the second step's, which no other item shows on any shard.
        """
        numbers = [key + 1] if self.table.length else self.own_steps(key)
        states = np.float32([[number, mark] for number in numbers])
        values = {"state": states if self.table.item == "step" else states[None]}
        counted = buffer.update([item_id], values, start=1 if self.table.length else 0)
        for number, state in zip(numbers, states, strict=True):
            if counted and number in self.steps:
                self.steps[number]["state"] = state
        return counted

    def finish(self, buffer, key, item_id, stage):
        """Takes an item through a stage, and returns whether that counted."""
        counted = buffer.update([item_id], self.results([key], stage))
        self.items[key] += counted
        return counted

    def _span(self, key, length):
        return range(key, min(key + length, self.episode_of[key].stop))

    def own_steps(self, key):
        """The steps that have a row in the item."""
        if self.table.item in ("episode", "group"):
            return self.episode_of[key]
        return self._span(key, self.table.length or 1)

    def _shown(self, path, number):
        """The value of a field in the row of one step."""
        span = self._span(number, self.table.n_step) if self.table.n_step else [number]
        if path in ("cost", "reward", "next.reward"):
            return sum(self.steps[n][path] * self.table.gamma ** (n - number) for n in span)
        if path.startswith(("next", "late", "done", "terminated", "truncated")):
            number = span[-1]
        if "seen." not in path:
            return self.steps[number][path]
        if path.startswith("next"):
            return [self.steps[number][path[len("next_") :]], self.steps[number][path]]
        before = max(number - 1, self.episode_of[number][0])
        return [self.steps[before][path], self.steps[number][path]]

    def _discount(self, key):
        episode, span = self.episode_of[key], self._span(key, self.table.n_step)
        is_final = span[-1] == episode[-1] and self._terminates(episode)
        return 0 if is_final else self.table.gamma ** len(span)

    def _expected(self, path, batch, keys):
        """The rows of one field, for these items."""
        if path == "discount":
            return [self._discount(key) for key in keys]
        if path.startswith("future_"):
            later = np.add(keys, batch["future_steps"])
            assert all(n in self._span(key, 99) for key, n in zip(keys, later, strict=True))
            if path == "future_steps":
                return later - keys
            return [self.steps[n][self._twin(path.removeprefix("future_"))] for n in later]
        rows, stage, is_shared = [], self._stage(path), self._setting(path, "shared")
        for key in keys:
            own = [self._shown(path, n) for n in ([key] if is_shared else self.own_steps(key))]
            if stage > self.items[key]:
                own = [zero(path, own[0])] * len(own)
            if self.table.length:
                own += [zero(path, own[0])] * (self.table.length - len(own))
            rows += own
        return rows

    def _rows(self, values):
        if self.table.length and not isinstance(values, rm.Ragged):
            return values.reshape(-1, *values.shape[2:])
        return values

    def keys(self, batch):
        if self.table.item in ("episode", "group"):
            return batch["number"][np.cumsum(batch.lengths) - batch.lengths].tolist()
        return batch["number"].reshape(len(batch), -1)[:, 0].tolist()

    def paths(self):
        """Of a batch's fields."""
        paths = [*next(iter(self.steps.values())), *["discount"] * bool(self.table.n_step)]
        if "future" in self.features:
            paths += [f"future_{path}" for path in paths if path.startswith("goal.")]
            paths.append("future_steps")
        return paths

    def check(self, batch, fields=None, upto=None):
        """Compares every value of a batch, and returns its items. A claim has stages `upto`."""
        keys = self.keys(batch)
        assert set(keys) <= set(self.items)
        got = flat(batch.data)
        paths = [
            path for path in fields or self.paths() if upto is None or self._stage(path) <= upto
        ]
        assert sorted(got) == sorted(paths)
        for path in paths:
            assert_same(path, self._rows(got[path]), self._expected(path, batch, keys))
        if self.table.item != "step":
            assert batch.lengths.tolist() == [len(self.own_steps(key)) for key in keys]
        if self.table.length:
            assert (batch.mask == (np.arange(self.table.length) < batch.lengths[:, None])).all()
        if self.table.stages:
            assert batch.stages.tolist() == [self.items[key] for key in keys]
        return keys

    def check_table(self, buffer):
        found = [key for batch in buffer.scan() for key in self.check(batch)]
        assert sorted(found) == sorted(self.items) and len(buffer) == len(found)
        self.check_steps(buffer.steps())

    def ids(self, buffer):
        batches = buffer.scan(fields=["number"])
        return {k: i for each in batches for k, i in zip(self.keys(each), each.ids, strict=True)}

    def held_steps(self):
        """The steps that some item shows, each with such an item."""
        held = {}
        for key in self.items:
            episode = self.episode_of[key]
            first = max(key - ("stack" in self.features), episode[0])
            last = max(self.own_steps(key)[-1], self._span(key, self.table.n_step or 1)[-1])
            last = episode[-1] if "future" in self.features else last
            held |= dict.fromkeys(range(first, last + 1), key)
        return held

    def check_steps(self, batches):
        held, found, episodes = self.held_steps(), [], set()
        for batch in batches:
            numbers = batch["number"].tolist()
            got = flat(batch.data)
            assert sorted(got) == sorted(self.steps[numbers[0]])
            for path, values in got.items():
                rows = [self.steps[number][path] for number in numbers]
                if stage := self._stage(path):
                    has = [self.items[held[number]] >= stage for number in numbers]
                    rows = [r if yes else zero(path, r) for r, yes in zip(rows, has, strict=True)]
                assert_same(path, values, rows)
            is_whole = self.is_grouped or self.has_episodes
            firsts = [self.episode_of[number][0] if is_whole else number for number in numbers]
            assert (batch["number"] - batch.indices).tolist() == firsts
            episodes |= set(zip(firsts, batch.episodes.tolist(), strict=True))
            found += numbers
        assert sorted(found) == sorted(held)
        assert len(episodes) == len(dict(episodes)) == len({each for _, each in episodes})
