#!/bin/sh
# smg, between `prefixwall gateway` and the replicas. See docs/fleet.md.
#
#   smg.sh --discovery-file smg-workers.json [--host H] [--port P]
#
# Put your replicas and the model's name in that file. With --worker-urls, smg would ask each
# replica for the name without a key, and be refused.
#
# In the gateway's config:
#
#   [upstream]
#   routing = "conversation"
#   routing_header = "x-smg-routing-key"
#
# Let only the gateway reach it: anyone who can is able to add a worker, and be sent prompts.
#
# A lost replica is dropped after two failed checks, and the retries last longer than that. The
# circuit breaker is off, since one tenant's failing requests would take a replica from all.
# Failing replicas stay listed, or with none left smg would tell tenants 404 in place of 503.
# smg must keep no responses of its own, as it cannot tell our tenants apart.
exec smg launch \
  --policy consistent_hashing \
  --discovery-provider file \
  --health-check-interval-secs 1 --health-failure-threshold 2 \
  --no-remove-unhealthy-workers \
  --retry-max-retries 5 --retry-initial-backoff-ms 300 --retry-backoff-multiplier 2 \
  --disable-circuit-breaker \
  --history-backend none \
  --disable-tokenizer-autoload \
  --host 127.0.0.1 --prometheus-host 127.0.0.1 \
  "$@"
