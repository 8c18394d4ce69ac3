# Completes once the model has learnt. Set `image` to the one that you pushed.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: grpo-checkpoint
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: grpo-trainer
spec:
  podReplacementPolicy: Failed  # A new trainer starts only once the old one has gone.
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: replaymesh:0.2.0
          command: [python, /opt/examples/async_grpo.py]
          args: [--role, trainer, --checkpoint, /state/checkpoint]
          envFrom:
            - secretRef: {name: grpo-connection}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: grpo-checkpoint}
