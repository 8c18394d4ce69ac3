"""A topic is published and read once for each of its calls, with a mishap at that call."""

import dataclasses
import functools

import numpy as np
import pytest

from replaymesh.engine.shard import Shard
from replaymesh.protocol import messages as m
from replaymesh.protocol.reasons import Reason
from replaymesh.session import download, gathering
from tests.simulation.cluster import BUDGET
from tests.simulation.test_rare_orders import Scene

SMALL_MESSAGES = dataclasses.replace(BUDGET, transit_bytes=64 << 10)
LENGTHS = {"one range": 1000, "three ranges": 5000, "spread": 9000}


def assert_is_value(arrays, number, length):
    assert np.array_equal(arrays["w"], value(number, length)["w"])


def value(number, length):
    return {"w": np.arange(length) + number * 10**6}


def refuse(shard, incoming):
    """As with no room. Like the other mishaps, it returns whether the shard still acts."""
    request = incoming.request
    if isinstance(request, m.Fetch):
        shard._reply(incoming.ticket, shard.state.topics[request.topic].describe())
    elif isinstance(request, m.ReadChunk | m.Reserve):
        shard._reply(incoming.ticket, m.Refused(Reason.BUSY))
    return not isinstance(request, m.Fetch | m.ReadChunk | m.Reserve)


def lose_request(_, incoming):
    connection = incoming.ticket.client
    connection.channel.take(connection, (0, None, b""))
    return False


def lose_answer(shard, incoming):
    return not lose_request(shard, incoming)


def publish(client, number, length):
    assert client.publish("policy", value(number, length)) == 2
    assert_is_value(client.fetch("policy").value, number, length)


def fetch(client, number, length):
    assert_is_value(client.fetch("policy").value, -number, length)


def fetch_into(client, number, length):
    client.fetch("policy", into=(into := value(0, length)))
    assert_is_value(into, -number, length)


@pytest.mark.parametrize("mishap", [refuse, lose_request, lose_answer])
@pytest.mark.parametrize("operation", [publish, fetch, fetch_into])
@pytest.mark.parametrize("size", LENGTHS)
def test_a_mishap_at_any_call_changes_no_result(size, operation, mishap, monkeypatch):
    monkeypatch.setattr(download, "_RANGE_BYTES", 16 << 10)
    monkeypatch.setattr(gathering, "RANGE_BYTES", 16 << 10)
    dispatch, calls_left = Shard._dispatch, 0

    def disturb(shard, incoming, now):
        nonlocal calls_left
        calls_left -= 1
        if calls_left or mishap(shard, incoming):
            dispatch(shard, incoming, now)

    def script(scene, position):
        nonlocal calls_left
        # Each run has its own values, so that leftover memory never has the right bytes.
        scene.connect("publisher").publish("policy", value(-position, LENGTHS[size]))
        calls_left = position
        operation(scene.connect(), position, LENGTHS[size])

    monkeypatch.setattr(Shard, "_dispatch", disturb)
    position = 0
    while calls_left <= 0:  # until a run ends before its mishap
        position += 1
        scene = Scene(shards=1, budget=SMALL_MESSAGES)
        scene.world.run(functools.partial(script, scene, position))
    assert position > 1
