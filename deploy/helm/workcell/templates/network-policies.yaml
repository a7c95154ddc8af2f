apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-deny-all
  namespace: {{ include "workcell.sandboxNamespace" . | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# The canaries are open to the whole namespace, so only a sandbox's own isolation can keep it apart.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-canaries
  namespace: {{ include "workcell.sandboxNamespace" . | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: { workcell.dev/role: canary }
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{ podSelector: {} }]
      ports: [{ protocol: TCP, port: 61930 }]
  egress:
    - to: [{ podSelector: {} }]
      ports: [{ protocol: TCP, port: 61930 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-sandbox
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "workcell.selector" . | nindent 6 }}
      app.kubernetes.io/component: sandbox-service
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "workcell.selector" . | nindent 14 }}
              app.kubernetes.io/component: agent
      ports: [{ port: grpc }]
    - ports:
        - port: metrics
        {{- if .Values.sandboxService.previewUrl }}
        - port: previews
        {{- end }}
