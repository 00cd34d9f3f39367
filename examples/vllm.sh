#!/usr/bin/env bash
# Two vLLM servers behind kvfabric's router, and one request through them. Arguments go to both servers.
set -euo pipefail
model=HuggingFaceTB/SmolLM2-135M-Instruct
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

vllm serve $model --host 127.0.0.1 --port 8100 "$@" \
  --kv-transfer-config '{"kv_connector": "KvfabricConnector", "kv_role": "kv_producer"}' >&2 &
vllm serve $model --host 127.0.0.1 --port 8200 "$@" \
  --kv-transfer-config '{"kv_connector": "KvfabricConnector", "kv_role": "kv_consumer",
                         "kv_load_failure_policy": "recompute"}' >&2 &
kvfabric router --policy split \
  --vllm-prefill http://127.0.0.1:8100 --vllm-decode http://127.0.0.1:8200 >&2 &

until curl -sf 127.0.0.1:8000/health >/dev/null; do
  [ "$(jobs -pr | wc -l)" = 3 ] || { echo "A server has ended; its message is above" >&2 && exit 1; }
  sleep 1
done
curl -sS 127.0.0.1:8000/v1/chat/completions \
  -d '{"messages": [{"role": "user", "content": "How do bees make honey?"}], "temperature": 0, "max_tokens": 8}'
