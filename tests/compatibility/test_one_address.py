"""Clients kept to one address, while shards of 0.1.0, which know no relay, are still there."""

import pytest

from tests.cli.command import eventually
from tests.compatibility import actions
from tests.compatibility.shards import Shards
from tests.compatibility.sides import RELEASES, ROOT, Raised, Side

TABLES = {"numbers": {"name": "numbers", "capacity": 3000}}


@pytest.fixture
def old():
    with Side(ROOT / f".venv-release-{RELEASES[0]}") as side:
        yield side


def test_a_shard_that_cannot_relay_is_named(old, new, tmp_path):
    with Shards(tmp_path, TABLES, 2) as shards:
        shards.start_all(old, new)
        with pytest.raises(Raised, match=r"of release 0\.1\.0, which passes no requests on"):
            new.rm.connect(shards.address, direct=False)


def test_an_old_shard_behind_a_relay_is_missing_until_it_is_upgraded(old, new, tmp_path):
    with Shards(tmp_path, TABLES, 2) as shards:
        shards.start_all(new, old)
        with old.rm.connect(shards.address) as buffer:
            for start in range(0, 400, 20):
                old.run(actions.write_numbers, buffer, start, start + 20)
            held = old.run(actions.scan, buffer)
        near = {item.number for item in held if item.shard == 0}
        assert 0 < len(near) < len(held)

        with new.rm.connect(shards.address, direct=False) as buffer:
            batch = buffer.sample(200, timeout=30)
            assert batch.missing_shards == (1,)
            assert {item.number for item in new.run(actions.items_of, batch)} <= near
            shards.stop(1)
            shards.start(1, new)
            eventually(lambda: buffer.sample(200, timeout=30).missing_shards == ())
            assert {item.number for item in new.run(actions.scan, buffer)} == set(range(400))


@pytest.mark.parametrize("old_ordinal", [0, 1, 2])
def test_a_large_value_reaches_the_shards_that_cannot_copy_it(old, new, tmp_path, old_ordinal):
    sides = [old if ordinal == old_ordinal else new for ordinal in range(3)]
    with Shards(tmp_path, TABLES, 3) as shards:
        shards.start_all(*sides)
        with new.rm.connect(shards.address) as buffer:
            new.run(actions.publish, buffer, "policy", 7)
        for ordinal in set(range(3)) - {old_ordinal}:
            shards.stop(ordinal)
        with old.rm.connect(shards.endpoints[old_ordinal]) as buffer:
            assert old.run(actions.fetch, buffer, "policy") == actions.published(7)
