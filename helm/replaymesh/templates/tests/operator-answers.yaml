# The operator listens only once it has logged in and listed ReplayBuffers, so an answer shows
# that the image, the CRD and the roles work together.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "replaymesh.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "replaymesh.placement" . | nindent 2 }}
  containers:
    - name: test
      {{- include "replaymesh.container" . | nindent 6 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 64Mi}
      command:
        - python
        - -c
        - |
          from urllib.request import urlopen

          service = "http://{{ include "replaymesh.name" . }}"
          urlopen(f"{service}:9451/livez", timeout=30)
          metrics = urlopen(f"{service}:9450/metrics", timeout=30).read()
          assert b"replaymesh_operator_buffers" in metrics
