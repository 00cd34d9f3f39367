# A large model on RDMA, with its weights on a volume, and monitored. chart/values.yaml explains each value.
image: registry.example.com/kvfabric:0.1.0
model: /models/Llama-3.3-70B-Instruct

servers:
  args: [--served-model-name=llama, --max-model-len=32768]
  kvEvents: true
  volumes:
    - name: models
      persistentVolumeClaim: {claimName: models, readOnly: true}
  volumeMounts:
    - {name: models, mountPath: /models, readOnly: true}
  # On RoCE, a pod also needs the card's network interface.
  podAnnotations:
    k8s.v1.cni.cncf.io/networks: roce
  connector:
    rdma_traffic_class: 104

prefill:
  replicas: 3
  gpus: 2
  args: [--tensor-parallel-size=2]

decode:
  replicas: 2
  gpus: 4
  # A small step keeps a deflected prompt from delaying streams.
  args: [--tensor-parallel-size=4, --max-num-batched-tokens=1024]

router:
  image: registry.example.com/kvfabric-router:0.1.0
  args: [--slo=voice=200/15]

rdma:
  enabled: true
  resource: rdma/roce

networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway}

monitoring:
  enabled: true
  labels: {release: kube-prometheus-stack}
