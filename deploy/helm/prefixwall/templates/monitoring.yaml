{{- if .Values.monitoring.enabled }}
{{- $job := printf "prefixwall/%s/%s" .Release.Namespace (include "prefixwall.name" .) }}
{{- $part := list . "monitoring" -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: prefixwall
      app.kubernetes.io/instance: {{ quote (include "prefixwall.name" .) }}
  podMetricsEndpoints:
    {{- range $port, $containers := dict "http" "gateway|replica" "status" "router" }}
    - port: {{ $port }}
      {{- if eq $port "http" }}
      authorization:
        credentials: { name: {{ quote $.Values.existingSecret }}, key: scraper-key }
      {{- end }}
      relabelings:
        - { action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: {{ quote $containers }} }
        # A pod that is not ready may be loading its model, which is no failed scrape. Or it may have
        # lost its database, and then its alerts must go on.
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_ready], regex: "(false)", targetLabel: ready }
        - { action: replace, targetLabel: job, replacement: {{ quote $job }} }
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "prefixwall.metadata" $part | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- /* A copy of deploy/prometheus-alerts.yaml, since a chart cannot read outside its folder. */}}
  {{- .Files.Get "prometheus-alerts.yaml" | trim | nindent 2 }}
    - name: prefixwall-pods
      rules:
        - alert: PrefixWallPodMissing
          expr: >-
            absent(up{job="{{ $job }}", ready!="false", container="gateway"})
            or absent(up{job="{{ $job }}", ready!="false", container="router"})
            {{- range until (int .Values.replicas.count) }}
            or absent(up{job="{{ $job }}", ready!="false", pod="{{ include "prefixwall.name" $ }}-replica-{{ . }}"})
            {{- end }}
          for: {{ include "prefixwall.readySeconds" . }}s
          labels: { severity: critical }
          annotations:
            summary: {{ quote "{{ $labels.pod }}{{ $labels.container }} of {{ $labels.job }} is not ready, or Prometheus does not find it." }}
{{- end }}
