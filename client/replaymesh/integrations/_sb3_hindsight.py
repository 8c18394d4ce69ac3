"""The parts of hindsight replay for Stable-Baselines3: its checks, its episodes and its goals."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

import replaymesh as rm
from replaymesh._recording.destination import Destination
from replaymesh._recording.results import numbers
from replaymesh.integrations import _spaces
from replaymesh.model.arrays import describe
from replaymesh.model.inference import declared
from replaymesh.model.values import decode_value, encode_value

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
#: The `fields` setting that the strategy `future` needs.
FUTURE_FIELDS = {f"obs.{ACHIEVED}": {"future": True}}
#: The fields that a step gains for the strategy `final`, and for `copy_info_dict`.
FINAL_GOAL, INFO = "final_goal", "info_dict"
_GOAL_PATH = ("obs", ACHIEVED)

#: One step of all environments, with a row for each.
Step = dict[str, Any]


def refuse_arguments(names: set[str]) -> None:
    if names:
        raise rm.InvalidInput(
            f"replay_buffer_kwargs has {sorted(names)}, and for hindsight replay takes only"
            " n_sampled_goal, goal_selection_strategy, copy_info_dict, handle_timeout_termination,"
            " buffer and timeout"
        )


def checked_strategy(given: Any) -> GoalSelectionStrategy:
    name = given.name if isinstance(given, GoalSelectionStrategy) else given
    name = name.strip().lower() if isinstance(name, str) else name
    if name == "episode":
        raise rm.InvalidInput(
            "goal_selection_strategy 'episode' is not supported, as a table draws no goals from"
            " earlier steps: use 'future' or 'final'"
        )
    if name not in ("future", "final"):
        raise rm.InvalidInput(f"goal_selection_strategy must be 'future' or 'final', got {given!r}")
    return GoalSelectionStrategy[name.upper()]


def check_space(space: Any) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if not {ACHIEVED, DESIRED} <= parts.keys():
        raise rm.InvalidInput(
            f"hindsight replay needs a Dict observation space with {ACHIEVED!r} and {DESIRED!r},"
            f" got {space}: for a task without goals, use ReplayBuffer"
        )
    if parts[ACHIEVED].shape != parts[DESIRED].shape:
        raise rm.InvalidInput(
            f"{ACHIEVED!r} takes the place of {DESIRED!r}, so they need one shape, got"
            f" {parts[ACHIEVED].shape} and {parts[DESIRED].shape}"
        )


def check_env(env: Any) -> None:
    if not isinstance(env, VecEnv):
        raise rm.InvalidInput(f"env must be a VecEnv, such as model.get_env(), got {describe(env)}")
    if not env.has_attr("compute_reward"):
        raise rm.InvalidInput(
            "hindsight replay needs an environment with compute_reward(achieved_goal,"
            " desired_goal, info), to give the rewards for new goals"
        )


def check_table(table: rm.Table, strategy: GoalSelectionStrategy) -> None:
    if (table.n_step or 1) > 1:
        raise rm.InvalidInput(
            f"table {table.name!r} has nStep {table.n_step}, and a new goal's reward can be"
            " computed for one step only: leave nStep out"
        )
    if strategy is GoalSelectionStrategy.FUTURE and not declared(table, _GOAL_PATH, {}).future:
        raise rm.InvalidInput(
            f"table {table.name!r} draws no future goals: give it fields={FUTURE_FIELDS}"
        )


def check_stored(destination: Destination, name: str, option: str) -> None:
    """Every step must have this field. An optional one would give zeros for others' steps."""
    table, schema = destination.buffer.settings, destination.schema()
    is_missing = schema is not None and all(field.path != (name,) for field in schema.fields)
    if is_missing or declared(table, (name,), {}).optional:
        raise rm.InvalidInput(
            f"{option} needs the field {name!r} in every step, and those of table {table.name!r}"
            f" {'lack' if is_missing else 'may lack'} it: leave {option} out, or use a table that"
            " only models with it write to"
        )


def encoded_infos(infos: Iterable[Mapping[Any, Any]]) -> np.ndarray:
    """As bytes, since the entries differ from step to step, and a table's fields cannot."""
    try:
        return np.array([encode_value(info) for info in infos], object)
    except rm.InvalidInput as error:
        raise rm.InvalidInput(
            f"copy_info_dict stores numbers, arrays, text and containers of them, and in info"
            f" {error}. Take that entry out in a wrapper"
        ) from None


def decoded_infos(column: np.ndarray) -> np.ndarray:
    return np.fromiter(map(decode_value, column), object, len(column))


def restarted(open_episodes: Sequence[Sequence[Step]], obs: Any) -> list[int]:
    """The environments whose open episode does not lead to `obs`."""
    waiting = [env for env, steps in enumerate(open_episodes) if steps]
    if not waiting:
        return []
    last = open_episodes[waiting[0]][-1]["next_obs"]
    equal = _spaces.flattened(_spaces.map_columns(_spaces.equal_rows, obs, last))
    goes_on = np.all(equal, axis=0)
    return [env for env in waiting if not goes_on[env]]


def columns_of(episodes: Mapping[int, Sequence[Step]], cut_as: str, with_final_goal: bool) -> Step:
    """These environments' episodes end to end. One that has not ended gets the flag `cut_as`."""
    envs = [env for env, steps in episodes.items() for _ in steps]
    lengths = [len(steps) for steps in episodes.values()]

    def column(*values: np.ndarray) -> np.ndarray:
        return np.array(
            [each[env] for each, env in zip(values, envs, strict=True)], values[0].dtype
        )

    columns: Step = _spaces.map_columns(column, *(s for steps in episodes.values() for s in steps))
    last = np.cumsum(lengths) - 1
    columns[cut_as][last] |= ~(columns["terminated"][last] | columns["truncated"][last])
    if with_final_goal:
        columns[FINAL_GOAL] = np.repeat(columns["next_obs"][ACHIEVED][last], lengths, axis=0)
    return columns


def rewards_for(env: VecEnv | None, achieved: np.ndarray, goals: np.ndarray, infos: Any) -> Any:
    """A column with the reward of each step, had it aimed at that goal."""
    if env is None:
        raise rm.InvalidInput(
            "the buffer has no environment to compute rewards: call set_env(model.get_env())"
        )
    # On copies, since the environment's code may write to its arguments.
    (rewards,) = env.env_method("compute_reward", achieved.copy(), goals.copy(), infos, indices=[0])
    column = numbers("what compute_reward returned", rewards)
    if column.size != len(goals):
        raise rm.InvalidInput(
            f"compute_reward was given {len(goals)} goals at once, and must return a reward for"
            f" each, got {describe(rewards)}: reduce over the last axis only"
        )
    return column.astype(np.float32).reshape(-1, 1)
