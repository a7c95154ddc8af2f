{{/* What the schema can't say, or can't say clearly. */}}
{{- if eq (empty .Values.tls.secretName) (not .Values.tls.plaintext) }}
{{- fail "Set either tls.secretName, or tls.plaintext=true on a network that you trust." }}
{{- end }}
{{- if eq (include "workcell.sandboxNamespace" .) .Release.Namespace }}
{{- fail "sandboxes.namespace must not be the release's, since the sandbox services may run and enter any pod in it." }}
{{- end }}
{{- if gt (len (include "workcell.sandboxNamespace" .)) 63 }}
{{- fail "The sandboxes' namespace would have a name of over 63 characters. Set sandboxes.namespace." }}
{{- end }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,39}$" .Release.Name) }}
{{- fail "The release's name is that of its Services, so it must start with a letter, and have at most 40 letters, digits and hyphens." }}
{{- end }}
{{- if ge (int .Values.sandboxService.draining) (int .Values.sandboxService.replicas) }}
{{- fail "sandboxService.draining must be less than sandboxService.replicas, or no sandbox could start." }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas must not be more than autoscaling.maxReplicas." }}
{{- end }}
{{- with .Values.sandboxService }}
{{- if and .previewUrl (gt (int .replicas) 1) (not (contains "$(INDEX)" .previewUrl)) }}
{{- fail "Only a sandbox's own service can serve its previews, so put $(INDEX) in sandboxService.previewUrl." }}
{{- end }}
{{- end }}
{{- with .Values.temporal }}
{{- if and (not .tls) (or .caSecretName .clientSecretName) }}
{{- fail "temporal.tls is false, so its certificates would not be used. Remove them, or turn it on." }}
{{- end }}
{{- end }}
