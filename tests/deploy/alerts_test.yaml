rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 10m
tests:
  - name: a sound service raises nothing
    interval: 1m
    input_series:
      - { series: 'up{job="treevault"}', values: 1x60 }
      - { series: 'treevault_verify_damage{project="a"}', values: 0x60 }
      - { series: 'treevault_errors_total{code="not_found"}', values: 0+9x60 }
      - { series: 'treevault_errors_total{code="damaged"}', values: 0x60 }
      - { series: 'treevault_stored_bytes{project="a"}', values: 50x60 }
      - { series: 'treevault_quota_bytes{project="a"}', values: 100x60 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 1h, exp_samples: [] }

  - name: each fault raises its alert, once for all replicas
    interval: 1m
    input_series:
      - { series: 'up{job="treevault"}', values: 0x4500 }
      - { series: 'treevault_verify_damage{project="a",instance="1"}', values: 1x4500 }
      - { series: 'treevault_verify_damage{project="a",instance="2"}', values: 1x4500 }
      - { series: 'treevault_errors_total{code="damaged"}', values: 0x4495 1x5 }
      - { series: 'treevault_errors_total{code="unavailable"}', values: 0+60x4500 }
      - { series: 'treevault_stored_bytes{project="a"}', values: 95x4500 }
      - { series: 'treevault_quota_bytes{project="a"}', values: 100x4500 }
      - { series: 'treevault_last_verify_timestamp_seconds{project="a"}', values: 0x4500 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 75h
        exp_samples:
          - { labels: '{alertname="TreevaultDown"}', value: 1 }
          - { labels: '{alertname="TreevaultDamaged"}', value: 1 }
          - { labels: '{alertname="TreevaultErrors"}', value: 1 }
          - { labels: '{alertname="TreevaultUnavailable"}', value: 1 }
          - { labels: '{alertname="TreevaultQuotaNearlyFull"}', value: 1 }
          - { labels: '{alertname="TreevaultNotVerified"}', value: 1 }
