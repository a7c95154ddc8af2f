{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "workcell.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "workcell.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
    - port: http
      interval: 15s
      authorization:
        credentials: { name: {{ .Values.secretName | quote }}, key: WORKCELL_TOKEN }
      {{- with .Values.tls.secretName }}
      scheme: https
      tlsConfig:
        serverName: {{ include "workcell.host" $ }}
        ca:
          secret: { name: {{ . | quote }}, key: ca.crt }
      {{- end }}
{{- end }}
