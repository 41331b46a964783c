{{- $service := include "epp.serviceName" . }}
{{- $pool := include "epp.poolName" . }}
{{- if and (eq .Values.provider.name "istio") .Values.tls.enabled }}
# Istio would otherwise speak plaintext to the picker.
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "epp.metadata" (list . $service) }}
spec:
  host: {{ $service }} # Istio completes a short name with this namespace and the cluster's domain.
  trafficPolicy:
    tls: { mode: SIMPLE, insecureSkipVerify: true }
{{- end }}
{{- if eq .Values.provider.name "gke" }}
{{- $target := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" $pool | toJson }}
{{- $port := first .Values.pool.ports | int }}
# GKE would otherwise ask the model servers for `/`, and take their 404 for a failure.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "epp.metadata" (list . $pool) }}
spec:
  targetRef: {{ $target }}
  default:
    checkIntervalSec: 2
    timeoutSec: 2
    config:
      {{- if eq .Values.pool.appProtocol "http" }}
      type: HTTP
      httpHealthCheck: { requestPath: /health, port: {{ $port }} }
      {{- else }}
      type: TCP
      tcpHealthCheck: { port: {{ $port }} }
      {{- end }}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
{{ include "epp.metadata" (list . $pool) }}
spec:
  targetRef: {{ $target }}
  default:
    timeoutSec: {{ int .Values.provider.gke.timeoutSeconds }}
{{- if ne (int .Values.ports.health) 9003 }}
---
# GKE checks a picker on port 9003 unless it is told otherwise.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "epp.metadata" (list . $service) }}
spec:
  targetRef: { group: "", kind: Service, name: {{ $service }} }
  default:
    config:
      type: GRPC
      grpcHealthCheck: { portSpecification: USE_FIXED_PORT, port: {{ .Values.ports.health }} }
{{- end }}
{{- end }}
