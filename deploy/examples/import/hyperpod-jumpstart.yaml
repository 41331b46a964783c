# For `epp import`: a JumpStart model with sticky sessions.
apiVersion: inference.sagemaker.aws.amazon.com/v1
kind: JumpStartModel
metadata:
  name: mistral
spec:
  model: {modelId: huggingface-llm-mistral-7b-instruct, acceptEula: false}
  server: {instanceType: ml.g5.8xlarge}
  intelligentRoutingSpec: {enabled: true, routingStrategy: session}
