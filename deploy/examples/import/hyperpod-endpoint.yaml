# For `epp import`: prefix routing, request limits and data capture.
apiVersion: inference.sagemaker.aws.amazon.com/v1
kind: InferenceEndpointConfig
metadata:
  name: qwen
  namespace: models
spec:
  modelName: qwen
  instanceType: ml.g5.12xlarge
  modelSourceConfig:
    modelSourceType: s3
    s3Storage: {bucketName: example-models, region: us-west-2}
  dnsConfig: {hostedZoneId: Z0000000EXAMPLE}
  intelligentRoutingSpec: {enabled: true, routingStrategy: prefixaware}
  worker:
    image: vllm/vllm-openai
    modelInvocationPort: {name: http, containerPort: 8000}
    modelVolumeMount: {name: model-weights}
    resources:
      limits: {nvidia.com/gpu: 4}
    requestLimits: {maxConcurrentRequests: 32, maxQueueSize: 64, overflowStatusCode: 503}
  dataCapture:
    s3Uri: s3://example-captures/qwen
    loadBalancer: {enabled: true}
    modelPod:
      enabled: true
      initialSamplingPercentage: 5
      payloadConfig: {maxPayloadSizeKB: 256}
