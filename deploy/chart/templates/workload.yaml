{{- $name := include "epp.name" . }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}{{ $image = printf "%s@%s" $.Values.image.repository . }}{{ end }}
{{- $gateway := .Values.gateway }}
{{- $persists := include "epp.persists" . }}
{{- $hasEnvoy := or $gateway.enabled (eq .Values.sidecar.type "envoy") }}
{{- $tls := and .Values.tls.enabled (not (include "epp.hasProxy" .)) }}
{{- $certificate := $gateway.enabled | ternary $gateway.tlsSecretName ($tls | ternary .Values.tls.secretName "") }}
apiVersion: apps/v1
kind: {{ if $persists }}StatefulSet{{ else }}Deployment{{ end }}
{{ include "epp.metadata" (list . (include "epp.workloadName" .)) }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $persists }}
  serviceName: {{ $name }}-metrics
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: { name: epp-state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ quote .Values.persistence.size }} } }
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- else }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  {{- end }}
  selector:
    matchLabels:
      {{- include "epp.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "epp.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        kubectl.kubernetes.io/default-container: epp
        # The picker reloads its file. The store's address and a sidecar's configuration are read only at the start.
        {{- $ofSidecar := ne .Values.sidecar.type "none" | ternary (list .Values.config.limits .Values.pool.settings.upstream .Values.config.cors (include "epp.agentgatewayConfig" .)) nil }}
        checksum/start-up: {{ list .Values.store $ofSidecar | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add (include "epp.shutdownDelay" .) .Values.shutdownTimeoutSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
        {{- if $persists }}
        fsGroup: 65532 # The image's user. A new volume belongs to root.
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "epp.labels" . | nindent 14 }}
      {{- if eq .Values.sidecar.type "envoy" }}
      initContainers:
        # Envoy drops its streams on SIGTERM. As a native sidecar it gets that only after the picker has ended.
        - name: envoy
          restartPolicy: Always
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - /bin/sh
            - -ec
            - |
              epp render envoy "$@" > /tmp/envoy.yaml
              exec envoy --config-path /tmp/envoy.yaml --concurrency 2 --disable-hot-restart --drain-strategy immediate \
                --log-level warn --config-yaml 'admin: {address: {pipe: {path: /tmp/admin}}}'
            - render
          args:
            - --config-file=/etc/epp/config.yaml
            - "--host={{ .Values.sidecar.envoyHost }}"
            - --port={{ .Values.sidecar.port }}
            - --picker=127.0.0.1:{{ .Values.ports.grpc }}
            - --no-secure-serving
          ports:
            - { name: http, containerPort: {{ .Values.sidecar.port }} }
          readinessProbe: { tcpSocket: { port: http }, periodSeconds: 2 }
          # A picker that is killed while it stops Envoy leaves the port closed.
          livenessProbe: { tcpSocket: { port: http }, initialDelaySeconds: 30 }
          resources: {{ toJson .Values.sidecar.resources }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "epp.configMounts" . | nindent 12 }}
            - { name: tmp, mountPath: /tmp }
      {{- end }}
      containers:
        - name: epp
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if $gateway.enabled }}
            - gateway
            - "--host={{ $gateway.host }}"
            - --port={{ $gateway.port }}
            - "--metrics-host={{ $gateway.host }}"
            {{- if .Values.metrics.auth }}
            - --metrics-endpoint-auth
            {{- end }}
            {{- if $gateway.allowAnonymous }}
            - --allow-anonymous
            {{- end }}
            {{- if $certificate }}
            - --tls-cert=/etc/epp-tls/tls.crt
            - --tls-key=/etc/epp-tls/tls.key
            {{- end }}
            {{- else }}
            - --grpc-port={{ .Values.ports.grpc }}
            - --metrics-endpoint-auth={{ .Values.metrics.auth }}
            - --secure-serving={{ $tls }}
            {{- if $certificate }}
            - --cert-path=/etc/epp-tls
            {{- end }}
            {{- end }}
            {{- if ne .Values.sidecar.type "none" }}
            - --grpc-host=127.0.0.1
            {{- end }}
            {{- if eq .Values.sidecar.type "envoy" }}
            - --envoy-admin-socket=/tmp/admin
            {{- end }}
            - --config-file=/etc/epp/config.yaml
            - --state-dir=/var/run/epp-state/picker
            - --grpc-health-port={{ .Values.ports.health }}
            - --metrics-port={{ .Values.ports.metrics }}
            {{- if .Values.leaderElection }}
            - --ha-enable-leader-election
            - --leader-service={{ include "epp.serviceName" . }}
            {{- end }}
            - --shutdown-delay={{ include "epp.shutdownDelay" . }}s
            - --shutdown-timeout={{ int .Values.shutdownTimeoutSeconds }}s
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: POD_UID, valueFrom: { fieldRef: { fieldPath: metadata.uid } } }
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- if $gateway.enabled }}
            - { name: http, containerPort: {{ $gateway.port }} }
            {{- else if eq .Values.sidecar.type "none" }}
            - { name: grpc, containerPort: {{ .Values.ports.grpc }} }
            {{- end }}
            - { name: grpc-health, containerPort: {{ .Values.ports.health }} }
            - { name: metrics, containerPort: {{ .Values.ports.metrics }} }
          livenessProbe:
            grpc: { port: {{ .Values.ports.health }}, service: liveness }
            initialDelaySeconds: 5
            timeoutSeconds: 5
          readinessProbe:
            {{- if $gateway.enabled }}
            httpGet: { port: {{ $gateway.port }}, path: /health, scheme: {{ include "epp.scheme" . | upper }} }
            {{- else }}
            grpc: { port: {{ .Values.ports.health }}, service: readiness }
            {{- end }}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "epp.configMounts" . | nindent 12 }}
            - { name: epp-state, mountPath: /var/run/epp-state }
            {{- if $hasEnvoy }}
            - { name: tmp, mountPath: /tmp }
            {{- end }}
            {{- if $certificate }}
            - { name: tls, mountPath: /etc/epp-tls, readOnly: true }
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if eq .Values.sidecar.type "agentgateway" }}
        - name: agentgateway
          image: {{ quote .Values.sidecar.agentgatewayImage }}
          args: [-f, /etc/epp/agentgateway.yaml]
          ports:
            - { name: http, containerPort: {{ .Values.sidecar.port }} }
          readinessProbe: { tcpSocket: { port: http }, periodSeconds: 2 }
          resources: {{ toJson .Values.sidecar.resources }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
            runAsUser: 65532
          volumeMounts:
            - { name: config, mountPath: /etc/epp, readOnly: true }
        {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: { name: {{ $name }} }
              {{- range $path, $secret := dict "api-keys.yaml" .Values.apiKeysSecret "store-password" .Values.store.passwordSecret "store-ca.crt" .Values.store.caSecret }}
              {{- if $secret.name }}
              - secret: { name: {{ quote $secret.name }}, items: [{ key: {{ quote $secret.key }}, path: {{ $path }} }] }
              {{- end }}
              {{- end }}
        {{- range $number, $secret := .Values.secrets }}
        - { name: secret-{{ $number }}, secret: { secretName: {{ quote $secret }} } }
        {{- end }}
        {{- if not $persists }}
        - { name: epp-state, emptyDir: {} }
        {{- end }}
        {{- if $certificate }}
        - { name: tls, secret: { secretName: {{ quote $certificate }} } }
        {{- end }}
        {{- if $hasEnvoy }}
        - { name: tmp, emptyDir: {} }
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "epp.metadata" (list . $name) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "epp.labels" . | nindent 6 }}
