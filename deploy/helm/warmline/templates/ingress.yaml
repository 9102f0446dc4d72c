{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
{{- $router := dict "root" . "name" "router" }}
{{- if not (include "warmline.services" . | fromJson).router.enabled }}
{{- fail "ingress: it leads to the router, which is not enabled" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "warmline.metadata" $router | nindent 2 }}
  annotations: {{ toJson ($ingress.annotations | default dict) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ include "warmline.name" $router }}, port: { name: http } }
    {{- else }}
    {{- fail "ingress.hosts: name at least one host" }}
    {{- end }}
{{- end }}
