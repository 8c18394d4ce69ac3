apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "replaymesh.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "replaymesh.labels" . | nindent 4 }}
spec:
  # There is no leader election, so never two at once. Buffers keep serving without it.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "replaymesh.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "replaymesh.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "replaymesh.name" . }}
      {{- include "replaymesh.placement" . | nindent 6 }}
      containers:
        - name: operator
          {{- include "replaymesh.container" . | nindent 10 }}
          command: [python, -m, replaymesh_operator]
          args:
            - {{ printf "--image=%s" (include "replaymesh.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --operator-namespace={{ .Release.Namespace }}
            - --metrics-namespace={{ .Values.networkPolicy.metricsNamespace }}
            - {{ .Values.networkPolicy.enabled | ternary "--network-policy" "--no-network-policy" }}
            - --image-pull-secrets
            {{- range .Values.imagePullSecrets }}
            - {{ .name | quote }}
            {{- end }}
            - --namespaces
            {{- range .Values.watchNamespaces }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9450}
            - {name: health, containerPort: 9451}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "replaymesh.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "replaymesh.labels" . | nindent 4 }}
spec:
  selector: {{- include "replaymesh.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9450, targetPort: metrics}
    - {name: health, port: 9451, targetPort: health}
