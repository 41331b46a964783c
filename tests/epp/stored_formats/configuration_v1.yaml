pools:
- name: chat
  models: [llama]
  traffic: {algorithm: Auto}
  modelRewrites:
  - targets:
    - {modelRewrite: llama-a, weight: 3}
    - {modelRewrite: llama-b, weight: 1}
    matches:
    - model: {value: llama, type: Exact}
    name: up
  objectives: {batch: -1, interactive: 10}
  limits: {maxConcurrentRequests: 64, maxQueueSize: 100, overflowStatusCode: 503}
  queue:
    maxWait: 3s
    timeout: 40s
    emptyPoolTimeout: 120s
    maxRequests: 500
    maxBytes: 20971520
    bands:
    - {priority: -1, maxRequests: 50, maxBytes: 1048576}
    fair: false
    flowControl: true
    saturation: {queueDepth: 7.0, kvCacheUse: 0.9, threshold: 0.95}
    holdBuffered: true
  warmUp: 45s
  rollout:
    groups:
    - canary:
        steps:
        - traffic: 10
          capacity: 25%
          pause: {duration: 300s}
          analysis:
            interval: 30s
            failureLimit: 2
            metrics:
            - {name: slow, operator: LT, threshold: 2.0, query: '', measure: TimeToFirstToken, relativeToStable: true,
              percentile: 90.0}
            - {name: up, operator: GTE, threshold: 1.0, query: min(up), relativeToStable: false, percentile: 50}
            initialDelay: 60s
            onInconclusive: RollbackOnStall
            minRequests: 40
        - traffic: 50
          pause: {}
        - {traffic: 100}
        prometheus:
          serverAddress: http://prometheus.example:9090
          tokenFile: /etc/epp/token
          headers: {x-scope-orgid: models}
        readyTimeout: 1200s
        scaleDownDelaySeconds: 90
      components: []
    revisionLabel: revision
    stableRevision: v1
    pairingProtocol: ''
  endpoints:
  - 127.0.0.1:8001
  - address: 127.0.0.1:8002
    labels: {revision: v2}
    name: second
  appProtocol: kubernetes.io/h2c
  metrics:
    enabled: true
    scheme: https
    port: 9100
    path: /load
    appProtocol: http
    interval: 2s
    names:
    - {queued: 'jobs{state=waiting}', running: 'jobs{state=running}', kvCacheUsage: kv_used, kvCacheTokens: kv_tokens,
      cacheInfo: cache_info, blockSizeLabel: size, blockCountLabel: count, blockSize: block_size, blockCount: blocks,
      promptTokens: prompt_total, cacheQueriedTokens: queried_total, cacheHitTokens: hit_total, loraInfo: lora_info,
      rankLabel: rank}
    caFile: /etc/epp/ca.crt
    certFile: /etc/epp/tls.crt
    keyFile: /etc/epp/tls.key
    insecureSkipVerify: true
- name: hashed
  models: [qwen]
  traffic:
    algorithm: ConsistentHash
    consistentHash:
      type: Cookie
      headers: []
      cookie: {name: session, ttlSeconds: 600}
      loadFactor: 1.5
    endpointOverride:
      type: Header
      headers:
      - {name: x-endpoint}
    split:
      label: revision
      weights: {v1: 9.0, v2: 1.0}
      key:
        type: Body
        headers: []
        bodyField: user
  modelRewrites: []
  objectives: {}
  limits: {maxQueueSize: 0, overflowStatusCode: 429}
  queue:
    maxWait: 50s
    timeout: 60s
    emptyPoolTimeout: 0s
    maxRequests: 10000
    maxBytes: 268435456
    bands: []
    fair: true
    flowControl: false
    saturation: {queueDepth: 5, kvCacheUse: 0.8, threshold: 1}
    holdBuffered: false
  warmUp: 30s
  endpointsFile: /etc/epp/endpoints.yaml
  appProtocol: http
  metrics:
    enabled: false
    scheme: http
    path: /metrics
    interval: 0.5s
    names: []
    insecureSkipVerify: false
- name: scored
  models: [mistral]
  traffic:
    algorithm: Scored
    split:
      label: revision
      weights: {v1: 1.0}
      key:
        type: Header
        headers:
        - {name: x-user}
    scored:
      weights: {queue: 1.0, kvCache: 2.0, prefix: 3.0, lora: 4.0, coldSpread: 5.0, activeRequests: 6.0,
        runningRequests: 7.0, tokenLoad: 8.0, loadAware: 9.0, session: 10.0}
      filters:
      - {type: PrefixAffinity, threshold: 0.7, exploration: 0.05, maxPenalty: 4s, prefillTokensPerSecond: 9000.0}
      - {type: Below, queuedRequests: 4.0, runningRequests: 40.0, activeRequests: 50.0, pendingTokens: 80000.0,
        kvCacheUse: 0.85, ifNone: Refuse}
      picker: WeightedRandom
      affinityMargin: 3
      matchLengthWeight: 0.5
      matchLengthScaleTokens: 4096
      idleRequests: 2
      maxBusyScore: 0.75
      fullTokens: 100000
      fullQueue: 64
      session: {header: x-session, carries: Id}
    selector:
    - key: role
      operator: In
      values: [decode]
      orUnlabelled: true
    prefill:
      selector:
      - key: role
        operator: In
        values: [prefill]
        orUnlabelled: false
      scored:
        weights: {}
        filters: []
        picker: Random
        affinityMargin: 8
        matchLengthWeight: 0
        matchLengthScaleTokens: 8192
        idleRequests: 0
        maxBusyScore: 1
        fullTokens: 4194304
        fullQueue: 128
        session: {header: x-session-token, carries: Token}
      minPromptTokens: 512
      minUncachedTokens: 128
  modelRewrites: []
  objectives: {}
  limits: {maxQueueSize: 0, overflowStatusCode: 429}
  queue:
    maxWait: 50s
    timeout: 60s
    emptyPoolTimeout: 0s
    maxRequests: 10000
    maxBytes: 268435456
    bands: []
    fair: true
    flowControl: false
    saturation: {queueDepth: 5, kvCacheUse: 0.8, concurrentRequests: 32, concurrentTokens: 100000, threshold: 1}
    holdBuffered: false
  warmUp: 30s
  inferencePool: scored
  namespace: models
  appProtocol: http
  metrics:
    enabled: true
    scheme: http
    path: /metrics
    interval: 0.5s
    names: []
    insecureSkipVerify: false
- name: selected
  models: []
  traffic:
    algorithm: ConsistentHash
    consistentHash:
      type: Header
      headers:
      - {name: x-user}
      loadFactor: 1.25
  modelRewrites: []
  objectives: {}
  limits: {maxQueueSize: 0, overflowStatusCode: 429}
  queue:
    maxWait: 50s
    timeout: 60s
    emptyPoolTimeout: 0s
    maxRequests: 10000
    maxBytes: 268435456
    bands: []
    fair: true
    flowControl: false
    saturation: {queueDepth: 5, kvCacheUse: 0.8, threshold: 1}
    holdBuffered: false
  warmUp: 30s
  rollout:
    groups:
    - blueGreen: {}
      components: []
    pairingProtocol: ''
  pods:
    selector: app=model
    ports: [8000, 8001]
  appProtocol: http
  metrics:
    enabled: true
    scheme: http
    path: /metrics
    interval: 0.5s
    names: []
    insecureSkipVerify: false
- name: by-body
  models: [gemma]
  traffic:
    algorithm: ConsistentHash
    consistentHash:
      type: Body
      headers: []
      bodyField: user
      loadFactor: 1.25
    split:
      label: revision
      weights: {v1: 1.0}
      key:
        type: Cookie
        headers: []
        cookie: {name: side, ttlSeconds: 0}
  modelRewrites: []
  objectives: {}
  limits: {maxQueueSize: 0, overflowStatusCode: 429}
  queue:
    maxWait: 50s
    timeout: 60s
    emptyPoolTimeout: 0s
    maxRequests: 10000
    maxBytes: 268435456
    bands: []
    fair: true
    flowControl: false
    saturation: {queueDepth: 5, kvCacheUse: 0.8, threshold: 1}
    holdBuffered: false
  warmUp: 30s
  endpoints: ['127.0.0.1:8003']
  appProtocol: http
  metrics:
    enabled: true
    scheme: http
    path: /metrics
    interval: 0.5s
    names: []
    insecureSkipVerify: false
version: 1
tenants:
- {name: shop, nominal: 600000, cohort: all, borrowingLimit: 100000, lendingLimit: 50000}
apiKeysFile: /etc/epp/keys.yaml
limits: {maxBodyBytes: 8388608, maxBufferedBytes: 100000000}
store: {url: 'rediss://valkey.example:6379/2', group: prod, passwordFile: /etc/epp/password, caFile: /etc/epp/ca.crt}
dataCapture:
  directory: /var/lib/epp/capture
  loadBalancer: {enabled: true}
  modelPod:
    enabled: true
    initialSamplingPercentage: 25.0
    captureOptions:
    - {captureMode: Input}
    captureContentTypeHeader:
      jsonContentTypes: [application/x-json]
      csvContentTypes: [text/csv]
    bufferConfig: {batchSize: 5, flushIntervalSeconds: 7}
    payloadConfig: {maxPayloadSizeKB: 64}
  rotation: {maxFileBytes: 1048576, maxTotalBytes: 10485760}
fallbacks: 3
revealEndpoint: true
ignoreSubsetHint: true
conformance: true
