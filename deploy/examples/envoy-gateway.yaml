# Envoy Gateway, with Envoy AI Gateway's InferencePool support turned on, in front of an InferencePool named `chat`.
# It reaches the picker over TLS and takes one address, so keep --secure-serving on and `fallbacks` off.
# It ignores the pool's `failureMode: FailOpen`, so requests fail while the picker is away: run replicas.
# Envoy's default circuit breaker limits each proxy to 1,024 open requests to the picker, held ones included.
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata: {name: envoy}
spec: {controllerName: gateway.envoyproxy.io/gatewayclass-controller}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: inference}
spec:
  gatewayClassName: envoy
  listeners: [{name: http, protocol: HTTP, port: 80}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: chat}
spec:
  parentRefs: [{name: inference}]
  rules:
  - matches: [{path: {type: Exact, value: /v1/chat/completions}}]
    backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: chat}]
    timeouts: {request: 0s}  # The default would cut long streams.
