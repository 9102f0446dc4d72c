{{- range include "warmline.services" . | fromJson }}
{{- if and .enabled $.Values.networkPolicy.enabled }}
{{- $_ := set . "root" $ }}
{{- $isRouter := eq .name "router" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmline.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmline.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if $isRouter }}
    - ports: [{ port: http }, { port: grpc }]
      {{- with .clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- else }}
    - ports: [{ port: grpc }]
      from:
        - podSelector:
            matchLabels: {{- include "warmline.labels" (dict "root" $ "name" "router") | nindent 14 }}
        {{- range .clients }}
        - {{ toJson . }}
        {{- end }}
    {{- end }}
    {{- with $.Values.networkPolicy.scrapers }}
    - ports: [{ port: http }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
