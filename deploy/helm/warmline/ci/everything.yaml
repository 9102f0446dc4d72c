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
    files: [notices.md]
files:
  notices.md: |
    The library closes at noon.
networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
services:
  router:
    autoscaling: { enabled: true }
