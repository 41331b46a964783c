# For `epp import`: sticky users, and a canary that Prometheus judges.
apiVersion: ome.io/v1beta1
kind: InferenceService
metadata:
  name: llama
  namespace: models
  annotations:
    ome.io/rollout-ready-timeout: 20m
spec:
  model: {name: llama-3-8b}
  engine:
    minReplicas: 4
    runner:
      ports: [{name: http, containerPort: 8000}]
  traffic:
    algorithm: ConsistentHash
    consistentHash: {type: Header, headers: [{name: x-user}]}
  rollout:
    groups:
    - components: [engine]
      canary:
        prometheus: {serverAddress: "http://prometheus.monitoring:9090"}
        steps:
        - capacity: 25%
          traffic: 10
          pause: {duration: 10m}
          analysis:
            interval: 1m
            failureLimit: 3
            metrics:
            - name: errors
              query: sum(rate(epp_side_requests_total{side="{{.CanaryRevision}}",outcome="server_error"}[2m])) or vector(0)
              operator: LT
              threshold: "0.1"
        - {capacity: 50%, traffic: 50, pause: {}}
        - {capacity: 100%, traffic: 100}
