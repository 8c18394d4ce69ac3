"""Claims, updates and what they refuse."""

import pickle

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import assert_times_out, column, in_thread, still_waiting, told
from tests.pipelines.support import (
    ROLLOUTS,
    checked,
    finish,
    generate,
    generated,
    prompt,
    score,
    scored,
    stages_by_number,
    submit,
)


@pytest.fixture
def buffer(any_buffer):
    return any_buffer(**ROLLOUTS)


def test_a_group_gains_each_stages_fields_and_is_drawn_only_at_the_end(buffer):
    submit(buffer, range(10))
    work = buffer.claim("generate", 4)
    assert (checked(work), set(work)) == ([0, 1, 2, 3], {"number", "prompt", "n"})
    assert buffer.stats().stages == {"generate": (6, 4), "score": (0, 0)}
    assert buffer.update(work.ids, generated(work)) == 4

    later = buffer.claim("score", 3)
    assert checked(later) == [0, 1, 2] and later.ids.tolist() == work.ids[:3].tolist()
    assert set(later) == {"number", "prompt", "n", "tokens", "policy_version"}
    with pytest.raises(rm.Timeout):
        buffer.sample(1, timeout=0)
    assert buffer.update(later.ids, scored(later)) == 3
    stats = buffer.stats()
    assert (stats.stages["generate"].waiting, stats.stages["score"].waiting) == (6, 1)
    assert (len(buffer), stats.sampled) == (10, 0)
    assert checked(buffer.sample(3)) == [0, 1, 2]
    assert stages_by_number(buffer) == {3: 1} | dict.fromkeys(range(4, 10), 0)


def test_items_keep_their_place_in_the_order_whenever_they_finish(buffer):
    submit(buffer, range(6))
    claims = [buffer.claim("generate", 2) for _ in range(3)]
    for work in reversed(claims):
        buffer.update(work.ids, generated(work))
    assert checked(score(buffer, 100)) == checked(buffer.sample(6)) == list(range(6))


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_large_updates_given_as_a_ragged_reach_their_rows(buffer, step):
    submit(buffer, range(12))
    for _ in range(3):
        work = buffer.claim("generate", 4)
        values = generated(work, length=20_000)
        flat = np.concatenate(values["tokens"]).repeat(step)[::step]
        values["tokens"] = rm.Ragged(flat, list(map(len, values["tokens"])))
        assert buffer.update(work.ids, values) == 4
    assert checked(score(buffer, 12)) == list(range(12))


def test_a_claim_waits_for_one_item_and_no_more(buffer):
    claiming = in_thread(buffer.claim, "generate", 5)
    assert still_waiting(claiming)
    submit(buffer, [7])
    assert checked(claiming.result(30)) == [7]


def test_a_claim_takes_some_of_the_fields_so_far(buffer):
    submit(buffer, [0, 1])
    assert set(buffer.claim("generate", fields=["prompt"])) == {"prompt"}
    with pytest.raises(rm.InvalidInput, match="'reward' has no value yet"):
        buffer.claim("generate", fields=["reward"])
    with pytest.raises(rm.InvalidInput, match="no stage 'generat': did you mean 'generate'"):
        buffer.claim("generat")
    assert buffer.stats().stages["generate"] == (1, 1)


def test_the_first_update_counts_and_a_later_one_changes_nothing(buffer):
    submit(buffer, range(3))
    work = buffer.claim("generate", 3)
    assert buffer.update(work.ids, generated(work, version=1)) == 3
    assert buffer.update(work.ids, generated(work, version=2)) == 0
    score(buffer, 3)
    assert set(buffer.sample(2)["policy_version"]) == {1}
    assert buffer.update(work.ids, generated(work)) == 0


def test_a_deleted_group_does_not_count_in_an_update_of_the_others(buffer):
    submit(buffer, range(3))
    work = buffer.claim("generate", 3)
    assert buffer.delete(work.ids[:2]) == 2
    assert buffer.update(work.ids, generated(work)) == 1
    assert stages_by_number(buffer) == {2: 1}


def test_another_client_can_finish_a_claim(buffer_on):
    buffer = buffer_on(3, **ROLLOUTS)
    submit(buffer, range(5))
    work = buffer.claim("generate", 5)
    buffer.delete(work.ids[1:2])
    with pickle.loads(pickle.dumps(buffer)) as other:
        assert other.renew(work.ids, 100) == other.update(work.ids, generated(work)) == 4
    assert stages_by_number(buffer) == dict.fromkeys([0, 2, 3, 4], 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda v: {"tokens": v["tokens"]}, "stage 'generate' needs field 'policy_version' too"),
        (
            lambda v: v | {"tokens": v["tokens"][1:]},
            "'tokens': expected 6 values, one for each row",
        ),
        (lambda v: v | {"policy_version": 3}, "'policy_version': expected 6 values"),
        (lambda v: v | {"reward": np.ones(6)}, "an update finishes one stage"),
        (lambda v: v | {"n": np.arange(6)}, "'n' is of no stage"),
        (lambda v: v | {"tokenz": v["tokens"]}, "did you mean 'tokens'"),
        (lambda v: v | {"tokens": [*v["tokens"][1:], [0.5]]}, "'tokens'"),
        (lambda v: {}, "needs the fields of one stage"),
    ],
)
def test_a_bad_update_is_refused_whole_and_can_be_made_again(buffer, change, cause):
    submit(buffer, range(3))
    work = buffer.claim("generate", 3)
    with pytest.raises(rm.InvalidInput, match=cause):
        buffer.update(work.ids, change(generated(work)))
    assert buffer.stats().stages == {"generate": (0, 3), "score": (0, 0)}
    assert buffer.update(work.ids, generated(work)) == 3
    assert stages_by_number(buffer) == dict.fromkeys(range(3), 1)


def test_an_update_that_skips_a_stage_says_so(buffer):
    submit(buffer, [0])
    work = buffer.claim("generate")
    with told("stage 'score'.*have not reached"):
        assert buffer.update(work.ids, scored(work)) == 0
    assert stages_by_number(buffer) == {0: 0}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_writer_may_not_bring_a_stages_field(buffer, is_first):
    submit(buffer, [] if is_first else [0])
    with pytest.raises(rm.InvalidInput, match="'reward': it is written at stage 'score'"):
        buffer.extend(prompt(1) | {"reward": [1.0, 2.0]})


def test_a_wait_names_the_stage_that_holds_it_up(any_buffer):
    buffer = any_buffer(**ROLLOUTS | {"capacity": 6})
    assert_times_out("no item waits at stage 'score'", buffer.claim, "score")
    submit(buffer, range(6))
    idle = "stage 'generate' holds it up, with 6 items waiting and 0 claimed: no worker"
    assert_times_out(idle, buffer.sample, 2)
    assert_times_out(idle, buffer.claim, "score")
    generate(buffer, 5)
    buffer.claim("score")
    busy = "stage 'score' holds it up, with 4 items waiting and 1 claimed$"
    assert_times_out(busy, buffer.sample, 2)
    buffer.extend(prompt(6))
    assert_times_out(f"is full.*{busy}", buffer.flush)


def test_stages_of_a_step_table_with_a_random_sampler(any_buffer):
    fields = {"label": {"stage": "label", "dtype": "str"}, "next_x": {}}
    buffer = any_buffer(capacity=1000, stages=["label"], fields=fields)
    x = np.arange(300)
    buffer.extend({"x": x, "next_x": -x, "terminated": x % 7 == 0}, priorities=x + 1)
    work = buffer.claim("label", 100)
    assert work.lengths is None and len(work) == 100
    assert buffer.update(work.ids, {"label": [f"is {each}" for each in work["x"]]}) == 100
    batch = buffer.sample(3000)
    assert set(batch["x"]) <= set(work["x"]) and len(set(batch["x"])) > 80
    assert batch["label"].tolist() == [f"is {each}" for each in batch["x"]]
    assert (batch["next_x"] == -batch["x"]).all() and (batch.priorities == batch["x"] + 1).all()
    assert (batch["terminated"] == (batch["x"] % 7 == 0)).all()
    assert buffer.stats().sampled == 3000


def test_a_stage_writes_values_of_every_kind(any_buffer):
    fields = {
        "out": {"stage": "a"},
        "out.frame": {"dtype": "uint8", "shape": [40, 40]},
        "out.photo": {"compress": "jpeg", "shape": [16, 16, 3]},
        "out.hidden": {"dtype": "float32", "shape": [5000]},
        "out.chat": {"dtype": "json"},
        "out.note": {"dtype": "str", "optional": True},
        "out.verdict": {"dtype": "int16", "ragged": True, "shared": True},
    }
    buffer = any_buffer(capacity=9, item="group", sampler="fifo", stages=["a"], fields=fields)
    for rows in (2, 1):
        buffer.extend({"n": np.arange(rows)})
        buffer.flush()
    rows = np.uint8([10, 20, 30])
    out = {
        "frame": np.tile(rows[:, None, None], (1, 40, 40)),
        "photo": np.tile(rows[:, None, None, None], (1, 16, 16, 3)),
        "hidden": np.tile(rows[:, None], (1, 5000)),
        "chat": [[{"role": "user"}], None, 3],
        "verdict": [[1, 2], [3]],
    }
    assert buffer.update(buffer.claim("a", 2).ids, {"out": out}) == 2
    got = buffer.sample(2)["out"]
    assert (got["frame"] == out["frame"]).all() and (got["hidden"] == out["hidden"]).all()
    assert np.abs(got["photo"] - np.int16(out["photo"])).max() <= 2
    assert (got["chat"].tolist(), got["note"].tolist()) == (out["chat"], [""] * 3)
    assert [row.tolist() for row in got["verdict"]] == out["verdict"]


def test_policy_lag_counts_only_once_a_group_has_its_version(any_buffer, topic):
    buffer = any_buffer(**ROLLOUTS, max_policy_lag=1, policy_topic=topic)
    buffer.publish(topic, b"", version=10)
    submit(buffer, range(4))
    generate(buffer, 1, version=8)
    generate(buffer, 1, version=9)
    generate(buffer, 1, version=10)
    assert stages_by_number(buffer) == {1: 1, 2: 1, 3: 0}
    buffer.publish(topic, b"", version=11)
    assert stages_by_number(buffer) == {2: 1, 3: 0}
    assert buffer.stats().evictions["policy_lag"] == 2


def test_an_archive_keeps_unfinished_and_leased_items_with_their_stages(any_buffer, tmp_path):
    buffer, copy = any_buffer(**ROLLOUTS), any_buffer(**ROLLOUTS)
    finish(buffer, range(3))
    submit(buffer, range(3, 9))
    generate(buffer, 3)
    buffer.sample(2, lease=600), buffer.claim("score"), buffer.claim("generate")
    buffer.save(tmp_path / "archive")
    assert copy.load(tmp_path / "archive").loaded == 9
    assert stages_by_number(copy) == {number: 2 - number // 3 for number in range(9)}
    assert checked(generate(copy, 9)) == [6, 7, 8]
    assert checked(score(copy, 9)) == [3, 4, 5, 6, 7, 8]
    assert checked(copy.sample(9)) == list(range(9))

    fields = ROLLOUTS["fields"] | {"policy_version": {"dtype": "int64", "stage": "score"}}
    with pytest.raises(rm.InvalidInput, match="'policy_version' has another stage"):
        any_buffer(**ROLLOUTS | {"fields": fields}).load(tmp_path / "archive")


def test_steps_warn_of_unfinished_items(buffer):
    finish(buffer, [1, 2])
    with told():
        assert sorted(np.concatenate([steps["number"] for steps in buffer.steps()])) == [
            1,
            1,
            2,
            2,
            2,
        ]
    submit(buffer, [3])
    with told("1 items .* are not through all stages"):
        list(buffer.steps())
    assert len(column(buffer, "n")) == 6
