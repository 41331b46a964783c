# agentgateway on Kubernetes, in front of an InferencePool named `chat`. Without Kubernetes: `epp render agentgateway`.
# Install its chart with inferenceExtension.enabled=true, or it ignores InferencePools.
# It always reaches the picker over TLS and takes one address, so keep --secure-serving on and `fallbacks` off.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: inference}
spec:
  gatewayClassName: agentgateway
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
