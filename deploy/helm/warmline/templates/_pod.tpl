{{/*
The pod of a service or a job. The part also has its `command`, and `serves` if it listens.
Its container comes last, so that the caller can add to it.
*/}}
{{- define "warmline.pod" -}}
{{- $values := .root.Values }}
{{- $hasConfig := ne .name "migrate" }}
{{- $hasTls := and .serves (ne $values.tls.mode "none") -}}
automountServiceAccountToken: false
{{- with .account.name }}
serviceAccountName: {{ quote . }}
{{- end }}
enableServiceLinks: false # They would be named WARMLINE_*, like settings.
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- with .affinity }}
affinity: {{ toJson . }}
{{- end }}
volumes:
  - { name: data, emptyDir: { sizeLimit: {{ .dataSize }} } }
  - { name: tmp, emptyDir: { sizeLimit: 64Mi } }
  {{- if $hasConfig }}
  - { name: config, configMap: { name: {{ include "warmline.name" . }} } }
  {{- end }}
  {{- if $hasTls }}
  - name: tls
    secret:
      secretName: {{ include "warmline.tlsSecret" .root | quote }}
      defaultMode: 288 # 0440
  {{- end }}
  {{- range .extraVolumes }}
  - {{ toJson . }}
  {{- end }}
containers:
  - name: warmline
    image: "{{ .image.repository }}:{{ .image.tag | default .root.Chart.AppVersion }}"
    imagePullPolicy: {{ .image.pullPolicy }}
    args: [{{ .command }}]
    resources: {{ toJson .resources }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: { drop: [ALL] }
    volumeMounts:
      - { name: data, mountPath: /data }
      - { name: tmp, mountPath: /tmp }
      {{- if $hasConfig }}
      - { name: config, mountPath: /etc/warmline, readOnly: true }
      {{- end }}
      {{- if $hasTls }}
      - { name: tls, mountPath: /etc/warmline-tls, readOnly: true }
      {{- end }}
      {{- range .extraVolumeMounts }}
      - {{ toJson . }}
      {{- end }}
    workingDir: {{ ternary "/etc/warmline" "/data" $hasConfig }}
    {{- if and $values.secrets.providerKeys (has .name (list "router" "summarizer" "daily")) }}
    envFrom:
      - secretRef: { name: {{ quote $values.secrets.providerKeys }} }
    {{- end }}
    env:
      - { name: WARMLINE_DATA_DIR, value: /data }
      {{- range $variable, $entry := dict "MASTER_KEY" $values.secrets.masterKey "DATABASE_URL" $values.secrets.databaseUrl }}
      - name: WARMLINE_{{ $variable }}
        valueFrom:
          secretKeyRef: { name: {{ quote $values.secrets.name }}, key: {{ quote $entry }} }
      {{- end }}
      {{- if .serves }}
      {{- range $variable, $value := include "warmline.serverSettings" . | fromYaml }}
      - { name: WARMLINE_{{ $variable }}, value: {{ quote $value }} }
      {{- end }}
      {{- end }}
      {{- range .env }}
      - {{ toJson . }}
      {{- end }}
{{- end }}

{{- define "warmline.serverSettings" -}}
{{- $mode := .root.Values.tls.mode }}
{{- $isRouter := eq .name "router" -}}
HOST: 0.0.0.0
HTTP_PORT: 8787
GRPC_PORT: 8788
CLUSTER__DRAIN_SECONDS: {{ .drainSeconds }}
CLUSTER__GRACE_SECONDS: {{ .graceSeconds }}
{{- if or (eq $mode "mtls") (and (eq $mode "tls") $isRouter) }}
CLUSTER__TLS_CA: /etc/warmline-tls/ca.crt
{{- end }}
{{- if or (eq $mode "mtls") (and (eq $mode "tls") (not $isRouter)) }}
CLUSTER__TLS_CERT: /etc/warmline-tls/tls.crt
CLUSTER__TLS_KEY: /etc/warmline-tls/tls.key
{{- end }}
{{- if $isRouter }}
{{- range omit (include "warmline.services" .root | fromJson) "router" }}
{{- $here := printf "dns:///%s.%s.svc:8788" (include "warmline.name" (set . "root" $.root)) $.root.Release.Namespace }}
CLUSTER__{{ upper .name }}: {{ .address | default $here | quote }}
{{- end }}
{{- end }}
{{- end }}
