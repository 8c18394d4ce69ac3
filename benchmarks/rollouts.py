"""The rollouts workload: groups of completions, and the checks of what comes back.

A group's prompt and rewards carry its number, so it can be compared with the original.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benchmarks.workloads import Array, WrongData, expect

#: The least and the most tokens of a completion.
TOKENS = {"long rollouts": (256, 8192), "short rollouts": (64, 512)}
PROMPT_TOKENS = (64, 512)
COMPLETIONS = 8
#: A wave of this many groups goes in and comes out, again and again.
WAVE = 128
BATCH = 16

PROMPTED = ("prompt", "prompt_length")
GENERATED = ("tokens", "log_probs", "mask", "lengths")
SCORED = ("reward",)
#: For each stage of the pipeline, what its worker reads and what it writes.
STAGES = {
    "generate": (PROMPTED, GENERATED),
    "score": ((*PROMPTED, "tokens", "lengths"), SCORED),
}

#: Some groups, with each field's values end to end in one flat array.
Columns = Mapping[str, Array]


class Rollouts:
    def __init__(self, name: str) -> None:
        random = np.random.default_rng(0)
        self.groups: list[Columns] = []
        for number in range(WAVE):
            lengths = random.integers(*TOKENS[name], COMPLETIONS, endpoint=True)
            prompt_length = random.integers(*PROMPT_TOKENS, 1, endpoint=True)
            prompt = random.integers(0, 150_000, prompt_length, np.int32)
            prompt[0], total = number, lengths.sum()
            self.groups.append(
                {
                    "prompt": prompt,
                    "prompt_length": prompt_length,
                    "tokens": random.integers(0, 150_000, total, np.int32),
                    "log_probs": -random.random(total, np.float32),
                    "mask": random.random(total) < 0.9,
                    "lengths": lengths,
                    "reward": number + np.arange(COMPLETIONS, dtype=np.float32) / COMPLETIONS,
                }
            )

    def chosen(self, numbers: Iterable[int], fields: Sequence[str]) -> list[Columns]:
        return [{name: self.groups[number][name] for name in fields} for number in numbers]

    def check(self, batch: Columns, fields: Sequence[str]) -> None:
        numbers = numbers_in(batch)
        if not all(0 <= number < WAVE for number in numbers):
            raise WrongData("the batch holds a group that was never written")
        for name, wanted in joined(self.chosen(numbers, fields)).items():
            expect(name, batch[name], wanted)


def joined(groups: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def numbers_in(batch: Columns) -> tuple[int, ...]:
    if "prompt" in batch:
        lengths = batch["prompt_length"]
        return tuple(batch["prompt"][lengths.cumsum() - lengths].tolist())
    return tuple(map(int, batch["reward"][::COMPLETIONS].tolist()))


def check_each_once(numbers: Iterable[int]) -> None:
    if sorted(numbers) != list(range(WAVE)):
        raise WrongData("the groups of a wave did not come out once each")
