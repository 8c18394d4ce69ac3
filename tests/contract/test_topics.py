"""Topics, and tables that follow a topic's version."""

import ml_dtypes
import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import (
    assert_same_array,
    assert_times_out,
    column,
    in_thread,
    still_waiting,
)


def test_a_buffer_works_as_a_pure_publisher(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    assert buffer.poll(topic) is None
    assert [buffer.publish(topic, text) for text in ("one", "two")] == [1, 2]
    message = buffer.fetch(topic)
    assert (message.version, message.value) == (2, "two")
    assert buffer.poll(topic).value == "two"
    assert buffer.poll(topic, after=message) is None
    assert buffer.poll(topic + " and another") is None


def test_a_late_joiner_gets_the_latest_message_from_any_shard_and_table(buffer_on, topic):
    publisher = buffer_on(3, capacity=3)
    publisher.publish(topic, b"old")
    publisher.publish(topic, b"new")
    for _ in range(6):
        with publisher.table(publisher.settings.name) as joiner:
            assert joiner.poll(topic).value == b"new"


def test_fetch_waits_for_a_later_message_and_says_so(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    assert_times_out(f"nothing has been published.*{topic}", buffer.fetch, topic)
    buffer.publish(topic, "first")
    first = buffer.fetch(topic, timeout=0)
    assert_times_out("nothing new", buffer.fetch, topic, after=first)

    waiting = in_thread(buffer.fetch, topic, after=first)
    assert still_waiting(waiting)
    buffer.publish(topic, "second")
    assert waiting.result(30).value == "second"


def test_the_latest_publish_wins_even_with_a_lower_or_equal_version(any_buffer, topic):
    buffer, message = any_buffer(capacity=3), None
    for value, (given, version) in enumerate([(50, 50), (7, 7), (7, 7), (None, 8), (0, 0)]):
        assert buffer.publish(topic, value, version=given) == version
        message = buffer.fetch(topic, after=message, timeout=30)
        assert (message.version, message.value) == (version, value)


def test_no_version_follows_the_highest(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    buffer.publish(topic, "last", version=2**62)
    with pytest.raises(rm.InvalidInput, match="highest version"):
        buffer.publish(topic, "beyond")
    assert buffer.fetch(topic).value == "last"


def test_threads_that_publish_at_once_count_different_versions(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    threads = [in_thread(lambda: [buffer.publish(topic, "") for _ in range(10)]) for _ in range(3)]
    assert sorted(version for each in threads for version in each.result(30)) == [*range(1, 31)]


def test_a_value_keeps_its_nesting_and_types_and_is_a_copy(any_buffer, topic):
    buffer = any_buffer(capacity=3)
    arrays = {
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "half": np.ones(3, ml_dtypes.bfloat16),
        "empty": np.zeros((0, 2), np.int8),
        "no axes": np.array(True),
        "large": np.random.default_rng(0).random(1_000_000),
    }
    plain = {"a": [1, (0.1, None), {3: True}], "t": "𝛌\0", "b": b"\xff", "huge": -(2**100), "e": {}}
    written = {name: array.copy() for name, array in arrays.items()}
    buffer.publish(topic, (arrays, plain, np.float16(2)))
    arrays["large"][:] = 0
    for _ in range(2):
        fetched, same, scalar = buffer.fetch(topic).value
        assert (repr(same), repr(scalar)) == (repr(plain), repr(np.float16(2)))
        for name, array in written.items():
            assert_same_array(fetched[name], array)
        fetched["large"][:] = 1


@pytest.mark.parametrize(
    "texts",
    [
        np.array([["a", b"b"]], object),
        np.array(["é", ""]),
        np.array(b"x"),
        np.empty((0, 2), object),
    ],
)
def test_an_array_of_text_comes_back_as_objects_as_in_a_batch(texts):
    buffer = rm.Buffer(capacity=1)
    buffer.publish("prompts", texts)
    fetched = buffer.fetch("prompts").value
    assert (fetched.dtype, fetched.shape, fetched.tolist()) == (object, texts.shape, texts.tolist())


@pytest.mark.parametrize("lengths", [[2, 2], [0, 4]])
def test_a_ragged_value_stays_ragged(lengths):
    buffer = rm.Buffer(capacity=1)
    buffer.publish("prompts", rm.Ragged([1, 2, 3, 4], lengths))
    fetched = buffer.fetch("prompts").value
    assert (fetched.values.tolist(), fetched.lengths.tolist()) == ([1, 2, 3, 4], lengths)


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": [object()]}, "'a.0'"),
        ({(1, 2): 3}, "keys"),
        (np.array([0], "datetime64[s]"), "numbers"),
        (np.array([len]), "cannot be sent"),
        (len, "cannot be sent"),
        (circular(), "deep"),
    ],
)
def test_a_value_that_is_not_data_is_refused(value, cause):
    buffer = rm.Buffer(capacity=1)
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.publish("policy", value)
    assert buffer.poll("policy") is None


def lagging(new, topic, **settings):
    return new(capacity=60, max_policy_lag=2, policy_topic=topic, **settings)


def test_stale_rollouts_leave_at_once(any_buffer, topic):
    buffer = lagging(any_buffer, topic)
    buffer.extend({"policy_version": [7, 8, 9, 10]})
    buffer.publish(topic, b"", version=10)
    assert set(buffer.sample(200)["policy_version"]) == {8, 9, 10}
    buffer.add({"policy_version": 7})
    assert len(buffer) == 3

    buffer.publish(topic, b"", version=13)
    assert_times_out(f"maxPolicyLag.*{topic}", buffer.sample, 1)
    assert buffer.stats().evicted == 5


def test_no_stale_rollout_comes_from_an_iterator_that_was_already_running(any_buffer, topic):
    buffer = lagging(any_buffer, topic)
    buffer.extend({"policy_version": np.arange(10)})
    batches = buffer.batches(50)
    next(batches)
    buffer.publish(topic, b"", version=9)
    assert min(next(batches)["policy_version"]) == 7


def test_rollouts_from_after_a_roll_back_leave(any_buffer, topic):
    buffer = lagging(any_buffer, topic)
    buffer.publish(topic, b"", version=10)
    buffer.extend({"policy_version": [8, 9, 10]})
    buffer.publish(topic, b"", version=8)
    buffer.extend({"policy_version": [10, 7]})
    assert sorted(column(buffer, "policy_version")) == [7, 8]


def test_a_group_is_stored_drawn_and_dropped_whole_by_its_oldest_version(any_buffer, topic):
    buffer = lagging(any_buffer, topic, item="episode", fields={"tokens": {"ragged": True}})
    for versions in ([5, 3, 5], [4, 5]):
        buffer.extend({"policy_version": versions, "tokens": [[v] * v for v in versions]})
        buffer.end_episode()
    buffer.publish(topic, b"", version=6)
    batch = buffer.sample(2)
    assert batch["policy_version"].tolist() == [4, 5, 4, 5]
    assert batch["tokens"].lengths.tolist() == [4, 5, 4, 5]


def test_the_lag_and_its_topic_are_live_settings(any_buffer, topic):
    buffer = any_buffer(capacity=60)
    buffer.extend({"policy_version": np.arange(10)})
    buffer.publish(topic, b"", version=8)
    buffer.publish(topic + "-other", b"", version=10)
    buffer.configure(max_policy_lag=3, policy_topic=topic)
    assert min(column(buffer, "policy_version")) == 5
    buffer.configure(policy_topic=topic + "-other")
    assert min(column(buffer, "policy_version")) == 7


def test_a_lag_needs_a_policy_version(new_buffer, topic):
    with pytest.raises(rm.InvalidInput, match="policy_version"):
        lagging(new_buffer, topic).add({"x": 1})

    buffer = new_buffer(capacity=10)
    buffer.add({"x": 1})
    with pytest.raises(rm.InvalidInput, match="policy_version"):
        buffer.configure(max_policy_lag=1, policy_topic=topic)
    buffer.publish(topic, b"", version=100)
    assert column(buffer, "x") == [1]
