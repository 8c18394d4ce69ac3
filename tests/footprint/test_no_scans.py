"""What a shard does often costs the same in a large table as in a small one."""

import time

import numpy as np

import replaymesh as rm
from replaymesh.engine.status import shard_report
from replaymesh.model.budget import UNLIMITED
from tests.storage.embedded import clients_of, config_of, new_state


def least_cpu_seconds(action, times=30):
    costs = []
    for number in range(times):
        began = time.thread_time()
        action(number)
        costs.append(time.thread_time() - began)
    return min(costs)


def costs_at(items, envs=50):
    """Of a publish that evicts 10 items of each environment, and of a report for the metrics."""
    state = new_state(config_of(rm.Table(capacity=items, max_policy_lag=0)), UNLIMITED, None)
    (buffer,) = clients_of(state).values()
    with buffer.writer(num_envs=envs) as writer:
        for versions in np.array_split(np.arange(items // envs) // 10, 20):
            writer.extend({"policy_version": np.repeat(versions, envs).reshape(-1, envs)})
    publish = least_cpu_seconds(lambda number: buffer.publish("policy", b"", version=number + 1))
    assert len(buffer) == items - 30 * 10 * envs
    assert shard_report(state).tables["replay"].pinned_bytes > 0
    return np.array([publish, least_cpu_seconds(lambda _: shard_report(state))])


def test_a_publish_and_a_scrape_look_at_neither_all_items_nor_all_blocks():
    """With 50 times the items, a scan would cost 50 times as much."""
    assert (costs_at(5_000_000) < 3 * costs_at(100_000)).all()
