{{/* Fit for a Service, with any release name: it starts with a letter, has no dot, and leaves room for a suffix. */}}
{{- define "epp.name" -}}
{{ regexReplaceAll "^[0-9]" .Release.Name "epp-${0}" | replace "." "-" | trunc 50 | trimSuffix "-" }}-epp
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

{{/* Takes the root and the object's name. */}}
{{- define "epp.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "epp.labels" $root | nindent 4 }}
{{- end }}

{{- define "epp.shutdownDelay" -}}
{{ .Values.shutdownDelaySeconds | default (eq .Values.sidecar.type "none" | ternary 5 30) | int }}
{{- end }}

{{- define "epp.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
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
{{- $config := dict "pools" (list (merge $pool .Values.pool.settings)) }}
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
