"""What a table must hold, in plain Python: every item is written out in full, and nothing is fast.

It shares no code with the library, apart from reading the settings from an `rm.Table`.
"""

import dataclasses

import numpy as np

END_FLAGS = ("terminated", "truncated", "done")


@dataclasses.dataclass(eq=False)
class Step:
    values: dict
    priority: float | None
    #: The episode's earlier steps' values, oldest first.
    history: list
    #: Whether end_episode() has been called right after it.
    is_cut: bool = False
    #: By field: the values that updates have replaced.
    replaced: dict = dataclasses.field(default_factory=dict)

    @property
    def is_terminated(self):
        has_flags = "terminated" in self.values or "truncated" in self.values
        return bool(self.values.get("terminated" if has_flags else "done", False))

    @property
    def ends_episode(self):
        return self.is_terminated or bool(self.values.get("truncated", False)) or self.is_cut


@dataclasses.dataclass
class Item:
    #: Its first step's `number`.
    key: int
    #: What a batch shows of it: a dict of fields for each place in time.
    rows: list
    #: None until a shard has given it the default.
    priority: float | None
    policy_version: int
    steps: list
    #: The steps from its first to the end of the episode, if the table has future fields.
    ahead: list = ()
    is_explicit: bool = False
    deliveries: int = 0
    #: Whether it may show a value that an update has replaced in another copy of the step.
    may_be_stale: bool = False


def field_of(table, name):
    return table.fields.get(name.removeprefix("future_").removeprefix("next_"))


def shows_last_step(table, name):
    field = field_of(table, name)
    return name.startswith("next_") or name in END_FLAGS or bool(field and field.n_step == "last")


def steps_behind(table, item, name):
    """For each of the item's rows, the step whose value of this field it shows."""
    if table.item != "step":
        return item.steps
    return item.steps[-1:] if shows_last_step(table, name) else item.steps[:1]


def mixed(priorities):
    sizes = np.abs(priorities)
    return 0.9 * sizes.max() + 0.1 * sizes.mean()


def shown(table, step):
    """A step's fields as they come back."""
    values = dict(step.values)
    if step.is_cut and "truncated" in values:
        values["truncated"] = np.True_
    for name, field in table.fields.items():
        if field.stack:
            frames = [earlier[name] for earlier in step.history] + [values[name]]
            frames = [frames[0]] * field.stack + frames
            values[name] = np.stack(frames[-field.stack :])
            if f"next_{name}" in values:
                values[f"next_{name}"] = np.stack([*frames, values[f"next_{name}"]][-field.stack :])
    return values


def n_step_row(table, steps):
    row, last = shown(table, steps[0]), shown(table, steps[-1])
    row |= {name: last[name] for name in last if shows_last_step(table, name)}
    rewards = [step.values["reward"].astype(float) for step in steps]
    row["reward"] = np.float32(sum(table.gamma**k * reward for k, reward in enumerate(rewards)))
    row["discount"] = np.float32(0 if steps[-1].is_terminated else table.gamma ** len(steps))
    return row


def lambda_returns(table, steps):
    def read(time, name):
        return steps[time].values[name].astype(float)

    returns = [None] * len(steps)
    for t in reversed(range(len(steps))):
        if steps[t].is_terminated:
            returns[t] = read(t, "reward")
        elif t + 1 < len(steps) and not steps[t].ends_episode:
            ahead = table.td_lambda * returns[t + 1] + (1 - table.td_lambda) * read(t + 1, "value")
            returns[t] = read(t, "reward") + table.gamma * ahead
        elif "next_value" in steps[t].values:
            returns[t] = read(t, "reward") + table.gamma * read(t, "next_value")
        else:
            returns[t] = read(t, "value")
    return returns


def make_item(table, steps):
    key = int(steps[0].values["number"])
    version = min(int(step.values["policy_version"]) for step in steps)
    if table.item == "step":
        row = n_step_row(table, steps) if table.n_step else shown(table, steps[0])
        return Item(key, [row], steps[0].priority, version, steps)

    rows = [shown(table, step) for step in steps]
    sizes = [abs(step.priority) for step in steps if step.priority is not None]
    if table.td_lambda is not None:
        returns = lambda_returns(table, steps)
        for row, value in zip(rows, returns, strict=True):
            row["lambda_return"] = np.float32(value)
        if not sizes and table.default_priority == "advantage":
            pairs = zip(returns, steps, strict=True)
            sizes = [np.abs(value - step.values["value"]).mean() for value, step in pairs]
    return Item(key, rows, mixed(sizes) if sizes else None, version, steps)


class Stream:
    """One environment's steps. Its methods return the items that they complete."""

    def __init__(self, table):
        self._table = table
        self._episode = []
        #: What the stride counts along: the episode, or with `boundary: cross` the whole stream.
        self._run = []
        self._has_future = any(field.future for field in table.fields.values())

    def add(self, values, priority):
        table = self._table
        step = Step(dict(values), priority, [earlier.values for earlier in self._episode])
        self._episode.append(step)
        self._run.append(step)
        items = []
        if table.item != "episode" and not self._has_future:
            start = len(self._run) - (table.length or table.n_step or 1)
            if start >= 0 and start % table.stride == 0:
                items.append(make_item(table, self._run[start:]))
        return items + (self._end() if step.ends_episode else [])

    def end_episode(self):
        if not self._episode:
            return []
        self._episode[-1].is_cut = True
        return self._end()

    def _end(self):
        table, steps = self._table, self._episode
        self._episode = []
        if table.boundary == "cross":
            return []
        self._run = []
        if table.item == "episode":
            return [make_item(table, steps)]
        span = table.length or table.n_step or 1
        starts = range(0, len(steps), table.stride)
        if self._has_future:
            items = [make_item(table, steps[start : start + span]) for start in starts]
            return [dataclasses.replace(item, ahead=steps[n:]) for n, item in enumerate(items)]
        unfinished = [start for start in starts if start + span > len(steps)]
        if table.item == "sequence" and table.boundary != "overhang":
            last_step_is_in_an_item = len(steps) - span in starts
            is_padded = table.boundary == "pad" and not last_step_is_in_an_item
            unfinished = unfinished[:1] if is_padded else []
        return [make_item(table, steps[start:]) for start in unfinished]


def in_order(rule, items):
    """Items, given oldest first, in the order in which an ordered sampler or remover takes them."""
    if rule in ("fifo", "lifo"):
        return items if rule == "fifo" else items[::-1]
    return sorted(items, key=lambda item: item.priority * (1 if rule == "lowest" else -1))


class Shard:
    """The items of one shard, oldest first."""

    def __init__(self, table, capacity):
        self.table, self.capacity = table, capacity
        self.items = []
        #: How many of `items` have left without the model knowing which: a random remover's picks.
        self.unknown_evictions = 0

    def insert(self, item):
        # The writer's copy of a step is as it was written, so an update lasts only in the shard's.
        kept = {step for each in self.items if not each.may_be_stale for step in each.steps}
        item.may_be_stale = any(
            step.replaced and (self.unknown_evictions or step not in kept) for step in item.steps
        )
        item.is_explicit = item.priority is not None
        if item.priority is None and not self.unknown_evictions:
            item.priority = self._default_priority()
        self.items.append(item)
        self.evict()

    def _default_priority(self):
        explicit = [item.priority for item in self.items if item.is_explicit]
        orders_by_sign = {self.table.sampler, self.table.remover} & {"highest", "lowest"}
        return max(explicit if orders_by_sign else map(abs, explicit), default=1.0)

    def evict(self):
        while len(self.items) - self.unknown_evictions > self.capacity:
            if self.table.remover in ("uniform", "prioritized"):
                self.unknown_evictions += 1
            else:
                leaving = in_order(self.table.remover, self.items)[0]
                self.keep(lambda item, leaving=leaving: item is not leaving)

    def update(self, item, name, start, values, is_one_copy):
        """Values beyond the item's last step are padding."""
        for step, value in zip(steps_behind(self.table, item, name)[start:], values, strict=False):
            step.replaced.setdefault(name, []).append(step.values[name])
            step.values[name] = value
            for each in self.items:
                for row, behind in zip(
                    each.rows, steps_behind(self.table, each, name), strict=True
                ):
                    if behind is step:
                        row[name] = value
                        each.may_be_stale |= not is_one_copy and each is not item

    def keep(self, stays):
        self.items = [item for item in self.items if stays(item)]
