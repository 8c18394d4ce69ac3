"""Reading ranges of files, through the page cache and past it, against plain slices."""

import errno
import mmap
import os

import numpy as np
import pytest

from replaymesh.model import _store

both_ways = pytest.mark.parametrize("bypasses_cache", [False, True])


def read(paths, wanted, bypasses_cache):
    """`wanted` has a path's index, an offset and a size for each range."""
    places = np.cumsum([0, *(size for _, _, size in wanted)])
    ranges = [
        (at, size, path, offset) for at, (path, offset, size) in zip(places, wanted, strict=False)
    ]
    into = bytearray(b"\xff" * places[-1])
    names, packed = list(map(os.fsencode, paths)), np.array(ranges, np.int64).tobytes()
    errors = _store.read_ranges(names, packed, memoryview(into), bypasses_cache)
    return bytes(into), errors


@both_ways
@pytest.mark.parametrize("seed", range(4))
def test_any_ranges_equal_slices_of_the_files(tmp_path, seed, bypasses_cache):
    rng = np.random.default_rng(seed)
    # More files than are open at once, and one longer than the memory for direct reads.
    contents = [rng.bytes(size) for size in [3_000_001, *rng.integers(1, 30_000, 80)]]
    paths = [tmp_path / str(number) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    wanted = [(0, 1, 3_000_000)] * (seed % 2)
    for path in [*rng.integers(len(paths), size=300), *[0] * 200]:
        offset = rng.integers(len(contents[path]))
        wanted.append((path, offset, min(rng.integers(1, 9000), len(contents[path]) - offset)))
    data, errors = read(paths, wanted, bypasses_cache)
    assert data == b"".join(contents[path][offset:][:size] for path, offset, size in wanted)
    assert not any(errors)


@both_ways
def test_a_short_file_gives_zeros_and_a_missing_one_its_error(tmp_path, bypasses_cache):
    (tmp_path / "short").write_bytes(b"a" * 5000)
    short, gone = tmp_path / "short", tmp_path / "gone"
    assert read([short], [(0, 4998, 4), (0, 20_000, 2)], bypasses_cache) == (b"aa\0\0\0\0", [0])
    result = read([gone, short], [(0, 0, 2), (1, 0, 2)], bypasses_cache)
    assert result == (b"\0\0aa", [errno.ENOENT, 0])


def test_direct_reads_see_writes_that_have_not_reached_the_disk(tmp_path):
    with open(tmp_path / "open", "wb", buffering=0) as file:
        for number in range(1, 20):
            file.write(bytes([number]) * (mmap.PAGESIZE // 3))
            last = file.tell() - 1
            assert read([file.name], [(0, last, 1)], True) == (bytes([number]), [0])
