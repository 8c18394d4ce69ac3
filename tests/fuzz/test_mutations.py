"""A quick, seeded run of the Python fuzz targets. `make fuzz` is the thorough one."""

import random
from pathlib import Path

import pytest

from tests.fuzz import archive_target, log_target, wire_target

TARGETS = {"wire": wire_target, "log": log_target, "archive": archive_target}
#: Inputs that once broke a target, each named after it.
FOUND = sorted(Path(__file__).with_name("found").glob("*"))
_EXTREMES = (b"\0", b"\1", b"\x7f", b"\xff", b"9", b"\0" * 4, b"\xff" * 4, b"\xff" * 7 + b"\x7f")


def mutated(data, draws):
    data = bytearray(data)
    for _ in range(draws.choice((1, 1, 2, 4))):
        at, other = draws.randrange(len(data) + 1), draws.randrange(len(data) + 1)
        size, extreme = draws.choice((1, 4, 16, 256)), draws.choice(_EXTREMES)
        match draws.randrange(6):
            case 0 | 1:
                data[at : at + len(extreme)] = extreme
            case 2 | 3:
                data[at : at + 1] = draws.randbytes(1)
            case 4:
                del data[at : at + size]
            case 5:
                data[at:at] = data[other : other + size]
    return bytes(data)


@pytest.mark.parametrize(("name", "rounds"), [("wire", 100), ("log", 40), ("archive", 200)])
def test_mutated_input_is_refused_or_taken_whole(name, rounds):
    draws = random.Random(name)
    for seed in TARGETS[name].seeds():
        TARGETS[name].check(seed)
        for _ in range(rounds):
            TARGETS[name].check(mutated(seed, draws))


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.name)
def test_an_input_that_once_broke_a_target(path):
    TARGETS[path.name.partition("-")[0]].check(path.read_bytes())
