# Turns on every part of the chart. The checks and the tests install it.
secrets:
  providerKeys: provider-keys
config:
  upstreams:
    - url: http://relay.test
      api_key_env: RELAY_KEY
  summaries:
    threshold_tokens: 80000
  answers:
    max_total_bytes: 2147483648
  daily:
    schedule: 30 4 * * *
    time_zone: Europe/Lisbon
    files: [notices.md, /sources/menu.md]
files:
  notices.md: |
    The library closes at noon.
networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
ingress:
  enabled: true
  className: nginx
  hosts: [llm.example.com]
  tls: [{ hosts: [llm.example.com], secretName: llm-example-com }]
defaults:
  serviceAccount:
    annotations: { example.com/role: database }
  podLabels: { example.com/team: chat }
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{ key: kubernetes.io/os, operator: In, values: [linux] }]
services:
  summarizer:
    extraVolumes: [{ name: sources, persistentVolumeClaim: { claimName: daily-sources, readOnly: true } }]
    extraVolumeMounts: [{ name: sources, mountPath: /sources, readOnly: true }]
  router:
    autoscaling: { enabled: true }
    serviceAccount:
      annotations: { example.com/role: models }
    topologySpreadConstraints:
      - { maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule }
