{{- $name := include "epp.name" . }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $tls := and .Values.tls.enabled (eq .Values.sidecar.type "none") }}
apiVersion: apps/v1
kind: Deployment
{{ include "epp.metadata" (list . $name) }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- include "epp.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "epp.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: epp
        # The picker reloads its file. The store's address and a sidecar's configuration are read only at the start.
        {{- $ofSidecar := ne .Values.sidecar.type "none" | ternary (list .Values.config.limits (include "epp.agentgatewayConfig" .)) nil }}
        checksum/start-up: {{ list .Values.store $ofSidecar | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add (include "epp.shutdownDelay" .) .Values.shutdownTimeoutSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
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
        # Envoy drops its streams on SIGTERM. As a native sidecar it gets that only once the picker has drained.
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
          lifecycle:
            # From here on, each response tells its client to reconnect, which takes it to another replica.
            preStop:
              exec:
                command:
                  - python
                  - -c
                  - import httpx; httpx.Client(transport=httpx.HTTPTransport(uds='/tmp/admin')).post('http://envoy/healthcheck/fail')
          resources: {{ toJson .Values.sidecar.resources }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/epp, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      {{- end }}
      containers:
        - name: epp
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --config-file=/etc/epp/config.yaml
            - --grpc-port={{ .Values.ports.grpc }}
            - --grpc-health-port={{ .Values.ports.health }}
            - --metrics-port={{ .Values.ports.metrics }}
            - --metrics-endpoint-auth={{ .Values.metrics.auth }}
            - --secure-serving={{ $tls }}
            {{- if and $tls .Values.tls.secretName }}
            - --cert-path=/etc/epp-tls
            {{- end }}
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
            - { name: XDG_STATE_HOME, value: /var/run/epp-state }
          ports:
            - { name: grpc, containerPort: {{ .Values.ports.grpc }} }
            - { name: grpc-health, containerPort: {{ .Values.ports.health }} }
            - { name: metrics, containerPort: {{ .Values.ports.metrics }} }
          livenessProbe:
            grpc: { port: {{ .Values.ports.health }}, service: liveness }
            initialDelaySeconds: 5
            timeoutSeconds: 5
          readinessProbe:
            grpc: { port: {{ .Values.ports.health }}, service: readiness }
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/epp, readOnly: true }
            - { name: epp-state, mountPath: /var/run/epp-state }
            {{- if and $tls .Values.tls.secretName }}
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
              {{- range $path, $secret := dict "store-password" .Values.store.passwordSecret "store-ca.crt" .Values.store.caSecret }}
              {{- if $secret.name }}
              - secret: { name: {{ quote $secret.name }}, items: [{ key: {{ quote $secret.key }}, path: {{ $path }} }] }
              {{- end }}
              {{- end }}
        - { name: epp-state, emptyDir: {} }
        {{- if and $tls .Values.tls.secretName }}
        - { name: tls, secret: { secretName: {{ quote .Values.tls.secretName }} } }
        {{- end }}
        {{- if eq .Values.sidecar.type "envoy" }}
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
