{{- if .Values.migration.enabled }}
{{- $part := deepCopy .Values.defaults }}
{{- $_ := mustMergeOverwrite $part (dict "name" "migrate" "command" "migrate") }}
{{- $_ := set $part "image" (merge $part.image .Values.image) }}
{{- $_ := set $part "root" $ }}
{{- $account := include "warmline.account" (set $part "wanted" $part.serviceAccount) | fromJson }}
{{- $_ := set $part "account" $account }}
{{- if $account.create }}
{{- /* The release's other accounts do not exist yet when it is first installed. */}}
{{- $_ := set $account "name" (include "warmline.name" $part) }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-weight" "-1" }}
{{- $_ := set $hook "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "warmline.metadata" $part | nindent 2 }}
  annotations: {{ toJson (merge $hook $account.annotations) }}
---
{{- end }}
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
      labels: {{- include "warmline.podLabels" $part | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "warmline.pod" $part | nindent 6 }}
{{- end }}
