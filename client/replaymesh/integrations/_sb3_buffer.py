"""A table as a replay buffer of Stable-Baselines3."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers, type_aliases
from stable_baselines3.common.vec_env import VecNormalize

import replaymesh as rm
from replaymesh._recording import results
from replaymesh._recording.cautions import Cautions
from replaymesh._recording.destination import Destination, found_at
from replaymesh.integrations import _sb3_model, _spaces
from replaymesh.integrations._sb3_hindsight import Step
from replaymesh.integrations._sb3_source import PROBE_SECONDS, Copy, Source, joined, origin_of
from replaymesh.integrations._sb3_values import (
    normalized,
    question_actions,
    question_priorities,
    shaped,
    typed,
)
from replaymesh.model.arrays import describe, whole_number
from replaymesh.model.settings.table import holds_writers_back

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
