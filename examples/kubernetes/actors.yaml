# Actors need the connection Secret and nothing else. Set `image` to the one that you pushed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cartpole-actors
spec:
  replicas: 2
  selector:
    matchLabels: {app: cartpole-actor}
  template:
    metadata:
      labels: {app: cartpole-actor}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: actor
          image: replaymesh:0.2.0
          command: [python, /opt/examples/apex_cartpole.py, --role, actor]
          envFrom:
            - secretRef: {name: cartpole-connection}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
