"""A table as a hindsight replay buffer of Stable-Baselines3."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv

import replaymesh as rm
from replaymesh._recording.destination import Destination
from replaymesh.integrations import _sb3_hindsight, _sb3_model
from replaymesh.integrations._sb3_buffer import ReplayBuffer
from replaymesh.integrations._sb3_hindsight import ACHIEVED, DESIRED, Step
from replaymesh.integrations._sb3_values import shaped
from replaymesh.model.arrays import real_number


# The algorithms pass `env`, and call `set_env`, only if the class derives from their own.
class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):  # type: ignore[misc]
    """Hindsight replay: most rows of a batch get a goal that their episode went on to achieve.

    An episode stays in this object until it ends, and then goes to the table whole. So a saved
    buffer has the open episodes, and saving does not cut them short.

    Args:
        env: The `VecEnv` whose `compute_reward` rates the new goals. The algorithm passes it.
        n_sampled_goal: How many rows get a new goal for each that keeps its own.
        goal_selection_strategy: "future" or "final".
        copy_info_dict: Whether to store each step's `info`, and pass it to `compute_reward`.
        buffer: As for `ReplayBuffer`. For "future", its table needs
            `fields={"obs.achieved_goal": {"future": True}}`.
        unsupported: Refused by name.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        buffer: rm.Buffer | Callable[[], rm.Buffer] | None = None,
        timeout: float | None = 60,
        **unsupported: Any,
    ) -> None:
        _sb3_hindsight.refuse_arguments(set(unsupported))
        _sb3_hindsight.check_space(observation_space)
        self.her_ratio = 1 - 1 / (real_number("n_sampled_goal", n_sampled_goal) + 1)
        self.n_sampled_goal, self.copy_info_dict = n_sampled_goal, copy_info_dict
        self.goal_selection_strategy = _sb3_hindsight.checked_strategy(goal_selection_strategy)
        self.env: VecEnv | None = None
        if env is not None:
            self.set_env(env)
        #: For each environment, the steps since its episode began.
        self._open: list[list[Step]] = []
        self._made_its_buffer = buffer is None
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            buffer=buffer,
            timeout=timeout,
        )

    def set_env(self, env: VecEnv) -> None:
        _sb3_hindsight.check_env(env)
        self.env = env

    @property
    def _is_final(self) -> bool:
        return self.goal_selection_strategy is her.GoalSelectionStrategy.FINAL

    def _default_settings(self, model: Any, n_steps: int, gamma: float) -> dict[str, Any]:
        return {} if self._is_final else {"fields": _sb3_hindsight.FUTURE_FIELDS}

    def _check_goals(self, table: rm.Table) -> None:
        _sb3_hindsight.check_table(table, self.goal_selection_strategy)

    def _check_stored(self) -> None:
        if self._is_final:
            option = "goal_selection_strategy 'final'"
            _sb3_hindsight.check_stored(self._destination, _sb3_hindsight.FINAL_GOAL, option)
        if self.copy_info_dict:
            _sb3_hindsight.check_stored(self._destination, _sb3_hindsight.INFO, "copy_info_dict")

    def _compare_with(self, model: Any) -> None:
        if model.n_steps != 1:
            raise rm.InvalidInput(
                f"the model's n_steps is {model.n_steps}, and a new goal's reward can be computed"
                " for one step only: leave n_steps out"
            )
        super()._compare_with(model)

    # --- Writing ---

    def _store(self, destination: Destination, step: Step, infos: list[dict[str, Any]]) -> None:
        if self.copy_info_dict:
            step[_sb3_hindsight.INFO] = _sb3_hindsight.encoded_infos(infos)
        if len(self._open) != self.n_envs:
            self._cut(range(len(self._open)), "truncated")
            self._open = [[] for _ in range(self.n_envs)]
        # A new `learn` resets the environments unannounced. No goal may come from beyond that.
        if restarted := _sb3_hindsight.restarted(self._open, step["obs"]):
            self._cut(restarted, "truncated")
            if not _sb3_model.model_in("_store_transition"):
                self._run.cautions.add(
                    "restarted",
                    "obs differs from the next_obs before it, so that episode was truncated: after"
                    " a reset in mid-episode, call truncate_last_trajectory()",
                )
        ends = step["terminated"] | step["truncated"]
        for env, steps in enumerate(self._open):
            if not ends[env] and len(steps) + 1 >= self.buffer_size:
                ends[env] = True
                self._run.cautions.add(
                    "endless",
                    f"an episode has reached the buffer's size of {self.buffer_size} steps, and was"
                    " truncated there: give the environment a time limit",
                )
        ended = ends.nonzero()[0].tolist()
        self._write({env: [*self._open[env], step] for env in ended}, "truncated")
        for env, steps in enumerate(self._open):
            if not ends[env]:
                steps.append(step)

    def _cut(self, envs: Iterable[int], flag: str) -> None:
        self._write({env: self._open[env] for env in envs if self._open[env]}, flag)

    def _write(self, episodes: dict[int, list[Step]], cut_as: str) -> None:
        """In one call, so that an error stores none of them."""
        if not episodes:
            return
        run, destination = self._run, self._destination
        if run.writer is None:
            self._check_stored()
            run.writer = self.buffer.writer(timeout=self._timeout)
        columns = _sb3_hindsight.columns_of(episodes, cut_as, self._is_final)
        run.writer.extend(destination.renamed(columns))
        run.is_flushed, run.added = False, run.added + len(columns["reward"])
        for env in episodes:
            self._open[env] = []

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as a time limit would, and store them."""
        flag = "truncated" if self.handle_timeout_termination else "terminated"
        with self._explaining_waits():
            self._cut(range(len(self._open)), flag)
        self.flush()

    def _why_no_batch(self, needed: int) -> tuple[str, str]:
        if needed == 1:
            return "an episode has ended", " above the steps of one episode in each environment"
        reason, cure = super()._why_no_batch(needed)
        return f"{reason} of episodes that have ended", cure

    # --- Drawing ---

    def _prepare_first_batch(self) -> None:
        if self._made_its_buffer and self.buffer.address is None and not len(self.buffer):
            raise rm.InvalidInput(
                "there is nothing to draw until an episode has ended: add more steps, or call"
                " truncate_last_trajectory()"
            )

    def _relabel(
        self, obs: Any, next_obs: Any, rewards: np.ndarray, field: Callable[[str], Any]
    ) -> np.ndarray:
        # Rows come in random order, so the last ones are as good as any.
        if (kept := len(rewards) - int(self.her_ratio * len(rewards))) == len(rewards):
            return rewards
        self._check_stored()
        path = _sb3_hindsight.FINAL_GOAL if self._is_final else f"future_obs.{ACHIEVED}"
        goals = shaped(field(path), path, obs[DESIRED].shape)[kept:]
        infos: Any = [{} for _ in goals]
        if self.copy_info_dict:
            infos = _sb3_hindsight.decoded_infos(field(_sb3_hindsight.INFO)[kept:])
        new_rewards = _sb3_hindsight.rewards_for(self.env, next_obs[ACHIEVED][kept:], goals, infos)
        for each in (obs, next_obs):
            each[DESIRED] = np.concatenate([each[DESIRED][:kept], goals])
        return np.concatenate([rewards[:kept], new_rewards])

    def size(self) -> int:
        """The transitions for each environment, with those of the open episodes."""
        self.flush()
        steps = len(self.buffer) + sum(map(len, self._open))
        return int(min(steps, self.buffer_size) // self.n_envs)

    def reset(self) -> None:
        """Empty the table, also of what others wrote, and drop the open episodes."""
        super().reset()
        self._forget_open_episodes()

    def _forget_open_episodes(self) -> None:
        self._open = []

    def __getstate__(self) -> dict[str, Any]:
        """Without the environment, which `load_replay_buffer` sets again."""
        return {**super().__getstate__(), "env": None}
