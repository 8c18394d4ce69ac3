"""Projects what a training run needs from the measured cost of an Atari item."""

from __future__ import annotations

import math
from collections.abc import Mapping

from benchmarks.report import Result, markdown, number

# Ape-X on Atari.
ACTORS = 360
ITEMS = 2_000_000
INSERTS_A_SECOND = 12_500
SAMPLES_A_SECOND = 9_700

# What to plan on from one shard: half of its thread, and the budget that `memory: 4Gi` gives.
SHARD_CORES = 0.5
SHARD_BYTES = 2.5 * 2**30


def sizing_table(rows: Mapping[str, Result]) -> str:
    insert = rows["shard's CPU per step, 360 actors at 35 a second"]["ours"]["medians"]
    actor = rows["atari add 1, flushed in twos"]["ours"]["medians"]
    sample = rows["atari learn 512"]["ours"]["medians"]
    resident = rows["atari resident bytes per item, in use"]["ours"]["median"]

    def column(scale: int) -> list[str]:
        inserts, samples, items = INSERTS_A_SECOND * scale, SAMPLES_A_SECOND * scale, ITEMS * scale
        writing, reading = inserts * insert["server_cpu"], samples * sample["server_cpu"]
        shards = max((writing + reading) / 1e6 / SHARD_CORES, items * resident / SHARD_BYTES)
        return [
            number(ACTORS * scale),
            f"{number(items * resident / 1e9)} GB",
            f"{number(writing / 1e6)} cores",
            f"{number(reading / 1e6)} cores",
            f"{number(inserts * actor['client_cpu'] / 1e6)} cores",
            f"{number(samples * sample['client_cpu'] / 1e6)} cores",
            f"{number(inserts * insert['wire'] / 1e6)} MB/s",
            f"{number(samples * sample['wire'] / 1e6)} MB/s",
            f"**{math.ceil(shards)}**",
        ]

    measured = {
        "Actors": "",
        "Memory of all shards": f"{number(resident)} B",
        "Shards' CPU for inserts": f"{number(insert['server_cpu'])} µs",
        "Shards' CPU for samples": f"{number(sample['server_cpu'])} µs",
        "All actors' CPU for writing": f"{number(actor['client_cpu'])} µs",
        "Learners' CPU for sampling": f"{number(sample['client_cpu'])} µs",
        "Traffic from actors": f"{number(insert['wire'])} B",
        "Traffic to learners": f"{number(sample['wire'])} B",
        "Shards of `memory: 4Gi`": "",
    }
    lines = zip(measured, measured.values(), column(1), column(100), strict=True)
    return markdown(["", "Measured, per item", "Ape-X, projected", "100 times, projected"], lines)
