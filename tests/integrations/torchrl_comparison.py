"""TorchRL's DQNTrainer on CartPole, with its own prioritized buffer and with ReplayMesh.

Run by `make torchrl-comparison`. Exits with 1 unless each of ReplayMesh's mean returns over the
seeds is above 150 and at most 20 below the other's. A random policy gets 22, and the limit is 200.
"""

import logging
import sys
import warnings

if __name__ == "__main__":
    from benchmarks import torchrl_extension

    torchrl_extension.load()

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers.algorithms import DQNTrainer

import replaymesh as rm
from replaymesh.integrations.torchrl import ROLES, ReplayBuffer

#: A run's score varies by about 20, so fewer seeds would miss the bound by chance.
SEEDS = range(25)
FRAMES, CAPACITY, BATCH_SIZE = 8_000, 100_000, 128
FRAMES_PER_BATCH, UPDATES_PER_BATCH = 400, 80
TIME_LIMIT = 200


def cartpoles(count):
    options = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    return gym.make_vec("CartPole-v1", count, "sync", options, max_episode_steps=TIME_LIMIT)


def dqn_trainer(replay_buffer, seed, frames, **options):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    np.random.seed(seed)  # TorchRL's prioritized sampler draws from this.
    env = GymWrapper(cartpoles(8), categorical_action_encoding=True)
    env.set_seed(seed)
    network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, spec=env.action_spec_unbatched)
    greedy = EGreedyModule(env.action_spec_unbatched, eps_end=0.1, annealing_num_steps=3000)
    loss = DQNLoss(actor, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=0.98)
    policy = TensorDictSequential(actor, greedy)
    with warnings.catch_warnings(action="ignore"):  # They are about TorchRL's next release.
        trainer = DQNTrainer(
            collector=Collector(env, policy, frames_per_batch=FRAMES_PER_BATCH),
            total_frames=frames,
            frame_skip=1,
            optim_steps_per_batch=UPDATES_PER_BATCH,
            loss_module=loss,
            optimizer=torch.optim.Adam(loss.parameters(), 2e-3),
            replay_buffer=replay_buffer,
            target_net_updater=SoftUpdate(loss, tau=0.1),
            greedy_module=greedy,
            progress_bar=False,
            enable_logging=False,
            **options,
        )
    return trainer, network


@torch.no_grad()
def mean_return(network):
    """Over 20 test episodes that are the same for every run."""
    envs = gym.make_vec("CartPole-v1", 20)
    obs, _ = envs.reset(seed=10_000)
    returns, is_running = np.zeros(20), np.ones(20, bool)
    for _ in range(TIME_LIMIT):
        returns += is_running
        obs, _, fell, *_ = envs.step(network(torch.from_numpy(obs)).argmax(1).numpy())
        is_running &= ~fell
    return float(returns.mean())


def learning_curve(replay_buffer, seed, frames=FRAMES):
    """The test return after each of the collector's batches."""
    trainer, network = dqn_trainer(replay_buffer, seed, frames)
    curve = []
    trainer.register_op("post_steps", lambda: curve.append(mean_return(network)))
    trainer.train()
    return curve


def on_its_own(seed):
    storage = LazyTensorStorage(CAPACITY)
    options = {"alpha": 0.6, "beta": 0.4, "eps": 1e-6, "batch_size": BATCH_SIZE}
    return learning_curve(TensorDictPrioritizedReplayBuffer(storage=storage, **options), seed)


def in_process(seed):
    return learning_curve(ReplayBuffer(capacity=CAPACITY, batch_size=BATCH_SIZE, seed=seed), seed)


def on_shards(seed):
    table = rm.Table(capacity=CAPACITY, roles=ROLES)
    with rm.serve([table], shards=2) as server, server.connect(seed=seed) as buffer:
        return learning_curve(ReplayBuffer(buffer, batch_size=BATCH_SIZE), seed)


def main():
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    means = []
    for train in (on_its_own, in_process, on_shards):
        # One test of a DQN is a matter of luck, so a run counts with its last five.
        returns = [np.mean(train(seed)[-5:]) for seed in SEEDS]
        means.append(np.mean(returns))
        error = np.std(returns, ddof=1) / len(returns) ** 0.5
        print(f"{train.__name__}: {means[-1]:.0f} ± {error:.0f}, {np.round(returns)}", flush=True)
    own, *ours = means
    return all(mean > 150 and mean >= own - 20 for mean in ours)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
