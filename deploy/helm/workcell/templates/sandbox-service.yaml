{{- $service := .Values.sandboxService }}
{{- $sandboxes := .Values.sandboxes }}
{{- $secrets := dict "tls" .Values.tls.secretName }}

{{- $own := include "workcell.tlsSettings" . | fromYaml }}
{{- if .Values.tls.secretName }}
  {{- $_ := set $own "WORKCELL_SANDBOX_TLS_CLIENT_CA" "/etc/workcell/tls/ca.crt" }}
{{- end }}
{{- $_ := set $own "WORKCELL_AUDIT_DIR" "/audit" }}
{{- $_ = set $own "WORKCELL_DRIVER" "kubernetes" }}
{{- $_ = set $own "WORKCELL_EGRESS_ASK_ENGINE" (toString $service.readNodeAddresses) }}
{{- $_ = set $own "WORKCELL_SANDBOX_METRICS_ADDRESS" "0.0.0.0:9090" }}
{{- $_ = set $own "WORKCELL_SANDBOX_IMAGE" $sandboxes.image }}
{{- $_ = set $own "WORKCELL_RUNTIME" $sandboxes.runtimeClassName }}
{{- $_ = set $own "WORKCELL_KUBERNETES_NAMESPACE" (include "workcell.sandboxNamespace" .) }}
{{- $_ = set $own "WORKCELL_KUBERNETES_NETWORK" $sandboxes.network }}
{{- $_ = set $own "WORKCELL_KUBERNETES_PULL_POLICY" $sandboxes.pullPolicy }}
{{- $_ = set $own "WORKCELL_KUBERNETES_PULL_SECRETS" $sandboxes.pullSecrets }}
{{- $_ = set $own "WORKCELL_KUBERNETES_NODE_SELECTOR" $sandboxes.nodeSelector }}
{{- $_ = set $own "WORKCELL_KUBERNETES_TOLERATIONS" $sandboxes.tolerations }}
{{- if $service.previewUrl }}
  {{- $_ = set $own "WORKCELL_PREVIEW_ADDRESS" "0.0.0.0:50053" }}
  {{- $_ = set $own "WORKCELL_PREVIEW_URL" $service.previewUrl }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-sandbox
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "workcell.labels" . | nindent 4 }}
spec:
  replicas: {{ $service.replicas }}
  serviceName: {{ .Release.Name }}-sandbox
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "workcell.selector" . | nindent 6 }}
      app.kubernetes.io/component: sandbox-service
  template:
    metadata:
      labels:
        {{- include "workcell.labels" . | nindent 8 }}
        app.kubernetes.io/component: sandbox-service
      annotations: {{ toJson $service.podAnnotations }}
    spec:
      {{- include "workcell.pod" (dict "root" . "values" $service "component" "sandbox-service") | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-sandbox
      terminationGracePeriodSeconds: 60
      initContainers:
        {{- include "workcell.auditLog" (dict "root" . "file" "sandbox_service.jsonl") | nindent 8 }}
      containers:
        - name: sandbox-service
          {{- include "workcell.container" . | nindent 10 }}
          command: [workcell, sandbox]
          # --plaintext is for the metrics and the previews. With a certificate, gRPC still has TLS.
          args: ["--listen=0.0.0.0:50052", --plaintext]
          ports:
            - { name: grpc, containerPort: 50052 }
            - { name: metrics, containerPort: 9090 }
            {{- if $service.previewUrl }}
            - { name: previews, containerPort: 50053 }
            {{- end }}
          env:
            - name: INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            {{- include "workcell.secretEnv" (dict "name" "WORKCELL_SANDBOX_TOKEN" "secret" .Values.secretName) | trim | nindent 12 }}
            {{- $given := mergeOverwrite (deepCopy .Values.settings) $service.settings }}
            {{- include "workcell.env" (dict "own" $own "given" $given) | trim | nindent 12 }}
          # It listens only after its canary has run, whose image a node may have to pull first.
          startupProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 2
            failureThreshold: 450
          readinessProbe:
            tcpSocket: { port: grpc }
            timeoutSeconds: 5
          # The kubelet's own gRPC probe has no TLS.
          livenessProbe:
            exec:
              command: [workcell, health, "--server=127.0.0.1:50052"]
            periodSeconds: 30
            timeoutSeconds: 25
          resources: {{ toJson $service.resources }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: audit, mountPath: /audit }
            - { name: tmp, mountPath: /tmp }
            {{- include "workcell.secretMounts" $secrets | trim | nindent 12 }}
            {{- range $service.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: audit, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- include "workcell.secretVolumes" $secrets | trim | nindent 8 }}
        {{- range $service.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $service.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: { storage: {{ $service.storage.size | quote }} }
{{- range $index := until (int $service.replicas) }}
---
# Its address outlasts the pod, so a replica reconnects without waiting for DNS.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-sandbox-{{ $index }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "workcell.labels" $ | nindent 4 }}
spec:
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-sandbox-{{ $index }}
  ports:
    - { name: grpc, port: 50052, targetPort: grpc }
    {{- if $service.previewUrl }}
    - { name: http-previews, port: 50053, targetPort: previews }
    {{- end }}
{{- end }}
