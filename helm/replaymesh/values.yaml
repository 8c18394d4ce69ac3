# One image runs the operator and the shards. Build it from the Dockerfile and push it.
image:
  repository: replaymesh
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# As in a pod: [{name: registry}]. The Secrets must also exist in each buffer's namespace.
imagePullSecrets: []

# The namespaces whose ReplayBuffers are served, each through a Role of its own.
# Empty: all of them, through a ClusterRole.
watchNamespaces: []
# With watchNamespaces: also let the operator read Nodes and PersistentVolumes, through a
# ClusterRole. Without that it cannot tell that a local volume is lost.
readNodes: false

crd:
  # A cluster has one CRD. Turn this off in every release but the first.
  install: true

networkPolicy:
  # Each buffer admits data from its own namespace and the operator's, and scrapes from this one.
  enabled: true
  metricsNamespace: monitoring

# The operator's pod.
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}

monitoring:
  # These two need the Prometheus Operator's CRDs. `labels` are those that your Prometheus selects.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
