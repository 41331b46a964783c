{{/* Fit for a Service, with any release name: it starts with a letter, has no dot, and leaves room for a suffix. */}}
{{- define "epp.name" -}}
{{ regexReplaceAll "^[0-9]" .Release.Name "epp-${0}" | replace "." "-" | trunc 50 | trimSuffix "-" }}-epp
{{- end }}

{{/* A StatefulSet's name goes in a label with a hash, which leaves it 52 characters. */}}
{{- define "epp.workloadName" -}}
{{ if include "epp.persists" . }}{{ include "epp.name" . | trunc 52 | trimSuffix "-" }}{{ else }}{{ include "epp.name" . }}{{ end }}
{{- end }}

{{/* These two are empty for no. */}}
{{- define "epp.persists" -}}
{{ if kindIs "bool" .Values.persistence.enabled | ternary .Values.persistence.enabled .Values.gateway.enabled }}yes{{ end }}
{{- end }}

{{- define "epp.hasProxy" -}}
{{ if or .Values.gateway.enabled (ne .Values.sidecar.type "none") }}yes{{ end }}
{{- end }}

{{- define "epp.scheme" -}}
http{{ if and .Values.gateway.enabled .Values.gateway.tlsSecretName }}s{{ end }}
{{- end }}

{{/* The pod's port behind the Service. */}}
{{- define "epp.servingPort" -}}
{{ if .Values.gateway.enabled }}{{ .Values.gateway.port }}{{ else if include "epp.hasProxy" . }}{{ .Values.sidecar.port }}{{ else }}{{ .Values.ports.grpc }}{{ end }}
{{- end }}

{{- define "epp.servicePort" -}}
{{ .Values.service.port | default (include "epp.servingPort" .) }}
{{- end }}

{{- define "epp.poolName" -}}
{{ .Values.pool.name | default .Release.Name }}
{{- end }}

{{/* A Service that gains or loses its selector keeps its old endpoints, so the two kinds have different names. */}}
{{- define "epp.serviceName" -}}
{{ include "epp.name" . }}{{ if .Values.leaderElection }}-leader{{ end }}
{{- end }}

{{- define "epp.labels" -}}
app.kubernetes.io/name: inference-picker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root, the object's name, and its namespace if that is not the release's. */}}
{{- define "epp.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ append . $root.Release.Namespace | rest | rest | first | quote }}
  labels:
    {{- include "epp.labels" $root | nindent 4 }}
{{- end }}

{{- define "epp.shutdownDelay" -}}
{{ .Values.shutdownDelaySeconds | default (eq .Values.sidecar.type "agentgateway" | ternary 30 5) | int }}
{{- end }}

{{- define "epp.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* What the picker and an Envoy sidecar both read. */}}
{{- define "epp.configMounts" -}}
- { name: config, mountPath: /etc/epp, readOnly: true }
{{- range $number, $secret := .Values.secrets }}
- { name: secret-{{ $number }}, mountPath: /etc/epp-secrets/{{ $secret }}, readOnly: true }
{{- end }}
{{- end }}

{{- define "epp.pickerConfig" -}}
{{- $pool := dict "name" (include "epp.poolName" .) "appProtocol" .Values.pool.appProtocol }}
{{- if eq .Values.pool.mode "none" }}
  {{- $terms := list }}
  {{- range $key, $value := .Values.pool.selector }}
    {{- $terms = append $terms (printf "%s=%s" $key $value) }}
  {{- end }}
  {{- $_ := set $pool "pods" (dict "selector" (join "," $terms) "ports" .Values.pool.ports) }}
{{- else }}
  {{- $_ := set $pool "inferencePool" $pool.name }}
{{- end }}
{{- $config := .Values.gateway.enabled | ternary dict (dict "pools" (list (merge $pool .Values.pool.settings))) }}
{{- if .Values.apiKeysSecret.name }}{{ $_ := set $config "apiKeysFile" "/etc/epp/api-keys.yaml" }}{{ end }}
{{- with .Values.store }}
  {{- if .url }}
    {{- $store := dict "url" .url "group" (printf "%s.%s" $.Release.Namespace $.Release.Name) }}
    {{- if .passwordSecret.name }}{{ $_ := set $store "passwordFile" "/etc/epp/store-password" }}{{ end }}
    {{- if .caSecret.name }}{{ $_ := set $store "caFile" "/etc/epp/store-ca.crt" }}{{ end }}
    {{- $_ := set $config "store" $store }}
  {{- end }}
{{- end }}
{{- merge $config .Values.config | toYaml }}
{{- end }}

{{- define "epp.agentgatewayConfig" -}}
{{- $port := first .Values.pool.ports | int -}}
config:
  adminAddr: "off"
  statsAddr: "off"
  readinessAddr: "off"
  connectionMinTerminationDeadline: 5s
  connectionTerminationDeadline: {{ add (include "epp.shutdownDelay" .) .Values.shutdownTimeoutSeconds }}s
services:
  - name: pool
    namespace: default
    hostname: pool
    vips: []
    ports: { {{ $port }}: {{ $port }} }
    appProtocols: { {{ $port }}: {{ eq .Values.pool.appProtocol "http" | ternary "Http11" "Http2" }} }
binds:
  - port: {{ .Values.sidecar.port }}
    listeners:
      - routes:
          - matches:
              {{- range .Values.paths }}
              - path: { pathPrefix: {{ quote . }} }
              {{- end }}
            backends:
              - service: { name: default/pool, port: {{ $port }} }
                policies:
                  inferenceRouting:
                    endpointPicker: { host: "127.0.0.1:{{ .Values.ports.grpc }}" }
                    destinationMode: passthrough
{{- end }}
