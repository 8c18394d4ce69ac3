# The buffer for ../../async_grpo.py. With storage, a shard that is killed loses no prompt.
apiVersion: replaymesh.dev/v1alpha1
kind: ReplayBuffer
metadata:
  name: grpo
spec:
  shards: 2
  memory: 256Mi
  storage: {size: 1Gi}
  tables:
    - name: rollouts
      item: group
      capacity: 64
      sampler: fifo
      maxTimesSampled: 1
      whenFull: block
      stages: [generate, score]
      fields:
        number: {dtype: int64, shared: true}
        prompt: {dtype: int32, ragged: true, shared: true}
        tokens: {dtype: int32, ragged: true, stage: generate}
        log_probs: {dtype: float32, ragged: true, stage: generate}
        policy_version: {dtype: int64, stage: generate}
        reward: {dtype: float32, stage: score}
