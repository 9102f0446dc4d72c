{{/*
Templates other than the first take a "part": a service's values, with its `name` and the chart's `root`.
*/}}

{{/* Every service's values, laid over the defaults, as JSON. */}}
{{- define "warmline.services" -}}
{{- $services := dict }}
{{- $shared := dict "image" .Values.image "config" .Values.config }}
{{- range $name, $own := .Values.services }}
{{- $values := mustMergeOverwrite (deepCopy $shared) (deepCopy $.Values.defaults) (deepCopy $own) }}
{{- $account := include "warmline.account" (dict "root" $ "name" $name "wanted" $values.serviceAccount) | fromJson }}
{{- $_ := set $values "account" $account }}
{{- $_ := set $services $name (set $values "name" $name) }}
{{- end }}
{{- toJson $services }}
{{- end }}

{{/* What the values `wanted` for a service account come to, as JSON. Annotations need an account of the chart's. */}}
{{- define "warmline.account" -}}
{{- $wanted := .wanted | default dict }}
{{- $create := not (empty (or $wanted.create $wanted.annotations)) }}
{{- $name := $wanted.name | default (ternary (include "warmline.name" .) "" $create) }}
{{- toJson (dict "create" $create "name" $name "annotations" ($wanted.annotations | default dict)) }}
{{- end }}

{{- define "warmline.name" -}}
{{ .root.Release.Name | trunc 41 | trimSuffix "-" }}-{{ .name }}
{{- end }}

{{/* No version among them, or a new chart would restart every service. */}}
{{- define "warmline.labels" -}}
app.kubernetes.io/name: warmline
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{- define "warmline.podLabels" -}}
{{ toYaml (merge (include "warmline.labels" . | fromYaml) (.podLabels | default dict)) }}
{{- end }}

{{- define "warmline.metadata" -}}
name: {{ include "warmline.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "warmline.labels" . | nindent 2 }}
{{- end }}

{{/* The entries of its ConfigMap. */}}
{{- define "warmline.files" -}}
{{- if or .config.master_key .config.database_url }}
{{- fail "config: master_key and database_url belong in the Secret that secrets.name names" }}
{{- end }}
{{- range .config.upstreams }}
{{- if .api_key }}
{{- fail "config.upstreams: put the key in the Secret that secrets.providerKeys names, and set api_key_env" }}
{{- end }}
{{- end }}
{{- $sources := ternary .root.Values.files dict (has .name (list "summarizer" "daily")) }}
{{- toYaml (merge (dict "warmline.toml" (toToml .config)) $sources) }}
{{- end }}

{{- define "warmline.configMap" -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "warmline.metadata" . | nindent 2 }}
data: {{- include "warmline.files" . | nindent 2 }}
{{- end }}
