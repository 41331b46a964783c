# Values for deploy/chart: one port for two models, with API keys. docs/kubernetes.md shows how to make the Secrets.
gateway: {enabled: true}
apiKeysSecret: {name: gateway-keys}
secrets: [provider]
config:
  pools:
  - name: chat
    models: [llama-8b]
    pods: {selector: app=llama, ports: [8000]}
  - name: hosted
    models: [large]
    endpoints: ["https://api.provider.example/v1"]
    upstream: {apiKeyFile: /etc/epp-secrets/provider/key}
