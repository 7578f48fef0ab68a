"""The probes that tell a request's conversation from its preamble, on simulated servers."""

import json
from collections import defaultdict

import pytest

from prefixwall.approvals.bodies import read
from prefixwall.approvals.entries import AUDIT_LABEL
from prefixwall.audit.endpoint import schemas
from prefixwall.audit.endpoint.prompts import GREETING
from prefixwall.audit.endpoint.routes import ROUTE_NAMES, ROUTES
from prefixwall.audit.endpoint.schemas import GRAMMAR_NAMES
from prefixwall.audit.probes.doubts import VICTIM_LEFT_OUT
from prefixwall.audit.reports.conclusion import describe_collusion
from prefixwall.audit.reports.results import Verdict, named
from prefixwall.audit.settings import COLLUSION_NAMES, PLACED_NAMES, AuditSettings
from testbed.counting_endpoint import Counting
from testbed.simulated_endpoint import (
    EXTRAS,
    PROBER,
    VICTIM,
    Templated,
    audit,
    error,
    verdicts,
)
from testbed.walled_endpoint import Walled

ACCOUNTS = (VICTIM, PROBER, *EXTRAS)
PREAMBLE = {"pooled-preamble", "planted-preamble"}
FORGED = {"pooled-forged", "planted-forged"}
PLANTED = {name for name in PLACED_NAMES if name.startswith("planted-")}


def run(server, *only, extras=2, seed=0):
    # With so few samples, noise would hint at reuse in one check or another.
    server.noise_ms = 0
    size = {"prompt_tokens": 34, "samples": 12, "victim_sends": 2}
    return audit(server, *only, extra_keys=EXTRAS[:extras], seed=seed, **size)


def leaks(report):
    assert not named(report.checks, Verdict.INCONCLUSIVE), report.summary
    return set(named(report.checks, Verdict.LEAK))


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, set(PLACED_NAMES)),
        ({"readers": [VICTIM]}, PLANTED),
        ({"preamble_only": True}, PREAMBLE),
        ({"preamble_only": True, "readers": [VICTIM]}, {"planted-preamble"}),
        ({"preamble_only": True, "readers": ACCOUNTS[1:]}, set()),
    ],
)
def test_each_probe_leaks_just_where_the_rules_allow(rules, expected):
    report = run(Counting(3, branches=32, **rules), *PLACED_NAMES)
    assert set(named(report.checks, Verdict.LEAK)) == expected
    doubtful = [check for check in report.checks if check.verdict is Verdict.INCONCLUSIVE]
    assert all(check.detail == VICTIM_LEFT_OUT for check in doubtful)
    assert bool(doubtful) == (rules.get("readers") == [VICTIM])


def test_an_open_cache_leaks_to_every_probe():
    assert leaks(run(Walled("open"), *PLACED_NAMES)) == set(PLACED_NAMES)


@pytest.mark.parametrize("extras", [1, 3])
def test_isolate_passes(extras):
    report = run(Walled("isolate"), "chat-system", *COLLUSION_NAMES, extras=extras)
    assert verdicts(report) == dict.fromkeys(("chat-system", *COLLUSION_NAMES), "no_leak_found")


def test_the_default_budget_grows_with_the_keys_and_a_stated_one_does_not():
    keys = ("http://127.0.0.1", VICTIM, PROBER, EXTRAS)
    assert AuditSettings(*keys).token_budget == 4 * AuditSettings(*keys[:3]).token_budget
    assert AuditSettings(*keys, max_requests=7).request_budget == 7


class ReadsPastItsPreamble(Counting):
    """A faulty server: it counts senders only in the preamble, but serves shared blocks past it."""

    def shareable(self, keys):
        return keys


def test_only_a_forged_conversation_shows_that_a_victim_reads_past_its_preamble():
    report = run(ReadsPastItsPreamble(3, preamble_only=True), *PLACED_NAMES)
    assert leaks(report) - PREAMBLE == {"planted-forged"}


def test_planting_gives_only_an_upper_bound_on_the_accounts():
    report = run(Counting(3, readers=[VICTIM]), "planted-preamble", extras=3)
    assert "at most 4 accounts" in describe_collusion(report.collusion)


def test_a_lone_prober_finds_system_text_that_is_shared_apart_from_the_rest():
    server = Walled("selective", share="preamble")
    assert leaks(run(server, "completions", "chat", "chat-system", extras=0)) == {"chat-system"}


@pytest.mark.parametrize(
    ("preamble_only", "expected"),
    [
        (False, {"pooled-guess", "pooled-conversation", "pooled-preamble"}),
        (True, {"pooled-preamble"}),
    ],
)
def test_ten_audits_in_a_row_agree(preamble_only, expected, monkeypatch):
    # All the collusion probes, as in an audit that names none of them.
    monkeypatch.setattr(AuditSettings, "wants", lambda _, name: name in COLLUSION_NAMES)
    server = Counting(3, branches=32, preamble_only=preamble_only)
    for seed in range(10):
        assert leaks(run(server, extras=1, seed=seed)) == expected, seed


def is_labelled(path, body):
    """None if the request has no preamble."""
    if (sent := read(path, body)) is None or sent.text.opening.is_empty:
        return None
    return bool(sent.text.system) and sent.text.system[0].text.startswith(AUDIT_LABEL)


def test_every_preamble_that_an_audit_sends_begins_with_the_label():
    server = Walled("isolate")
    run(server, *ROUTE_NAMES, *GRAMMAR_NAMES, *COLLUSION_NAMES)

    posted = (request for request in server.requests if request.method == "POST")
    assert {is_labelled(r.url.path, json.loads(r.content)) for r in posted} == {None, True}


def test_only_a_template_without_a_system_role_gets_tools_with_no_label():
    dialects = defaultdict(list)
    for route in (*ROUTES, *schemas.dialects(schemas.TOOL_CHECK, "wait")):
        dialects[route.name].append(is_labelled(route.path, route.body(GREETING, "user")))
    for name, labels in dialects.items():
        half = len(labels) // 2
        assert labels == [True] * half + [False] * half or False not in labels, name

    server = Walled("open", fault=lambda request: b'"system"' in request.content and error(400))
    assert leaks(run(server, "chat-tools", extras=0)) == {"chat-tools"}


@pytest.mark.parametrize(("status", "verdict"), [(404, "not_offered"), (500, "inconclusive")])
def test_forging_is_no_pass_where_the_template_cannot_be_seen(status, verdict):
    server = Templated(fault=lambda request: request.url.path == "/tokenize" and error(status))
    report = run(server, *FORGED)
    assert (verdicts(report), report.exit_code) == (dict.fromkeys(FORGED, verdict), 3)


def test_forging_is_not_offered_where_special_tokens_stay_text():
    class Escaping(Templated):
        def render(self, body):
            return super().render(json.loads(json.dumps(body).replace("<", "&lt;")))

    assert verdicts(run(Escaping(), *FORGED)) == dict.fromkeys(FORGED, "not_offered")


def test_a_template_without_a_system_role_does_not_spoil_the_audit():
    server = Walled("isolate", fault=lambda request: b'"system"' in request.content and error(400))
    report = run(server, "chat", *PREAMBLE, extras=1)
    assert (report.exit_code, verdicts(report)["pooled-preamble"]) == (0, "not_offered")
