apiVersion: v1
kind: ConfigMap
{{ include "epp.metadata" (list . (include "epp.name" .)) }}
data:
  config.yaml: |
    {{- include "epp.pickerConfig" . | nindent 4 }}
  {{- if eq .Values.sidecar.type "agentgateway" }}
  agentgateway.yaml: |
    {{- include "epp.agentgatewayConfig" . | nindent 4 }}
  {{- end }}
