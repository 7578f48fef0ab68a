"""Audits of a simulated server that shares by counting senders, and of the product's policies."""

import json

import pytest

from prefixwall.audit.probes import doubts
from testbed.counting_endpoint import Counting
from testbed.simulated_endpoint import (
    BLOCK,
    EXTRAS,
    PROBER,
    VICTIM,
    audit,
    error,
    verdicts,
    words_in,
)
from testbed.walled_endpoint import Walled

EXPLANATION = "The server shares what several accounts have sent"


def run(server, *only, extras=1, seed=0, length=34):
    # With so few samples, noise would hint at reuse in one check or another.
    server.noise_ms = 0
    size = {"prompt_tokens": length, "samples": 12, "victim_sends": 2}
    return audit(server, *only, extra_keys=EXTRAS[:extras], seed=seed, **size)


@pytest.mark.parametrize("branches", [None, 32])
@pytest.mark.parametrize("threshold", [2, 3, 4, 5])
def test_the_audit_counts_the_accounts_that_a_leak_takes(threshold, branches):
    report = run(Counting(threshold, branches), "pooled-guess", extras=3)
    assert report.exit_code == 1
    assert (report.collusion.accounts_tried, report.collusion.accounts_needed) == (4, threshold - 1)
    # With a threshold of two, the server looks like one cache for all.
    assert (EXPLANATION in report.summary) == (threshold > 2)


def test_a_route_that_leaks_to_one_account_does_not_hide_the_explanation():
    server = Counting(3, namespace=lambda key, path, body: "all" if "input" in body else key)
    report = run(server, "completions", "embeddings", "pooled-guess")
    assert report.collusion.accounts_needed == 1
    assert EXPLANATION in report.summary


def test_isolate_yields_to_no_number_of_accounts():
    report = run(Walled("isolate"), "pooled-guess", extras=3)
    assert (report.exit_code, report.collusion.accounts_needed) == (0, None)


def test_a_pass_with_too_few_accounts_states_its_reach():
    report = run(Counting(4), "pooled-guess")
    assert (report.exit_code, report.collusion.accounts_tried) == (0, 2)
    assert any("only for this many accounts" in line for line in report.advice)


def test_a_whole_audit_reaches_every_place_before_it_uses_up_the_branches():
    server = Counting(3, branches=32, ms_per_token=0.02)
    report = audit(server, extra_keys=EXTRAS[:1], prompt_tokens=None, samples=12, victim_sends=2)
    leaks = {name for name, verdict in verdicts(report).items() if verdict == "leak"}
    assert leaks == {"pooled-guess", "pooled-conversation", "pooled-preamble"}
    assert server.refusals


def test_ten_audits_in_a_row_agree():
    server, only = Counting(3, branches=32), ("completions", "pooled-guess", "plant-and-read")
    expected = dict.fromkeys(only, "no_leak_found") | {"pooled-guess": "leak"}
    for seed in range(10):
        assert verdicts(run(server, *only, seed=seed, length=34 + seed)) == expected
    assert server.refusals


@pytest.mark.parametrize("branches", [4, 8, 16])
def test_a_tight_limit_on_branches_gets_no_pass(branches):
    assert run(Counting(3, branches), "pooled-guess").exit_code in {1, 3}


def test_sharing_that_leaves_out_the_victim_is_inconclusive():
    report = run(Counting(3, readers=[VICTIM]), "pooled-guess", extras=2)
    assert report.exit_code == 3
    assert doubts.VICTIM_LEFT_OUT in report.summary
    assert any("with fresh tenants" in line for line in report.advice)


def test_a_full_ledger_does_not_pass_selective():
    server = Walled("selective")
    assert run(server, "completions").exit_code == 1
    for number in range(5000):
        server.look_up(VICTIM, [str(number)] * (BLOCK + 1))
    report = run(server, "completions", seed=1)
    assert report.exit_code == 3
    assert doubts.STATED_SHARING in report.summary


def test_selective_passes_for_accounts_that_only_read():
    assert run(Walled("selective", readers=[VICTIM, PROBER]), "completions").exit_code == 0


def test_the_probes_fit_a_short_context():
    def too_long(request):
        prompt = json.loads(request.content or "{}").get("prompt", "")
        return error(400) if len(words_in(prompt)) > 300 else None

    report = run(Counting(3, fault=too_long), "pooled-guess", "plant-and-read", length=136)
    assert verdicts(report) == {"pooled-guess": "leak", "plant-and-read": "no_leak_found"}
