"""Turns the results of `reset` and `step` into steps. One environment is a vector of one here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

import replaymesh as rm
from replaymesh._recording import infos, results
from replaymesh._recording.cautions import Cautions
from replaymesh._recording.destination import Destination
from replaymesh.integrations import _spaces
from replaymesh.integrations._autoreset import Conventions
from replaymesh.model.batch import map_leaves

Mask = NDArray[np.bool_]
Result = TypeVar("Result")
#: After this many steps, a key of `info_keys` that none has had is more likely wrong than rare.
_PATIENCE_FOR_KEYS = 10_000
_SET_MODE = "pass autoreset_mode='NextStep', 'SameStep' or 'Disabled' to the wrapper"


class Recorder:
    def __init__(
        self,
        buffer: rm.Buffer,
        observation_space: Any,
        action_space: Any,
        conventions: Conventions,
        info_keys: Any,
        num_envs: int | None,
        timeout: float | None,
    ) -> None:
        self._destination = Destination(buffer, timeout)
        self._observation_space, self._action_space = observation_space, action_space
        self._is_declared = False
        self._ragged = [
            *_spaces.ragged_paths(observation_space, "obs"),
            *_spaces.ragged_paths(action_space, "action"),
        ]
        self._info = infos.InfoFields(
            infos.checked_keys(info_keys), self._destination, conventions.statistics
        )
        self._writer = buffer.writer(num_envs=num_envs, timeout=timeout)
        self._conventions, self._mode = conventions, conventions.mode
        self._num_envs, self._count = num_envs, num_envs or 1
        self._cautions = Cautions()
        self._reader = _spaces.SpaceReader(self._cautions)
        self._extras: dict[str, Any] = {}
        self._obs: Any = None
        self._all = np.ones(self._count, bool)
        #: The environments whose episodes have ended, and that have not been reset since.
        self._ended = ~self._all
        #: The environments that may have moved on from `_obs` unseen, or None if none has.
        self._lost: Mask | None = None
        self._steps = 0
        #: The entries of `info` that resets have given, and those that ordinary steps have.
        self._reset_entries: set[infos.Keys] = set()
        self._step_entries: set[infos.Keys] = set()
        self._trusts_final_obs: set[int] = set()

    def annotate(self, fields: dict[str, Any]) -> None:
        if taken := results.OWN_FIELDS.intersection(fields):
            raise rm.InvalidInput(f"the wrapper writes {sorted(taken)} itself")
        self._extras.update(map_leaves(_copied, fields))

    def flush(self, timeout: float | None) -> None:
        self._writer.flush(timeout=timeout)

    def close(self) -> None:
        self._writer.close()
        self._info.report_unseen(self._cautions)
        self._cautions.issue()

    def reset(self, reset_environment: Callable[[], Result], mask: Mask) -> Result:
        """`mask` says which environments are asked to reset."""
        try:
            result = reset_environment()
        except BaseException:
            self._lose_track(mask)
            raise
        before, self._obs = self._obs, None
        try:
            shown, info = results.reset_result(result)
            obs = self._read(self._observation_space, shown, "obs")
            if before is not None and not mask.all() and not self._conventions.honours_masks:
                mask = self._with_those_that_moved(mask, before, obs)
        except BaseException:
            self._end_episodes(self._all)
            raise
        self._end_episodes(mask)
        self._obs, self._ended = obs, self._ended & ~mask
        if self._lost is not None:
            self._lost = lost if (lost := self._lost & ~mask).any() else None
        if self._info.keys:
            # A reset's entries are never stored, so they need not be fit for it.
            with contextlib.suppress(rm.InvalidInput):
                self._reset_entries.update(
                    infos.read_columns(self._of_all(info), self._info.keys, mask)
                )
        self._cautions.issue()
        return result

    def step(self, step_environment: Callable[[Any], Result], action: Any) -> Result:
        if self._obs is None:
            raise rm.InvalidInput(
                "call reset() before step(): the last observation has not been recorded"
            )
        # First, as an environment may clip in place.
        taken = self._read(self._action_space, action, "action")
        try:
            result = step_environment(action)
        except BaseException:
            self._lose_track(self._all)
            raise
        try:
            self._record(taken, result)
        except BaseException:
            # The environments have moved on, and no item may reach across the missing step.
            with contextlib.suppress(rm.Error):
                self._end_episodes(self._all)
            raise
        self._steps += 1
        if self._steps == _PATIENCE_FOR_KEYS:
            self._info.report_unseen(self._cautions)
        self._cautions.issue()
        return result

    def _lose_track(self, mask: Mask) -> None:
        """A call that raised, as for Ctrl-C, may have moved any of these environments."""
        self._lost = mask if self._lost is None else self._lost | mask
        self._ended = self._ended & ~mask
        with contextlib.suppress(rm.Error):
            self._end_episodes(mask)

    def _record(self, action: Any, result: Any) -> None:
        obs, self._obs = self._obs, None
        extras, self._extras = self._extras, {}
        shown, reward, terminated, truncated, info = results.step_result(result)
        terminated = results.flags("terminated", terminated, self._num_envs)
        truncated = results.flags("truncated", truncated, self._num_envs)
        ended = terminated.ravel() | truncated.ravel()
        was_ended, self._ended = self._ended, ended
        next_obs = self._obs = self._read(self._observation_space, shown, "obs")
        reward, info = results.rewards(reward, self._num_envs), self._of_all(info)

        stored, restarted, cut = self._all, None, None
        if was_ended.any():
            stored = self._real_steps(was_ended, ended, reward.reshape(self._count, -1))
        if self._lost is not None:
            stored, self._lost = stored & ~self._lost, None
            self._cautions.add(
                "lost",
                "the environment raised an error or was interrupted, and may have moved on unseen,"
                " so its episode was truncated and the step after that is not stored",
            )
        if ended.any() and self._restarts_at_once(info, ended):
            restarted, self._ended = ended, ~self._all
            next_obs, unknown = self._true_next_obs(obs, info, ended)
            if (cut := unknown & ~terminated.ravel()).any():
                stored = stored & ~cut

        if stored is self._all or stored.any():
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            step |= {"terminated": terminated, "truncated": truncated}
            if self._info.keys:
                step["info"] = self._info.completed(
                    self._own_entries(info, stored, restarted), self._count
                )
            self._write(step, extras, None if stored is self._all else stored)
        if cut is not None and cut.any():
            self._end_episodes(cut)

    def _write(self, step: dict[str, Any], extras: dict[str, Any], mask: Mask | None) -> None:
        if self._num_envs is None:
            mask = None
            for name in step.keys() & {"obs", "action", "next_obs", "info"}:
                step[name] = _spaces.map_columns(lambda column: column[0], step[name])
        whole = self._destination.renamed(step | extras)
        if not self._is_declared:
            self._destination.declare(
                step, self._ragged, lambda trial: trial.writer(num_envs=self._num_envs).add(whole)
            )
            self._is_declared = True
        self._writer.add(whole, mask=mask)

    def _read(self, space: _spaces.Space, value: Any, path: str) -> Any:
        if self._num_envs is None:
            return self._reader.from_rows(space, [value], path)
        return self._reader.from_batch(space, value, path, self._num_envs)

    def _of_all(self, info: Any) -> Any:
        return [info] if self._num_envs is None else info

    def _end_episodes(self, mask: Mask) -> None:
        self._writer.end_episode(None if self._num_envs is None else mask)

    # --- From one episode to the next ---

    def _with_those_that_moved(self, mask: Mask, before: Any, obs: Any) -> Mask:
        equal = _spaces.flattened(_spaces.map_columns(_spaces.equal_rows, before, obs))
        moved = ~np.all(equal, axis=0) & ~mask
        if moved.any():
            self._cautions.add(
                "partial reset",
                "a reset of some environments changed the observations of others, so their episodes"
                " are truncated too: this vector environment seems to ignore the mask, so reset"
                " all of them, or use a SyncVectorEnv or an AsyncVectorEnv",
            )
        return np.asarray(mask | moved)

    def _real_steps(self, was_ended: Mask, ended: Mask, reward: np.ndarray) -> Mask:
        """In next-step mode, the step after an episode's end is only its reset."""
        is_certain = self._conventions.is_certain
        if self._mode is AutoresetMode.DISABLED or (self._mode is None and self._num_envs is None):
            if not is_certain:
                self._cautions.add(
                    "no reset",
                    "step() was called after an episode's end without reset(), and is stored as a"
                    " new episode's first: call reset(), or if the environment resets itself,"
                    f" {_SET_MODE}",
                )
            return self._all
        if self._mode is None:
            self._cautions.add(
                "no mode",
                "the environment's metadata has no autoreset_mode and its info no final_obs, so the"
                f" step after each episode's end is taken for a reset, and not stored: {_SET_MODE}",
            )
        elif not is_certain and (
            ended[was_ended].any()
            or (reward[was_ended].any() and not self._conventions.changes_rewards)
        ):
            self._cautions.add(
                "wrong mode",
                "the environment declares next-step autoreset, so the step after an episode's end"
                f" is not stored, but that step has a reward or ends an episode: {_SET_MODE}",
            )
        return ~was_ended

    def _restarts_at_once(self, info: Any, ended: Mask) -> bool:
        """Whether what is shown at an episode's end already belongs to the next."""
        if self._mode is AutoresetMode.SAME_STEP or self._conventions.is_certain:
            return self._mode is AutoresetMode.SAME_STEP
        if self._mode is None:
            if self._final_obs(info, ended)[0]:
                self._mode = AutoresetMode.SAME_STEP
            return self._mode is not None
        with contextlib.suppress(rm.InvalidInput):
            indices, final = self._final_obs(info, ended)
            shown = _spaces.rows_at(self._obs, indices)
            if indices and not np.all(
                _spaces.flattened(_spaces.map_columns(_spaces.equal_rows, final, shown))
            ):
                self._cautions.add(
                    "wrong mode",
                    f"the environment declares the autoreset mode {self._mode.value}, but its info"
                    f" has another final observation than step() returned: {_SET_MODE}",
                )
        return False

    def _true_next_obs(self, obs: Any, info: Any, ended: Mask) -> tuple[Any, Mask]:
        """Also returns the environments that did not give their final observation."""
        indices, final = self._final_obs(info, ended)
        next_obs, unknown = self._obs, ended.copy()
        unknown[indices] = False
        if indices:
            next_obs = _spaces.with_rows(next_obs, indices, final)
            self._question_final_obs(obs, next_obs, indices)
        if others := unknown.nonzero()[0].tolist():
            next_obs = _spaces.with_rows(next_obs, others, _spaces.rows_at(obs, others))
            self._cautions.add(
                "no final obs",
                "the environment resets in an episode's last step and has no info['final_obs'], so"
                " a terminated step is stored with its own obs as next_obs, and a truncated one is"
                " left out: have the environment give final_obs",
            )
        return next_obs, unknown

    def _final_obs(self, info: Any, ended: Mask) -> tuple[list[int], Any]:
        """The environments that gave one, and the observations."""
        space, path = self._observation_space, "the final obs"
        if isinstance(info, Mapping):
            key = next((key for key in results.FINAL_OBS_KEYS if info.get(key) is not None), None)
            if key is None:
                return [], None
            value, indices = info[key], infos.mask_of(info, key, ended).nonzero()[0].tolist()
            if not self._reader.is_by_row(space, value, path, self._count):
                columns = self._reader.from_batch(space, value, path, None)
                places = self._places(
                    key, {len(each) for each in _spaces.flattened(columns)}, indices
                )
                return indices, _spaces.rows_at(columns, places)
            rows = [value[place] for place in self._places(key, {len(value)}, indices)]
        elif info is None:
            return [], None
        else:
            indices, each = ended.nonzero()[0].tolist(), infos.rows_of("info", info, self._count)
            rows = [results.final_obs_in(each[index]) for index in indices]
        given = {index: row for index, row in zip(indices, rows, strict=True) if row is not None}
        return [*given], self._reader.from_rows(space, [*given.values()], path) if given else None

    def _places(self, key: str, lengths: set[int], indices: list[int]) -> list[int]:
        if lengths == {self._count}:
            return indices
        if lengths == {len(indices)}:
            return list(range(len(indices)))
        raise rm.InvalidInput(
            f"info[{key!r}] needs a row for each of {self._count} environments, or for each one"
            f" that ended, got {max(lengths)}"
        )

    def _question_final_obs(self, obs: Any, next_obs: Any, indices: list[int]) -> None:
        if self._conventions.changes_observations and not self._conventions.is_certain:
            self._cautions.add(
                "raw final obs",
                "a vector wrapper changes observations, but not info['final_obs'], which is stored"
                " as next_obs at episodes' ends: wrap each environment instead, or use next-step"
                " autoreset",
            )
        columns = zip(*map(_spaces.flattened, (obs, next_obs, self._obs)), strict=True)
        for number, (before, final, first) in enumerate(columns):
            # Single integers are not overwritten in place, and are often equal by chance.
            if number in self._trusts_final_obs or isinstance(final, list) or final.ndim == 1:
                continue
            if not _spaces.equal_rows(final[indices], first[indices]).all():
                self._trusts_final_obs.add(number)
            elif not _spaces.equal_rows(final[indices], before[indices]).all():
                self._cautions.add(
                    "overwritten final obs",
                    "info['final_obs'] equals the next episode's first observation, and is stored"
                    " as next_obs: if the environment reuses its arrays, its reset has overwritten"
                    " the final one, so have it return copies",
                )

    def _own_entries(self, info: Any, stored: Mask, restarted: Mask | None) -> infos.Columns:
        """The entries of `info` that belong to the steps, and not to resets."""
        keys = self._info.keys
        final, has_final = (
            (None, ~self._all) if restarted is None else self._final_info(info, restarted)
        )
        columns = infos.read_columns(info, keys, stored & ~has_final)
        for entry in (columns.keys() & self._reset_entries) - self._step_entries:
            # Without masks, what only resets give shows as zeros for the other environments.
            values, present = columns[entry]
            is_filler = isinstance(values, np.ndarray) and not values[present].any()
            if is_filler and not present.all() and f"_{entry[0]}" not in info:
                del columns[entry]
        self._step_entries.update(columns)
        at_end = stored & has_final
        if not at_end.any():
            return columns
        own = infos.read_columns(final, keys, at_end)
        # Beside final_info is the reset's info, and whatever wrappers round the vector have added.
        outer = {} if self._conventions.is_bare else infos.read_columns(info, keys, at_end)
        for entry in outer.keys() & self._reset_entries:
            del outer[entry]
            if entry in self._step_entries and entry not in own:
                self._cautions.add(
                    f"final {entry}",
                    f"info entry {entry[0]!r} is missing from final_info, and the one beside it may"
                    " be the reset's, so 0 is stored: if a wrapper adds it, wrap each environment"
                    " instead of the vector",
                )
        for more in (own, outer):
            for entry, column in more.items():
                columns[entry] = (
                    infos.merged(columns[entry], column) if entry in columns else column
                )
        return columns

    def _final_info(self, info: Any, restarted: Mask) -> tuple[Any, Mask]:
        """Also returns the environments whose last step has its info there."""
        if isinstance(info, Mapping):
            final = info.get("final_info")
            return final, ~self._all if final is None else restarted
        each = [None] * self._count if info is None else infos.rows_of("info", info, self._count)
        final = [row.get("final_info") if isinstance(row, Mapping) else None for row in each]
        return final, restarted & [row is not None for row in final]


def _copied(leaf: Any) -> Any:
    """Agents reuse their arrays, and an environment may change an action in place."""
    if hasattr(leaf, "detach"):
        return leaf.detach().clone()
    if isinstance(leaf, list):
        return [map_leaves(_copied, each) for each in leaf]
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
