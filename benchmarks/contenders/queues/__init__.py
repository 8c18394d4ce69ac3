"""The contenders for the rollouts workload, in which each group is taken once."""
