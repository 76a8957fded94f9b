scrape_configs:
  - job_name: greenroom
    scrape_interval: 5s
    metrics_path: /metrics # which needs no key; any API server gives the whole pool's totals
    static_configs:
      - targets: [greenroom:8000]
