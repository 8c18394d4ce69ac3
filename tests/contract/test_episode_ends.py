"""Which flags end an episode, and what is said of fields that only look as if they did."""

import itertools
import random

import numpy as np
import pytest

import replaymesh as rm
from tests.contract.helpers import column, only_batch, told

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

N_STEP = {"capacity": 1000, "n_step": 3, "gamma": 1}
RIGHT, ACROSS = [2, 1, 20, 10], [12, 21]
LAST = [False, True, False, True]
FIRST = [True, False, True, False]
NEVER = [False] * 4


def steps(**fields):
    """Two episodes, with the rewards [1, 1] and [10, 10]."""
    plain = {"obs": [0, 1, 2, 3], "next_obs": [1, 2, 3, 4], "reward": [1.0, 1.0, 10.0, 10.0]}
    return plain | fields


def row(columns, time):
    return {k: row(v, time) if isinstance(v, dict) else v[time] for k, v in columns.items()}


def add_each(buffer, columns):
    for time in range(len(columns["obs"])):
        buffer.add(row(columns, time))


@pytest.fixture(params=[add_each, rm.Buffer.extend], ids=["add", "extend"])
def write(request):
    return request.param


def kind_of_end(terminated, truncated, done):
    """The rule, for flags that are None where a step lacks them."""
    if terminated:
        return "terminated"
    if truncated:
        return "truncated"
    if done and None in (terminated, truncated):
        return "terminated" if terminated is None else "truncated"
    return None


@pytest.mark.parametrize("are_declared", [False, True], ids=["absent", "optional"])
def test_every_combination_of_the_three_flags(are_declared):
    names = ("terminated", "truncated", "done")
    fields = {name: {"optional": True} for name in names if are_declared}
    for flags in itertools.product([None, False, True], repeat=3):
        buffer = rm.Buffer(capacity=10, n_step=2, gamma=0.5, fields=fields)
        given = {name: flag for name, flag in zip(names, flags, strict=True) if flag is not None}
        plain = {"obs": 0, "next_obs": 0, "reward": 1.0}
        buffer.add(plain | given)
        with told(*["'done'.*goes by those alone"] * (flags == (False, False, True))):
            buffer.add(plain | dict.fromkeys(given, False))
        batch = only_batch(buffer)
        expected = {None: (1.5, 0.25), "terminated": (1, 0), "truncated": (1, 0.5)}
        assert (batch["reward"][0], batch["discount"][0]) == expected[kind_of_end(*flags)], flags
        if kind_of_end(*flags):
            assert {name: batch[name][0] for name in given} == given


def model_of_agents(episode_steps):
    """Each step's kind of end and stored flags, for dicts of (terminated, truncated) by agent."""
    states = {}
    for flags in episode_steps:
        left_out = {a: (states.get(a) == "terminated", states.get(a) == "truncated") for a in "abc"}
        for agent, (terminated, truncated) in flags.items():
            states[agent] = states.get(agent) or kind_of_end(terminated, truncated, None)
        end = None
        if states and all(states.values()):
            end, states = "truncated" if "truncated" in states.values() else "terminated", {}
        yield end, left_out | flags


@pytest.mark.parametrize("call", ["add", "extend", "vector"])
@pytest.mark.parametrize("seed", range(3))
def test_agents_that_come_end_and_leave_at_random(seed, call):
    draw, names = random.Random(seed).random, ("terminated", "truncated")
    flags = [
        {agent: (draw() < 0.3, draw() < 0.1) for agent in "abc" if draw() < 0.6} for _ in range(200)
    ]
    optional = {"dtype": "bool", "optional": True}
    fields = {f"{name}.{agent}": optional for name in names for agent in "abc"}
    buffer = rm.Buffer(capacity=1000, n_step=1, gamma=0.5, fields=fields | {"obs": {"stack": 2}})
    columns = {"obs": range(200), "next_obs": range(1, 201), "reward": [1.0] * 200}
    for place, name in enumerate(names):
        columns[name] = [{agent: pair[place] for agent, pair in each.items()} for each in flags]
    if call == "vector":
        with buffer.writer(num_envs=1) as writer:
            writer.extend({name: [[value] for value in rows] for name, rows in columns.items()})
    else:
        (add_each if call == "add" else rm.Buffer.extend)(buffer, columns)

    batch, (ends, stored) = only_batch(buffer), zip(*model_of_agents(flags), strict=True)
    assert {"terminated", "truncated", None} == set(ends)
    assert batch["discount"].tolist() == [0 if end == "terminated" else 0.5 for end in ends]
    # A stack repeats the first frame of an episode.
    starts = batch["obs"][:, 0] == batch["obs"][:, 1]
    assert starts.tolist() == [True] + [end is not None for end in ends[:-1]]
    for (place, name), agent in itertools.product(enumerate(names), "abc"):
        assert batch[name][agent].tolist() == [each[agent][place] for each in stored]


def test_a_flag_that_one_step_of_a_call_lacks_lets_done_count():
    buffer = rm.Buffer(**N_STEP, fields={"truncated": {"optional": True}})
    buffer.extend(steps(terminated=NEVER, truncated=[False, None, False, None], done=LAST))
    assert column(buffer, "reward") == RIGHT


@pytest.mark.parametrize(
    ("flags", "discount"),
    [
        ({"terminated": {"a": [True] * 4, "b": LAST}}, 0),
        ({"terminated": {"a": FIRST, "b": LAST}}, 0),
        ({"terminated": {0: LAST, 1: LAST}, "truncated": NEVER}, 0),
        ({"terminated": {"a": FIRST, "b": NEVER}, "truncated": LAST}, 1),
        ({"terminated": {"a": LAST, "b": NEVER}, "truncated": {"a": NEVER, "b": LAST}}, 1),
        ({"terminated": {"team": np.stack([FIRST, LAST], 1)}}, 0),
        ({"terminated": {"a": [True] * 4, "__all__": LAST}}, 0),
        ({"terminated": {"a": FIRST, "b": NEVER, "__all__": LAST}}, 0),
        ({"terminated": {"__all__": LAST}}, 0),
        (
            {
                "terminated": {"a": LAST, "b": NEVER, "__all__": NEVER},
                "truncated": {"a": NEVER, "b": LAST, "__all__": NEVER},
            },
            1,
        ),
        ({"done": {"a": [0, 1, 0, 1], "b": [1.0] * 4}}, 0),
        ({"done": LAST, "terminated": {"a": LAST}, "truncated": {"a": NEVER}}, 0),
        ({"done": LAST, "terminated": {"a": NEVER}, "truncated": {"a": LAST}}, 1),
        ({"done": LAST, "terminated": {"a": LAST, "b": NEVER}, "truncated": {"a": NEVER}}, 1),
    ],
)
def test_flags_for_each_agent(write, flags, discount):
    buffer = rm.Buffer(**N_STEP)
    write(buffer, steps(**flags))
    batch = only_batch(buffer)
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == (RIGHT, [discount] * 4)
    if isinstance(flags.get("done"), list):
        assert batch["done"].all()


def test_each_environment_has_its_own_agents_and_end_episode_resets_them():
    buffer = rm.Buffer(capacity=100, item="episode")
    with buffer.writer(num_envs=2) as writer:

        def add(obs, a, b, **more):
            writer.add({"obs": obs, "terminated": {"a": a, "b": b}}, **more)

        add([0, 10], [True, False], [False, True])
        add([1, 11], [False, False], [True, True], mask=[True, False])
        writer.end_episode([False, True])
        add([2, 12], [False, True], [False, False])
        add([3, 13], [True, False], [True, True])
    batch = only_batch(buffer)
    assert batch["obs"].tolist() == [0, 1, 10, 2, 3, 12, 13]
    assert batch.lengths.tolist() == [2, 1, 2, 2]


def test_a_refused_call_does_not_end_an_agent():
    buffer = rm.Buffer(capacity=100, item="episode")
    buffer.add({"obs": 0, "done": {"a": False, "b": False}})
    with pytest.raises(rm.InvalidInput, match="priority"):
        buffer.add({"obs": 1, "done": {"a": True, "b": False}}, priority=np.nan)
    buffer.add({"obs": 1, "done": {"a": False, "b": True}})
    assert len(buffer) == 0
    buffer.add({"obs": 2, "done": {"a": True, "b": False}})
    assert column(buffer, "obs") == [0, 1, 2]


LAST_STEP_NAMES = [
    *("terminals", "terminal", "is_terminal", "terminations", "terminateds", "isTerminal"),
    *("dones", "Done", "is_done", "episode_done", "dones_float", "is_last", "episode_end", "d"),
    *("done_bool", "done_no_max", "dw"),
    *("timeouts", "truncations", "time_outs", "truncateds", "env/done", "next.done", "reset_buf"),
]
UNSEEN = [
    *({name: LAST} for name in LAST_STEP_NAMES),
    {"terminals": np.float32(LAST)[:, None]},
    {"terminals": [0, 2, 0, 2]},
    {"info": {"done": LAST}},
    {"terminations": {"a": [True] * 4, "b": LAST}},
    {"terminated": NEVER, "truncated": NEVER, "done": LAST},
    {"terminated": NEVER, "info": {"TimeLimit.truncated": LAST}},
    *({name: [1.0, 0.0, 1.0, 0.0]} for name in ("masks", "not_done", "nonterminal", "discounts")),
    *({name: FIRST} for name in ("is_first", "episode_starts", "is_init", "first")),
    {"step_type": [0, 2, 0, 2]},
    {"frame_index": [0, 1, 0, 1]},
    *({name: [7, 7, 8, 8]} for name in ("episode_index", "eps_id", "traj_ids", "episode")),
]


@pytest.mark.parametrize("marks", UNSEEN, ids=lambda marks: list(marks)[-1])
def test_an_end_that_the_table_does_not_see_is_told_unless_end_episode_is_called(write, marks):
    buffer = rm.Buffer(**N_STEP)
    with told(f"'{list(marks)[-1]}.*roles.*end_episode"):
        write(buffer, steps(**marks))
        write(buffer, steps(**marks))
    assert column(buffer, "reward")[:2] == ACROSS

    buffer = rm.Buffer(**N_STEP)
    for time in range(4):
        buffer.add(row(steps(**marks), time))
        if LAST[time]:
            buffer.end_episode()
    assert column(buffer, "reward") == RIGHT


@pytest.mark.parametrize(
    ("settings", "is_told"),
    [
        ({"n_step": 1}, True),
        ({"item": "episode"}, True),
        ({"item": "sequence", "length": 2}, True),
        ({"fields": {"obs": {"stack": 2}}}, True),
        ({"item": "sequence", "length": 2, "boundary": "cross", "td_lambda": 1}, True),
        ({"item": "sequence", "length": 2, "boundary": "cross"}, False),
        ({}, False),
    ],
)
def test_only_a_table_whose_items_depend_on_ends_tells(settings, is_told):
    with told(*["terminated: terminals"] * is_told):
        rm.Buffer(capacity=10, **settings).extend(steps(terminals=LAST, value=[0.0] * 4))


def test_fields_that_agree_with_the_flags_or_mean_something_else_are_not_told(write):
    buffer = rm.Buffer(**N_STEP)
    others = {"is_first": FIRST, "is_last": LAST, "episode_index": [0, 0, 1, 1], "done": LAST}
    others |= {"end": [1] * 4, "action_mask": [0] * 4, "mask": [0] * 4, "success": FIRST}
    others |= {"action": {"d": FIRST, "masks": [0] * 4, "next_piece": [1] * 4, "state2": [1] * 4}}
    others |= {"agents": {"a": {"done": [True] * 4}, "b": {"done": LAST}}}
    write(buffer, steps(terminated=LAST, truncated=NEVER, **others))
    assert column(buffer, "reward") == RIGHT


def test_a_warning_that_is_an_error_stores_nothing_and_fixes_no_fields():
    buffer = rm.Buffer(**N_STEP)
    with pytest.raises(rm.DataWarning):
        buffer.extend(steps(terminals=LAST))
    buffer.extend(steps(terminated=LAST))
    assert column(buffer, "reward") == RIGHT

    buffer = rm.Buffer(**N_STEP)
    first, second = (row(steps(terminals=LAST), time) for time in (1, 2))
    buffer.add(first)
    with pytest.raises(rm.DataWarning):
        buffer.add(second)
    buffer.end_episode()
    assert column(buffer, "reward") == [1]


SECOND = [False, False, False, True]


@pytest.mark.parametrize(
    ("flags", "roles", "cure", "cured"),
    [
        ({"done": LAST, "timeouts": SECOND}, {}, "truncated: timeouts", None),
        ({"done": LAST, "terminal": [0, 1, 0, 0]}, {}, "terminated: terminal", None),
        (
            {"is_last": LAST, "is_terminal": [0, 1, 0, 0]},
            {"done": "is_last"},
            "done: is_last, terminated: is_terminal",
            None,
        ),
        ({"truncated": LAST, "terminal": [0, 1, 0, 0]}, {}, "terminated: terminal", None),
        ({"done": LAST, "masks": [1, 0, 1, 1]}, {}, "Add a flag", {"terminated": [0, 1, 0, 0]}),
        (
            {"terminated": LAST, "truncated": NEVER, "timeouts": SECOND},
            {},
            "set truncated",
            {"terminated": [0, 1, 0, 0], "truncated": SECOND},
        ),
    ],
)
def test_a_field_that_shows_the_other_kind_of_end_is_told_a_cure(flags, roles, cure, cured):
    """The first episode terminates, and the second reaches a time limit."""
    fields = {"masks": {"nStep": "last"}} if "masks" in flags else {}
    with told(f"disagree.*{cure}"):
        rm.Buffer(**N_STEP, roles=roles, fields=fields).extend(steps(**flags))
    roles = roles if cured else dict(pair.split(": ") for pair in cure.split(", "))
    buffer = rm.Buffer(**N_STEP, roles=roles, fields=fields)
    buffer.extend(steps(**flags | (cured or {})))
    assert (column(buffer, "reward"), column(buffer, "discount")) == (RIGHT, [0, 0, 1, 1])


def test_a_mask_that_an_n_step_item_takes_from_its_first_step_is_told(write):
    masked = steps(done=LAST, masks=[1.0, 0.0, 1.0, 0.0])
    with told("'masks'.*nStep: last"):
        write(rm.Buffer(**N_STEP), masked)
    for rule, expected in (("last", [0, 0, 0, 0]), ("first", [1, 0, 1, 0])):
        buffer = rm.Buffer(**N_STEP, fields={"masks": {"nStep": rule}})
        write(buffer, masked)
        assert column(buffer, "masks") == expected


@pytest.mark.parametrize("frame", [(), (40, 40)], ids=["numbers", "frames"])
def test_a_reset_that_no_field_marks_is_told(frame):
    def play(buffer, ends):
        for episode, time in itertools.product((0, 100), range(10)):
            obs, following = (np.full(frame, episode + time + n, np.uint8) for n in (0, 1))
            buffer.add({"obs": obs, "next_obs": following, "reward": 1.0, "terminated": False})
            if ends and time == 9:
                buffer.end_episode()
        buffer.flush()

    with told("'next_obs'.*roles.*end_episode"):
        play(rm.Buffer(**N_STEP), ends=False)
    play(rm.Buffer(**N_STEP), ends=True)
    play(rm.Buffer(capacity=100), ends=False)
