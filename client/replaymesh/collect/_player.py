"""One worker's environment and policy, and the loop that plays an episode with them."""

from __future__ import annotations

import importlib
import operator
import random
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

import replaymesh as rm
from replaymesh._recording import infos, results
from replaymesh.collect._nested import joined, snapshot
from replaymesh.model.arrays import describe
from replaymesh.model.containers import as_mapping


class Environment(Protocol):
    """Gymnasium's interface. `set_task(task)` and `close()` are used if they are there."""

    def reset(self, *, seed: int | None = None) -> tuple[Any, Any]: ...

    def step(self, action: Any, /) -> tuple[Any, Any, bool, bool, Any]: ...


class Policy(Protocol):
    """Chooses actions. These methods are used if they are there:

    - `set_parameters(parameters)`, between episodes;
    - `reset()`, before each episode;
    - `extras()`, after each `act`: a dict of more fields for that step, such as a log-probability.
    """

    def act(self, obs: Any, /) -> Any: ...


#: Builds one worker's environment and policy from its seed.
Factory = Callable[[int], tuple[Environment, Policy]]


def import_factory(name: str) -> Factory:
    """The function that "module:function" names."""
    module, _, attribute = name.partition(":")
    if not module or module.startswith(".") or not attribute:
        raise rm.InvalidInput(f"a factory is named as module:function, got {name!r}")
    try:
        factory: Factory = operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise rm.InvalidInput(f"cannot import the factory {name!r}: {error}") from error
    if not callable(factory):
        raise rm.InvalidInput(f"the factory {name!r} is not a function")
    return factory


class Player:
    def __init__(self, factory: Factory, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        built = factory(seed)
        if not (isinstance(built, tuple) and len(built) == 2 and hasattr(built[1], "act")):
            raise rm.InvalidInput(
                f"a factory returns (environment, policy with an act method), got {built!r}"
            )
        self._env: Any = built[0]
        self._policy: Any = built[1]
        action_space: Any = getattr(self._env, "action_space", None)
        if hasattr(action_space, "seed"):
            action_space.seed(seed)
        self.seed = seed
        self._reset_seed: int | None = seed

    def set_parameters(self, parameters: Any) -> None:
        self._policy.set_parameters(parameters)

    def set_task(self, task: Any) -> None:
        # Gymnasium's wrappers hide the methods of the environment inside them.
        if hasattr(self._env, "get_wrapper_attr"):
            self._env.get_wrapper_attr("set_task")(task)
        else:
            self._env.set_task(task)

    def play(
        self, max_steps: int, info_keys: tuple[str, ...], before_step: Callable[[], None]
    ) -> dict[str, Any]:
        """One episode's fields by step, where `obs` also has the observation after the last."""
        obs, _ = results.reset_result(self._env.reset(seed=self._reset_seed))
        self._reset_seed = None
        if hasattr(self._policy, "reset"):
            self._policy.reset()
        observations = [snapshot(obs, ("obs",))]
        steps: list[dict[str, Any]] = []
        terminated = truncated = False
        while not (terminated or truncated):
            before_step()
            action = self._policy.act(obs)
            step = snapshot({"action": action, **self._extras()})
            obs, reward, ended, cut, info = results.step_result(self._env.step(action))
            terminated = results.flags("terminated", ended, None).item()
            truncated = results.flags("truncated", cut, None).item()
            # An environment that resets itself already shows the next episode.
            if (terminated or truncated) and (final := results.final_obs_in(info)) is not None:
                obs, info = final, info.get("final_info", info)
            truncated = truncated or (len(observations) == max_steps and not terminated)
            step["reward"] = results.rewards(reward, None)[None]
            step["terminated"], step["truncated"] = np.array([terminated]), np.array([truncated])
            if info_keys:
                step["info"] = snapshot(infos.selected(info, info_keys), ("info",))
            steps.append(step)
            observations.append(snapshot(obs, ("obs",)))
        all_obs = joined(observations, [1] * len(observations), ("obs",))
        return {"obs": all_obs, **joined(steps, [1] * len(steps))}

    def _extras(self) -> dict[str, Any]:
        given = self._policy.extras() if hasattr(self._policy, "extras") else {}
        if (extras := as_mapping(given)) is None:
            raise rm.InvalidInput(f"a policy's extras must be a dict, got {describe(given)}")
        if taken := results.OWN_FIELDS.intersection(extras):
            raise rm.InvalidInput(f"a policy's extras cannot be named {sorted(taken)}")
        return extras

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
