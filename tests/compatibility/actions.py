"""What agents do with their release. It uses the public API only, and returns plain data."""

import collections
import dataclasses
import hashlib
import os
import re
import threading
import warnings
from typing import NamedTuple

import numpy as np

import replaymesh as rm
from tests.compatibility import kinds

#: Clients of every release find an id's shard in its top bits.
_ID_COUNTER_BITS = 55
_COUNTERS = ("size", "capacity", "inserted", "sampled", "evicted", "stale_updates")


class Item(NamedTuple):
    number: int
    id: int
    priority: float
    probability: float
    #: Each field's type, shape and content, by path.
    fields: dict

    @property
    def shard(self):
        return self.id >> _ID_COUNTER_BITS


class Buffers:
    """One buffer for each table."""

    def __init__(self, buffers):
        self.buffers = buffers

    def of(self, name):
        return self.buffers[name]

    def each(self, function, *arguments):
        return {name: function(buffer, *arguments) for name, buffer in self.buffers.items()}

    def close(self):
        self.each(rm.Buffer.close)


def table(entry):
    return rm.Table(
        **{re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", k): v for k, v in entry.items()}
    )


def in_process(tables):
    return Buffers({name: rm.Buffer(table(entry), seed=0) for name, entry in tables.items()})


def connect(address, names):
    return Buffers({name: rm.connect(address, name, seed=0, timeout=30) for name in names})


def connect_with(variables):
    """As a process that has these environment variables would."""
    os.environ.update(variables)
    return rm.connect(timeout=30)


# --- Reading ---


def describe(value):
    """Equal only for values of the same types, shapes and content, and short enough to print."""
    if isinstance(value, dict):
        return {key: describe(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(describe, value))
    if dataclasses.is_dataclass(value):
        return attributes(value)
    if isinstance(value, rm.Ragged):
        return "ragged", describe(value.values), describe(value.lengths)
    if not isinstance(value, np.ndarray | np.generic):
        return repr(value)
    is_short = value.size <= 12 or value.dtype == object
    content = value.tolist() if is_short else hashlib.sha1(value.tobytes()).hexdigest()
    return f"{value.dtype.name}{value.shape} {content}"


def attributes(value):
    """The public ones of a Batch, Table, Field, Stats or Message."""
    names = [name for name in dir(value) if not name.startswith("_")]
    found = {name: getattr(value, name) for name in names}
    return {name: describe(inner) for name, inner in found.items() if not callable(inner)}


def is_error(name):
    value = getattr(rm, name)
    return isinstance(value, type) and issubclass(value, Exception)


def throw(error):
    raise error


def _leaves(tree, path=""):
    if not isinstance(tree, dict | tuple):
        return {path: tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {p: leaf for k, v in children for p, leaf in _leaves(v, f"{path}/{k!r}").items()}


def items_of(batch):
    leaves, count = _leaves(batch.data), len(batch)
    is_episodes = batch.lengths is not None and batch.mask is None
    ends = np.cumsum(batch.lengths) if is_episodes else np.arange(1, count + 1)
    items = []
    for row, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        fields = {}
        for path, leaf in leaves.items():
            # A ragged field of sequences has a row for each step.
            rows = len(leaf) // ends[-1]
            fields[path] = describe(leaf[start * rows : end * rows])
        for name in ("mask", "lengths"):
            if (extra := getattr(batch, name)) is not None:
                fields[name] = describe(extra[row])
        numbers = batch["number"][start].ravel()[0], batch.ids[row]
        chances = batch.priorities[row], batch.probabilities[row]
        items.append(Item(*map(int, numbers), *map(float, chances), fields))
    return items


def scan(buffer):
    """Shard by shard, each in its order."""
    items = [item for batch in buffer.scan(20) for item in items_of(batch)]
    assert len(items) == len(buffer)
    return sorted(items, key=lambda item: item.shard)


def steps(buffer):
    """Each step's number and fields, and the warnings. Release 0.1.0 lacks the call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [
            (int(batch["number"][0]), {k: describe(v) for k, v in _leaves(batch.data).items()})
            for batch in buffer.steps(1)
        ]
    return found, [str(each.message) for each in caught]


def counters(buffer):
    stats = buffer.stats()
    parts = {"all": stats, **stats.per_shard}
    return {key: {name: getattr(part, name) for name in _COUNTERS} for key, part in parts.items()}


def settings(buffer):
    return dataclasses.asdict(buffer.settings)


def sample(buffer, size=5):
    return items_of(buffer.sample(size, timeout=30))


def stream(buffer):
    batches = buffer.batches(3, timeout=30)
    items = [item for _ in range(3) for item in items_of(next(batches))]
    batches.close()
    return items


def get(buffer, ids):
    return items_of(buffer.get(ids))


def read_fields(buffer, fields):
    """The items of a draw, of a scan and of one `get` of them all, with only these fields."""
    scanned = [item for batch in buffer.scan(20, fields) for item in items_of(batch)]
    got = buffer.get([item.id for item in scanned], fields)
    return items_of(buffer.sample(5, fields=fields, timeout=30)), scanned, items_of(got)


def use_up(buffer):
    """How many more times a queue delivers each of its items."""
    deliveries = collections.Counter()
    while size := len(buffer):
        deliveries.update(item.number for item in sample(buffer, min(size, 16)))
    return dict(deliveries)


def draws_until_held_back(buffer):
    for count in range(10_000):
        try:
            buffer.sample(1, timeout=1)
        except rm.Timeout:
            return count
    raise AssertionError("the replay ratio never held the sampler back")


# --- Writing ---


def _stacked(values, key=None):
    first = values[0]
    if isinstance(first, dict):
        return {k: _stacked([value[k] for value in values], k) for k in first}
    if isinstance(first, tuple):
        return tuple(map(_stacked, zip(*values, strict=True)))
    return list(values) if key in ("tokens", "text", "blob") else np.stack(values)


def write(buffer, start):
    """84 steps with numbers from `start` to `start` + 500, by two writers that take turns."""
    kind = buffer.settings.name

    def steps(numbers):
        made = _stacked([kinds.step(kind, number) for number in numbers])
        return made, priorities([kinds.priority(number) for number in numbers])

    def priorities(given):
        return None if buffer.settings.default_priority == "advantage" else given

    with buffer.writer() as single, buffer.writer(num_envs=3) as vector:
        for time in range(start, start + 16):
            vector.add(*steps([time + 100, time + 200, time + 300]))
            step = kinds.step(kind, time)
            if time % 2:
                step = {key: value for key, value in step.items() if key not in kinds.OPTIONAL}
            single.add(step, priorities(kinds.priority(time)))
            if time % 6 == 0:
                vector.flush()
                single.flush()
        vector.end_episode()
        vector.flush()
        single.extend(*steps(range(start + 16, start + 36)))
        single.end_episode()


def write_few(buffer, start):
    """Too few steps to replace all of a table's items, and new enough for `maxPolicyLag`."""
    kind = buffer.settings.name
    with buffer.writer() as writer:
        for number in range(start, start + 14):
            step = kinds.step(kind, number)
            if "policy_version" in step:
                step["policy_version"] = np.int64(kinds.POLICY_VERSION)
            writer.add(step, kinds.priority(number))
        writer.end_episode()


def write_numbers(buffer, start, end):
    numbers = np.arange(start, end)
    buffer.extend({"number": numbers}, kinds.priority(numbers))
    buffer.flush()


def clear(buffer):
    buffer.clear()


def wear(buffer):
    """Draw some items, delete one, and set the priorities of others, with one update too late."""
    sample(buffer)
    first, *others = scan(buffer)
    assert buffer.delete([first.id]) == 1
    updated = [first, *others[::3]]
    priorities = [kinds.priority(item.number + 1) for item in updated]
    buffer.update_priorities([item.id for item in updated], priorities)
    buffer.flush()


def churn(buffer, megabytes):
    for number in range(10 * megabytes):
        buffer.add({"number": number, "filler": np.full(100_000, number % 256, np.uint8)})
        buffer.flush()


def save(buffer, folder):
    buffer.save(folder / buffer.settings.name)


def load(buffer, folder):
    buffer.load(folder / buffer.settings.name)


def message(number):
    return {
        "weights": (np.arange(6.0).reshape(2, 3) + number, [1, 2.5, None, "é", b"\0", True]),
        "prompts": (np.array(["a", "é"], object), rm.Ragged([1, 2, 3], [1, 2]), np.int8(3)),
        "large": np.random.default_rng(number).random(50_000),
    }


def publish(buffer, topic, version):
    return buffer.publish(topic, message(version), version)


def fetch(buffer, topic, after=None):
    fetched = buffer.fetch(topic, after, timeout=30)
    return fetched.version, describe(fetched.value)


def published(version):
    """What `fetch` must return."""
    return version, describe(message(version))


class Traffic:
    """An actor and a learner on a queue, until `finish`."""

    def __init__(self, address, name):
        self.written, self.delivered, self._errors = 0, [], []
        self._buffer, self._is_ending = rm.connect(address, name), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        try:
            with self._buffer.writer() as writer:
                while not self._is_ending.wait(0.005):
                    writer.extend({"number": np.arange(self.written, self.written + 5)})
                    writer.flush()
                    self.written += 5
                    self.delivered += self._buffer.sample(3)["number"].tolist()
        except Exception as error:
            self._errors.append(error)

    def has_written(self, count):
        if self._errors:
            raise self._errors[0]
        return self.written >= count

    def finish(self):
        """The numbers of all items delivered, once the queue is empty."""
        self._is_ending.set()
        self._thread.join()
        if self._errors:
            raise self._errors[0]
        with self._buffer:
            rest = collections.Counter(use_up(self._buffer))
        return sorted([*self.delivered, *rest.elements()])
