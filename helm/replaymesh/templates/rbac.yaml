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
# create: the pod that loads initFrom, and dry runs. patch: labels and annotations.
# delete: a pod that is stuck on an earlier template, on a lost node or on a lost volume.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, create, patch, delete]
# create: dry runs. patch: size, owner and labels. delete: a drained or lost volume.
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [batch]
  resources: [cronjobs]
  verbs: [get, list, watch, create, patch, delete]
# delete: a backup that cannot start under earlier settings.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, delete]
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list]
# list: why a volume is not mounted.
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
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
{{- if or .Values.readNodes (not .Values.watchNamespaces) }}
---
# To tell a volume whose node is gone from one whose node is drained.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "replaymesh.globalName" . }}-nodes
  labels: {{- include "replaymesh.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "replaymesh.globalName" . }}-nodes
  labels: {{- include "replaymesh.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "replaymesh.globalName" . }}-nodes
subjects:
  - kind: ServiceAccount
    name: {{ include "replaymesh.name" . }}
    namespace: {{ .Release.Namespace | quote }}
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
