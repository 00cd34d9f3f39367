# Run scripts/release first, or put a released wheel in dist/. Then, from the repository's root:
#
#   docker build -f deploy/Dockerfile -t IMAGE .                    vLLM with the connector and the kvfabric program
#   docker build -f deploy/Dockerfile -t IMAGE --target router .    A small image without vLLM, for routers

ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM python:3.12-slim AS router
COPY dist/kvfabric-*.whl /tmp/wheel/
RUN python3 -m pip install --no-index --no-cache-dir /tmp/wheel/*.whl && kvfabric --version
USER 65532:65532
ENTRYPOINT ["kvfabric"]

FROM ${VLLM_IMAGE} AS server
COPY dist/kvfabric-*.whl /tmp/wheel/
# A wheel from `pip wheel .` lacks the program, and fails here rather than in a router's pod.
RUN uv pip install --system --no-index --no-cache /tmp/wheel/*.whl && kvfabric --version
