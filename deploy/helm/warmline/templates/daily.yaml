{{- $part := (include "warmline.services" . | fromJson).summarizer }}
{{- $daily := $part.config.daily | default dict }}
{{- $hasSources := false }}
{{- range append (values ($daily.texts | default dict)) $daily }}
{{- if and . (or .template .files .urls) }}{{ $hasSources = true }}{{ end }}
{{- end }}
{{- if and .Values.daily.enabled $part.enabled $hasSources }}
{{- $_ := mustMergeOverwrite $part (dict "name" "daily" "command" "refresh-daily") }}
{{- $_ := set $part "root" $ }}
{{ include "warmline.configMap" $part }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "warmline.metadata" $part | nindent 2 }}
spec:
  schedule: {{ $daily.schedule | default "0 0 * * *" | quote }}
  timeZone: {{ $daily.time_zone | default "UTC" | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: 3600
      template:
        metadata:
          labels: {{- include "warmline.podLabels" $part | nindent 12 }}
        spec:
          restartPolicy: Never
          {{- include "warmline.pod" $part | nindent 10 }}
{{- end }}
