{{- if .Values.networkPolicy.enabled }}
{{- $thisNamespace := list (dict "podSelector" dict) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "epp.metadata" (list . (include "epp.name" .)) }}
spec:
  podSelector:
    matchLabels:
      {{- include "epp.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: {{ include "epp.servingPort" . }} }]
      from: {{ .Values.networkPolicy.from | default $thisNamespace | toJson }}
    - ports: [{ port: {{ .Values.ports.metrics }} }]
      from: {{ .Values.networkPolicy.metricsFrom | default $thisNamespace | toJson }}
    # It tells only whether the picker is up, and a cloud's load balancer asks from outside the cluster.
    - ports: [{ port: {{ .Values.ports.health }} }]
    {{- range $pool := (include "epp.pickerConfig" . | fromYaml).pools }}
    {{- with dig "kvEvents" "listen" "" $pool }}
    - ports: [{ port: {{ splitList ":" . | last }} }]
      from: [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: {{ $pool.namespace | default $.Release.Namespace | quote }} } } }]
    {{- end }}
    {{- end }}
{{- end }}
