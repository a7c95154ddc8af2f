{{- define "workcell.selector" -}}
app.kubernetes.io/name: workcell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "workcell.labels" -}}
{{ include "workcell.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "workcell.sandboxNamespace" -}}
{{ .Values.sandboxes.namespace | default (printf "%s-sandboxes" .Release.Namespace) }}
{{- end }}

{{/* The one name that the certificate must have. */}}
{{- define "workcell.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* A container's variables. It takes the chart's `own` settings, and those `given` by the operator. */}}
{{- define "workcell.env" -}}
{{- range $name, $_ := .given }}
  {{- if hasKey $.own $name }}
    {{- fail (printf "The chart sets %s. Use the value for it in values.yaml, and not `settings`." $name) }}
  {{- end }}
  {{- if regexMatch "(_TOKEN|_KEY|_SECRET|_DATABASE_URL)$" $name }}
    {{- fail (printf "%s is a secret. Put it in the Secret that `secretName` names." $name) }}
  {{- end }}
{{- end }}
{{- range $name, $value := mergeOverwrite (dict) .given .own }}
  {{- if and (kindIs "slice" $value) (or (empty $value) (kindIs "string" (first $value))) }}
    {{- $value = join "," $value }}
  {{- end }}
  {{- if not (kindIs "string" $value) }}
    {{- $value = toJson $value }}
  {{- end }}
- name: {{ $name }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}

{{- define "workcell.secretEnv" }}
- name: {{ .name }}
  valueFrom:
    secretKeyRef: { name: {{ .secret | quote }}, key: {{ .key | default .name | quote }} }
{{- end }}

{{/* The settings for the services' own certificate, as YAML. */}}
{{- define "workcell.tlsSettings" -}}
{{- if .Values.tls.secretName -}}
WORKCELL_TLS_CERT: /etc/workcell/tls/tls.crt
WORKCELL_TLS_KEY: /etc/workcell/tls/tls.key
WORKCELL_TLS_CA: /etc/workcell/tls/ca.crt
WORKCELL_TLS_SERVER_NAME: {{ include "workcell.host" . }}
{{- end }}
{{- end }}

{{/* These two take Secrets' names, by their folders. An empty name is left out. */}}
{{- define "workcell.secretVolumes" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- name: {{ $folder }}
  # 0440, since libpq refuses a key that everyone can read.
  secret: { secretName: {{ $secret | quote }}, defaultMode: 288 }
{{- end }}
{{- end }}
{{- end }}

{{- define "workcell.secretMounts" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- { name: {{ $folder }}, mountPath: /etc/workcell/{{ $folder }}, readOnly: true }
{{- end }}
{{- end }}
{{- end }}

{{/* What both services' pods have in common. */}}
{{- define "workcell.pod" -}}
# Kubernetes would add variables such as WORKCELL_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
imagePullSecrets:
  {{- range .root.Values.image.pullSecrets }}
  - name: {{ . | quote }}
  {{- else }} []
  {{- end }}
nodeSelector: {{ toJson .values.nodeSelector }}
tolerations: {{ toJson .values.tolerations }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "workcell.selector" .root | nindent 8 }}
        app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "workcell.container" -}}
image: {{ .Values.image.name | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/*
Copies a service's audit log to the cluster's logs, since a replica's files go when it does.
It starts before the service, and stops after it.
*/}}
{{- define "workcell.auditLog" -}}
- name: audit
  {{- include "workcell.container" .root | nindent 2 }}
  restartPolicy: Always
  command:
    - sh
    - -c
    - trap 'sleep 1; exit' TERM; tail --lines +1 -F /audit/{{ .file }} 2>/dev/null & wait
  resources:
    requests: { cpu: 5m, memory: 8Mi }
    limits: { memory: 32Mi }
  volumeMounts:
    - { name: audit, mountPath: /audit, readOnly: true }
{{- end }}
