"""Items and topic values that do not compress, and that show whether they arrived whole."""

import numpy as np

#: A 224x224x3 image.
CAMERA_BYTES = 150_528


def noise(seed, size):
    return np.random.default_rng(seed).bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]


def steps(numbers, frame_bytes):
    shape = (224, 224, 3) if frame_bytes == CAMERA_BYTES else (frame_bytes,)
    frames = np.stack([noise(number, frame_bytes).reshape(shape) for number in numbers])
    return {"number": np.asarray(numbers), "frame": frames}


def numbers_in(batch):
    for number, frame in zip(batch["number"], batch["frame"], strict=True):
        assert np.array_equal(frame.ravel(), noise(number, frame.size)), number
    return batch["number"].tolist()


def fill(buffer, counts, frame_bytes, priorities=None):
    """Write `counts[i]` items to shard i, numbered from 0."""
    for shard, numbers in enumerate(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])):
        with buffer.writer(shard=shard) as writer:
            own = None if priorities is None else priorities[numbers]
            writer.extend(steps(numbers, frame_bytes), own)


def stored_numbers(buffer):
    return sorted(number for batch in buffer.scan(64) for number in numbers_in(batch))


def publish(buffer, version, size, timeout=60):
    assert buffer.publish("policy", noise(version, size), version, timeout) == version


def version_of(message, size):
    assert np.array_equal(message.value, noise(message.version, size)), "the value is a mixture"
    return message.version
