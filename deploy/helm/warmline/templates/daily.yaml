{{- /* Cron's Sunday may be 7, or end a range. A CronJob takes neither, so the days are listed. */}}
{{- define "warmline.weekdays" }}
{{- $field := . }}
{{- range $number, $name := list "sun" "mon" "tue" "wed" "thu" "fri" "sat" }}
{{- $field = replace $name (toString $number) $field }}
{{- end }}
{{- $days := list }}
{{- range replace "-0" "-7" $field | splitList "," }}
{{- if regexMatch "^[0-7](-[0-7])?(/[1-7])?$" . }}
{{- $last := regexFind "-." . | trimPrefix "-" | default (ternary "7" . (contains "/" .)) }}
{{- $step := regexFind "/." . | trimPrefix "/" | default "1" }}
{{- range untilStep (trunc 1 . | int) (add1 $last | int) (int $step) }}{{ $days = append $days (mod . 7) }}{{ end }}
{{- else }}{{ $days = append $days . }}{{ end }}
{{- end }}
{{- uniq $days | join "," }}
{{- end }}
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
  {{- $fields := regexFindAll "\\S+" ($daily.schedule | default "0 0 * * *" | lower) -1 }}
  schedule: {{ append (initial $fields) (include "warmline.weekdays" (last $fields)) | join " " | quote }}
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
