# From the repository's root: docker build -f deploy/Dockerfile -t prefixwall .
ARG VLLM_VERSION=0.35.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

COPY pyproject.toml README.md LICENSE /opt/prefixwall/
COPY src /opt/prefixwall/src
RUN python3 -m pip install --no-cache-dir /opt/prefixwall

ENV PREFIXWALL_CONFIG=/etc/prefixwall/prefixwall.toml
ENTRYPOINT ["prefixwall", "serve"]
