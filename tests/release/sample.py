"""What the fixtures hold. Released fixtures were written from this, so only ever add to it."""

import numpy as np

import replaymesh as rm

_NUMBERS = np.arange(12)
_FRAMES = np.zeros((13, 32, 32), np.uint8)
for _number in range(13):
    _FRAMES[_number, _number : _number + 4, 2 * _number] = 200 + _number

STEPS = {
    "number": _NUMBERS,
    "obs": _FRAMES[:-1],
    "next_obs": _FRAMES[1:],
    "reward": (_NUMBERS / 4).astype(np.float32),
    "value": (_NUMBERS / 8).astype(np.float32),
    "terminated": _NUMBERS == 4,
    "truncated": _NUMBERS == 11,
    "policy_version": _NUMBERS // 6 + 6,
    "info": {"pair": (_NUMBERS.astype(np.float16), _NUMBERS + 2**53), "wide": np.eye(12, 40)},
    "tokens": [np.arange(number % 5, dtype=np.int32) for number in _NUMBERS],
    "text": ["é" * number for number in range(12)],
    "blob": [bytes(range(number)) for number in range(12)],
}
_RAGGED = {"tokens": {"ragged": True}}
TABLES = [
    rm.Table(name="steps", capacity=10, n_step=3, fields={"obs": {"stack": 2}, **_RAGGED}),
    rm.Table(
        name="sequences",
        capacity=10,
        item="sequence",
        length=4,
        stride=2,
        td_lambda=0.5,
        fields={"info.wide": {"at": "first"}, **_RAGGED},
    ),
    rm.Table(name="episodes", capacity=10, item="episode", max_policy_lag=5, fields=_RAGGED),
]
TOPIC, VERSION = "policy", 7
VALUE = {
    "weights": (np.arange(6.0).reshape(2, 3), [1, 2.5, None, "é", b"\0"]),
    "ready": True,
    "prompts": (np.array(["a", "é"], object), rm.Ragged([1, 2, 3], [1, 2]), np.int8(3)),
}


def fill(buffer):
    buffer.extend(STEPS, priorities=_NUMBERS + 1)
    buffer.flush()


def revise(buffer):
    """Ids come from the clock, so these calls cannot be replayed as messages."""
    ids = next(buffer.scan()).ids
    buffer.update_priorities(ids[-1:], [0.25])
    buffer.delete(ids[:1])
    buffer.flush()


def plain(value):
    """Arrays with their types, in a form that `==` compares exactly."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, rm.Ragged):
        return plain((value.values, value.lengths))
    if isinstance(value, rm.Batch):
        return plain((value.data, value.priorities, value.lengths, value.mask))
    return (value.dtype.name, value.tolist()) if isinstance(value, np.ndarray) else value
