{{- define "replaymesh.rules" -}}
- apiGroups: [replaymesh.dev]
  resources: [replaybuffers]
  verbs: [get, list, watch]
- apiGroups: [replaymesh.dev]
  resources: [replaybuffers/status]
  verbs: [patch]
# Some clusters ask for this of whoever sets blockOwnerDeletion. No finalizer is ever added.
- apiGroups: [replaymesh.dev]
  resources: [replaybuffers/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [configmaps, secrets]
  verbs: [get, list, watch, create, patch]
# delete: when a buffer's expose is removed.
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch]
# delete: when networkPolicy.enabled is turned off.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
# delete: a pod that is stuck on an earlier template.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, delete]
# patch: size and owner. delete: a drained shard's volume.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "replaymesh.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "replaymesh.labels" . | nindent 4 }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "replaymesh.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "replaymesh.labels" $ | nindent 4 }}
rules: {{- include "replaymesh.rules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "replaymesh.globalName" $ }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "replaymesh.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "replaymesh.globalName" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "replaymesh.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- if .Values.crd.install }}
{{- /* Whoever may view or edit a namespace's workloads may do the same to its buffers. */}}
{{- $reading := list "get" "list" "watch" }}
{{- $writing := list "create" "update" "patch" "delete" "deletecollection" }}
{{- range $role, $verbs := dict "view" $reading "edit" (concat $reading $writing) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: replaymesh-{{ $role }}
  labels:
    {{- include "replaymesh.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [replaymesh.dev]
    resources: [replaybuffers, replaybuffers/scale]
    verbs: {{ toJson $verbs }}
{{- end }}
{{- end }}
