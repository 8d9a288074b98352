apiVersion: 1
datasources:
  - name: Prometheus
    uid: fleetd-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    isDefault: true
    jsonData: {timeInterval: 10s}
