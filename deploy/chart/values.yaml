image:
  repository: "" # Required: where you pushed the image that deploy/Dockerfile builds.
  tag: "" # Default: the chart's appVersion.
  digest: "" # sha256:..., in place of the tag.
  pullPolicy: IfNotPresent
  pullSecrets: []

# Runs `epp gateway`: one OpenAI-compatible port for many models. Its pools go under `config.pools`, not under `pool`.
gateway:
  enabled: false
  host: 0.0.0.0 # "::" where pods have IPv6 addresses.
  port: 8080 # The state's files are named by these two. To move the port, set `service.port`.
  allowAnonymous: false # Without it, `apiKeysSecret` is required.
  tlsSecretName: "" # Holds tls.crt and tls.key. Default: plain HTTP.

apiKeysSecret: { name: "", key: keys.yaml } # The file that `epp keys create` writes.
secrets: [] # Each is mounted at /etc/epp-secrets/NAME, for settings that name a file, such as `upstream.apiKeyFile`.

# A volume for each replica's usage ledger, response ids, quota debts and drains. The pods are then a StatefulSet.
persistence:
  enabled: null # Default: only for the gateway. A picker with tenants or keys, and no store, must say.
  size: 1Gi
  storageClass: "" # Default: the cluster's.

pool:
  # create: make the InferencePool. existing: serve one that is there. none: select pods, with no pool object.
  mode: create
  name: "" # Default: the release's name.
  selector: {} # The model servers' labels. Required unless the mode is `existing`.
  ports: [8000]
  appProtocol: http # Or kubernetes.io/h2c.
  failureMode: FailClose # Or FailOpen: the gateway picks for itself while the picker is away.
  settings: {} # More keys of the pool in the picker's configuration: traffic, rollout, limits, queue, metrics...

config: {} # More top-level keys of the picker's configuration: tenants, limits...

# More than one replica needs `store.url` (all serve) or `leaderElection` (one serves).
replicas: 1
leaderElection: false
store:
  url: "" # Valkey or Redis: redis://valkey:6379, or rediss:// for TLS.
  passwordSecret: { name: "", key: password }
  caSecret: { name: "", key: ca.crt } # Trusted beside the system's authorities.

# none: your Gateway calls the picker. envoy or agentgateway: the Service is an OpenAI-compatible port.
sidecar:
  type: none
  port: 8081
  envoyHost: 0.0.0.0 # "::" where pods have IPv6 addresses.
  agentgatewayImage: cr.agentgateway.dev/agentgateway:v1.4.1 # Envoy is in the picker's own image.
  resources:
    requests: { cpu: 500m, memory: 128Mi }

httpRoute:
  parentRefs: [] # Name a Gateway, as in [{name: inference-gateway}], to get a route to the pool.
  hostnames: []

# What your Gateway needs beside the pool. istio: a DestinationRule. gke: health check and timeout policies.
provider:
  name: none
  gke: { timeoutSeconds: 3600 } # For a whole response.

service:
  type: ClusterIP
  port: null # Default: the pod's own.
  annotations: {}

# Who may connect, as a NetworkPolicy's `from`. Empty: the pods of this namespace.
networkPolicy:
  enabled: false
  from: []
  metricsFrom: []

# What the HTTPRoute or the agentgateway sidecar forwards. Engines also have routes that control them.
paths: [/v1/chat/completions, /v1/completions, /v1/embeddings, /v1/messages, /v1/models, /v1/responses]

# Of ext-proc. A sidecar reaches it over loopback, with no TLS.
tls:
  enabled: true
  secretName: "" # Holds tls.crt and tls.key. Default: self-signed.

ports: { grpc: 9002, health: 9003, metrics: 9090 }

metrics:
  auth: true # Ask for a Kubernetes token. This takes a ClusterRoleBinding.
  serviceMonitor: { enabled: false, interval: 15s, labels: {} }

# Rights to keep rollout state, for a `rollout` in the pool's annotation. One in `pool.settings` gets them anyway.
allowRollouts: false

# After SIGTERM: how long new requests are still taken, and then how long open ones may run.
shutdownDelaySeconds: null # Default: 5, or 30 with agentgateway, whose clients keep their connections.
shutdownTimeoutSeconds: 120

resources:
  requests: { cpu: 500m, memory: 256Mi }
  limits: { memory: 2Gi }
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
serviceAccount: { annotations: {} }
nodeSelector: {}
tolerations: []
affinity: {}
