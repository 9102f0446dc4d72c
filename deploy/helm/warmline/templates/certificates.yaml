{{- $source := include "warmline.tlsSource" . }}
{{- $issuer := (.Values.tls.certManager).issuerRef }}
{{- $part := dict "root" . "name" (printf "%s-tls" $source) }}

{{- if or (eq $source "chart") (and (eq $source "cert-manager") (not $issuer)) }}
{{- range include "warmline.services" . | fromJson }}
{{- if .address }}
{{- fail (printf "services.%s.address: another release does not trust this one's certificate. Give both the same tls.secretName or tls.certManager.issuerRef, or set tls.mode to none" .name) }}
{{- end }}
{{- end }}
{{- end }}

{{- if eq $source "chart" }}
apiVersion: v1
kind: Secret
metadata: {{- include "warmline.metadata" $part | nindent 2 }}
type: kubernetes.io/tls
data: {{ include "warmline.certificates" . }}

{{- else if eq $source "cert-manager" }}
{{- if not $issuer }}
{{- $selfSigned := dict "root" . "name" "self-signed" }}
{{- $authority := dict "root" . "name" "authority" }}
{{- $issuer = dict "name" (include "warmline.name" $authority) }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "warmline.metadata" $selfSigned | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "warmline.metadata" $authority | nindent 2 }}
spec:
  isCA: true
  commonName: Warmline authority
  secretName: {{ $issuer.name }}
  duration: 175200h
  privateKey: { algorithm: ECDSA, rotationPolicy: Never } # So that old pods trust new ones after a renewal.
  issuerRef: { name: {{ include "warmline.name" $selfSigned }} }
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "warmline.metadata" $authority | nindent 2 }}
spec:
  ca: { secretName: {{ $issuer.name }} }
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "warmline.metadata" $part | nindent 2 }}
spec:
  secretName: {{ include "warmline.tlsSecret" . }}
  commonName: Warmline
  dnsNames:
    {{- range include "warmline.services" . | fromJson }}
    - {{ include "warmline.name" (set . "root" $) }}.{{ $.Release.Namespace }}.svc
    {{- end }}
  usages: [digital signature, server auth, client auth]
  duration: {{ .Values.tls.certManager.duration | default "87600h" }}
  privateKey: { algorithm: ECDSA }
  issuerRef: {{ toJson $issuer }}
{{- end }}
