# docs/fleet.md explains how to install. No key, secret or password belongs in values.

# For a parent chart's `condition`. `global` is ignored. Objects are named RELEASE-gateway and so
# on, or under an alias RELEASE-ALIAS-gateway.
enabled: true

# Required. What `vllm serve` takes as its model.
model: ""

# Each needs a tag or a digest. Build the first two from deploy/Dockerfile.
images:
  replica: ""
  gateway: ""
  # The branch that is tested. Pin a digest of it.
  router: haproxy:2.6-alpine
imagePullSecrets: []

# A Secret that you make, with the entries `secret`, `database` and `gateway-key`, and
# `scraper-key` for monitoring.
existingSecret: prefixwall

# "sha256:..." of each staff key. To replace the gateway's, list both and let that apply, change the
# Secret, restart the gateways, and then drop the old one.
keyDigests:
  gateway: []  # Required.
  operator: []
  scraper: []

# prefixwall.toml, as in docs/reference.md. A change applies without a restart, but `routing_header`
# and `timeout_seconds` restart the routers, and `trusted_connectors` the replicas. Helm checks only
# `policy`: running pods refuse a faulty config, and new ones do not start with it. Only gateways get
# `issuers`. The replicas know the gateways as `edge`, so beside a proxy of your own, give `keys add`
# a `--gateway` for both.
config:
  policy: isolate
  share: preamble
  suggest_after: 3
  # On each replica's own volume, /var/lib/prefixwall, which `helm uninstall` keeps. Nothing rotates
  # or collects it. An empty name turns it off.
  usage_log: usage.jsonl
  # The replicas hold tokens, groups and sign-ups to these. To trust a tier, set `sharing: full`;
  # `keys add` then makes trusted tenants too, unless it is given `--sharing read`.
  defaults:
    sharing: read
  upstream:
    routing: conversation
    routing_header: x-session-id

# Request bodies to publish, as JSON text: --set-file publish.support=prompts/support.json
# With the config they must fit in 1 MB.
publish: {}

replicas:
  # The routers know of no replica that `kubectl scale` or an autoscaler adds. An update replaces one
  # at a time, with no spare GPU, so a single replica means downtime.
  count: 2
  # Flags for `vllm serve`.
  args: []
  # How long a replica may take to fetch and load the model.
  startupSeconds: 1800
  # How long DNS may take to show a change. One that is stopping takes requests for twice as long.
  # Keep it above your DNS cache's time: updates rest on it, and not on `minReadySeconds`.
  leaveSeconds: 45
  # How long its running requests then have to finish.
  drainSeconds: 120
  # For the usage log. Kubernetes cannot change these after the install.
  storage:
    size: 10Gi
    className: ""
  # For the model's files and compiled kernels: any volume source. By default an emptyDir.
  cacheVolume: {}
  resources:
    limits:
      nvidia.com/gpu: 1
  # The account that vLLM's image has for running without root.
  podSecurityContext: { runAsUser: 2000, runAsGroup: 0, fsGroup: 2000 }
  # One that you make, as for a cloud's workload identity. Its token for the API is never mounted.
  serviceAccountName: ""
  runtimeClassName: ""
  # Such as one that ships the usage log, from the volume named `state`.
  sidecars: []
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

router:
  count: 2
  # Above this percentage of the mean load, a replica's requests spill to another. 0 sets no bound.
  # `routing: prefix` needs one. A spill can fail a new gateway's start-up proof, which then restarts.
  balanceFactor: 0
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 1Gi }
  podSecurityContext: { runAsUser: 99, runAsGroup: 99 }
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# One cannot start while the replicas give no cache reuse for want of the database.
gateway:
  count: 2
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  resources:
    requests: { cpu: 500m, memory: 256Mi }
    limits: { memory: 2Gi }
  podSecurityContext: { runAsUser: 2000, runAsGroup: 2000 }
  serviceAccountName: ""
  env: []
  # For a cluster's own tokens, mount a projected token and the cluster's CA here.
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

clusterDomain: cluster.local

# It has no effect unless your network plugin enforces it.
networkPolicy:
  enabled: true
  # Peers that may call the gateway. With none listed, all may.
  clients: []
  # Peers that may scrape, once there is a scraper key.
  prometheus:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
  database:
    port: 5432
    # With none listed, that port is open towards any address.
    peers: []
  # Further egress rules. The gateway needs one to reach an OIDC provider.
  gatewayEgress: []
  # By default HTTPS to public addresses, to fetch the model. Empty it if the model is on a volume.
  replicaEgress:
    - ports: [{ port: 443 }]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]

# A PodMonitor and a PrometheusRule, which need the Prometheus Operator.
monitoring:
  enabled: false
  # Those by which your Prometheus selects them.
  labels: {}
