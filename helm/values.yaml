image:
  # The images are PREFIX-api, PREFIX-worker-cpu, PREFIX-worker-cuda and PREFIX-worker-npu, from the Dockerfile.
  # None is published: build them, push them to your registry, and name it here.
  prefix: localhost/normcheck
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The chart makes no Secret. These must be in the namespace before it is installed.
postgres:
  existingSecret: normcheck
  # Holds postgresql://USER:PASSWORD@HOST/DATABASE.
  urlKey: database-url
redis:
  existingSecret: normcheck
  # Holds redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS. For a private CA, mount its certificate in the API and
  # the pools, and name that file in NORMCHECK_BROKER_CA_FILE of their `env`.
  urlKey: broker-url
tokens:
  existingSecret: normcheck
  adminKey: admin-token
  workerKey: worker-token
s3:
  url: s3://normcheck
  # Each of its keys becomes a variable of the API: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION,
  # and AWS_ENDPOINT_URL for another server than Amazon's.
  # Leave it empty if api.serviceAccountName gives access to the bucket.
  existingSecret: normcheck-s3

api:
  replicas: 2
  # Any other setting, such as NORMCHECK_RETENTION_DAYS: 90.
  env: {}
  # Uploads pass through the pod's own disk, so its node needs room for the largest.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  # The rest also applies to the migration.
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # Such as the certificate of Postgres's or Redis's CA.
  volumes: []
  volumeMounts: []

migration:
  timeoutSeconds: 1800

service:
  type: ClusterIP
  port: 8000

ingress:
  enabled: false
  className: ""
  host: ""
  # The Secret with the host's certificate. Without one, tokens cross the network in the clear.
  tlsSecret: ""
  # Let the controller pass large bodies unbuffered, and wait minutes for an answer.
  annotations: {}

# What each pool has, unless it says otherwise.
poolDefaults:
  replicas: 1
  image: worker-cpu
  # As for `normcheck worker --device`. Empty: every device that opens in the pod.
  devices: []
  # More flags of `normcheck worker`.
  args: []
  env: {}
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # How long a stopping pod may go on with its runs. After that they are queued again.
  drainSeconds: 900
  # Keeps other worker pods off its node. Two that share no NORMCHECK_LOCK_DIR would disturb each other's timing.
  exclusiveNode: true
  runtimeClassName: ""
  # The groups, by number, that own the node's device files.
  supplementalGroups: []
  podAnnotations: {}
  # A pool that needs certain nodes must name them here. Pools that name fewer labels then stay off those nodes, unless
  # both have `exclusiveNode: false`.
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

# One Deployment each. A target with pool=NAME runs only there. examples/accelerators.yaml has a GPU and an NPU pool.
pools:
  cpu:
    devices: [cpu]
