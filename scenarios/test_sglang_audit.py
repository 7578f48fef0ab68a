"""`prefixwall audit` on every open route of SGLang: stock, and with the plugin."""

import pytest

from prefixwall.audit.endpoint.routes import ROUTES
from prefixwall.audit.reports.results import Verdict, named
from prefixwall.audit.runner import run_audit
from prefixwall.audit.settings import AuditSettings
from prefixwall.engines.sglang.routes import SGLANG_ROUTES
from scenarios.sglang_runs import start, usage_lines
from testbed import sglang
from testbed.fixtures import OWN
from testbed.servers import fresh_tokens
from testbed.simulated_endpoint import Transcript, reuse, verdicts

pytestmark = pytest.mark.engine(OWN)

OPEN = SGLANG_ROUTES.salted_inference | SGLANG_ROUTES.other_inference
CHECKS = {route.name for route in ROUTES if f"POST {route.path}" in OPEN}
BOTH_WAYS = pytest.mark.parametrize(
    ("protected", "verdict"), [(False, "leak"), (True, "no_leak_found")], ids=["stock", "plugin"]
)


def audit(server, checks, **size):
    settings = AuditSettings(
        server.url, *server.tenants(2), only=tuple(checks), victim_sends=2, **size
    )
    return run_audit(settings, Transcript())


def test_the_audit_has_a_request_for_every_open_route():
    assert {f"POST {route.path}" for route in ROUTES} >= OPEN


@BOTH_WAYS
def test_the_routes_that_generate(tmp_path, protected, verdict):
    checks = [*CHECKS - {"embeddings"}, "forged-salt"]
    with start(tmp_path, sglang.ONE_LAYER, protected=protected) as server:
        report = last = audit(server, checks, samples=10, prompt_tokens=40)
        if doubtful := named(report.checks, Verdict.INCONCLUSIVE):
            # A chance hint in the latencies is cleared up on prompts whose hits save real time.
            last = audit(server, doubtful, samples=48, prompt_tokens=800)

    assert verdicts(report) | verdicts(last) == dict.fromkeys(checks, verdict), last.summary
    assert {reuse(check)["same_key"] for check in report.routes} == {"seen"}


@BOTH_WAYS
def test_embeddings_whose_hits_show_only_in_their_latency(tmp_path, protected, verdict):
    with start(tmp_path, [*sglang.ONE_LAYER, "--is-embedding"], protected=protected) as server:
        report = audit(server, ["embeddings"], samples=48, prompt_tokens=800)
        if protected:
            (owner, prober), secret = server.tenants(2), fresh_tokens(2)
            for key in (owner, owner, prober):
                server.post("/v1/embeddings", key, input=secret).raise_for_status()
            lines = usage_lines(server, owner, 2) + usage_lines(server, prober, 1)
            kinds = ("own_tokens", "shared_tokens", "published_tokens")
            assert [sum(map(line.get, kinds)) for line in lines] == [0, 64, 0]

    assert verdicts(report) == {"embeddings": verdict}, report.summary
    assert reuse(report.routes[0])["same_key"] == "seen"
