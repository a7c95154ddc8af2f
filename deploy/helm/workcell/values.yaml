# docs/operate/kubernetes.md is the guide. No secret belongs in this file: it only names Secrets.

image:
  # Required: the Dockerfile's target `agent`, with its tag or digest. It holds both services.
  name: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret whose keys are settings. It must have WORKCELL_TOKEN, WORKCELL_SANDBOX_TOKEN and
# WORKCELL_SECRET_KEY. The replicas get all its keys, such as OPENROUTER_API_KEY, and the sandbox
# services get only WORKCELL_SANDBOX_TOKEN.
secretName: workcell

# Settings for both services, such as WORKCELL_TENANT_LIMITS. A list of strings is joined with
# commas, and any other list or map becomes JSON.
settings: {}

tls:
  # A Secret with tls.crt, tls.key and ca.crt. The certificate is for servers and for clients, and
  # names the Service as RELEASE.NAMESPACE.svc.
  secretName: ""
  # No TLS to or between the services, on a network that you trust. PostgreSQL and Temporal keep theirs.
  plaintext: false

postgres:
  # Where the URL is: postgresql://USER:PASSWORD@HOST:5432/NAME. The name defaults to `secretName`.
  urlSecret: { name: "", key: WORKCELL_DATABASE_URL }
  sslMode: verify-full
  # A Secret with ca.crt. Without one, the public authorities are trusted.
  caSecretName: ""
  # A Secret with tls.crt and tls.key, if the server asks for a certificate.
  clientSecretName: ""

temporal:
  # Required: HOST:PORT.
  address: ""
  namespace: default
  tls: true
  # As for PostgreSQL.
  caSecretName: ""
  clientSecretName: ""

# The replicas of the agent service. They keep nothing, so they can come and go.
agent:
  # Ignored while auto-scaling is on.
  replicas: 2
  # WORKCELL_MAX_RUNNING_TASKS, of each replica.
  taskSlots: 50
  # A new release needs Recreate, since old replicas must not run beside new ones. RollingUpdate is
  # safe while the image stays the same.
  strategy: Recreate
  settings: {}
  resources:
    requests: { cpu: 500m, memory: 512Mi }
    limits: { memory: 3Gi } # Each of its four parsing workers may take 512Mi.
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # For files that settings name, such as permission rules.
  volumes: []
  volumeMounts: []

# It needs the external metric `workcell_tasks`. The guide has the rule for prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # The share of the slots that queued and running tasks should fill, in percent.
  targetSlotUse: 70
  # The HorizontalPodAutoscaler's own field.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300

service:
  type: ClusterIP
  annotations: {}

# The sandbox services. Each has a volume, with its checkpoints and paused sandboxes.
sandboxService:
  replicas: 2
  # So many of the last ones get no new sandboxes. Set it before you lower `replicas`.
  draining: 0
  storage: { size: 50Gi, className: "" }
  # Lets them list the nodes, whose addresses the egress gate must refuse. If it is false, list any
  # public ones in WORKCELL_EGRESS_OWN_ADDRESSES.
  readNodeAddresses: true
  # Turns previews on. $(INDEX) is the service's number, as in https://*.p$(INDEX).example.net.
  previewUrl: ""
  settings: {}
  resources:
    requests: { cpu: 250m, memory: 256Mi }
    limits: { memory: 2Gi }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

# The sandboxes' own pods.
sandboxes:
  # Required: the default image.
  image: ""
  pullPolicy: IfNotPresent
  # Secrets in the sandboxes' namespace.
  pullSecrets: []
  # It must hold nothing else. The default is NAMESPACE-sandboxes.
  namespace: ""
  createNamespace: true
  # `policy`, or `cut` on a cluster that ignores NetworkPolicies.
  network: policy
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
