"""Recurrent replay with stored state and burn-in, as in R2D2, on a task that needs memory.

    python examples/recurrent_recall.py

A cue flashes left or right, and some steps later the agent is asked which it was. Two Q-learners
train side by side, in NumPy: a recurrent one on sequences, and a baseline on single steps, which
can only guess. The exit code is 0 only if the recurrent one reached GOAL.
"""

import os

# The matrices are small, so more threads would only slow them down.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import sys
import time

import numpy as np

import replaymesh as rm

GOAL = 0.95  # The share of questions answered correctly. Guessing gives 0.5.
ENVS, EPISODE_STEPS = 16, 60
BURN_IN, TRAINED_STEPS = 4, 16
HIDDEN, BATCH_SIZE, GAMMA, LEARNING_RATE = 32, 32, 0.8, 3e-3
UPDATES_PER_ROUND = 30


class Recall:
    """Several environments in step. They show [left, right, question], and take the same three
    actions: answer left, answer right, wait. A question comes 3 to 7 steps after its cue."""

    def __init__(self, count, rng):
        self.rng, self.steps = rng, 0
        self.cue, self.wait = np.zeros(count, int), np.zeros(count, int)
        self.obs = self.observe()

    def observe(self):
        fresh = self.wait == 0
        self.cue = np.where(fresh, self.rng.integers(2, size=fresh.size), self.cue)
        self.wait = np.where(fresh, self.rng.integers(3, 8, size=fresh.size), self.wait - 1)
        lights = [fresh & (self.cue == 0), fresh & (self.cue == 1), self.wait == 0]
        return np.stack(lights, axis=1).astype(np.float32)

    def step(self, action):
        answer = np.where(action == self.cue, 1.0, np.where(action == 2, -2.0, -1.0))
        reward = np.where(self.wait == 0, answer, -0.1 * (action != 2))
        self.obs, self.steps = self.observe(), self.steps + 1
        return reward.astype(np.float32), np.full(action.size, self.steps == EPISODE_STEPS)


def unroll(network, state, observations):
    """A gated recurrent cell over [time, batch, 3]: Q-values, states, and what gradients need."""
    states, tape = [], []
    for obs in observations:
        x = np.hstack([obs, state, np.ones_like(obs[:, :1])])
        both = np.tanh(x @ network["cell"])
        gate, candidate = 0.5 + 0.5 * both[:, :HIDDEN], both[:, HIDDEN:]
        tape.append((x, both, gate, candidate - state))
        state = state + gate * (candidate - state)
        states.append(state)
    states = np.stack(states)
    return states @ network["head"], states, tape


def gradients(network, states, tape, slopes):
    """Backpropagate `slopes`, the loss's derivatives by the Q-values, through time."""
    found = {"head": states.reshape(-1, HIDDEN).T @ slopes.reshape(-1, 3), "cell": 0}
    carried = 0
    for (x, both, gate, change), slope in zip(tape[::-1], slopes[::-1], strict=True):
        carried = carried + slope @ network["head"].T
        inner = np.hstack([0.5 * carried * change, carried * gate]) * (1 - both**2)
        found["cell"] = found["cell"] + x.T @ inner
        carried = carried * (1 - gate) + inner @ network["cell"][3:-1].T
    return found


class Agent:
    def __init__(self, seed, *, remembers):
        self.rng, self.remembers = np.random.default_rng(seed), remembers
        self.burn_in, trained = (BURN_IN, TRAINED_STEPS) if remembers else (0, 1)
        self.buffer = rm.Buffer(
            capacity=20_000,
            item="sequence",
            length=self.burn_in + trained,
            stride=max(trained // 2, 1),
            # Every step is written with the state before it, but a sequence needs only its first.
            fields={"state": rm.Field(at="first", mutable=True)},
            seed=seed,
        )
        shapes = {"cell": (3 + HIDDEN + 1, 2 * HIDDEN), "head": (HIDDEN, 3)}
        self.network = {k: self.rng.normal(0, 0.15, s).astype("f4") for k, s in shapes.items()}
        self.target, self.moments, self.updates = dict(self.network), {}, 0

    def play(self, count, epsilon):
        """Yield the steps of one episode in each of `count` environments."""
        envs, state = Recall(count, self.rng), np.zeros((count, HIDDEN), np.float32)
        for _ in range(EPISODE_STEPS):
            obs = envs.obs
            (q,), (next_state,), _ = unroll(self.network, state, [obs])
            explore = self.rng.random(count) < epsilon
            action = np.where(explore, self.rng.integers(3, size=count), q.argmax(1))
            reward, truncated = envs.step(action)
            yield {
                "obs": obs,
                "state": state,
                "action": action,
                "reward": reward,
                "next_obs": envs.obs,
                "truncated": truncated,
            }
            if self.remembers:
                state = next_state

    def collect(self):
        with self.buffer.writer(num_envs=ENVS) as writer:
            for step in self.play(ENVS, epsilon=0.2):
                writer.add(step)

    def accuracy(self):
        answers = np.concatenate([s["reward"][s["obs"][:, 2] > 0] for s in self.play(200, 0)])
        return np.mean(answers > 0)

    def unroll_after_burn_in(self, network, state, observations):
        # Older weights made the stored state. A few steps without gradients bring it up to date.
        if self.burn_in:
            state = unroll(network, state, observations[: self.burn_in])[1][-1]
        return unroll(network, state, observations[self.burn_in :])

    def update(self):
        batch = self.buffer.sample(BATCH_SIZE, beta=0.6)
        obs = np.concatenate([batch["obs"][:, :1], batch["next_obs"]], axis=1).swapaxes(0, 1)
        action, reward, mask = (
            x[:, self.burn_in :].T for x in (batch["action"], batch["reward"], batch.mask)
        )
        q, states, tape = self.unroll_after_burn_in(self.network, batch["state"], obs)
        target_q, _, _ = self.unroll_after_burn_in(self.target, batch["state"], obs)
        if self.remembers:
            # The state after a step is the one before the next. Later sequences start from these.
            fresh = states[: TRAINED_STEPS - 1].swapaxes(0, 1)
            self.buffer.update(batch.ids, {"state": fresh}, start=BURN_IN + 1)

        # Episodes only ever run out of time, so the future always counts. Padding does not.
        chosen = np.eye(3, dtype=np.float32)[action]
        errors = mask * ((q[:-1] * chosen).sum(2) - (reward + GAMMA * target_q[1:].max(2)))
        sizes = np.abs(errors)
        self.buffer.update_priorities(batch.ids, 0.9 * sizes.max(0) + 0.1 * sizes.mean(0))
        slopes = chosen * (batch.weights * errors / errors.size)[..., None]

        self.updates += 1
        rate = LEARNING_RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        for name, gradient in gradients(self.network, states[:-1], tape[:-1], slopes).items():
            mean, square = self.moments.get(name, (0, 0))  # Adam.
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            self.moments[name] = mean, square
            self.network[name] = self.network[name] - rate * mean / (np.sqrt(square) + 1e-8)
        if self.updates % 25 == 0:
            self.target = dict(self.network)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()

    agents = [Agent(args.seed, remembers=True), Agent(args.seed, remembers=False)]
    started = time.monotonic()
    for _ in range(args.rounds):
        for agent in agents:
            agent.collect()
            for _ in range(UPDATES_PER_ROUND):
                agent.update()
        recurrent, baseline = (agent.accuracy() for agent in agents)
        print(
            f"seconds {time.monotonic() - started:5.1f} | updates {agents[0].updates:5} | "
            f"recurrent {recurrent:.3f} | one-step {baseline:.3f}",
            flush=True,
        )
    print(f"Correct answers: {recurrent:.1%} with memory, {baseline:.1%} without.")
    return recurrent >= GOAL


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
