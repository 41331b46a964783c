{{- $name := include "epp.name" . }}
{{- $pool := include "epp.poolName" . }}
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "epp.metadata" (list . $name) }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  {{- if ne .Values.pool.mode "none" }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote $pool }}]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- with get .Values.pool.selector "ome.io/inferenceservice" }}
  - { apiGroups: [ome.io], resources: [inferenceservices], resourceNames: [{{ quote . }}], verbs: [list, watch] }
  {{- end }}
  {{- if not .Values.pool.selector }}
  # Only the existing pool's selector tells whether OME sets its weights.
  - { apiGroups: [ome.io], resources: [inferenceservices], verbs: [list, watch] }
  {{- end }}
  {{- end }}
  {{- if or .Values.allowRollouts (hasKey .Values.pool.settings "rollout") }}
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: ["{{ $pool }}-rollout-state"], verbs: [get, update] }
  {{- end }}
  {{- if .Values.leaderElection }}
  {{- $service := include "epp.serviceName" . }}
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: ["{{ $pool }}-drain-state"], verbs: [get, update] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["epp-{{ .Release.Namespace }}-{{ $pool }}.llm-d.ai"]
    verbs: [get, update]
  - { apiGroups: [""], resources: [services], resourceNames: [{{ $service }}], verbs: [get] }
  # Unlike a POST, a server-side apply that creates is authorised by name.
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [{{ $service }}], verbs: [create, patch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "epp.metadata" (list . $name) }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }
{{- if .Values.metrics.auth }}
---
# Lets the picker ask whose token a scraper has sent, and whether they may read metrics.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "{{ .Release.Namespace }}:{{ $name }}"
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator" }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }
{{- end }}
