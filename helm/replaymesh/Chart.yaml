apiVersion: v2
name: replaymesh
description: Experience replay for reinforcement learning, as a Kubernetes resource
type: application
version: 0.2.0
appVersion: 0.2.0
# The CRD's rules compare quantities, which CEL can from this release on.
kubeVersion: ">=1.29.0-0"
keywords: [reinforcement-learning, replay-buffer, operator]
