# KServe with this picker in its scheduler's place. Only the image differs: KServe still passes its own flags and
# configuration, prefill and decode included.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata: {name: qwen}
spec:
  model: {uri: "hf://Qwen/Qwen2.5-7B-Instruct", name: qwen}
  replicas: 2
  template:
    containers:
    - name: main
      resources:
        limits: {nvidia.com/gpu: 1}
  router:
    gateway: {}
    route: {}
    scheduler:
      template:
        containers:
        - name: main
          image: registry.example.com/inference-picker:0.1.0
