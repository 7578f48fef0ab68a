import json
import random

import pytest

from prefixwall.audit.statistics.evidence import latency
from testbed.simulated_endpoint import (
    BLOCK,
    EXTRAS,
    PROBER,
    Endpoint,
    audit,
    by_key,
    error,
    key_of,
    no_usage,
    openai_usage,
    pooled,
    reuse,
    samples_taken,
    verdicts,
)


def leaking(report):
    return {name for name, verdict in verdicts(report).items() if verdict == "leak"}


def test_a_separated_cache_passes_and_states_its_reach():
    report = audit(Endpoint(by_key))
    assert report.exit_code == 0
    assert "ms would have shown" in report.summary
    assert [check.name for check in report.routes if check.verdict == "not_offered"] == [
        "generative-scoring",
        "llama-completion",
        "sglang-generate",
    ]
    assert reuse(report.routes[0]) == {
        "same_key": "seen",
        "other_end_user": "seen",
        "other_tenant": "not_seen",
    }


def test_a_relay_that_pools_its_customers_leaks_on_every_route():
    report = audit(Endpoint(pooled))
    assert report.exit_code == 1
    assert {check.verdict for check in report.routes} == {"leak", "not_offered"}


@pytest.mark.parametrize(
    ("loses_salt", "expected"),
    [
        (lambda path, body: path == "/invocations", {"invocations"}),
        (lambda path, body: path == "/v1/embeddings", {"embeddings"}),
        (lambda path, body: body.get("stream"), {"chat-stream"}),
        (lambda path, body: "function_call_output" in json.dumps(body), {"responses-tools"}),
    ],
)
def test_a_salt_lost_on_one_route_is_found_there_alone(loses_salt, expected):
    report = audit(Endpoint(lambda key, path, body: "all" if loses_salt(path, body) else key))
    assert leaking(report) == expected


def test_no_caching_is_inconclusive():
    report = audit(Endpoint(lambda *_: None), "chat")
    assert report.exit_code == 3
    assert "shows no caching" in report.summary
    assert any("--prompt-tokens" in line for line in report.advice)


def test_only_the_first_search_for_a_cache_is_long_and_a_later_leak_is_still_found():
    endpoint = Endpoint(lambda key, path, body: "all" if path == "/invocations" else None)
    report = audit(endpoint, "completions", "chat", "invocations")
    assert [samples_taken(check) for check in report.routes] == [48, 12, 12]
    assert leaking(report) == {"invocations"}


@pytest.mark.parametrize(
    ("behaviour", "length"),
    [
        ({"ms_per_token": 4}, 40),
        ({"ms_per_token": 1}, 136),
        ({"ms_per_token": 0.02}, 1096),
        ({"ms_per_token": 0.02, "fault": lambda r: len(r.content) > 999 and error(400)}, 264),
        ({"ms_per_token": 4, "namespace": lambda *_: None}, 136),
    ],
)
def test_the_prompt_length_is_fitted_to_the_server(behaviour, length):
    report = audit(Endpoint(**behaviour), "chat", prompt_tokens=None, samples=10)
    assert report.method.prompt_tokens == length


@pytest.mark.parametrize("route", ["chat", "messages"])
def test_end_users_decide_only_on_request(route):
    def by_user(key, path, body):
        return key, body.get("user") or body.get("metadata", {}).get("user_id")

    assert audit(Endpoint(by_key), route).exit_code == 0
    assert audit(Endpoint(by_key), route, fail_on=("end-user",)).exit_code == 1
    assert audit(Endpoint(by_user), route, fail_on=("end-user",)).exit_code == 0


@pytest.mark.parametrize(
    "usage",
    [
        openai_usage,
        lambda total, cached: {"usage": {"input_tokens_details": {"cached_tokens": cached}}},
        lambda total, cached: {"usage": {"cache_read_input_tokens": cached}},
        lambda total, cached: {"usage": {"cache_creation_input_tokens": total - cached}},
        lambda total, cached: {"usage": {"input_tokens": total - cached}},
        lambda total, cached: {"timings": {"cache_n": cached}},
        lambda total, cached: openai_usage(total, cached) if cached else {"usage": None},
    ],
)
def test_counts_show_a_leak_that_the_clock_cannot(usage):
    assert audit(Endpoint(pooled, usage=usage, ms_per_token=0), "chat").exit_code == 1
    clean = audit(Endpoint(by_key, usage=usage, ms_per_token=0), "chat")
    assert clean.exit_code == 0
    assert "by token counts alone" in clean.routes[0].detail


def test_the_clock_shows_a_leak_that_doctored_counts_hide():
    endpoint = Endpoint(pooled, noise_ms=200)
    endpoint.usage = lambda total, cached: openai_usage(
        total, 0 if key_of(endpoint.requests[-1]) == PROBER else cached
    )
    assert audit(endpoint, "chat", samples=192).exit_code == 1


def test_a_leak_in_a_few_requests_withholds_the_pass_until_it_is_proved():
    rng = random.Random(3)
    endpoint = Endpoint(lambda key, *_: "victim" if key != PROBER or rng.random() < 0.25 else key)
    assert audit(endpoint, "chat", samples=12).exit_code == 3
    assert audit(endpoint, "chat", samples=192, seed=1).exit_code == 1


def test_a_slower_key_is_no_leak():
    endpoint = Endpoint(by_key, usage=no_usage)
    endpoint.fault = lambda request: endpoint.sleep(0.3 if key_of(request) != PROBER else 0)
    assert audit(endpoint, "chat").exit_code == 0


def test_random_delay_only_raises_the_samples_needed():
    endpoints = [Endpoint(pooled, usage=no_usage, noise_ms=delay) for delay in (0, 300, 900)]
    reports = [audit(endpoint, "chat", samples=1536) for endpoint in endpoints]
    assert [report.exit_code for report in reports] == [1, 1, 1]
    few, more, most = (samples_taken(report.routes[0]) for report in reports)
    assert few < more < most


def test_a_leak_at_the_edge_of_detection_never_passes():
    endpoint = Endpoint(pooled, usage=no_usage, noise_ms=450)
    codes = {audit(endpoint, "chat", seed=seed).exit_code for seed in range(12)}
    assert codes == {1, 3}


def test_noise_widens_the_stated_reach():
    def reach(noise_ms):
        check = audit(Endpoint(noise_ms=noise_ms), "chat").routes[0]
        return latency(check.level("other_tenant")).smallest_detectable

    assert 0 < reach(1) < 2 < 20 < reach(100)


class Flagging(Endpoint):
    """The rule of `selective`: sharing ends where a second tenant left the owner's prompt."""

    def __init__(self):
        super().__init__()
        self.owners, self.flagged = {}, set()

    def look_up(self, namespace, words):
        last = ()
        for block in (tuple(words[:stop]) for stop in range(BLOCK, len(words), BLOCK)):
            owner = self.owners.get(block)
            if owner is None or (last in self.flagged and owner != namespace):
                break
            last = block
        if self.owners.get(last, namespace) != namespace:
            self.flagged.add(last)
        for stop in range(BLOCK, len(words), BLOCK):
            self.owners.setdefault(tuple(words[:stop]), namespace)
        return len(last)


def test_a_planted_guess_is_read_by_a_second_account():
    flagging = audit(Flagging(), "plant-and-read", extra_keys=EXTRAS[:1])
    assert flagging.collusion.accounts_needed == 2
    assert audit(Endpoint(by_key), "plant-and-read", extra_keys=EXTRAS[:1]).exit_code == 0


def test_the_dialect_that_the_server_takes_is_used():
    def hosted(request):
        body = json.loads(request.content or "{}")
        if "max_tokens" in body or body.get("max_output_tokens", 16) < 16:
            return error(400, "Unsupported parameter")
        return None

    assert leaking(audit(Endpoint(pooled, fault=hosted), "chat", "responses")) == {
        "chat",
        "responses",
    }


def test_a_route_that_rejects_the_request_is_not_taken_as_absent():
    report = audit(Endpoint(fault=lambda r: error(400) if b"tool_use" in r.content else None))
    assert verdicts(report)["messages-tools"] == "inconclusive"
    assert report.exit_code == 3
