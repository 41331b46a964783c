# Scales the model servers of the pool `chat` on total demand. It needs this rule in prometheus-adapter:
#
#   externalRules:
#   - seriesQuery: epp_demand_requests
#     resources: {overrides: {namespace: {resource: namespace}}}
#     metricsQuery: sum by (pool) (<<.Series>>{<<.LabelMatchers>>})
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat
spec:
  scaleTargetRef:  # The model servers' Deployment, not the picker's.
    apiVersion: apps/v1
    kind: Deployment
    name: chat
  minReplicas: 1
  maxReplicas: 8
  metrics:
  - type: External
    external:
      metric:
        name: epp_demand_requests
        selector:
          matchLabels: {pool: chat}
      target:
        type: AverageValue
        averageValue: "32"  # The requests that one pod serves at once within your latency objective.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600  # A pod that leaves takes its cache with it.
