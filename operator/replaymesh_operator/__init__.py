"""The Kubernetes operator: runs each ReplayBuffer as a StatefulSet of shards."""
