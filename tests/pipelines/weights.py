"""Values in which every byte tells the version, so that a mixture shows."""

import numpy as np

MIB = 1 << 20


def weights(version, mebibytes, layers=6):
    count = mebibytes * MIB // layers // 4
    ramp = np.arange(count, dtype=np.uint32)
    return {f"layers.{n}": ramp * np.uint32(n + 1) + np.uint32(version) for n in range(layers)}


def version_in(value):
    version = int(value["layers.0"][0])
    for number, layer in enumerate(value.values()):
        for begin in range(0, len(layer), MIB):
            ramp = np.arange(begin, min(len(layer), begin + MIB), dtype=np.uint32)
            expected = ramp * np.uint32(number + 1) + np.uint32(version)
            assert np.array_equal(layer[begin : begin + MIB], expected), "a mixture"
    return version
