{{/* Who supplies the certificate between services: "user", "cert-manager" or "chart". Empty without TLS. */}}
{{- define "warmline.tlsSource" -}}
{{- $tls := .Values.tls }}
{{- if eq $tls.mode "none" }}
{{- else if and $tls.secretName ($tls.certManager).enabled }}
{{- fail "tls: set secretName or certManager.enabled, not both" }}
{{- else if $tls.secretName }}user
{{- else if ($tls.certManager).enabled }}cert-manager
{{- else }}chart
{{- end }}
{{- end }}

{{/* Each source has its own name, so that changing the source restarts the pods. */}}
{{- define "warmline.tlsSecret" -}}
{{- $name := printf "%s-tls" (include "warmline.tlsSource" .) }}
{{- .Values.tls.secretName | default (include "warmline.name" (dict "root" . "name" $name)) }}
{{- end }}

{{/*
The entries of the chart's own Secret: those in the cluster, or else new ones. They are kept among the
values so that every template sees the same. The authority's key is thrown away.
*/}}
{{- define "warmline.certificates" -}}
{{- if not .Values.tls.entries }}
{{- $entries := (lookup "v1" "Secret" .Release.Namespace (include "warmline.tlsSecret" .)).data }}
{{- if not $entries }}
{{- $authority := genCA "Warmline authority" 3650 }}
{{- $own := genSignedCert "Warmline" nil (list (printf "*.%s.svc" .Release.Namespace)) 3650 $authority }}
{{- $entries = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
{{- $_ := set .Values.tls "entries" $entries }}
{{- end }}
{{- toJson .Values.tls.entries }}
{{- end }}
