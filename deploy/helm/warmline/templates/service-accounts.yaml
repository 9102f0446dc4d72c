{{- /* Services that give one name share an account. The daily job uses the summarizer's. */}}
{{- $accounts := dict }}
{{- range include "warmline.services" . | fromJson }}
{{- if and .enabled .account.create }}
{{- $_ := merge $accounts (dict .account.name .account.annotations) }}
{{- end }}
{{- end }}
{{- range $name, $annotations := $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  annotations: {{ toJson $annotations }}
{{- end }}
