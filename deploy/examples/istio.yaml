# Istio, installed with values.pilot.env.ENABLE_GATEWAY_API_INFERENCE_EXTENSION=true, in front of an InferencePool
# named `chat` whose picker's Service is `chat-epp`.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: inference}
spec:
  gatewayClassName: istio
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
---
# The picker serves TLS, with a self-signed certificate unless it is given --cert-path. With provider.name=istio the
# chart makes this rule itself. The host is the Service that the pool names: `chat-epp-leader` under leader election.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: chat-epp}
spec:
  host: chat-epp
  trafficPolicy:
    tls: {mode: SIMPLE, insecureSkipVerify: true}
