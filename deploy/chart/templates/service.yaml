{{- $port := include "epp.servicePort" . }}
{{- $target := include "epp.servingPort" . }}
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . (include "epp.serviceName" .)) }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- /* With leader election there is no selector: the leader writes itself in as the one endpoint. */}}
  {{- if not .Values.leaderElection }}
  selector:
    {{- include "epp.labels" . | nindent 4 }}
  {{- end }}
  ports:
    {{- if include "epp.hasProxy" . }}
    {{- $scheme := include "epp.scheme" . }}
    - { name: {{ $scheme }}, port: {{ $port }}, targetPort: {{ $target }}, appProtocol: {{ $scheme }} }
    {{- else }}
    - { name: grpc, port: {{ $port }}, targetPort: {{ $target }}, appProtocol: kubernetes.io/h2c }
    {{- end }}
