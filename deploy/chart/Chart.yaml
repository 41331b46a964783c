apiVersion: v2
name: inference-picker
description: An endpoint picker for an InferencePool, or a gateway for many models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0" # For the Envoy sidecar, which outlives the picker's drain.
