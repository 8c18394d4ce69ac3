"""Seeded runs of the Python fuzz targets. `make fuzz` follows coverage, and has sanitizers."""

import contextlib
import importlib
import random
import re
import typing
from pathlib import Path

import msgspec
import pytest

from replaymesh.engine.restore import LoggedEntry
from replaymesh.protocol.messages import Request
from tests.fuzz import samples

#: By target: the mutations of each seed, in the quick run and in the thorough one.
ROUNDS = {
    "wire": (15, 100),
    "sockets": (100, 2000),
    "relay": (30, 500),
    "log": (6, 40),
    "spill": (15, 200),
    "archive": (20, 200),
    "values": (150, 3000),
    "documents": (15, 300),
}
#: Inputs that once broke a target, each named after it.
FOUND = sorted(Path(__file__).with_name("found").glob("*"))
_EXTREMES = (b"\0", b"\1", b"\x7f", b"\xff", b"9", b"\0" * 4, b"\xff" * 4, b"\xff" * 7 + b"\x7f")
_JSON_TOKEN = re.compile(rb'"[a-z0-9_]*"(?!:)|(?<=[\[,: ])(?:[0-9.]+|true|false|\[\])')
_JSON_VALUES = (
    *b'-1 0 1.5 1e999 4294967296 99999999999999999999 null true "" "x" [] [0] {}'.split(),
    b"[" * 2000 + b"]" * 2000,
)


@pytest.fixture(autouse=True, scope="module")
def _remembering_configs():
    with samples.remembering_configs():
        yield


def target_named(name):
    return importlib.import_module(f"tests.fuzz.{name}_target")


def mutated(data, draws):
    data = bytearray(data)
    for _ in range(draws.choice((1, 1, 2, 4))):
        at, other = draws.randrange(len(data) + 1), draws.randrange(len(data) + 1)
        size, extreme = draws.choice((1, 4, 16, 256)), draws.choice(_EXTREMES)
        match draws.randrange(8):
            case 0 | 1:
                data[at : at + len(extreme)] = extreme
            case 2 | 3:
                data[at : at + 1] = draws.randbytes(1)
            case 4:
                del data[at : at + size]
            case 5:
                data[at:at] = data[other : other + size]
            # Changed bytes would mostly break JSON's syntax, and so get no further.
            case _ if token := _JSON_TOKEN.search(data, at):
                data[token.start() : token.end()] = draws.choice(_JSON_VALUES)
            case _:
                data[at : at + 1] = extreme[:1]
    return bytes(data)


@pytest.mark.parametrize("name", ROUNDS)
@pytest.mark.parametrize("depth", ["quick", pytest.param("thorough", marks=pytest.mark.thorough)])
def test_mutated_input_is_refused_or_taken_whole(name, depth):
    target, draws = target_named(name), random.Random(f"{name} {depth}")
    for seed in target.seeds():
        target.check(seed)
        for _ in range(ROUNDS[name][depth == "thorough"]):
            target.check(mutated(seed, draws))


@pytest.mark.parametrize(
    ("kinds", "names"),
    [(Request, ["wire", "relay"]), (LoggedEntry, ["log"])],
    ids=["requests", "entries"],
)
def test_every_kind_of_request_and_log_entry_is_in_a_seed(kinds, names):
    missing, decode = set(typing.get_args(kinds)), msgspec.msgpack.Decoder(kinds).decode
    for seed in (seed for name in names for seed in target_named(name).seeds()):
        for head, _ in samples.split(seed):
            with contextlib.suppress(msgspec.DecodeError):
                missing.discard(type(decode(head)))
    assert not missing


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.name)
def test_an_input_that_once_broke_a_target(path):
    target_named(path.name.partition("-")[0]).check(path.read_bytes())
