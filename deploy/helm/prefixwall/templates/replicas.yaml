{{- $part := list . "replica" }}
{{- $values := .Values.replicas }}
{{- /* Once for DNS to forget the pod, and once more for the routers to: see `hold nx`. */}}
{{- $stoppingSeconds := mul 2 $values.leaveSeconds -}}
# A StatefulSet stops a pod before it replaces it, so an update needs no spare GPU. It also gives
# each replica a volume, and a name under which every router puts it in the same place.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
spec:
  serviceName: {{ include "prefixwall.name" . }}-replica
  replicas: {{ int $values.count }}
  podManagementPolicy: Parallel
  updateStrategy: { type: RollingUpdate }
  selector:
    matchLabels:
      {{- include "prefixwall.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "prefixwall.labels" $part | nindent 8 }}
      annotations:
        # The one setting that is read only at start-up. A change to any other keeps the caches.
        checksum/start-up-config: {{ toJson .Values.config.trusted_connectors | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: replica
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "prefixwall.pod" (append $part $values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $stoppingSeconds $values.drainSeconds 30 }}
      initContainers:
        # The server writes its usage log beside its config. So it is given a link to the config,
        # in a folder that it can write to.
        - name: link-config
          image: {{ quote .Values.images.replica }}
          command: [ln, -sf, /etc/prefixwall/replica.toml, /var/lib/prefixwall/prefixwall.toml]
          {{- include "prefixwall.containerSecurity" . | nindent 10 }}
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 32Mi }
          volumeMounts:
            - { name: state, mountPath: /var/lib/prefixwall }
      containers:
        - name: replica
          image: {{ quote .Values.images.replica }}
          command: [prefixwall, serve]
          args:
            - {{ quote .Values.model }}
            - --host=0.0.0.0
            - --port=8000
            # The gateway's proof reads the cached tokens.
            - --enable-prompt-tokens-details
            - --shutdown-timeout={{ int $values.drainSeconds }}
            {{- range $values.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: PREFIXWALL_CONFIG, value: /var/lib/prefixwall/prefixwall.toml }
            {{- include "prefixwall.secretEnv" . | nindent 12 }}
            # vLLM and its libraries keep their caches under HOME.
            - { name: HOME, value: /var/cache/vllm }
            # PyTorch asks for a user name, and an id that the image does not list has none.
            - { name: USER, value: vllm }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          resources: {{ toJson $values.resources }}
          {{- include "prefixwall.containerSecurity" . | nindent 10 }}
          startupProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ div (add $values.startupSeconds 9) 10 }}
          # /health answers only after the start-up proof has passed. It also fails in a long outage
          # of the database, which no restart would mend, so the probes that restart use /ping.
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { path: /ping, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: {{ $stoppingSeconds }} }
          volumeMounts:
            # The whole folder: a subPath mount never sees a changed ConfigMap.
            - { name: config, mountPath: /etc/prefixwall, readOnly: true }
            - { name: state, mountPath: /var/lib/prefixwall }
            - { name: cache, mountPath: /var/cache/vllm }
            - { name: tmp, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm }
            {{- range $values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- range $values.sidecars }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ include "prefixwall.name" . }}-config } }
        - {{ $values.cacheVolume | default (dict "emptyDir" dict) | merge (dict "name" "cache") | toJson }}
        - { name: tmp, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $values.storage.size }} }
---
# Headless: each ready replica gets a name in DNS.
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "prefixwall.selector" $part | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
