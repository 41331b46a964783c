apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . (include "epp.serviceName" .)) }}
spec:
  {{- /* With leader election there is no selector: the leader writes itself in as the one endpoint. */}}
  {{- if not .Values.leaderElection }}
  selector:
    {{- include "epp.labels" . | nindent 4 }}
  {{- end }}
  ports:
    - { name: grpc, port: {{ .Values.ports.grpc }}, appProtocol: kubernetes.io/h2c }
    {{- if ne .Values.sidecar.type "none" }}
    - { name: http, port: {{ .Values.sidecar.port }}, appProtocol: http }
    {{- end }}
