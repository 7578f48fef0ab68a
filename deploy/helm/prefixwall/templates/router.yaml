{{- $part := list . "router" }}
{{- $values := .Values.router -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
data:
  haproxy.cfg: |
    {{- include "prefixwall.haproxy" . | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
spec:
  replicas: {{ int $values.count }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "prefixwall.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "prefixwall.labels" $part | nindent 8 }}
      annotations:
        # HAProxy reads its config only at start-up.
        checksum/config: {{ include "prefixwall.haproxy" . | sha256sum | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "prefixwall.pod" (append $part $values) | nindent 6 }}
      # The image's stop signal is SIGUSR1, on which HAProxy lets running requests finish.
      terminationGracePeriodSeconds: {{ add 10 .Values.replicas.drainSeconds }}
      containers:
        - name: router
          image: {{ quote .Values.images.router }}
          command: [haproxy, -W, -db, -f, /etc/haproxy/haproxy.cfg]
          ports:
            - { name: http, containerPort: 8000 }
            - { name: status, containerPort: 8405 }
          resources: {{ toJson $values.resources }}
          {{- include "prefixwall.containerSecurity" . | nindent 10 }}
          readinessProbe:
            httpGet: { path: /health, port: status }
            # Time to look up the replicas.
            initialDelaySeconds: 3
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: status }
            timeoutSeconds: 5
          lifecycle:
            # Time for the Service to stop sending new connections.
            preStop:
              sleep: { seconds: 10 }
          volumeMounts:
            - { name: config, mountPath: /etc/haproxy, readOnly: true }
      volumes:
        - { name: config, configMap: { name: {{ include "prefixwall.name" . }}-router } }
---
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
spec:
  selector:
    {{- include "prefixwall.selector" $part | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
