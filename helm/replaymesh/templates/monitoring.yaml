{{- $labels := include "replaymesh.labels" . | fromYaml }}
{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "replaymesh.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: replaymesh}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [shard, operator]}
  namespaceSelector:
    {{- if $.Values.watchNamespaces }}
    matchNames: {{ append $.Values.watchNamespaces $.Release.Namespace | uniq | toJson }}
    {{- else }}
    any: true
    {{- end }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # The alerts and the dashboard rely on these two labels.
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: replaymesh-$1
        - sourceLabels: [__meta_kubernetes_pod_label_replaymesh_dev_buffer]
          targetLabel: buffer
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "replaymesh.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "replaymesh.name" $ }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .labels | toYaml | nindent 4 }}
data:
  replaymesh.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
