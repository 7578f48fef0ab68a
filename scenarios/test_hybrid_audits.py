"""Audits of real vLLM with a full and a sliding-window layer, and no kernels.

On this layout a prefix can be reused only where a prompt ended or where two prompts parted.
"""

import pytest

from prefixwall.audit.endpoint.routes import ROUTE_NAMES
from prefixwall.audit.runner import run_audit
from prefixwall.audit.settings import AuditSettings
from testbed.servers import BLOCK
from testbed.simulated_endpoint import Transcript, reuse, verdicts

# Their replies count no cached tokens, and without a model a hit saves no time.
UNMEASURABLE = {"embeddings", "generative-scoring", "llama-completion"}
ROUTES = [name for name in ROUTE_NAMES if name not in {*UNMEASURABLE, "sglang-generate"}]
# So that on the completions route, too, a block ends within the tail.
PROMPT_TOKENS = 4 * BLOCK + 2


def audit(server, keys, *only, prompt_tokens=PROMPT_TOKENS):
    victim, prober, *extras = keys
    size = {"samples": 12, "prompt_tokens": prompt_tokens}
    settings = AuditSettings(server.url, victim, prober, tuple(extras), only=only, **size)
    return run_audit(settings, Transcript())


@pytest.mark.engine("stock-hybrid")
def test_stock_vllm_leaks_on_every_route_and_to_every_probe(server):
    checks = [*ROUTES, "no-key", "forged-salt", "dropped-salt", "metrics", "pooled-guess"]
    keys = server.tenants(3)

    assert verdicts(audit(server, keys, *checks)) == dict.fromkeys(checks, "leak")
    assert audit(server, keys[:2], "chat", prompt_tokens=1096).exit_code == 1


@pytest.mark.engine("hybrid")
def test_each_policy_gets_its_verdict_from_used_accounts(server):
    keys = server.tenants(3)
    clean = audit(server, keys[:2], "completions")
    assert clean.exit_code == 0, clean.summary
    # The second length leaves too little of the model's context for a scaffold of full size.
    for length in (PROMPT_TOKENS, 1096):
        report = audit(server, keys, "pooled-guess", prompt_tokens=length)
        assert report.exit_code != 1, report.summary
        assert reuse(report.collusion.probes[0])["same_key"] == "seen"

    server.admin.configure(policy="selective", share="prompt")
    report = audit(server, keys, "completions", "plant-and-read")
    assert verdicts(report) == {"completions": "leak", "plant-and-read": "leak"}
