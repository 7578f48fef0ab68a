{{/* What the three workloads have in common. A "part" is a list: the root context and a component. */}}

{{/* How objects' names begin. An alias is part of it, so that one release can hold several fleets. */}}
{{- define "prefixwall.name" -}}
{{ .Release.Name }}{{ if ne .Chart.Name "prefixwall" }}-{{ .Chart.Name | lower | replace "_" "-" }}{{ end }}
{{- end }}

{{- define "prefixwall.selector" -}}
app.kubernetes.io/name: prefixwall
app.kubernetes.io/instance: {{ include "prefixwall.name" (first .) | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "prefixwall.labels" -}}
{{ include "prefixwall.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "prefixwall.metadata" -}}
name: {{ include "prefixwall.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "prefixwall.labels" . | nindent 2 }}
{{- end }}

{{/* The start of a pod's spec. Takes the root context, a component and that component's values. */}}
{{- define "prefixwall.pod" -}}
{{- $root := index . 0 }}
{{- $values := index . 2 -}}
# A Service named prefixwall or vllm would otherwise set PREFIXWALL_* or VLLM_* variables.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
  fsGroupChangePolicy: OnRootMismatch
  {{- range $name, $value := $values.podSecurityContext }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "prefixwall.selector" (slice . 0 2) | nindent 8 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $name := list "serviceAccountName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $name }}
{{ $name }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "prefixwall.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "prefixwall.secretEnv" -}}
- name: PREFIXWALL_SECRET
  valueFrom:
    secretKeyRef: { name: {{ quote .Values.existingSecret }}, key: secret }
- name: PREFIXWALL_DATABASE
  valueFrom:
    secretKeyRef: { name: {{ quote .Values.existingSecret }}, key: database }
{{- end }}

{{/* From a replica's creation until it must be ready: ten minutes to pull the image, then its start. */}}
{{- define "prefixwall.readySeconds" -}}
{{ add 600 .Values.replicas.startupSeconds }}
{{- end }}
