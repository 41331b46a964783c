{{- if and (eq .Values.pool.mode "create") (not .Values.gateway.enabled) }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "epp.metadata" (list . (include "epp.poolName" .)) }}
spec:
  selector:
    matchLabels: {{ toJson .Values.pool.selector }}
  targetPorts:
    {{- range .Values.pool.ports }}
    - number: {{ . }}
    {{- end }}
  {{- /* CRDs before v1.4.0 refuse the field. */}}
  {{- if ne .Values.pool.appProtocol "http" }}
  appProtocol: {{ .Values.pool.appProtocol }}
  {{- end }}
  endpointPickerRef:
    name: {{ include "epp.serviceName" . }}
    port: { number: {{ include "epp.hasProxy" . | empty | ternary (include "epp.servicePort" .) .Values.ports.grpc }} }
    failureMode: {{ .Values.pool.failureMode }}
{{- end }}
{{- if .Values.httpRoute.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "epp.metadata" (list . (include "epp.poolName" .)) }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .Values.paths }}
        - path: { type: PathPrefix, value: {{ quote . }} }
        {{- end }}
      backendRefs:
        - { group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "epp.poolName" . | quote }} }
      timeouts: { request: 0s } # A gateway's default would cut long answers.
{{- end }}
