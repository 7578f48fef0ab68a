"""What audits of simulated servers find and cost: python -m benchmarks.audit_costs."""

import random

from testbed.counting_endpoint import Counting
from testbed.simulated_endpoint import EXTRAS, Endpoint, audit, pooled
from testbed.walled_endpoint import Walled

PROMPT_TOKENS = 1096


def show(title, endpoint, *only, **settings):
    report = audit(endpoint, *only, prompt_tokens=PROMPT_TOKENS, **settings)
    needed = report.collusion and report.collusion.accounts_needed
    print(
        f"{title}: {report.verdict.label}, {report.requests:,} requests, {report.tokens:,} tokens"
        + (f", accounts needed: {needed}" if needed else ""),
        flush=True,
    )


if __name__ == "__main__":
    rng = random.Random(32)
    show("a cache for each tenant", Endpoint())
    show("the same, one extra key", Walled("isolate"), extra_keys=EXTRAS[:1])
    show("the same, chat", Endpoint(), "chat")
    show("the same, chat, two sends", Endpoint(), "chat", victim_sends=2)
    show("one cache, chat", Endpoint(pooled), "chat")
    show("32 replicas, chat", Endpoint(lambda *_: f"replica {rng.randrange(32)}"), "chat")
    show("no cache, chat", Endpoint(lambda *_: None), "chat")
    for threshold in (2, 3, 4):
        server = Counting(threshold, branches=32)
        show(f"shares at {threshold} senders", server, "pooled-guess", extra_keys=EXTRAS[:2])
    show("isolate", Walled("isolate"), "pooled-guess", extra_keys=EXTRAS[:2])
