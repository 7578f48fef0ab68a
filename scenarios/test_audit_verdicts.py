"""Verdicts that rest on a real model's latencies showing no difference."""

from dataclasses import replace

import pytest

from prefixwall.audit.reports.results import Verdict, named
from prefixwall.audit.runner import run_audit
from testbed.fixtures import on
from testbed.simulated_endpoint import Transcript, reuse, verdicts
from testbed.small_audits import audit, settings_for


@pytest.mark.parametrize("route", ["responses", "completions"])
@pytest.mark.engine("isolate")
def test_a_protected_server_passes(server, route):
    # Further looks, so that a chance hint in the latencies is cleared up.
    report = audit(server, route, "no-key", "metrics", "stored-response", samples=48)
    assert report.exit_code == 0, report.summary
    assert reuse(report.routes[0])["same_key"] == "seen"
    assert {door.verdict for door in report.side_doors} <= {"no_leak_found", "not_offered"}


@pytest.mark.engine("uncached")
def test_a_server_with_caching_off_is_inconclusive(server):
    report = audit(server, "completions")
    assert report.exit_code == 3
    assert "shows no caching" in report.summary


@pytest.mark.parametrize(
    "verdict",
    [
        on("stock", "leak"),
        on("isolate", "no_leak_found"),
        on("sglang-stock", "leak"),
        on("sglang-isolate", "no_leak_found"),
    ],
)
def test_a_right_schema_or_tool_answers_sooner_only_on_stock(server, verdict):
    report = audit(server, "grammar", "tool-grammar", samples=48)
    assert verdicts(report) == {"grammar": verdict, "tool-grammar": verdict}
    assert report.server.engine == server.engine


@pytest.mark.parametrize((), [on("isolate"), on("sglang-isolate")])
def test_the_config_of_init_passes_an_audit_of_end_users(server):
    settings = replace(settings_for(server, samples=12), fail_on=("end-user",))

    report = last = run_audit(settings, Transcript())
    if doubtful := tuple(named(report.checks, Verdict.INCONCLUSIVE)):
        # Further looks, so that a chance hint in the latencies is cleared up.
        last = run_audit(replace(settings, only=doubtful, samples=48), Transcript())

    assert not named(report.checks, Verdict.LEAK), report.summary
    assert last.exit_code == 0, last.summary
    assert (verdicts(report) | verdicts(last))["colleague-forged"] == "no_leak_found"
    sharing = [c.name for c in report.routes if reuse(c).get("other_end_user") == "seen"]
    assert sharing == ["chat-system"]
