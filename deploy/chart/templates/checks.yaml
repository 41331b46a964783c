{{- with .Values }}
{{- if not .image.repository }}
  {{- fail "Set image.repository to where you pushed the image that deploy/Dockerfile builds." }}
{{- end }}
{{- if .gateway.enabled }}
  {{- if not .config.pools }}
    {{- fail "Give the gateway its pools under config.pools." }}
  {{- end }}
  {{- if or .pool.selector .pool.settings .pool.name (ne .pool.mode "create") }}
    {{- fail "The gateway does not read `pool`. Put each pool under config.pools." }}
  {{- end }}
  {{- if or .leaderElection .httpRoute.parentRefs .tls.secretName (ne .sidecar.type "none") }}
    {{- fail "The gateway has an Envoy of its own, and takes no sidecar, httpRoute, leaderElection or tls. For HTTPS, set gateway.tlsSecretName." }}
  {{- end }}
  {{- if not (or .apiKeysSecret.name .config.apiKeysFile .gateway.allowAnonymous) }}
    {{- fail "Anyone who reaches the gateway could use your models. Set apiKeysSecret.name, or gateway.allowAnonymous=true." }}
  {{- end }}
{{- else if or (hasKey .config "pools") (pick .pool.settings "name" "appProtocol" "inferencePool" "pods") }}
  {{- fail "The chart writes `pools`, with the pool's name, source and appProtocol. Set those directly under `pool`, or set gateway.enabled=true." }}
{{- end }}
{{- if and (not .gateway.enabled) (ne .pool.mode "existing") (not .pool.selector) }}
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
  {{- fail (printf "Replicas that share nothing undo each other's cache hits. Set store.url%s." (.gateway.enabled | ternary "" ", or leaderElection=true")) }}
{{- end }}
{{- if and (include "epp.persists" $) .leaderElection (not .store.url) }}
  {{- fail "Each replica has its own volume, so the state would not follow the leader. Set store.url too." }}
{{- end }}
{{- if and (or .config.tenants .apiKeysSecret.name .config.apiKeysFile) (not (or .store.url (include "epp.persists" $) (kindIs "bool" .persistence.enabled))) }}
  {{- fail "Tenants' usage, debts and response ids would end with the pod. Set store.url or persistence.enabled=true, or accept that with persistence.enabled=false." }}
{{- end }}
{{- if and (ne .provider.name "none") (include "epp.hasProxy" $) }}
  {{- fail "provider is for a Gateway that calls the picker, and this release has a proxy of its own. Keep one." }}
{{- end }}
{{- if and .apiKeysSecret.name .config.apiKeysFile }}
  {{- fail "Give apiKeysSecret or config.apiKeysFile, not both." }}
{{- end }}
{{- if pick .podLabels "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
  {{- fail "The chart finds its pods by app.kubernetes.io/name and app.kubernetes.io/instance. Leave them out of podLabels." }}
{{- end }}
{{- if regexMatch "://[^/]*:[^/]*@" .store.url }}
  {{- fail "store.url goes in a ConfigMap, so it takes no password. Use store.passwordSecret." }}
{{- end }}
{{- if and .store.caSecret.name (not (regexMatch "^(rediss|valkeys)://" .store.url)) }}
  {{- fail "store.caSecret needs TLS: start store.url with rediss://." }}
{{- end }}
{{- end }}
