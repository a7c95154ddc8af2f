{{- $name := printf "%s-sandbox" .Release.Name }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
# The replicas never call Kubernetes, so this account has no role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ include "workcell.sandboxNamespace" . | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
rules:
  - { apiGroups: [batch], resources: [jobs], verbs: [create, list, patch, delete] }
  - { apiGroups: [""], resources: [pods], verbs: [list, watch, delete] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
  # One holds the guest's code.
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  # They say why a pod does not start.
  - { apiGroups: [""], resources: [events], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ include "workcell.sandboxNamespace" . | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects: {{ toJson $subjects }}
{{- if .Values.sandboxService.readNodeAddresses }}
{{- $global := printf "workcell:%s:%s" .Release.Namespace .Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global | quote }} }
subjects: {{ toJson $subjects }}
{{- end }}
