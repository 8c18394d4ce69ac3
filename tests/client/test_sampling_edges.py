"""Draws stay true, and nothing is lost, where timing or extreme numbers could spoil them."""

import threading

import numpy as np
import pytest
from scipy import stats

import replaymesh as rm


def test_single_rows_match_their_probabilities_while_masses_swing(buffer_on):
    buffer = buffer_on(2, capacity=10, alpha=1, epsilon=0)
    for shard in (0, 1):
        with buffer.writer(shard=shard) as writer:
            writer.add({"shard": shard}, priority=1.0)
    second = max(batch.ids[0] for batch in buffer.scan())
    drawn = expected = 0
    for _ in range(400):
        buffer.update_priorities([second], [1.0])
        buffer.flush()
        buffer.update_priorities([second], [0.5])
        batch = buffer.sample(1)
        chance = batch.probabilities[0]
        drawn += batch["shard"][0]
        expected += chance if batch["shard"][0] else 1 - chance
    assert stats.binomtest(int(drawn), 400, expected / 400).pvalue > 1e-6


def test_endless_decay_keeps_probabilities_finite():
    buffer = rm.Buffer(capacity=10, priority_decay=0.01, seed=0)
    buffer.extend({"x": np.arange(10)})
    for _ in range(100):
        batch = buffer.sample(64, timeout=0)
        assert ((batch.probabilities > 0) & (batch.probabilities <= 1)).all()


def test_batches_decay_only_what_they_deliver(new_buffer):
    buffer = new_buffer(capacity=100, priority_decay=0)
    buffer.extend({"x": np.arange(100)})
    batches = buffer.batches(10)
    delivered = set(next(batches)["x"])
    batches.close()
    decayed = {x for batch in buffer.scan() for x in batch["x"][batch.probabilities == 0]}
    assert decayed == delivered


def test_table_size_survives_another_clients_configure():
    with rm.serve([rm.Table(capacity=10)]) as server, server.connect() as buffer:
        buffer.extend({"x": np.arange(5)})
        buffer.sample(1)
        with server.connect() as other:
            other.configure(alpha=0.5)
        assert buffer.sample(1).table_size == 5


def test_closing_reports_the_items_of_a_dropped_writer():
    queue = rm.Table(capacity=99, sampler="fifo", max_times_sampled=1, when_full="block")
    with rm.serve([queue]) as server:
        buffer = server.connect()
        buffer.writer().extend({"x": np.arange(150)})
        with pytest.raises(rm.Timeout, match="is full"):
            buffer.close(timeout=2)


def test_closing_ends_another_threads_prefetching_loop():
    with rm.serve([rm.Table(capacity=1000)]) as server:
        for _ in range(5):
            buffer = server.connect()
            buffer.extend({"x": np.arange(1000)})
            buffer.flush()
            closer = threading.Timer(0.05, buffer.close)
            closer.start()
            with pytest.raises(rm.Closed):
                for batch in buffer.batches(8):
                    assert len(batch) == 8
            closer.join()


@pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
def test_a_large_topic_leaves_a_table_of_tiny_steps_most_of_its_room():
    with rm.serve([rm.Table(capacity=10**8)], memory="192Mi") as server, server.connect() as buffer:
        for _ in range(25):
            buffer.extend({"x": np.zeros(100_000, np.int8)})
        full = len(buffer)
        assert buffer.stats().evicted > 0
        buffer.publish("policy", bytes(8 << 20))
        assert 0.7 * full < len(buffer) < 0.9 * full


def test_a_value_of_many_ranges_arrives_whole_while_it_is_being_replaced():
    with rm.serve([rm.Table(capacity=1)]) as server, server.connect() as reader:
        publisher = server.connect()
        publisher.publish("policy", np.full(2_000_000, 1))

        def publish():
            for version in range(2, 12):
                publisher.publish("policy", np.full(2_000_000, version))

        thread = threading.Thread(target=publish)
        thread.start()
        message = None
        while message is None or message.version < 11:
            message = reader.fetch("policy", after=message)
            assert message.value.shape == (2_000_000,) and (message.value == message.version).all()
        thread.join()
        publisher.close()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sampler": "uniform", "min_size": 30},
        {"sampler": "lifo"},
        {"priority_decay": 0.5},
        {"samples_per_insert": 1, "tolerance": 30},
    ],
)
def test_draws_in_place_are_those_that_messages_would_give(settings):
    def story(is_in_place):
        buffer, events = rm.Buffer(capacity=100, seed=3, **settings), []
        if not is_in_place:
            buffer._sampler._in_place = None
        for turn in range(12):
            buffer.extend({"x": 10 * turn + np.arange(10)}, np.arange(10) + 1.0)
            for _ in range(3):
                try:
                    batch = buffer.sample(12, timeout=0)
                except rm.Timeout as error:
                    events.append(str(error))
                    continue
                events.append([batch["x"].tolist(), batch.weights.tolist(), batch.table_size])
                buffer.update_priorities(batch.ids, batch["x"] % 7)
            if turn == 5:
                buffer.clear()
        return events, buffer.stats().sampled

    assert story(is_in_place=True) == story(is_in_place=False)
    assert story(is_in_place=True)[1] > 50
