{{- range include "warmline.services" . | fromJson }}
{{- if .enabled }}
{{- $_ := set . "root" $ }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmline.metadata" . | nindent 2 }}
  {{- if eq .name "router" }}
  annotations: {{ toJson $.Values.service.annotations }}
  {{- end }}
spec:
  {{- if eq .name "router" }}
  type: {{ $.Values.service.type }}
  {{- else }}
  # The router gets every pod's address, and balances calls among those that are listening.
  clusterIP: None
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "warmline.labels" . | nindent 4 }}
  ports:
    - { name: http, port: 8787, targetPort: http }
    - { name: grpc, port: 8788, targetPort: grpc, appProtocol: grpc }
{{- end }}
{{- end }}
