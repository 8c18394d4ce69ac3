"""TorchRL's own collectors, losses and trainers, with our buffer in the place of theirs."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, GymWrapper, SerialEnv
from torchrl.modules import MLP, QValueActor, TdMpc2Planner, TdMpc2QEnsemble, WorldModel
from torchrl.modules.models.tdmpc2 import _TdMpc2PolicyPrior
from torchrl.objectives import DQNLoss, TdMpc2Loss
from torchrl.trainers.algorithms import TdMpc2Trainer

import replaymesh as rm
from replaymesh.integrations.torchrl import ROLES, ReplayBuffer
from tests.contract.helpers import eventually, told
from tests.integrations.torchrl_comparison import BATCH_SIZE, dqn_trainer, learning_curve

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error::replaymesh.DataWarning")

SLICES = {"item": "sequence", "length": 4, "boundary": "drop"}


def cartpole():
    env = gym.make("CartPole-v1", max_episode_steps=15)
    return GymWrapper(env, categorical_action_encoding=True)


def actor():
    return QValueActor(MLP(4, 2, num_cells=[]), spec=cartpole().action_spec)


def assert_slices_of_trajectories(replay, steps):
    """Every slice that the steps allow is there, and no other."""
    slices, (_, lengths) = replay[:], steps["collector", "traj_ids"].unique(return_counts=True)
    assert len(slices) == (lengths - 3).clamp(min=0).sum() > 0
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
    assert not slices["next", "done"][:, :-1].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"extend_buffer": False}, {"reset_at_each_iter": True}, {"trajs_per_batch": 2}],
    ids=str,
)
def test_a_collector_writes_the_steps_that_torchrls_own_buffer_gets(options):
    def collect(**buffer):
        torch.manual_seed(0)
        env = SerialEnv(2, cartpole)
        env.set_seed(0)
        return list(Collector(env, frames_per_batch=12, total_frames=96, **options, **buffer))

    steps, slices = ReplayBuffer(capacity=1000), ReplayBuffer(capacity=1000, **SLICES)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(1000))
    for replay in (steps, slices, theirs):
        collect(replay_buffer=replay)
    expected = theirs["observation"].reshape(-1, 4)
    assert sorted(steps[:]["observation"].tolist()) == sorted(expected.tolist())
    assert_slices_of_trajectories(slices, steps[:])


def test_a_collector_in_a_thread_begins_with_random_frames():
    replay = ReplayBuffer(capacity=1000, n_step=3)
    options = {"frames_per_batch": 10, "init_random_frames": 20, "total_frames": 40}
    collector = Collector(cartpole(), actor(), replay_buffer=replay, **options)
    with told("'action_value' is left out", "'chosen_action_value' is left out"):
        collector.start()
        eventually(lambda: replay.write_count == 40)
        collector.async_shutdown()
    replay.shutdown()
    assert len(replay) == 40


def test_worker_processes_write_to_shards(buffer_on):
    make = functools.partial(GymEnv, "Pendulum-v1")
    options = {"frames_per_batch": 20, "total_frames": 60}
    with pytest.raises(rm.InvalidInput, match=r"use rm\.serve"):
        MultiSyncCollector([make] * 2, replay_buffer=ReplayBuffer(capacity=10), **options)
    replay = ReplayBuffer(buffer_on(3, capacity=1000, roles=ROLES, **SLICES))
    collector = MultiSyncCollector([make] * 2, replay_buffer=replay, **options)
    try:
        assert [len(replay) for _ in collector] == [14, 34, 54]
    finally:
        collector.shutdown()
    slices = replay[:]
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])


def test_a_loss_reads_n_steps_and_weights_and_sets_priorities():
    replay = ReplayBuffer(capacity=100, n_step=3, gamma=0.5, alpha=1, epsilon=0, seed=0)
    data = cartpole().rollout(60, break_when_any_done=False)
    replay.extend(data.set("td_error", torch.rand(60) + 0.5))
    loss = DQNLoss(network := actor(), action_space="categorical", delay_value=False)
    loss.make_value_estimator(gamma=0.5)
    batch = replay.sample(200)
    with torch.no_grad():
        after, now = network(batch["next"].clone()), network(batch.select("observation"))
    targets = batch["next", "reward"] + batch["discount"] * after["chosen_action_value"]
    errors = (targets - now["action_value"].gather(1, batch["action"][:, None]))[:, 0] ** 2
    weights = batch["priority_weight"]
    torch.testing.assert_close(loss(batch)["loss"], errors @ weights / weights.sum())
    replay.update_tensordict_priority(batch)
    assert np.allclose(replay.buffer.get(batch["index"]).priorities, errors, atol=1e-5)


def test_a_trainers_batches_end_no_episode():
    replay = ReplayBuffer(capacity=1000, batch_size=8, **SLICES)
    (trainer, _), batches = dqn_trainer(replay, 0, 800), []
    trainer.optim_steps_per_batch = 2
    trainer.register_op("batch_process", lambda batch: batches.append(batch.clone()))
    trainer.train()
    assert_slices_of_trajectories(replay, torch.cat(batches))


def test_a_trainers_checkpoint_holds_the_items(tmp_path):
    def trainer_of(replay):
        options = {"checkpoint": Checkpoint(), "save_trainer_file": tmp_path / "checkpoint"}
        trainer, _ = dqn_trainer(replay, 0, 400, **options)
        trainer.optim_steps_per_batch = 2
        return trainer

    first, second = (ReplayBuffer(capacity=1000, batch_size=8) for _ in range(2))
    trainer_of(first).train()
    trainer_of(second).load_from_file(tmp_path / "checkpoint")
    assert len(second) == 400 and (first[:].exclude("index") == second[:].exclude("index")).all()
    saved, loaded = (next(replay.buffer.scan()).priorities for replay in (first, second))
    assert np.array_equal(saved, loaded) and len(set(saved)) > 1


def test_the_trainer_for_td_mpc2_takes_slices():
    def module(inputs, outputs, in_keys, out_key):
        return TensorDictModule(MLP(inputs, outputs, num_cells=[]), in_keys, [out_key])

    model = WorldModel(
        module(3, 8, ["observation"], "latent"),
        module(9, 8, ["latent", "action"], ("next", "latent")),
        module(9, 5, ["latent", "action"], ("next", "reward_logits")),
    )
    prior = TensorDictModule(
        _TdMpc2PolicyPrior(MLP(8, 2, num_cells=[]), log_std_min=-10, log_std_max=2),
        ["latent"],
        ["action", "mean", "log_std", "entropy", "scaled_entropy"],
    )
    critics = [MLP(9, 5, num_cells=[]) for _ in range(2)]
    parts = model, prior, TdMpc2QEnsemble(critics, num_bins=5, vmin=-5, vmax=5)
    loss = TdMpc2Loss(*parts, horizon=4)
    planner = TdMpc2Planner(*parts, horizon=4, action_dim=1, iterations=1)
    env = GymEnv("Pendulum-v1").append_transform(planner.make_tensordict_primer())
    replay = ReplayBuffer(capacity=1000, sampler="uniform", **SLICES)
    TdMpc2Trainer(
        collector=Collector(env, planner, frames_per_batch=10),
        total_frames=30,
        loss_module=loss,
        planner=planner,
        optimizer_model=torch.optim.Adam([*model.parameters(), *loss.q_ensemble.parameters()]),
        optimizer_actor=torch.optim.Adam(prior.parameters()),
        replay_buffer=replay,
        batch_size=16,
        progress_bar=False,
    ).train()
    assert (len(replay), replay.buffer.stats().sampled) == (27, 3 * 16)


def test_dqn_learns_as_on_torchrls_own_buffer(buffer_on):
    """Its prioritized one needs an extension that takes minutes to build, so that is left to
    `make torchrl-comparison`. A random policy gets 22."""
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=BATCH_SIZE)
    ours = ReplayBuffer(buffer_on(3, capacity=10_000, roles=ROLES), batch_size=BATCH_SIZE)
    for replay in (theirs, ours):
        assert max(learning_curve(replay, 0, frames=4000)) > 130
    assert len(np.unique(next(ours.buffer.scan()).priorities)) > 100
