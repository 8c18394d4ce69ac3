# The buffer for ../apex_cartpole.py. It also runs without a cluster: replaymesh serve buffer.yaml
apiVersion: replaymesh.dev/v1alpha1
kind: ReplayBuffer
metadata:
  name: cartpole
spec:
  shards: 2
  memory: 256Mi
  tables:
    - name: replay
      capacity: 20000
      nStep: 5
      gamma: 0.99
      minSize: 2000
      samplesPerInsert: 8
      tolerance: 4096
