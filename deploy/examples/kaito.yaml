# KAITO's modeldeployment chart makes the pool and the picker itself. There, set only these values:
#   epp: {image: {repository: registry.example.com/inference-picker, tag: 0.1.0}}
# Without that chart, put a pool over an InferenceSet as below, and run the picker with --pool-name.

# With `instanceType`, KAITO provisions the nodes.
apiVersion: kaito.sh/v1beta1
kind: InferenceSet
metadata: {name: phi}
spec:
  replicas: 2
  labelSelector:
    matchLabels: {apps: phi}
  template:
    resource: {instanceType: Standard_NC24ads_A100_v4}
    inference:
      preset: {name: microsoft/Phi-4-mini-instruct}
---
# Without it, the model runs on nodes of your own that carry these labels. The pool has the same shape either way.
apiVersion: kaito.sh/v1beta1
kind: InferenceSet
metadata: {name: phi-on-own-nodes}
spec:
  replicas: 2
  labelSelector:
    matchLabels: {apps: phi-on-own-nodes}
  template:
    inference:
      preset: {name: microsoft/Phi-4-mini-instruct}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: phi
  annotations:
    inference-picker/settings: "traffic: {algorithm: Auto}"
spec:
  selector:
    matchLabels:
      inferenceset.kaito.sh/created-by: phi
      apps.kubernetes.io/pod-index: "0"
  targetPorts: [{number: 5000}]
  endpointPickerRef: {name: phi-epp, port: {number: 9002}}
