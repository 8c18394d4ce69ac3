"""Random tables, and random steps to write to them. Everything follows from a seed."""

import itertools

import numpy as np

SELECTORS = ["prioritized", "uniform", "fifo", "lifo", "highest", "lowest"]
FIXED_SIZE_KINDS = ["scalar", "small", "large", "image"]
KINDS = [*FIXED_SIZE_KINDS, "ragged", "str", "bytes"]
FLAG_SETS = [("terminated", "truncated")] * 4 + [("terminated",), ("truncated",), ("done",), ()]


class Scenario:
    """`settings` for a table, and `step()` to make what is written to it."""

    def __init__(self, seed, shards):
        self.random = np.random.default_rng(seed)
        self._numbers = itertools.count(1)
        self._end_chance = self.pick([0.03, 0.15, 0.5])
        self._jump_chance = self.pick([0, 0.1, 1])
        self._flags = self.pick(FLAG_SETS)
        self._reward_shape = self.pick([(), (), (2,)])
        self.priority_chance = self.pick([0, 0.5, 1])
        self.policy_version = 0

        self.settings = {
            "capacity": self.pick([3, 7, 20, 50, 400]) * max(shards, 1) + self.pick([0, 1]),
            "sampler": self.pick(["prioritized"] * 3 + SELECTORS),
            "remover": self.pick(["fifo"] * 3 + SELECTORS),
            "max_times_sampled": self.pick([None, None, None, 1, 2]),
            "max_policy_lag": self.pick([None, None, 1]),
            "alpha": self.pick([0.5, 1]),
            "gamma": self.pick([0.5, 0.9, 1]),
            "min_size": 0,
            **self._item_settings(),
        }
        #: By field: what its values are like.
        self._kinds = {"obs": self.pick(KINDS), "extra": self.pick(KINDS)}
        self._paired = [name for name in self._kinds if self.chance(0.6)]
        if self.settings.get("n_step"):
            self._paired = sorted({"obs", *self._paired})
        if self.settings.get("td_lambda") is not None:
            self._kinds["value"] = "reward"
            self._paired += self.pick([[], ["value"]])
        self.settings["fields"] = {name: self._declare(name) for name in ("obs", "extra")}
        #: The fields that `update` takes.
        self.mutable = []
        for name in self.pick([(), ("latent",), ("latent", "target")]):
            self._add_mutable(name)
        if "item" not in self.settings and self.chance(0.35):
            self._add_futures()

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def _item_settings(self):
        item = self.pick(["step", "step", "sequence", "sequence", "episode"])
        if item == "step":
            return {"n_step": self.pick([None, 1, 2, 3, 5])}
        settings = {"item": item, "td_lambda": self.pick([None, None, 0, 0.5, 1])}
        if settings["td_lambda"] is not None:
            settings["default_priority"] = self.pick(["max", "advantage"])
        if item == "sequence":
            settings["length"] = self.pick([1, 2, 4, 7])
            settings["stride"] = self.pick([1, 1, 2, 3, 4, 9])
            settings["boundary"] = self.pick(["pad", "drop", "cross", "overhang"])
        return settings

    def _declare(self, name):
        kind, field = self._kinds[name], {}
        if kind == "ragged":
            field |= {"ragged": True, "dtype": "int16"}
        if kind in FIXED_SIZE_KINDS and self.chance(0.5):
            field["stack"] = self.pick([2, 3, 4, 9])
        if kind in ("large", "image"):
            field["compress"] = self.pick(["auto", True, False])
        if self.settings.get("item") == "sequence" and self.chance(0.25):
            field["at"] = "first"
        return field

    def _add_mutable(self, name):
        self._kinds[name] = self.pick(FIXED_SIZE_KINDS)
        field = self.settings["fields"][name] = {"mutable": True}
        self.mutable.append(name)
        if self.settings.get("item") == "sequence" and self.chance(0.25):
            field["at"] = "first"
        if self.chance(0.2):
            self._paired.append(name)
            self.mutable.append(f"next_{name}")
        elif self.settings.get("n_step") and self.chance(0.3):
            field["n_step"] = "last"

    def _add_futures(self):
        self.settings["max_times_sampled"] = None
        self._kinds["goal"] = self.pick(KINDS)
        self._paired.append("goal")
        fields = self.settings["fields"]
        fields["goal"] = self._declare("goal")
        for name in {"goal", self.pick(["goal", "obs", "extra"])} & set(self._paired):
            fields[name] = fields[name] | {"future": True, "stack": None}

    def new_values(self, name, count):
        """For so many steps of a mutable field."""
        kind = self._kinds[name.removeprefix("next_")]
        return np.stack([self._value(kind) for _ in range(count + 1)])[:count]

    def _value(self, kind, previous=None):
        random = self.random
        if kind == "reward":
            return (random.integers(-8, 9, self._reward_shape) / 4).astype(np.float32)
        if kind == "scalar":
            return np.int8(random.integers(3))
        if kind in ("small", "large"):
            return random.random(3 if kind == "small" else 70, np.float32)
        if kind == "image":
            if self.chance(0.05):
                return random.integers(256, size=(32, 33), dtype=np.uint8)
            is_new_scene = previous is None or self.chance(0.05)
            image = np.full((32, 33), 7, np.uint8) if is_new_scene else previous.copy()
            image[random.integers(32), random.integers(33) :] = random.integers(256)
            return image
        length = self.pick([0, 1, 5, 150])
        if kind == "ragged":
            return random.integers(1000, size=(length, 2), dtype=np.int16)
        return random.bytes(length) if kind == "bytes" else self.pick(["a", "é\0", "𝛌 "]) * length

    def step(self, previous):
        """The step after `previous`, which is None at a stream's beginning."""
        step = {
            "number": np.int64(next(self._numbers)),
            "reward": self._value("reward"),
            "policy_version": np.int32(self.policy_version - self.pick([0] * 8 + [1, 2])),
        }
        step |= {flag: np.bool_(self.chance(self._end_chance / 2)) for flag in self._flags}
        for name, kind in self._kinds.items():
            if previous and name in self._paired and not self.chance(self._jump_chance):
                step[name] = previous[f"next_{name}"]
            else:
                step[name] = self._value(kind, previous and previous[name])
            if name in self._paired:
                step[f"next_{name}"] = self._value(kind, step[name])
        return step

    def priorities(self, shape):
        """Few different values, so that there are ties."""
        return self.random.integers(-6, 13, shape) / 2

    def together(self, steps):
        """One dict of fields from a list of them, with a new first axis."""
        kinds = self._kinds | {f"next_{name}": kind for name, kind in self._kinds.items()}
        return {
            name: (list if kinds.get(name) in ("ragged", "str", "bytes") else np.stack)(
                [step[name] for step in steps]
            )
            for name in steps[0]
        }
