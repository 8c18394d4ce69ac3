"""An item stays as old as it is, on whichever shard and through any restart."""

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column
from tests.footprint.simulated import Shards

QUEUE = {"capacity": 3000, "max_times_sampled": 1, "when_full": "block"}


def write(writer, begin, end, each=100):
    for start in range(begin, end, each):
        writer.extend({"x": np.arange(start, start + each)}, np.ones(each))
        writer.flush()


def test_the_oldest_items_go_after_a_scale_down():
    with rm.serve([rm.Table(capacity=10_000)], shards=2) as server, server.connect() as buffer:
        write(buffer, 0, 10_000)
        server.scale(1)
        write(buffer, 10_000, 15_000)
        assert column(buffer, "x") == list(range(5000, 15_000))


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 4), (3, 2)])
def test_the_oldest_items_go_on_several_shards_to_within_a_few_turns(before, after):
    shards = Shards(rm.Table(capacity=12_000), before)

    def main(buffer):
        write(buffer, 0, 12_000)
        shards.scale(after)
        write(buffer, 12_000, 18_000)
        held = set(column(buffer, "x"))
        assert len(held) == 12_000 and min(held) > 5300 and held >= set(range(6700, 18_000))

    shards.run(main)


def test_writers_go_to_the_shard_with_the_oldest_items():
    shards = Shards(rm.Table(capacity=12_000), 2)

    def main(buffer):
        for shard in (0, 1):
            write(buffer.writer(shard=shard), shard * 6000, (shard + 1) * 6000)
        write(buffer, 12_000, 17_000)
        assert set(column(buffer, "x")) >= set(range(6400, 17_000))

    shards.run(main)


@pytest.mark.parametrize(
    ("settings", "newest_first"),
    [({"sampler": name}, name == "lifo") for name in ("fifo", "lifo", "highest", "lowest")],
)
@pytest.mark.parametrize("compacts", [False, True])
def test_samplers_and_scans_go_by_age_after_resizes_and_restarts(settings, newest_first, compacts):
    shards = Shards(rm.Table(capacity=3000, **settings), 3)

    def main(buffer):
        write(buffer, 0, 1000, each=20)
        for count in (2, 1):
            shards.scale(count)
            shards.restart(compacts)
        write(buffer, 1000, 1100)
        assert column(buffer, "x") == list(range(1100))
        assert buffer.sample(1100)["x"].tolist() == sorted(range(1100), reverse=newest_first)

    shards.run(main)


@pytest.mark.parametrize("remover", ["fifo", "lowest", "highest", "lifo"])
def test_removers_go_by_age_after_a_resize(remover):
    shards = Shards(rm.Table(capacity=1200, remover=remover), 3)

    def main(buffer):
        write(buffer, 0, 1000, each=20)
        shards.scale(1)
        write(buffer, 1000, 1500)
        assert column(buffer, "x") == list(range(1200) if remover == "lifo" else range(300, 1500))

    shards.run(main)


@pytest.mark.parametrize(
    ("before", "pinned", "after"), [(2, 1, 1), (3, 2, 2), (1, 0, 3), (3, 0, 2)]
)
def test_a_pinned_writers_queue_keeps_its_order(before, pinned, after):
    shards = Shards(rm.Table(sampler="fifo", **QUEUE), before)

    def main(buffer):
        write(buffer.writer(shard=pinned), 0, 900)
        shards.scale(after)
        assert [x for _ in range(9) for x in buffer.sample(100)["x"]] == list(range(900))

    shards.run(main)


def test_a_queue_whose_writer_is_pinned_anew_keeps_its_order():
    shards = Shards(rm.Table(sampler="fifo", **QUEUE), 2)

    def main(buffer):
        write(buffer.writer(shard=1), 0, 500)
        write(buffer.writer(shard=0), 500, 1000)
        shards.scale(1)
        assert buffer.sample(1000)["x"].tolist() == list(range(1000))

    shards.run(main)
