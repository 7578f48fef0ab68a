#!/bin/sh
# vllm-router, between `prefixwall gateway` and the replicas. See docs/fleet.md.
#
#   vllm-router.sh --worker-urls http://replica-1.invalid:8000 http://replica-2.invalid:8000 \
#     [--host H] [--port P]
#
# In the gateway's config:
#
#   [upstream]
#   routing = "conversation"
#
# Let only the gateway reach it: anyone who can is able to add a worker, and be sent prompts.
#
# A lost replica is dropped after two failed checks, and the retries last longer than that. The
# circuit breaker is off, since one tenant's failing requests would take a replica from all.
# At the default log level, each request's routing key is logged.
exec vllm-router \
  --policy consistent_hash \
  --health-check-interval-secs 1 --health-failure-threshold 2 \
  --retry-max-retries 5 --retry-initial-backoff-ms 300 --retry-backoff-multiplier 2 \
  --disable-circuit-breaker \
  --log-level warning \
  "$@"
