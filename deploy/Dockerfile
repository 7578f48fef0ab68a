# From the repository's root:
#   docker build -f deploy/Dockerfile -t prefixwall:0.2.0 .
#   docker build -f deploy/Dockerfile -t prefixwall-gateway:0.2.0 --target gateway .
ARG VLLM_VERSION=0.36.0

FROM python:3.12-slim-bookworm AS gateway

COPY pyproject.toml README.md LICENSE /opt/prefixwall/
COPY src /opt/prefixwall/src
RUN python3 -m pip install --no-cache-dir /opt/prefixwall && useradd --uid 2000 prefixwall

USER 2000
ENV PREFIXWALL_CONFIG=/etc/prefixwall/prefixwall.toml
ENTRYPOINT ["prefixwall", "gateway"]

# The last stage is the one that is built without --target.
FROM vllm/vllm-openai:v${VLLM_VERSION} AS server

COPY pyproject.toml README.md LICENSE /opt/prefixwall/
COPY src /opt/prefixwall/src
RUN python3 -m pip install --no-cache-dir /opt/prefixwall

ENV PREFIXWALL_CONFIG=/etc/prefixwall/prefixwall.toml
ENTRYPOINT ["prefixwall", "serve"]
