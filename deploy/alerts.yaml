# Prometheus rules. Scrape each replica as the job "treevault", with TREEVAULT_READ_TOKEN as the
# bearer token. Every replica reports the same gauges, hence the `max by (project)`.
groups:
  - name: treevault
    rules:
      - alert: TreevaultDown
        expr: absent(up{job="treevault"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No replica answers.

      - alert: TreevaultDamaged
        expr: max by (project) (treevault_verify_damage) > 0
        labels: { severity: critical }
        annotations:
          summary: The last verify of the project "{{ $labels.project }}" found damage.

      - alert: TreevaultErrors
        expr: |
          sum by (code) (increase(
            treevault_errors_total{code=~"damaged|storage_full|repository_error|unreadable|internal"}[15m]
          )) > 0
        labels: { severity: critical }
        annotations:
          summary: Requests fail as {{ $labels.code }}. The server's log has the causes.

      - alert: TreevaultUnavailable
        expr: sum(rate(treevault_errors_total{code="unavailable"}[5m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The bucket is away, or the replicas are overloaded.

      - alert: TreevaultQuotaNearlyFull
        expr: max by (project) (treevault_stored_bytes / treevault_quota_bytes) > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The project "{{ $labels.project }}" uses over 90% of its quota.

      - alert: TreevaultNotVerified
        expr: time() - max by (project) (treevault_last_verify_timestamp_seconds) > 86400
        for: 2d # A project that was never verified reports the time 0.
        labels: { severity: warning }
        annotations:
          summary: The project "{{ $labels.project }}" has not been verified for days.
