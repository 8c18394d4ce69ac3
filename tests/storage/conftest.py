import pytest

import replaymesh as rm
from tests.storage.embedded import config_of
from tests.storage.shards import Shard


@pytest.fixture
def new_shard(tmp_path):
    """`new_shard(**settings)` starts a shard with one table, on this test's directory."""

    def new(**settings):
        return Shard(tmp_path, config_of(rm.Table(**{"capacity": 10_000, **settings})))

    return new
