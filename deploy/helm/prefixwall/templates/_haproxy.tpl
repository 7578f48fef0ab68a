{{- define "prefixwall.haproxy" -}}
{{- $upstream := .Values.config.upstream -}}
global
    # Without a limit, HAProxy sizes its tables by the container's limit on open files.
    maxconn 8192

defaults
    mode http
    # Pass each event of a stream on at once.
    option http-no-delay
    timeout connect 2s
    # Longer than the gateway waits, so that the gateway is the one to give up.
    timeout client {{ add (ceil ($upstream.timeout_seconds | default 600)) 10 }}s
    timeout server {{ add (ceil ($upstream.timeout_seconds | default 600)) 10 }}s

resolvers cluster
    parse-resolv-conf
    timeout resolve 1s
    hold valid 1s
    # A replica loses its name when it begins to stop, which in an update is as soon as the one before
    # it is ready. So it stays in use for as long as DNS may take to show that one. minReadySeconds
    # cannot do this, as some releases of Kubernetes ignore it for pods that start in parallel.
    hold nx {{ int .Values.replicas.leaveSeconds }}s
    # While DNS itself fails, the last addresses stay in use.
    hold timeout 1h
    hold refused 1h
    hold other 1h

frontend status
    bind 0.0.0.0:8405
    monitor-uri /health
    http-request use-service prometheus-exporter if { path /metrics }

frontend requests
    bind 0.0.0.0:8000
    default_backend replicas
    {{- if .Values.router.balanceFactor }}
    use_backend stored-responses if { path_beg /v1/responses }

# The same replicas with no bound on load, since only one of them holds a given response.
backend stored-responses
    {{- include "prefixwall.haproxyBackend" . }}
    {{- end }}

backend replicas
    hash-balance-factor {{ int .Values.router.balanceFactor }}
    {{- include "prefixwall.haproxyBackend" . }}
{{ end }}

{{- define "prefixwall.haproxyBackend" }}
    # The gateway sets this header. Nothing here reads a prompt.
    balance hdr({{ .Values.config.upstream.routing_header }})
    hash-type consistent
    # vLLM closes idle connections, and a request that met one closing would be lost.
    option http-server-close
    # Only a request that reached no replica is tried on another.
    retries 3
    option redispatch 1
    option httpchk GET /health
    timeout check 10s
    default-server check inter 1s fall 3 rise 1 resolvers cluster resolve-prefer ipv4 init-addr none
    # The id gives a replica its places on the hash ring. A server-template would number replicas
    # in the order of a DNS answer, which differs between routers.
    {{- range until (int .Values.replicas.count) }}
    server replica-{{ . }} {{ include "prefixwall.name" $ }}-replica-{{ . }}.{{ include "prefixwall.name" $ }}-replica.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:8000 id {{ add1 . }}
    {{- end }}
{{- end }}
