# Completes once the policy has learnt. Set `image` to the one that you pushed.
apiVersion: batch/v1
kind: Job
metadata:
  name: cartpole-learner
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: learner
          image: replaymesh:0.2.0
          command: [python, /opt/examples/apex_cartpole.py, --role, learner]
          envFrom:
            - secretRef: {name: cartpole-connection}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
