# Two replicas that share a config and a secret, and nothing else. First:
#   kubectl create configmap prefixwall --from-file=prefixwall.toml
#   kubectl create secret generic prefixwall --from-file=secret=prefixwall.secret
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefixwall
spec:
  replicas: 2
  selector:
    matchLabels: { app: prefixwall }
  template:
    metadata:
      labels: { app: prefixwall }
    spec:
      # Otherwise the Service below would set PREFIXWALL_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: server
          image: prefixwall  # built from deploy/Dockerfile
          args: ["Qwen/Qwen2.5-7B-Instruct", "--port=8000", "--enable-prompt-tokens-details"]
          env:
            - name: PREFIXWALL_SECRET
              valueFrom:
                secretKeyRef: { name: prefixwall, key: secret }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          # The port opens only after the start-up proof has passed.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /health, port: http }
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 10
          volumeMounts:
            # The whole folder: a subPath mount never sees a changed ConfigMap.
            - { name: config, mountPath: /etc/prefixwall, readOnly: true }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: config
          configMap: { name: prefixwall }
        - name: shared-memory
          emptyDir: { medium: Memory }
---
apiVersion: v1
kind: Service
metadata:
  name: prefixwall
spec:
  selector: { app: prefixwall }
  ports:
    - { name: http, port: 80, targetPort: http }
