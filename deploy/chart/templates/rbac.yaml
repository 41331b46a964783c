{{- $name := include "epp.name" . }}
{{- $pool := include "epp.poolName" . }}
{{- /* A Role for each namespace that has a pool on Kubernetes. */}}
{{- $poolsIn := dict }}
{{- range (include "epp.pickerConfig" . | fromYaml).pools }}
  {{- if or .pods .inferencePool }}
    {{- $namespace := .namespace | default $.Release.Namespace }}
    {{- $_ := set $poolsIn $namespace (append (get $poolsIn $namespace | default list) .) }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . $name) }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- range $namespace, $pools := $poolsIn }}
{{- $role := eq $namespace $.Release.Namespace | ternary $name (printf "%s:%s" $.Release.Namespace $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "epp.metadata" (list $ $role $namespace) }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  {{- range $pools }}
  {{- with .inferencePool }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote . }}]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- with get $.Values.pool.selector "ome.io/inferenceservice" }}
  - { apiGroups: [ome.io], resources: [inferenceservices], resourceNames: [{{ quote . }}], verbs: [list, watch] }
  {{- end }}
  {{- if not $.Values.pool.selector }}
  # Only the existing pool's selector tells whether OME sets its weights.
  - { apiGroups: [ome.io], resources: [inferenceservices], verbs: [list, watch] }
  {{- end }}
  {{- end }}
  {{- if or $.Values.allowRollouts (hasKey . "rollout") }}
  {{- $state := printf "%s-rollout-state" (.inferencePool | default (toString .name | lower | replace "_" "-")) }}
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote $state }}], verbs: [get, update] }
  {{- end }}
  {{- end }}
  {{- if $.Values.leaderElection }}
  {{- $service := include "epp.serviceName" $ }}
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  - { apiGroups: [""], resources: [configmaps], resourceNames: ["{{ $pool }}-drain-state"], verbs: [get, update] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["epp-{{ $namespace }}-{{ $pool }}.llm-d.ai"]
    verbs: [get, update]
  - { apiGroups: [""], resources: [services], resourceNames: [{{ $service }}], verbs: [get] }
  # Unlike a POST, a server-side apply that creates is authorised by name.
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [{{ $service }}], verbs: [create, patch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "epp.metadata" (list $ $role $namespace) }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $role }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }} }
{{- end }}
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
