{{- if .Values.migration.enabled }}
{{- $part := deepCopy .Values.defaults }}
{{- $_ := mustMergeOverwrite $part (dict "name" "migrate" "command" "migrate") }}
{{- $_ := set $part "image" (merge $part.image .Values.image) }}
{{- $_ := set $part "root" $ }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "warmline.metadata" $part | nindent 2 }}
  annotations:
    # Before any pod is replaced, so that a failed migration stops the upgrade.
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "warmline.labels" $part | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "warmline.pod" $part | nindent 6 }}
{{- end }}
