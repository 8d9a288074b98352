apiVersion: 1
providers:
  - name: fleetd
    type: file
    options: {path: /etc/grafana/dashboards}
