{{/* Short enough for a suffix. A Service's name takes no dots and starts with a letter. */}}
{{- define "replaymesh.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- $name := ternary $release (printf "replaymesh-%s" $release) (hasPrefix "replaymesh" $release) -}}
{{- printf "%s-operator" ($name | trunc 42 | trimSuffix "-") -}}
{{- end }}

{{/* For objects outside the release's namespace, where two releases may share a name. */}}
{{- define "replaymesh.globalName" -}}
{{ include "replaymesh.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "replaymesh.selector" -}}
app.kubernetes.io/name: replaymesh
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "replaymesh.labels" -}}
{{ include "replaymesh.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Helm reads a tag such as 20260101 as a float, and would print it with an exponent. */}}
{{- define "replaymesh.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{ .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- end }}

{{- define "replaymesh.placement" -}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "replaymesh.container" -}}
image: {{ include "replaymesh.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- end }}
