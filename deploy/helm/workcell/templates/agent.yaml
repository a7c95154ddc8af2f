{{- $agent := .Values.agent }}
{{- $postgres := .Values.postgres }}
{{- $temporal := .Values.temporal }}
{{- $secrets := dict "tls" .Values.tls.secretName
  "postgres-ca" $postgres.caSecretName "postgres-client" $postgres.clientSecretName
  "temporal-ca" $temporal.caSecretName "temporal-client" $temporal.clientSecretName }}
{{- $public := "/etc/ssl/certs/ca-certificates.crt" }}
{{- $scheme := ternary "HTTP" "HTTPS" .Values.tls.plaintext }}

{{- $services := list }}
{{- range until (sub .Values.sandboxService.replicas .Values.sandboxService.draining | int) }}
  {{- $services = append $services (printf "%s-sandbox-%d.%s.svc:50052" $.Release.Name . $.Release.Namespace) }}
{{- end }}

{{- $own := include "workcell.tlsSettings" . | fromYaml }}
{{- $_ := set $own "WORKCELL_AUDIT_DIR" "/audit" }}
{{- $_ = set $own "WORKCELL_MAX_RUNNING_TASKS" $agent.taskSlots }}
{{- $_ = set $own "WORKCELL_SANDBOX_SERVICES" $services }}
{{- $_ = set $own "WORKCELL_TEMPORAL_ADDRESS" $temporal.address }}
{{- $_ = set $own "WORKCELL_TEMPORAL_NAMESPACE" $temporal.namespace }}
{{- $_ = set $own "WORKCELL_TEMPORAL_TLS" (toString $temporal.tls) }}
{{- if $temporal.tls }}
  {{- $_ = set $own "WORKCELL_TEMPORAL_TLS_CA" (empty $temporal.caSecretName | ternary $public "/etc/workcell/temporal-ca/ca.crt") }}
{{- end }}
{{- if $temporal.clientSecretName }}
  {{- $_ = set $own "WORKCELL_TEMPORAL_TLS_CERT" "/etc/workcell/temporal-client/tls.crt" }}
  {{- $_ = set $own "WORKCELL_TEMPORAL_TLS_KEY" "/etc/workcell/temporal-client/tls.key" }}
{{- end }}
{{- $_ = set $own "PGSSLMODE" $postgres.sslMode }}
{{- $_ = set $own "PGSSLROOTCERT" (empty $postgres.caSecretName | ternary $public "/etc/workcell/postgres-ca/ca.crt") }}
{{- if $postgres.clientSecretName }}
  {{- $_ = set $own "PGSSLCERT" "/etc/workcell/postgres-client/tls.crt" }}
  {{- $_ = set $own "PGSSLKEY" "/etc/workcell/postgres-client/tls.key" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $agent.replicas }}
  {{- end }}
  strategy:
    type: {{ $agent.strategy }}
    {{- if eq $agent.strategy "RollingUpdate" }}
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
    {{- end }}
  selector:
    matchLabels:
      {{- include "workcell.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        {{- include "workcell.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations: {{ toJson $agent.podAnnotations }}
    spec:
      {{- include "workcell.pod" (dict "root" . "values" $agent "component" "agent") | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-agent
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      initContainers:
        {{- include "workcell.auditLog" (dict "root" . "file" "agent_service.jsonl") | nindent 8 }}
      containers:
        - name: agent
          {{- include "workcell.container" . | nindent 10 }}
          command: [workcell, agent]
          args:
            - --listen=0.0.0.0:50051
            - --http=0.0.0.0:8080
            {{- if .Values.tls.plaintext }}
            - --plaintext
            {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          envFrom:
            - secretRef: { name: {{ .Values.secretName | quote }} }
          env:
            {{- /* By name too, so that a pod's events say which one is missing. */}}
            {{- range list "WORKCELL_TOKEN" "WORKCELL_SANDBOX_TOKEN" "WORKCELL_SECRET_KEY" }}
            {{- include "workcell.secretEnv" (dict "name" . "secret" $.Values.secretName) | trim | nindent 12 }}
            {{- end }}
            {{- $url := dict "name" "WORKCELL_DATABASE_URL" "secret" ($postgres.urlSecret.name | default .Values.secretName) "key" $postgres.urlSecret.key }}
            {{- include "workcell.secretEnv" $url | trim | nindent 12 }}
            {{- $given := mergeOverwrite (deepCopy .Values.settings) $agent.settings }}
            {{- include "workcell.env" (dict "own" $own "given" $given) | trim | nindent 12 }}
          # A first start may migrate a large database.
          startupProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          # Not /healthz. While the database is full or away, that fails on all replicas at once,
          # and callers could then neither learn the cause nor delete anything.
          readinessProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Until every node has stopped sending it new connections.
            preStop: { sleep: { seconds: 5 } }
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: audit, mountPath: /audit }
            - { name: tmp, mountPath: /tmp }
            {{- include "workcell.secretMounts" $secrets | trim | nindent 12 }}
            {{- range $agent.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: data, emptyDir: {} }
        - { name: audit, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- include "workcell.secretVolumes" $secrets | trim | nindent 8 }}
        {{- range $agent.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "workcell.selector" . | nindent 4 }}
    app.kubernetes.io/component: agent
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: {{ lower $scheme }}, port: 8080, targetPort: http }
