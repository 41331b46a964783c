# Prometheus alerting rules. For the Prometheus Operator, put `groups` under a PrometheusRule's `spec`.
groups:
- name: inference-picker
  rules:
  - alert: PickerDown
    expr: up == 0 and on (job, instance) last_over_time(llm_d_epp_info[7d])
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Picker {{ $labels.instance }} does not answer Prometheus.
      description: Look at its log. It may be down, or unable to check the scraper's token.
  - alert: PickerHasNoEndpoints
    expr: sum by (namespace, pool) (rate(epp_refusals_total{reason="no_endpoints"}[2m])) > 0
    for: 3m
    labels: {severity: critical}
    annotations:
      summary: Pool {{ $labels.pool }} refuses requests for lack of an endpoint.
      description: Run `epp status`, and on Kubernetes `epp doctor`.
  - alert: PickerServerErrors
    expr: >-
      sum by (namespace, pool, side) (rate(epp_side_requests_total{outcome="server_error"}[5m]))
      / sum by (namespace, pool, side) (rate(epp_side_requests_total[5m])) > 0.05
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: '{{ $value | humanizePercentage }} of the answers of pool {{ $labels.pool }} {{ $labels.side }} are 5xx.'
      description: '`epp status` shows which endpoints are failing.'
  - alert: PickerSheddingLoad
    expr: sum by (namespace, pool) (rate(epp_refusals_total{reason=~"saturated|queue_timeout"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Pool {{ $labels.pool }} is full, and refuses requests.
      description: Add endpoints, or scale on epp_demand_requests.
  - alert: PickerHoldingRequests
    expr: sum by (namespace, pool) (epp_held_requests) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Pool {{ $labels.pool }} has held requests back for 15 minutes.
      description: Its traffic has outgrown its endpoints or their KV cache. Add endpoints.
  - alert: PickerEndpointFailing
    expr: max by (namespace, pool, model_server_endpoint) (epp_endpoint_set_aside) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Endpoint {{ $labels.model_server_endpoint }} of pool {{ $labels.pool }} is ejected.
      description: It refuses connections or keeps failing requests, and gets only probes.
  - alert: PickerCannotScrape
    expr: sum by (namespace, pool) (rate(epp_scrape_failures_total[2m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Endpoints of pool {{ $labels.pool }} give no metrics.
      description: They are judged by requests in flight alone. `epp status` gives the cause.
  - alert: PickerChoiceIgnored
    expr: sum by (namespace, pool) (rate(epp_served_elsewhere_total{by="not_offered"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The proxy sends requests of pool {{ $labels.pool }} to endpoints that the picker did not offer.
      description: Check that each of the route's pools consults its own picker.
  - alert: PickerSideEmpty
    expr: sum by (namespace, pool) (rate(epp_empty_side_total[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: A side of pool {{ $labels.pool }}'s split has weight but no working endpoint.
      description: Its share goes to the other sides.
  - alert: PickerOverloaded
    expr: epp_loop_lag_seconds > 0.25
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Picker {{ $labels.instance }} stalls its streams for up to {{ $value | humanizeDuration }}.
      description: Give it a whole core, or add replicas.
  - alert: PickerKubernetesSyncOld
    expr: epp_kubernetes_sync_age_seconds > 180
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: Picker {{ $labels.instance }} last listed pool {{ $labels.pool }} {{ $value | humanizeDuration }} ago.
      description: It routes on the last pods that it knew.
  - alert: PickerStoreAway
    expr: epp_store_connected == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Picker {{ $labels.instance }} cannot reach the replicas' store.
      description: It routes on its own view, with fewer cache hits.
  - alert: PickerRolloutFailed
    # Failed waits for a person, so it fires until one acts. RolledBack lasts until the next rollout and needs
    # nobody, so it fires only for an hour.
    expr: |
      max by (namespace, pool, phase) (epp_rollout_phase{phase="Failed"}) == 1
      or (
        max by (namespace, pool, phase) (epp_rollout_phase{phase="RolledBack"}) == 1
        and on (namespace, pool) max_over_time(epp_rollout_phase{phase!="RolledBack"}[1h]) == 1
      )
    labels: {severity: warning}
    annotations:
      summary: The rollout of pool {{ $labels.pool }} is {{ $labels.phase }}.
      description: '`epp rollout status` gives the reason.'
  - alert: PickerCaptureDropping
    expr: rate(epp_capture_dropped_total[5m]) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Picker {{ $labels.instance }} loses captured records.
      description: The disk is full or too slow. Requests are not affected.
  - alert: PickerUsageUnsaved
    expr: epp_usage_saving == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Picker {{ $labels.instance }} cannot save its usage ledger.
      description: Its state folder is full or read-only. Requests are not affected, but a kill would lose their usage.
