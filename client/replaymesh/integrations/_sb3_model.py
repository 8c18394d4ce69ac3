"""The Stable-Baselines3 model that a buffer serves, and whether a table suits it.

The library tells a buffer nothing of its model, so the model is found among the callers.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import replaymesh as rm
from replaymesh._recording.cautions import Cautions
from replaymesh.model.settings.table import draws_distinct, is_ordered

_HINDSIGHT_ARGUMENTS = {"env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"}


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def model_in(*methods: str) -> Any:
    """The model that is calling from within one of these methods, or None."""
    for frame in _callers():
        if frame.f_code.co_name in methods:
            model = frame.f_locals.get("self")
            if isinstance(model, OffPolicyAlgorithm):
                return model
    return None


def is_loading_a_model() -> bool:
    return any(frame.f_code is BaseAlgorithm.load.__func__.__code__ for frame in _callers())


def refuse_arguments(names: set[str]) -> None:
    if hindsight := names & _HINDSIGHT_ARGUMENTS:
        raise rm.InvalidInput(
            f"{sorted(hindsight)} are for hindsight replay (HER), and would do nothing here: use"
            " HerReplayBuffer from replaymesh.integrations.sb3"
        )
    if names:
        raise rm.InvalidInput(
            f"replay_buffer_kwargs has {sorted(names)}, and takes only buffer, n_steps, gamma,"
            " handle_timeout_termination and timeout: give other settings to the buffer's table"
        )


def check_table(table: rm.Table, n_steps: int, cautions: Cautions) -> None:
    if table.item != "step" or any(field.stack for field in table.fields.values()):
        raise rm.InvalidInput(
            f"table {table.name!r} must have item: step and no stack: Stable-Baselines3 trains"
            " on single transitions, and its VecFrameStack stacks frames itself"
        )
    if n_steps not in (1, table.n_step):
        raise rm.InvalidInput(
            f"n_steps is {n_steps}, and table {table.name!r} has nStep {table.n_step}: with a"
            " buffer of your own, set nStep on its table"
        )
    if is_ordered(table) and table.max_times_sampled is None:
        cautions.add(
            "sampler",
            f"table {table.name!r} has sampler: {table.sampler}, so every gradient step gets the"
            " same batch until the table changes: give it sampler: uniform",
        )


def refuse_futures(table: rm.Table) -> None:
    if any(field.future for field in table.fields.values()):
        raise rm.InvalidInput(
            f"table {table.name!r} has a field with future: true, whose goals this class would not"
            " use: take HerReplayBuffer from replaymesh.integrations.sb3"
        )


def compare_returns(table: rm.Table, model: Any, cautions: Cautions) -> None:
    if table.n_step is not None and not math.isclose(table.gamma, model.gamma, rel_tol=1e-6):
        cautions.add(
            "gamma",
            f"the model's gamma is {model.gamma}, but it trains on n-step returns and discounts"
            f" with the gamma {table.gamma} of table {table.name!r}: give both the same",
        )
    if model.n_steps not in (1, table.n_step):
        cautions.add(
            "n_steps",
            f"the model's n_steps is {model.n_steps}, but it trains on returns over"
            f" {table.n_step or 1}: set nStep on table {table.name!r}",
        )


def items_needed(table: rm.Table, batch_size: int) -> int:
    """How many the table must hold for a first batch."""
    return max(table.min_size, batch_size if draws_distinct(table) else 1)
