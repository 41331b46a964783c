{{- $name := printf "%s-metrics" (include "epp.name" .) }}
# Every replica, standbys and draining ones too.
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . $name) }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "epp.labels" . | nindent 4 }}
  ports:
    - { name: metrics, port: {{ .Values.ports.metrics }} }
{{- if .Values.metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "epp.metadata" (list . $name) }}
    {{- with .Values.metrics.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "epp.labels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ quote .Values.metrics.serviceMonitor.interval }}
      {{- if .Values.metrics.auth }}
      authorization:
        credentials: { name: {{ $name }}, key: token }
---
# The scraper's token is good for reading metrics and nothing else.
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . $name) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
{{ include "epp.metadata" (list . $name) }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "{{ .Release.Namespace }}:{{ $name }}"
rules:
  - { nonResourceURLs: [/metrics], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "{{ .Release.Namespace }}:{{ $name }}"
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ .Release.Namespace }}:{{ $name }}" }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }
      {{- end }}
{{- end }}
