"""The simulation's shards, on which resizes and restarts take no real time."""

import logging

from replaymesh.engine.checkpoints import Checkpoints
from replaymesh.model.budget import Budget
from tests.simulation.cluster import Cluster
from tests.simulation.scenario import Client
from tests.simulation.world import World


class Shards:
    def __init__(self, table, shards, memory=1 << 30, has_storage=True, seed=0):
        self.world = World(seed)
        budget = Budget.for_memory(memory)
        self.cluster = Cluster(self.world, table, shards, has_storage, False, budget)

    def run(self, main):
        """`main` is called with a client."""
        logging.disable(logging.WARNING)
        try:
            self.world.run(lambda: main(Client(self.world, "client", self.cluster)))
        except AssertionError as error:
            error.add_note("\n".join(self.world.story))
            raise
        finally:
            logging.disable(logging.NOTSET)

    def scale(self, shards):
        self.cluster.scale(shards)
        while not self.cluster.is_steady:
            self.world.sleep(0.1)

    def restart(self, compacts):
        for process in list(self.world.processes.values()):
            if compacts:
                process.state.journal.compact(Checkpoints(process.state, process.state.journal))
            process.kill()
        while len(self.world.processes) < self.cluster.config.shards:
            self.world.sleep(0.1)
