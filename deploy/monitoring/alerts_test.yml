# promtool test rules alerts_test.yml
# In each test, `bad` must fire and `good`, which is nearly the same, must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fleetd", instance="bad"}', values: 1x4 0x600}
      - {series: 'fleetd_burn_rate_dollars_per_hour{instance="bad", run="a"}', values: 1.5x4 stale}
      - {series: 'up{job="fleetd", instance="good"}', values: 1x4 0x600}
      - {series: 'fleetd_burn_rate_dollars_per_hour{instance="good", run="a"}', values: 1.5x3 0 stale}
    alert_rule_test:
      - {alertname: FleetdDownWhileBilling, eval_time: 6m}
      - alertname: FleetdDownWhileBilling
        eval_time: 8h
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: "fleetd is down, and its pods were billing $1.50/h. Run `fleetd pods`."}

  - interval: 1m
    input_series:
      - {series: 'fleetd_orphan_pods{instance="bad"}', values: 1x5}
      - {series: 'fleetd_orphan_pods{instance="good"}', values: 0x3 1 1}
    alert_rule_test:
      - alertname: FleetdOrphanPod
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: "A pod is billing that belongs to no run. Run `fleetd reap`."}

  - interval: 1m
    input_series:
      - {series: 'fleetd_gpu_idle_seconds{run="bad"}', values: 0+60x20}
      - {series: 'fleetd_burn_rate_dollars_per_hour{run="bad"}', values: 1x20}
      - {series: 'fleetd_gpu_idle_seconds{run="good"}', values: 0+60x20}
      - {series: 'fleetd_burn_rate_dollars_per_hour{run="good"}', values: 0x20}
    alert_rule_test:
      - {alertname: FleetdPaidGpuIdle, eval_time: 14m}
      - alertname: FleetdPaidGpuIdle
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, run: bad}
            exp_annotations: {summary: "A paid GPU of run bad has been idle for 15 minutes. See `fleetd watch`."}

  - interval: 1m
    input_series:
      - {series: 'fleetd_projected_cost_dollars{run="bad"}', values: 30x10}
      - {series: 'fleetd_budget_dollars{run="bad"}', values: 20x10}
      - {series: 'fleetd_run_info{run="bad", state="running"}', values: 1x10}
      - {series: 'fleetd_projected_cost_dollars{run="good"}', values: 30x3 19x6}
      - {series: 'fleetd_budget_dollars{run="good"}', values: 20x10}
      - {series: 'fleetd_run_info{run="good", state="running"}', values: 1x10}
    alert_rule_test:
      - alertname: FleetdProjectionOverBudget
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, run: bad}
            exp_annotations:
              summary: Run bad will use up its budget before its last cell. See `fleetd retry --budget`.

  - interval: 1m
    input_series:
      - {series: 'fleetd_cells{run="bad", state="running"}', values: 0x40}
      - {series: 'fleetd_run_info{run="bad", state="waiting"}', values: 1x40}
      - {series: 'fleetd_attempts_total{run="bad", outcome="done"}', values: 7x40}
      # Its cells are too short to be seen running.
      - {series: 'fleetd_cells{run="good", state="running"}', values: 0x40}
      - {series: 'fleetd_run_info{run="good", state="running"}', values: 1x40}
      - {series: 'fleetd_attempts_total{run="good", outcome="done"}', values: 0+50x40}
    alert_rule_test:
      - alertname: FleetdRunStalled
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, run: bad, state: running}
            exp_annotations: {summary: "Run bad has run no cell for 30 minutes. `fleetd status` says why."}

  - interval: 1m
    input_series:
      - {series: 'fleetd_last_tick_timestamp_seconds{instance="bad"}', values: 0x10}
      - {series: 'fleetd_last_tick_timestamp_seconds{instance="good"}', values: 0+60x10}
    alert_rule_test:
      - alertname: FleetdLoopStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: fleetd answers, and has stopped planning. Run `fleetd stop`, then `fleetd wait`.

  - interval: 1m
    input_series:
      - {series: 'fleetd_terminating_seconds{run="bad"}', values: 0+60x10}
      - {series: 'fleetd_terminating_seconds{run="good"}', values: 2x10}
    alert_rule_test:
      - alertname: FleetdTerminateFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, run: bad}
            exp_annotations: {summary: "A pod of run bad has not terminated in 5 minutes. See `fleetd pods`."}
