"""Every kind of table, as in a manifest, and the steps that each is given.

A step is a function of its `number`, and an item is known by its first step's.
"""

import json

import numpy as np

_RAGGED = {"tokens": {"ragged": True}}
_STACK = {"obs": {"stack": 3}}
_SELECTORS = ("prioritized", "uniform", "fifo", "lifo", "highest", "lowest")
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)


def _frame(number):
    frame = np.zeros((32, 36), np.uint8)
    frame[number % 29 : number % 29 + 3, number % 31] = 1 + number % 255
    return frame


def _noise(number):
    return np.random.default_rng(number).random(700, np.float32)


def _observed(observe, number):
    """`next_obs` is the following `obs`, except at an episode's end and now and then."""
    is_odd_one = number % 7 == 6 or number % 13 == 0
    return {"obs": observe(number), "next_obs": observe(number + (10**6 if is_odd_one else 1))}


_PARTS = {
    "vector": lambda n: _observed(lambda k: np.float32([k, -k, 0.5]), n),
    "frames": lambda n: _observed(_frame, n),
    "large": lambda n: _observed(_noise, n),
    "dtypes": lambda n: {"info": {"all": tuple(np.array(n % 100).astype(t) for t in _DTYPES)}},
    "ragged": lambda n: {"tokens": np.arange(n, n + n % 5 * 40, dtype=np.int32)},
    "text": lambda n: {"text": "é" * (n % 4) + str(n), "blob": bytes(range(n % 200)) * (n % 3)},
    "optional": lambda n: {"lives": np.int32(n), "goal": np.float32([n, 1])},
    "values": lambda n: {"value": np.float32(n % 9 / 8), "state": np.float32([n, 2 * n])},
    "policy": lambda n: {"policy_version": np.int64(POLICY_VERSION - n % 3)},
}
POLICY_VERSION = 10
OPTIONAL = {
    "lives": {"dtype": "int32", "optional": True},
    "goal": {"dtype": "float32", "shape": [2], "optional": True},
}


def _sequences(**settings):
    return {"item": "sequence", "length": 4, "capacity": 18, **settings}


#: The parts of its steps, and its settings.
_KINDS = {
    "steps": ("vector dtypes", {}),
    "n-step": ("vector", {"nStep": 3, "gamma": 0.9}),
    "stacks": ("frames", {"nStep": 2, "fields": _STACK}),
    "large": ("large", {"fields": {"obs": {"compress": False}}}),
    "ragged-text": ("ragged text", {"fields": _RAGGED}),
    "optional": ("optional", {"fields": OPTIONAL}),
    "pad": ("frames ragged text", _sequences(stride=3, fields=_STACK | _RAGGED)),
    "drop": ("large", _sequences(length=3, boundary="drop")),
    "cross": ("vector", _sequences(length=9, stride=2, boundary="cross")),
    "gaps": ("vector", _sequences(length=2, stride=3)),
    "td-lambda": (
        "values",
        _sequences(
            stride=2, tdLambda=0.8, defaultPriority="advantage", fields={"state": {"at": "first"}}
        ),
    ),
    "episodes": (
        "frames ragged text values",
        {"item": "episode", "capacity": 12, "tdLambda": 0.5, "fields": _STACK | _RAGGED},
    ),
    # With the default of the other tables, these have every sampler and every remover.
    **{
        f"{sampler}-{remover}": ("vector", {"sampler": sampler, "remover": remover})
        for sampler, remover in zip(_SELECTORS, _SELECTORS[3:] + _SELECTORS[:3], strict=True)
    },
    "queue": ("text", {"sampler": "fifo", "maxTimesSampled": 1}),
    "twice": ("vector", {"sampler": "uniform", "maxTimesSampled": 2}),
    "blocking": (
        "vector",
        {"capacity": 600, "sampler": "fifo", "maxTimesSampled": 1, "whenFull": "block"},
    ),
    "decay": ("vector", {"priorityDecay": 0.5, "alpha": 1.0, "epsilon": 0.25}),
    "ratio": ("vector", {"samplesPerInsert": 2.0, "minSize": 6}),
    "policy-lag": ("policy", {"maxPolicyLag": 2}),
}
TABLES = {name: {"name": name, "capacity": 48} | kind[1] for name, kind in _KINDS.items()}
#: The same with room for all that a test writes, so that their contents don't depend on the shards.
ROOMY = {name: table | {"capacity": 3000} for name, table in TABLES.items()}
QUEUES = [name for name, table in TABLES.items() if "maxTimesSampled" in table]


def step(kind, number):
    made = {
        "number": np.int64(number),
        "reward": np.float32(number % 5 - 1.5),
        "terminated": np.bool_(number % 7 == 6),
        "truncated": np.bool_(number % 17 == 16),
    }
    for part in _KINDS[kind][0].split():
        made |= _PARTS[part](number)
    return made


def priority(number):
    """Distinct, in no order, and of both signs."""
    return (number * 7919 % 10007 - 2000.5) / 1000


def manifest(folder, tables, **spec):
    """The path of a new manifest for these tables."""
    resource = {
        "apiVersion": "replaymesh.dev/v1alpha1",
        "kind": "ReplayBuffer",
        "metadata": {"name": "pong"},
        "spec": {"tables": list(tables.values()), **spec},
    }
    path = folder / "pong.yaml"
    path.write_text(json.dumps(resource))
    return str(path)
