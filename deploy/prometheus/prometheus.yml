# Scrapes `workcell serve --http 127.0.0.1:8080` on this machine, with
# WORKCELL_SANDBOX_METRICS_ADDRESS=127.0.0.1:9464. In a cluster, list every replica and sidecar.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: workcell-agent
    authorization:
      credentials_file: workcell-token # the operator's
    static_configs:
      - targets: ["127.0.0.1:8080"]

  - job_name: workcell-sandbox
    static_configs:
      - targets: ["127.0.0.1:9464"]
