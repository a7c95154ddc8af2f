{{- range list "agent" "sandbox-service" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "workcell.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "workcell.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ . }}
{{- end }}
