"""Classes to pass as `replay_buffer_class` to Stable-Baselines3's off-policy algorithms."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import replaymesh as rm
from replaymesh._recording import results
from replaymesh._recording.cautions import Cautions
from replaymesh._recording.destination import Destination, found_at
from replaymesh.integrations._extras import needs_extra
from replaymesh.model.arrays import describe, real_number, whole_number
from replaymesh.model.settings.table import holds_writers_back

with needs_extra("sb3"):
    import torch
    from gymnasium import spaces
    from stable_baselines3 import her
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    from replaymesh.integrations import _sb3_hindsight, _sb3_model, _spaces
    from replaymesh.integrations._sb3_hindsight import ACHIEVED, DESIRED, Step
    from replaymesh.integrations._sb3_source import PROBE_SECONDS, Copy, Source, joined, origin_of
    from replaymesh.integrations._sb3_values import (
        normalized,
        question_actions,
        question_priorities,
        shaped,
        typed,
    )

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

_DEFAULT_GAMMA = 0.99
#: A table that stays too small for this long has no other writer to wait for.
_GROWTH_SECONDS = 1.0


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Keeps the transitions in a ReplayMesh table, with the fields that `RecordSteps` writes.

    The algorithm passes the arguments up to `optimize_memory_usage`, which changes nothing here:
    `next_obs` takes no room anyway. The others come from its `replay_buffer_kwargs`.

    Args:
        handle_timeout_termination: Whether to bootstrap where a time limit ended the episode.
        buffer: An in-process or a connected buffer, or a function that returns one, such as
            `rm.connect`. Its table decides the capacity and `nStep`. Default: a new in-process
            buffer of `buffer_size` transitions, drawn uniformly.
        n_steps, gamma: For n-step returns from that default buffer. Default: the model's.
        timeout: How long a call may wait for the buffer.
        unsupported: Refused by name.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        buffer: rm.Buffer | Callable[[], rm.Buffer] | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
        timeout: float | None = 60,
        **unsupported: Any,
    ) -> None:
        _sb3_model.refuse_arguments(set(unsupported))
        # Not the parent's __init__, which would allocate the arrays that this class replaces.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._timeout = timeout
        model = _sb3_model.model_in("_setup_model")
        run = self._run = _Run(whole_number("n_steps", n_steps, 1, 10_000))
        if buffer is None:
            self.buffer = rm.Buffer(
                capacity=buffer_size,
                sampler="uniform",
                **self._default_settings(model, n_steps, gamma),
                # The algorithm's `seed` has seeded NumPy by now.
                seed=int(np.random.randint(2**31)),
            )
        elif isinstance(buffer, rm.Buffer) and buffer.address is None:
            self.buffer = buffer
        elif isinstance(buffer, rm.Buffer) or callable(buffer):
            run.source = buffer if isinstance(buffer, Source) else Source(buffer)
            if model is not None and "buffer" in model.replay_buffer_kwargs:
                model.replay_buffer_kwargs = {**model.replay_buffer_kwargs, "buffer": run.source}
            # A model that is loaded to predict needs no buffer.
            if not _sb3_model.is_loading_a_model():
                self.buffer = run.source(timeout)
        else:
            raise rm.InvalidInput(
                "buffer must be a buffer, or a function that returns one such as rm.connect,"
                f" got {describe(buffer)}"
            )
        if model is not None and run.destination is not None:
            self._compare_with(model)
        run.cautions.issue()

    def _default_settings(self, model: Any, n_steps: int, gamma: float) -> dict[str, Any]:
        if model is not None:
            given = model.replay_buffer_kwargs
            n_steps = model.n_steps if n_steps == 1 and "n_steps" not in given else n_steps
            gamma = model.gamma if gamma == _DEFAULT_GAMMA and "gamma" not in given else gamma
        return {"n_step": None if n_steps == 1 else n_steps, "gamma": gamma}

    def _check_goals(self, table: rm.Table) -> None:
        _sb3_model.refuse_futures(table)

    def _compare_with(self, model: Any) -> None:
        _sb3_model.compare_returns(self.buffer.settings, model, self._run.cautions)

    def _use(self, buffer: rm.Buffer) -> None:
        run, destination = self._run, Destination(buffer, self._timeout)
        _sb3_model.check_table(buffer.settings, run.n_steps, run.cautions)
        self._check_goals(buffer.settings)
        self._start_anew(self._timeout)
        run.destination, self.buffer_size = destination, buffer.settings.capacity

    #: The ReplayMesh buffer. That of a loaded model connects when it is first needed.
    buffer: rm.Buffer = property(lambda self: self._destination.buffer, _use)  # type: ignore[assignment]

    @property
    def _destination(self) -> Destination:
        run = self._run
        if run.destination is None and run.source is not None:
            self.buffer = run.source(self._timeout)
        assert run.destination is not None
        return run.destination

    # --- Writing ---

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        run, destination = self._run, self._destination
        if (
            isinstance(infos, Mapping)
            or not isinstance(infos, Collection)
            or not all(isinstance(info, Mapping) for info in infos)
        ):
            raise rm.InvalidInput(
                f"infos must be a list with a dict for each environment, got {describe(infos)}"
            )
        if not run.knows_envs:
            # A saved buffer may go to a model with another number.
            self.n_envs, run.knows_envs = len(infos), True
        count = self.n_envs
        obs = typed(self.observation_space, obs, "obs", count)
        next_obs = typed(self.observation_space, next_obs, "next_obs", count)
        done = results.flags("done", done, count).ravel()
        timed_out = [info.get("TimeLimit.truncated", False) for info in infos]
        truncated = results.flags("infos", timed_out, count).ravel()
        truncated &= done & bool(self.handle_timeout_termination)
        step = {
            "obs": obs,
            "action": typed(self.action_space, action, "action", count),
            "reward": shaped(results.numbers("reward", reward), "reward", (count,)).astype(
                np.float32
            ),
            "next_obs": next_obs,
            "terminated": done & ~truncated,
            "truncated": truncated,
        }
        with self._explaining_waits():
            self._store(destination, step, infos)
        if not run.may_train and (model := _sb3_model.model_in("_store_transition")):
            self._postpone_training(model)
        run.cautions.issue()

    def _store(self, destination: Destination, step: Step, infos: list[dict[str, Any]]) -> None:
        run = self._run
        if run.writer is None:
            run.writer = self.buffer.writer(num_envs=self.n_envs, timeout=self._timeout)
        if self.buffer.settings.n_step is not None:
            self._end_abandoned_episodes(run.writer, step["obs"], step["next_obs"])
        run.writer.add(destination.renamed(step))
        run.is_flushed, run.added = False, run.added + self.n_envs

    def _end_abandoned_episodes(self, writer: rm.Writer, obs: Any, next_obs: Any) -> None:
        """A new `learn` resets the environments unannounced. No return may reach across that."""
        last, self._run.last_next_obs = self._run.last_next_obs, next_obs
        if last is not None:
            equal = _spaces.flattened(_spaces.map_columns(_spaces.equal_rows, obs, last))
            if (jumped := ~np.all(equal, axis=0)).any():
                writer.end_episode(mask=jumped)

    def _postpone_training(self, model: Any) -> None:
        """The model collects and trains in turns, so it would wait for its own steps for ever."""
        run, table = self._run, self.buffer.settings
        is_first = run.learning_starts is None
        if not is_first:
            model.learning_starts = run.learning_starts
        if model.num_timesteps <= model.learning_starts or model.gradient_steps == 0:
            return
        needed = _sb3_model.items_needed(table, model.batch_size)
        if run.added >= needed or self._holds(needed, waits_for_others=is_first):
            run.may_train, run.learning_starts = True, None
            return
        reason, cure = self._why_no_batch(needed)
        run.cautions.add(
            "learning_starts",
            f"table {table.name!r} gives no batch until {reason}, so the model goes on collecting"
            f" beyond its learning_starts of {model.learning_starts}: raise that{cure}",
        )
        run.learning_starts, model.learning_starts = model.learning_starts, model.num_timesteps

    def _why_no_batch(self, needed: int) -> tuple[str, str]:
        setting = "minSize" if needed == self.buffer.settings.min_size else "batch_size"
        return f"it holds {needed} items", f", or lower {setting}"

    def _holds(self, needed: int, waits_for_others: bool) -> bool:
        self.flush()
        start, before, size = time.monotonic(), -1, len(self.buffer)
        while waits_for_others and before < size < needed:
            if self._timeout is not None and time.monotonic() - start > self._timeout:
                break
            time.sleep(_GROWTH_SECONDS)
            before, size = size, len(self.buffer)
        return size >= needed

    def flush(self) -> None:
        """Wait until the buffer holds every complete transition. `sample` does this first."""
        run = self._run
        if run.writer is not None and not run.is_flushed:
            with self._explaining_waits():
                run.writer.flush(timeout=self._timeout)
            run.is_flushed = True

    def _complete_transitions(self) -> None:
        """Give the latest steps returns over fewer than `nStep`, as the library does."""
        if self._run.writer is not None and self.buffer.settings.n_step is not None:
            self._run.writer.end_episode()
            self._run.is_flushed = False
        self.flush()

    @contextlib.contextmanager
    def _explaining_waits(self) -> Iterator[None]:
        try:
            yield
        except rm.Timeout as error:
            table = self.buffer.settings
            if not holds_writers_back(table) and table.max_times_sampled is None:
                raise
            raise rm.Timeout(
                f"{error}. The model collects and trains in turns, so only other programs can end"
                " this wait: without them, leave samplesPerInsert and maxTimesSampled out"
            ) from None

    # --- Drawing ---

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        run, table = self._run, self.buffer.settings
        self.flush()
        if model := _sb3_model.model_in("train"):
            self._compare_with(model)
        if not run.has_drawn and len(self.buffer) < _sb3_model.items_needed(table, batch_size):
            self._prepare_first_batch()
        with self._explaining_waits():
            batch = self.buffer.sample(batch_size, timeout=self._timeout)
        run.has_drawn = True

        def field(name: str) -> Any:
            path = self._destination.path_of(name)
            if (found := found_at(batch.data, path)) is None:
                raise rm.InvalidInput(
                    f"table {table.name!r} has no field {path!r}, only {list(batch)}: its writers"
                    " must use the fields of RecordSteps, or its roles must name theirs"
                )
            return found

        def column(name: str) -> np.ndarray:
            return shaped(field(name), name, (batch_size, 1)).astype(np.float32, copy=False)

        action = shaped(field("action"), "action", (batch_size, self.action_dim))
        obs, next_obs = (self._shaped_obs(field(name), batch_size) for name in ("obs", "next_obs"))
        rewards = self._relabel(obs, next_obs, column("reward"), field)
        samples = {
            "observations": self._observations(obs, env),
            "actions": self._tensor(
                action.astype(self._maybe_cast_dtype(action.dtype), copy=False)
            ),
            "next_observations": self._observations(next_obs, env),
            "dones": self._tensor(column("terminated")),
            "rewards": self._tensor(normalized(rewards, table, env, run.cautions)),
        }
        if table.n_step is not None:
            samples["discounts"] = self._tensor(column("discount"))
        question_priorities(batch, table, run.cautions)
        if model and isinstance(self.action_space, spaces.Box):
            question_actions(action, table, run.cautions)
        run.cautions.issue()
        if isinstance(self.observation_space, spaces.Dict):
            return type_aliases.DictReplayBufferSamples(**samples)
        return type_aliases.ReplayBufferSamples(**samples)

    def _prepare_first_batch(self) -> None:
        """For a table that does not hold enough."""
        self._complete_transitions()

    def _relabel(
        self, obs: Any, next_obs: Any, rewards: np.ndarray, field: Callable[[str], Any]
    ) -> np.ndarray:
        """May change the goals in `obs` and `next_obs`, and returns the rewards for them."""
        return rewards

    def _shaped_obs(self, obs: Any, rows: int) -> Any:
        if isinstance(self.obs_shape, dict):
            return {
                key: shaped(found_at(obs, key), f"obs.{key}", (rows, *shape))
                for key, shape in self.obs_shape.items()
            }
        return shaped(obs, "obs", (rows, *self.obs_shape))

    def _observations(self, obs: Any, env: VecNormalize | None) -> Any:
        return _spaces.map_columns(self._tensor, self._normalize_obs(obs, env))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return self.to_torch(array, copy=False)

    def size(self) -> int:
        """The transitions in the table for each environment, as Stable-Baselines3 counts them."""
        self.flush()
        return int(len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Empty the table, also of what others wrote."""
        self._start_anew(self._timeout)
        self.buffer.clear()

    def _start_anew(self, timeout: float | None) -> None:
        run = self._run
        writer, run.writer, run.last_next_obs = run.writer, None, None
        run.added, run.may_train, run.has_drawn, run.knows_envs = 0, False, False, False
        if writer is not None:
            writer.close(timeout=timeout)

    # --- Saving and loading ---

    def __getstate__(self) -> dict[str, Any]:
        self._complete_transitions()
        buffer = self.buffer
        state = {name: value for name, value in vars(self).items() if name != "_run"}
        if buffer.address is None:
            return {**state, "buffer": buffer}
        origin, copy = origin_of(buffer), Copy(buffer, self._timeout)
        for message in copy.warnings:
            self._run.cautions.add(message, message)
        self._run.cautions.issue()
        return {**state, "buffer": copy, "_origin": origin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved, origin = state.pop("buffer"), state.pop("_origin", None)
        for name in ("_writer", "_unflushed", "_last_next_obs"):  # Release 0.1.0 saved these.
            state.pop(name, None)
        self.__dict__.update(state)
        self._run = _Run(n_steps=1)
        self.buffer = saved
        model = _sb3_model.model_in("load_replay_buffer")
        earlier = getattr(model, "replay_buffer", None)
        run = earlier._run if isinstance(earlier, ReplayBuffer) else _Run(n_steps=1)
        if saved.address is None and earlier is not None and run.source is not None:
            with contextlib.suppress(rm.Closed, rm.Timeout):
                earlier._start_anew(PROBE_SECONDS)
            live = None if run.destination is None else run.destination.buffer
            self.buffer, has_saved_items = joined(
                saved, origin, live, run.source, self._timeout, self._run.cautions
            )
            self._run.source = run.source
            if not has_saved_items:
                self._forget_open_episodes()
        self._run.cautions.issue()

    def _forget_open_episodes(self) -> None:
        """This class keeps none: its writer does."""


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


class _Run:
    """What a `ReplayBuffer` has only in this process."""

    def __init__(self, n_steps: int) -> None:
        #: What the table's `nStep` must be, or 1 for any.
        self.n_steps = n_steps
        self.source: Source | None = None
        self.destination: Destination | None = None
        self.cautions = Cautions()
        self.writer: rm.Writer | None = None
        self.last_next_obs: Any = None
        self.added = 0
        self.is_flushed, self.may_train, self.has_drawn = True, False, False
        self.knows_envs = False
        #: The model's own, while training is postponed.
        self.learning_starts: int | None = None
