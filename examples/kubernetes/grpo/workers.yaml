# The workers of ../../async_grpo.py. Set `image` to the one that you pushed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: grpo-driver
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two drivers would write the same prompts.
  selector:
    matchLabels: {app: grpo-driver}
  template:
    metadata:
      labels: {app: grpo-driver}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: driver
          image: replaymesh:0.2.0
          command: [python, /opt/examples/async_grpo.py]
          args: [--role, driver]
          envFrom:
            - secretRef: {name: grpo-connection}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: grpo-generator
spec:
  replicas: 2
  selector:
    matchLabels: {app: grpo-generator}
  template:
    metadata:
      labels: {app: grpo-generator}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: generator
          image: replaymesh:0.2.0
          command: [python, /opt/examples/async_grpo.py]
          args: [--role, generator]
          envFrom:
            - secretRef: {name: grpo-connection}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: grpo-scorer
spec:
  replicas: 1
  selector:
    matchLabels: {app: grpo-scorer}
  template:
    metadata:
      labels: {app: grpo-scorer}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scorer
          image: replaymesh:0.2.0
          command: [python, /opt/examples/async_grpo.py]
          args: [--role, scorer]
          envFrom:
            - secretRef: {name: grpo-connection}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
