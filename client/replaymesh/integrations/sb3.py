"""Classes to pass as `replay_buffer_class` to Stable-Baselines3's off-policy algorithms."""

from replaymesh.model.extras import needs_extra

with needs_extra("sb3"):
    from replaymesh.integrations._sb3_buffer import ReplayBuffer
    from replaymesh.integrations._sb3_her_buffer import HerReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

# Saved models and buffers then use these names, and not those of private modules that may move.
ReplayBuffer.__module__ = HerReplayBuffer.__module__ = __name__
