"""A pinned writer borrows other shards' slack under the replay ratio, and that adds no debt."""

import replaymesh as rm
from replaymesh.engine.rate_limiter import balance
from tests.failures.support import numbered
from tests.simulation.cluster import Cluster
from tests.simulation.scenario import Client
from tests.simulation.world import World


def test_the_shards_balances_add_up_to_the_true_debt():
    world = World(0)
    table = rm.Table(capacity=100_000, min_size=3, samples_per_insert=1, tolerance=300)
    cluster = Cluster(world, table, shards=3, has_storage=False, is_managed=False)

    def main():
        client = Client(world, "client", cluster)
        for _ in range(4):
            with client.writer(shard=0) as writer:
                for count in (150, 50):
                    writer.extend(numbered(0, count))
                    writer.flush()
            client.sample(200)
            parts = [process.state.parts["replay"] for process in world.processes.values()]
            assert sum(balance(part) for part in parts) == -table.min_size

    world.run(main)
