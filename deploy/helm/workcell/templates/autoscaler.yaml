{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $.Release.Name }}-agent
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "workcell.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-agent }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    # The autoscaler adds up the two series. A task that waits for an answer needs no slot.
    - type: External
      external:
        metric:
          name: workcell_tasks
          selector:
            matchExpressions:
              - { key: status, operator: In, values: [queued, running] }
        target:
          type: AverageValue
          averageValue: {{ mul $.Values.agent.taskSlots .targetSlotUse 10 }}m
  behavior: {{ toJson .behavior }}
{{- end }}
{{- end }}
