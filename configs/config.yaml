# An example of $FLEETD_HOME/config.yaml. Every key is optional; docs/providers.md describes them.
listen: 127.0.0.1:9847
limits: {budget: 20}
# notify: {webhook: https://ntfy.sh/a-topic-of-your-own}
providers:
  lab: {kind: ssh, hosts: [gpu1, me@gpu2:2222]}
