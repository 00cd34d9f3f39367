# docs/deploy.md goes through these. `image` and `model` have no default.

# Built from deploy/Dockerfile, with its tag.
image: ""
imagePullSecrets: []
# A Hugging Face id, or a folder in one of `servers.volumes`.
model: ""

# A Secret that you create, and the names of its entries. An optional one is turned off with "".
secret:
  name: kvfabric
  # The cluster key, with which servers dial each other.
  key: key-1
  # Optional: a second cluster key that servers accept, while the key is changed.
  otherKey: ""
  # Optional: what clients send to the routers.
  apiKey: api-key
  # Optional: what routers send to the servers.
  serverApiKey: server-api-key

# Both kinds of server. Under `prefill` or `decode`, any of these can be given again for that kind alone.
# There, `args`, `env`, `volumes` and `volumeMounts` are added to these, maps are merged, and the rest replaces.
servers:
  replicas: 1
  # A pod gets this many GPUs, and its ports are opened for as many ranks. Say in `args` how vLLM is to use them.
  gpus: 1
  # "" asks for no GPU.
  gpuResource: nvidia.com/gpu
  # Further flags of `vllm serve`, such as "--tensor-parallel-size=2".
  args: []
  # The connector's settings, from docs/vllm.md.
  connector: {}
  # Publishes vLLM's KV events, from which routers learn what each prefix cache holds.
  kvEvents: false
  # The most that /dev/shm may hold. Ranks talk through it.
  sharedMemory: 16Gi
  # How long a server may take to fetch and load the model.
  startSeconds: 1800
  # How long a pod that was told to stop still takes requests. It must outlast the cluster's DNS cache, often 30 s.
  leaveSeconds: 40
  # How long it then has to finish them.
  drainSeconds: 300
  # This needs room for one more pod. Without spare GPUs, swap the two numbers.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # The rest is as in a pod's spec.
  env: []
  resources: {}
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

prefill: {}
decode: {}

router:
  replicas: 2
  # The default is `image`. The Dockerfile's target `router` is far smaller.
  image: ""
  # Further flags of `kvfabric router`, such as "--slo=voice=200/15".
  args: []
  serviceType: ClusterIP
  # How long a pod that was told to stop still takes requests, while Services and load balancers forget it.
  leaveSeconds: 10
  # How long it then has to finish them.
  drainSeconds: 300
  env: []
  # Request bodies take up to 3 MiB for each of --max-requests, which is 512 by default.
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

rdma:
  enabled: false
  # What your device plug-in calls the cards, such as rdma/ib, and how many a server gets.
  resource: ""
  count: 1

networkPolicy:
  enabled: true
  # Who may reach the routers' API, as a NetworkPolicy's `from`. The default is every pod of this namespace.
  clients:
    - podSelector: {}
  # Who may read metrics. vLLM serves them on the port of its API.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# A PodMonitor and a PrometheusRule for the Prometheus Operator, and the dashboard as a ConfigMap for Grafana's sidecar.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects the first two.
  labels: {}
