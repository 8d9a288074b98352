global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: fleetd
    static_configs:
      - targets: ["127.0.0.1:9847"]
