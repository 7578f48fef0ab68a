{{- $part := list . "gateway" }}
{{- $values := .Values.gateway }}
{{- $router := printf "http://%s-router:8000" (include "prefixwall.name" .) }}
{{- $proofSeconds := 300 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
spec:
  replicas: {{ int $values.count }}
  # On the first install, a gateway waits for a replica and then runs its proof.
  progressDeadlineSeconds: {{ add (include "prefixwall.readySeconds" .) $proofSeconds }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "prefixwall.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "prefixwall.labels" $part | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "prefixwall.pod" (append $part $values) | nindent 6 }}
      # The preStop hook, and the 25 s that the gateway gives open streams.
      terminationGracePeriodSeconds: 40
      initContainers:
        # Without a replica the gateway exits, and Kubernetes would wait ever longer to restart it.
        - name: wait-for-a-replica
          image: {{ quote .Values.images.gateway }}
          command:
            - python3
            - -uc
            - |
              import sys, time, httpx
              while True:
                  try:
                      httpx.get(sys.argv[1], timeout=10, trust_env=False).raise_for_status()
                      break
                  except httpx.HTTPError as error:
                      print(f"No replica answers through the router yet ({type(error).__name__}).")
                      time.sleep(5)
            - {{ $router }}/health
          resources: {{ toJson $values.resources }}
          {{- include "prefixwall.containerSecurity" . | nindent 10 }}
      containers:
        - name: gateway
          image: {{ quote .Values.images.gateway }}
          command: [prefixwall, gateway]
          args: ["--upstream={{ $router }}", --host=0.0.0.0, --port=8080]
          env:
            - { name: PREFIXWALL_CONFIG, value: /etc/prefixwall/gateway.toml }
            {{- include "prefixwall.secretEnv" . | nindent 12 }}
            - name: UPSTREAM_KEY
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.existingSecret }}, key: gateway-key }
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8080 }
          resources: {{ toJson $values.resources }}
          {{- include "prefixwall.containerSecurity" . | nindent 10 }}
          startupProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 5
            failureThreshold: {{ div $proofSeconds 5 }}
          # /health also fails in a long outage of the database, which no restart would mend.
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /ping, port: http }
            timeoutSeconds: 10
          lifecycle:
            # Time for the Service to stop sending new connections.
            preStop:
              sleep: { seconds: 10 }
          volumeMounts:
            - { name: config, mountPath: /etc/prefixwall, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- range $values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ include "prefixwall.name" . }}-config } }
        - { name: tmp, emptyDir: {} }
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
  {{- with $values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $values.service.type }}
  selector:
    {{- include "prefixwall.selector" $part | nindent 4 }}
  ports:
    - { name: http, port: {{ int $values.service.port }}, targetPort: http }
