# Scales the model servers of the pool `chat` on total demand, down to none.
# To hold requests while the first pod starts, set the pool's `queue.emptyPoolTimeout`.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
spec:
  scaleTargetRef:
    name: chat  # The model servers' Deployment, not the picker's.
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
  - type: prometheus
    metadata:
      serverAddress: http://prometheus-operated.monitoring:9090
      # The peak of a minute, so that a request between two polls still counts.
      query: max_over_time(sum(epp_demand_requests{namespace="default", pool="chat"})[1m:5s])
      threshold: "32"  # The requests that one pod serves at once within your latency objective.
      ignoreNullValues: "false"  # A picker that cannot be scraped is not a pool with no demand.
