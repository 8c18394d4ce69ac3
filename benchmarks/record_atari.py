"""Saves the frames of games played at random: `python -m benchmarks.record_atari FILE GAME...`.

The preprocessing is DQN's: frame skip 4, the brighter of the last two frames, 84x84 grey.
"""

from __future__ import annotations

import sys
from pathlib import Path

import cv2
import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from numpy.typing import NDArray

STEPS_PER_GAME = 20_000
FRAME_SKIP = 4


def shrink(screen: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA))


def record(path: Path, games: list[str]) -> None:
    """Each episode has one frame more than steps: a step's `next_obs` follows its `obs`."""
    random = np.random.default_rng(0)
    ALEInterface.setLoggerMode(LoggerMode.Error)
    frames: list[NDArray[np.uint8]] = []
    steps: list[tuple[int, int, int, bool, bool]] = []
    for game in games:
        ale = ALEInterface()
        ale.setInt("random_seed", 0)
        ale.loadROM(str(roms.get_rom_path(game)))
        actions = ale.getMinimalActionSet()
        terminated = True
        for step in range(STEPS_PER_GAME):
            if terminated:
                ale.reset_game()
                episode_start = len(frames)
                frames.append(shrink(ale.getScreenGrayscale()))
            action = actions[random.integers(len(actions))]
            reward = sum(ale.act(action) for _ in range(FRAME_SKIP - 1))
            before = ale.getScreenGrayscale()
            reward += ale.act(action)
            terminated = ale.game_over()
            truncated = step == STEPS_PER_GAME - 1 and not terminated
            steps.append((len(frames) - 1, episode_start, reward, terminated, truncated))
            frames.append(shrink(np.maximum(before, ale.getScreenGrayscale())))
    table = np.array(steps)
    partial = path.with_suffix(".partial.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(
        partial,
        frames=np.stack(frames),
        frame=table[:, 0],
        episode_start=table[:, 1],
        reward=table[:, 2].astype(np.float32),
        terminated=table[:, 3].astype(bool),
        truncated=table[:, 4].astype(bool),
    )
    partial.replace(path)


if __name__ == "__main__":
    record(Path(sys.argv[1]), sys.argv[2:])
