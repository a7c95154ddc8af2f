{{- if .Values.sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "workcell.sandboxNamespace" . | quote }}
  labels:
    {{- include "workcell.labels" . | nindent 4 }}
    # Cutting a pod's network takes NET_ADMIN, which no other level admits.
    pod-security.kubernetes.io/enforce: {{ eq .Values.sandboxes.network "cut" | ternary "privileged" "restricted" }}
{{- end }}
