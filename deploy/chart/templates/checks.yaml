{{- with .Values }}
{{- if not .image.repository }}
  {{- fail "Set image.repository to where you pushed the image that deploy/Dockerfile builds." }}
{{- end }}
{{- if and (ne .pool.mode "existing") (not .pool.selector) }}
  {{- fail "Set pool.selector to the labels of the model servers' pods." }}
{{- end }}
{{- if and (eq .pool.mode "none") (eq .sidecar.type "none") }}
  {{- fail "With pool.mode none, no Gateway can call the picker. Set sidecar.type to envoy or agentgateway." }}
{{- end }}
{{- if and (eq .pool.mode "none") (eq (include "epp.poolName" $) "default") }}
  {{- fail "The picker takes a pool of pods called `default` to have no name. Set pool.name to another." }}
{{- end }}
{{- if and .httpRoute.parentRefs (ne .sidecar.type "none") }}
  {{- fail "httpRoute is for a Gateway that calls the picker, and a sidecar takes that Gateway's place. Keep one." }}
{{- end }}
{{- if and (gt (int .replicas) 1) (not .store.url) (not .leaderElection) }}
  {{- fail "Replicas that share nothing undo each other's cache hits. Set store.url, or leaderElection=true." }}
{{- end }}
{{- if or (hasKey .config "pools") (pick .pool.settings "name" "appProtocol" "inferencePool" "pods") }}
  {{- fail "The chart writes `pools`, with the pool's name, source and appProtocol. Set those directly under `pool`." }}
{{- end }}
{{- if regexMatch "://[^/]*:[^/]*@" .store.url }}
  {{- fail "store.url goes in a ConfigMap, so it takes no password. Use store.passwordSecret." }}
{{- end }}
{{- if and .store.caSecret.name (not (regexMatch "^(rediss|valkeys)://" .store.url)) }}
  {{- fail "store.caSecret needs TLS: start store.url with rediss://." }}
{{- end }}
{{- end }}
