"""What the Gymnasium wrappers store for entries of `info`, and for every kind of space."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import replaymesh as rm
from replaymesh.integrations.gymnasium import RecordSteps, RecordVectorSteps
from tests.integrations.walkers import Quirky, Walker, everything, run, walkers

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")
MODES = ["NextStep", "SameStep"]


def info_and_steps(buffer):
    """The field `info`, each step's number within its episode, and whether it was the last."""
    batch = everything(buffer)
    return batch["info"], batch["reward"], batch["terminated"] | batch["truncated"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lengths", [(1,), (3, 3), (2, 3, 5)])
def test_a_key_that_resets_lack_is_stored(any_buffer, lengths, mode):
    buffer, inner = (
        any_buffer(capacity=100),
        walkers(mode, lengths, info=lambda n, _: {"cost": n % 10 / 2}),
    )
    run(RecordVectorSteps(inner, buffer, info_keys=["cost"]))
    info, t, _ = info_and_steps(buffer)
    assert len(t) == sum(len(env.seen) for env in inner.envs)
    assert info["cost"].tolist() == (t / 2).tolist()


DECLARED = {f"info.episode.{name}": {"optional": True, "dtype": "float32"} for name in "rlt"}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fields", [{}, DECLARED], ids=["undeclared", "declared"])
@pytest.mark.parametrize("where", ["round the vector", "as a list", "round each"])
def test_episode_statistics_are_the_true_returns(any_buffer, where, fields, mode):
    if where == "round each":
        envs = walkers(mode, kind=lambda n: gym.wrappers.RecordEpisodeStatistics(Walker(n)))
    else:
        envs = RecordEpisodeStatistics(walkers(mode))
    envs = DictInfoToList(envs) if where == "as a list" else envs
    buffer = any_buffer(capacity=100, fields=fields)
    run(RecordVectorSteps(envs, buffer, info_keys=["episode"]))
    info, t, ended = info_and_steps(buffer)
    assert ended.sum() > 8
    assert info["episode"]["r"].tolist() == (ended * t * (t + 1) / 2).tolist()
    assert info["episode"]["l"].tolist() == (ended * t).tolist()


def test_statistics_under_another_key_or_by_their_path():
    buffer = rm.Buffer(capacity=100)
    envs = RecordEpisodeStatistics(RecordEpisodeStatistics(walkers("SameStep"), stats_key="own"))
    run(RecordVectorSteps(envs, buffer, info_keys=["own", "episode.l"]))
    info, t, ended = info_and_steps(buffer)
    assert info["own"]["l"].tolist() == info["episode.l"].tolist() == (ended * t).tolist()


def sparse_info(count, ended):
    t = count % 10
    info = {"deep": {"er": {"t": t}}, "near": np.float32(t) > 1, "TimeLimit.truncated": False}
    if t % 2:
        info |= {"name": f"step {t}", "place": np.full(2, t), "list": [t, -t], "pair": (t, t)}
        info["deep"]["odd"] = torch.tensor(t)
    if t == 2:
        info["bump"] = 0.25
    return {**info, "is_success": True} if ended else info


def without_masks(info):
    if not isinstance(info, dict):
        return info
    return {key: without_masks(value) for key, value in info.items() if key[0] != "_"}


def as_gymnasium_0_29(info):
    if "final_info" not in info:
        return info
    finals = DictInfoToList(walkers("SameStep"))._convert_info_to_list(info["final_info"])
    rows = [row if has else None for row, has in zip(finals, info["_final_info"], strict=True)]
    return {**info, "final_info": np.array(rows, object)}


def quirky(mode, change_info, **reset_info):
    inner = walkers(mode, info=sparse_info, reset_info={"deep": {"start": 1}, **reset_info})
    return Quirky(inner, lambda *r: (*r[:4], change_info(r[4])), {"autoreset_mode": mode})


SHAPES_OF_INFO = {
    "next step": lambda: walkers("NextStep", info=sparse_info, reset_info={"bump": 9.0}),
    "same step": lambda: walkers("SameStep", info=sparse_info, reset_info={"bump": 9.0}),
    "lists": lambda: DictInfoToList(walkers("SameStep", info=sparse_info)),
    "no masks": lambda: quirky("NextStep", without_masks),
    "final_info as rows": lambda: quirky("SameStep", as_gymnasium_0_29),
    "one environment": None,
}
KEYS = [
    "deep",
    "near",
    "TimeLimit.truncated",
    "name",
    "place",
    "list",
    "pair",
    "bump",
    "is_success",
]


@pytest.mark.parametrize("shape", SHAPES_OF_INFO)
def test_entries_that_come_and_go_are_zeros_where_absent(any_buffer, shape):
    buffer = any_buffer(capacity=100)
    if make := SHAPES_OF_INFO[shape]:
        run(RecordVectorSteps(make(), buffer, info_keys=KEYS))
    else:
        env = RecordSteps(gym.wrappers.Autoreset(Walker(5, sparse_info)), buffer, info_keys=KEYS)
        env.reset()
        for _ in range(14):
            env.step(0)
        env.close()
    info, t, ended = info_and_steps(buffer)
    odd = t % 2 * t
    assert info["deep"].keys() == {"er", "odd"}
    assert info["deep"]["er"]["t"].tolist() == t.tolist()
    assert info["near"].tolist() == (t > 1).tolist()
    assert info["name"].tolist() == [f"step {n:.0f}" if n else "" for n in odd]
    for column in (info["deep"]["odd"], info["place"][:, 1], -info["list"][:, 1]):
        assert column.tolist() == odd.tolist()
    assert (info["pair"][:, 1] if make else info["pair"][1]).tolist() == odd.tolist()
    assert info["bump"].tolist() == ((t == 2) / 4).tolist()
    assert info["is_success"].tolist() == ended.tolist()


def test_an_entry_that_may_be_the_resets_is_told():
    with pytest.warns(rm.DataWarning, match="'bump' is missing from final_info"):
        run(
            RecordVectorSteps(
                quirky("SameStep", dict, bump=9.0), rm.Buffer(capacity=99), info_keys=["bump"]
            )
        )


def test_one_value_for_the_whole_vector_goes_to_each_environment():
    buffer = rm.Buffer(capacity=100)
    envs = quirky("NextStep", lambda _: {"log": {"level": torch.tensor(4), "task": "lift"}})
    run(RecordVectorSteps(envs, buffer, info_keys=["log"]))
    log = everything(buffer)["info"]["log"]
    assert (set(log["level"]), set(log["task"])) == ({4}, {"lift"})


def late_info(_, ended):
    return {"goal": {"at": np.ones(2), "name": "door"}} if ended else {}


def test_a_late_entry_that_is_no_number_needs_a_declaration_or_an_earlier_writer(any_buffer):
    def record(buffer, length):
        run(
            RecordVectorSteps(
                walkers("SameStep", [length], info=late_info), buffer, info_keys=["goal"]
            )
        )

    with pytest.raises(rm.InvalidInput, match=r"declare the dtype and shape of 'info\.goal\.at'"):
        record(any_buffer(capacity=100), 3)

    fields = {
        "info.goal.at": {"dtype": "float32", "shape": [2]},
        "info.goal.name": {"dtype": "str"},
    }
    declared, written = any_buffer(capacity=100, fields=fields), any_buffer(capacity=100)
    record(written, 1)
    for buffer in (declared, written):
        record(buffer, 3)
        info, _, ended = info_and_steps(buffer)
        assert info["goal"]["at"][:, 0].tolist() == ended.tolist()
        assert info["goal"]["name"].tolist() == ["door" * int(last) for last in ended]


def test_a_key_that_never_comes_is_told():
    envs = walkers("NextStep", info=lambda *_: {"cost": 1})
    with pytest.warns(rm.DataWarning, match="key 'cots'.*spelling"):
        run(RecordVectorSteps(envs, rm.Buffer(capacity=100), info_keys=["cots"]))


BOX, DIGIT = spaces.Box(0, 1, (2,)), spaces.Discrete(9)
SPACES = {
    "text": spaces.Text(5, min_length=0),
    "sequence": spaces.Sequence(DIGIT),
    "stacked": spaces.Sequence(BOX, stack=True),
    "records": spaces.Sequence(spaces.Dict(at=BOX, kind=spaces.Tuple([DIGIT, DIGIT]))),
    "stacked records": spaces.Sequence(spaces.Dict(at=BOX, kind=DIGIT), stack=True),
    "graph": spaces.Graph(BOX, DIGIT),
    "nodes": spaces.Graph(DIGIT, None),
    "one of": spaces.OneOf([DIGIT, BOX, spaces.Text(3), spaces.Sequence(DIGIT)]),
    "nested": spaces.Tuple([spaces.Text(3), spaces.Dict(ids=spaces.Sequence(DIGIT)), BOX]),
}


class Sampling(Walker):
    """Also shows a sample of each of `SPACES`."""

    observation_space = spaces.Dict(count=Walker.observation_space, **SPACES)
    action_space = spaces.Dict(say=spaces.Text(4), pick=spaces.Sequence(DIGIT))

    def __init__(self, length):
        super().__init__(length)
        self.shown, self.taken = {}, {}

    def observe(self):
        obs = {**self.observation_space.sample(), "count": super().observe()}
        obs["graph"] = SPACES["graph"].sample(num_nodes=1 + self.count % 3)
        if self.count % 10 == 0:
            obs |= {"sequence": (), "records": (), "stacked": np.zeros((0, 2), np.float32)}
        self.shown[self.count] = obs
        return obs

    def step(self, action):
        self.taken[self.count] = action
        return super().step(action)


def row_of(value, row):
    if isinstance(value, dict):
        return {key: row_of(part, row) for key, part in value.items()}
    return tuple(row_of(part, row) for part in value) if isinstance(value, tuple) else value[row]


def assert_is_stored_as_the_manual_says(stored, obs):
    records, graph, (index, value) = obs["records"], obs["graph"], obs["one of"]
    values = [0, np.zeros(2), "", []]
    values[index] = list(value) if index == 3 else value
    expected = obs | {
        "sequence": list(obs["sequence"]),
        "records": {
            "at": np.reshape([record["at"] for record in records], (-1, 2)),
            "kind": tuple([record["kind"][n] for record in records] for n in (0, 1)),
        },
        "graph": {
            "nodes": graph.nodes,
            "edges": [] if graph.edges is None else graph.edges,
            "edge_links": np.zeros((0, 2)) if graph.edges is None else graph.edge_links,
        },
        "nodes": {"nodes": obs["nodes"].nodes, "edge_links": np.zeros((0, 2))},
        "one of": {"index": index, "values": tuple(values)},
    }
    np.testing.assert_equal(stored, expected)


@pytest.mark.parametrize("mode", [*MODES, "one environment"])
def test_every_kind_of_space_is_stored(any_buffer, mode):
    buffer = any_buffer(capacity=1000)
    if mode in MODES:
        inner = walkers(mode, kind=Sampling)
        env, played = RecordVectorSteps(inner, buffer), inner.envs
    else:
        played = [Sampling(3)]
        env = RecordSteps(gym.wrappers.Autoreset(played[0]), buffer)
    Sampling.observation_space.seed(0)
    env.action_space.seed(0)
    env.reset()
    for _ in range(20):
        env.step(env.action_space.sample())
    env.close()

    batch = everything(buffer)
    shown = {count: obs for each in played for count, obs in each.shown.items()}
    taken = {count: action for each in played for count, action in each.taken.items()}
    assert batch["obs"]["count"][:, 0].tolist() == sorted(taken)
    assert set(batch["obs"]["one of"]["index"]) == {0, 1, 2, 3}
    for row, count in enumerate(sorted(taken)):
        assert_is_stored_as_the_manual_says(row_of(batch["obs"], row), shown[count])
        assert_is_stored_as_the_manual_says(row_of(batch["next_obs"], row), shown[count + 1])
        np.testing.assert_equal(row_of(batch["action"], row), taken[count])


def test_a_table_with_undeclared_ragged_fields_is_saved_and_loaded(any_buffer, tmp_path):
    buffer, other = any_buffer(capacity=100), any_buffer(capacity=100)
    env = RecordSteps(Sampling(3), buffer)
    env.reset()
    env.step({"say": "hi", "pick": [4, 5, 6]})
    env.close()
    buffer.save(tmp_path / "archive")
    other.load(tmp_path / "archive")
    assert other.sample(1)["action"]["pick"][0].tolist() == [4, 5, 6]


Pair = collections.namedtuple("Pair", "count more")
DICT = spaces.Dict(count=Walker.observation_space, more=DIGIT)
TUPLE = spaces.Tuple([Walker.observation_space, DIGIT])


def reshaped(space, convert):
    class Reshaped(Quirky):
        single_observation_space = space

        def reset(self, **_):
            return convert(super().reset()[0]), {}

    def change(obs, *rest):
        info = {"final_obs": convert(obs - 1)} if rest[3] else {}
        return convert(obs), *rest[:3], info

    return Reshaped(walkers("SameStep", [3, 5]), change, {"autoreset_mode": "SameStep"})


@pytest.mark.parametrize(
    ("space", "convert"),
    [
        (DICT, lambda obs: {"count": torch.tensor(obs), "more": torch.tensor([7, 8])}),
        (DICT, lambda obs: [{"count": obs[0], "more": 7}, {"count": obs[1], "more": 8}]),
        (DICT, lambda obs: Pair(obs, [7, 8])),
        (TUPLE, lambda obs: Pair(obs, (7, 8))),
        (TUPLE, lambda obs: [obs, [7, 8]]),
        (TUPLE, lambda obs: [(obs[0], 7), (obs[1], 8)]),
    ],
)
def test_nested_observations_come_by_part_or_by_environment(space, convert):
    buffer = rm.Buffer(capacity=100)
    run(RecordVectorSteps(reshaped(space, convert), buffer), steps=3)
    (batch,) = buffer.scan()
    count, more = batch["next_obs"].values() if space is DICT else batch["next_obs"]
    found = sorted(zip(count[:, 0], more, strict=True))
    assert found == [(3011, 7), (3012, 7), (3019, 7), (5011, 8), (5012, 8), (5013, 8)]


def test_a_tuple_space_with_as_many_parts_as_environments_is_not_questioned(any_buffer):
    buffer = any_buffer(capacity=100)
    envs = RecordVectorSteps(gym.make_vec("Blackjack-v1", 3), buffer)
    first, _ = envs.reset(seed=0)
    envs.step([0, 0, 0])
    envs.close()
    obs = buffer.get(np.concatenate([batch.ids for batch in buffer.scan()]))["obs"]
    assert sorted(zip(*obs, strict=True)) == sorted(zip(*first, strict=True))


def test_observations_that_disagree_with_their_space_are_told():
    def record(**obs):
        envs = reshaped(DICT, lambda count: {"count": count, **obs})
        run(RecordVectorSteps(envs, rm.Buffer(capacity=100)), steps=1)

    with pytest.warns(rm.DataWarning, match="key 'mask', which its space lacks"):
        record(more=[1, 2], mask=[0, 1])
    with pytest.warns(rm.DataWarning, match="read as a tuple for each part"):
        pairs = reshaped(spaces.Tuple([DIGIT, DIGIT]), lambda _: [(1, 2), (3, 4)])
        run(RecordVectorSteps(pairs, rm.Buffer(capacity=100)), steps=1)
    with pytest.raises(rm.InvalidInput, match="obs needs the key 'more'"):
        record()
    with pytest.raises(rm.InvalidInput, match=r"obs\.more: 1\.5 does not fit"):
        record(more=[1, 1.5])
