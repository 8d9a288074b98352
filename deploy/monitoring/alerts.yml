groups:
  - name: fleetd
    rules:
      - alert: FleetdDownWhileBilling
        # A daemon that is down exports nothing, so this goes by the last that it said.
        expr: |
          sum by (instance) (last_over_time(fleetd_burn_rate_dollars_per_hour[1d])) > 0
          and on (instance) up{job="fleetd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'fleetd is down, and its pods were billing ${{ printf "%.2f" $value }}/h. Run `fleetd pods`.'

      - alert: FleetdOrphanPod
        expr: fleetd_orphan_pods > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A pod is billing that belongs to no run. Run `fleetd reap`.

      - alert: FleetdPaidGpuIdle
        expr: fleetd_gpu_idle_seconds > 900 and fleetd_burn_rate_dollars_per_hour > 0
        labels: {severity: warning}
        annotations:
          summary: A paid GPU of run {{ $labels.run }} has been idle for 15 minutes. See `fleetd watch`.

      - alert: FleetdProjectionOverBudget
        expr: |
          fleetd_projected_cost_dollars > fleetd_budget_dollars
          and on (instance, run) fleetd_run_info{state=~"running|waiting"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} will use up its budget before its last cell. See `fleetd retry --budget`.

      - alert: FleetdRunStalled
        # A run that waits for stock or funds counts too.
        expr: |
          fleetd_cells{state="running"} == 0
          and on (instance, run) fleetd_run_info{state=~"running|waiting"}
          and on (instance, run) sum by (instance, run) (increase(fleetd_attempts_total{outcome="done"}[5m])) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has run no cell for 30 minutes. `fleetd status` says why.

      - alert: FleetdLoopStalled
        expr: timestamp(fleetd_last_tick_timestamp_seconds) - fleetd_last_tick_timestamp_seconds > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: fleetd answers, and has stopped planning. Run `fleetd stop`, then `fleetd wait`.

      - alert: FleetdTerminateFailing
        expr: fleetd_terminating_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: A pod of run {{ $labels.run }} has not terminated in 5 minutes. See `fleetd pods`.
