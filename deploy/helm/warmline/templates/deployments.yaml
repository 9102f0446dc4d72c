{{- range include "warmline.services" . | fromJson }}
{{- if .enabled }}
{{- $command := ternary "stats-service" .name (eq .name "stats") }}
{{- $_ := merge . (dict "command" $command "serves" true) }}
{{- $_ := set . "root" $ }}
{{- /* The kubelet's gRPC probe speaks no TLS. */}}
{{- $byGrpc := or (eq .name "router") (eq $.Values.tls.mode "none") }}
{{- $alive := ternary "grpc: { port: 8788 }" "httpGet: { port: http, path: /healthz }" $byGrpc }}
{{- $ready := ternary "grpc: { port: 8788 }" "httpGet: { port: http, path: /readyz }" $byGrpc }}
---
{{ include "warmline.configMap" . }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmline.metadata" . | nindent 2 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  minReadySeconds: 10 # Routers find a new pod before an old one goes.
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels: {{- include "warmline.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warmline.podLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "warmline.files" . | sha256sum | quote }}
        {{- if eq (include "warmline.tlsSource" $) "chart" }}
        checksum/tls: {{ include "warmline.certificates" $ | sha256sum | quote }}
        {{- end }}
        {{- with .podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ add .drainSeconds .graceSeconds 15 }}
      topologySpreadConstraints:
        {{- $own := dict "matchLabels" (include "warmline.labels" . | fromYaml) }}
        {{- $overNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
        {{- range .topologySpreadConstraints | default (list $overNodes) }}
        - {{ toJson (set . "labelSelector" (.labelSelector | default $own)) }}
        {{- end }}
      {{- include "warmline.pod" . | nindent 6 }}
          ports:
            - { name: http, containerPort: 8787 }
            - { name: grpc, containerPort: 8788 }
          startupProbe: { {{ $alive }}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150 }
          readinessProbe: { {{ $ready }}, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { {{ $alive }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6 }
{{- end }}
{{- end }}
