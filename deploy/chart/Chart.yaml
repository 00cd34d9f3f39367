apiVersion: v2
name: kvfabric
description: vLLM prefill and decode servers that hand off KV through kvfabric, behind its routers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
