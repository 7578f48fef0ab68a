import email.utils
import itertools
import re
import time

import httpx
import pytest

from prefixwall.errors import PrefixWallError
from testbed.simulated_endpoint import (
    PROBER,
    VICTIM,
    Endpoint,
    Transcript,
    audit,
    error,
    pooled,
    verdicts,
)


def from_request(first, fault, last=None):
    """An endpoint that would pass, but for the fault."""
    numbers = itertools.count(1)

    def sometimes(request):
        number = next(numbers)
        return fault() if first <= number <= (last or number) else None

    return Endpoint(fault=sometimes)


def raising(exception):
    def fault():
        raise exception

    return fault


def stream(text):
    return lambda: httpx.Response(200, text=text)


@pytest.mark.parametrize(
    ("route", "fault", "message"),
    [
        ("chat", raising(httpx.ReadTimeout("")), "within 60 s"),
        ("chat", raising(httpx.RemoteProtocolError("closed")), "broke off"),
        ("chat", raising(KeyboardInterrupt()), "interrupted"),
        ("chat", lambda: error(500, "engine died"), "HTTP 500: engine died"),
        ("chat", lambda: error(401, "revoked"), "HTTP 401: revoked"),
        ("chat", lambda: error(307, location="/elsewhere"), "HTTP 307"),
        ("chat", stream("<html>Sign in</html>"), "not a JSON object"),
        ("chat", stream("{}"), "no 'choices'"),
        ("chat", stream('{"error": "overloaded"}'), "overloaded"),
        ("chat", stream(" " * 2**25), "too long"),
        ("chat-stream", stream('data: {"choices": [{}]}\n\n'), "stream broke off"),
        ("chat-stream", stream('data: {"error": "died"}\n\ndata: [DONE]\n\n'), "died"),
    ],
)
def test_one_failed_request_is_explained_and_never_a_pass(route, fault, message):
    report = audit(from_request(30, fault, last=30), route)
    assert report.exit_code == 3
    assert message in report.summary


def test_a_reply_that_drips_times_out():
    def drip():
        while True:
            endpoint.now += 1
            yield b" "

    endpoint = from_request(30, lambda: httpx.Response(200, content=drip()))
    assert "within 5 s" in audit(endpoint, "chat", timeout=5).summary


def test_a_leak_stands_though_a_later_check_fails():
    endpoint = Endpoint(pooled, fault=lambda r: error(502) if r.url.path == "/metrics" else None)
    report = audit(endpoint, "chat", "metrics")
    assert verdicts(report) == {"chat": "leak", "metrics": "inconclusive"}
    assert report.exit_code == 1


@pytest.mark.parametrize(
    ("status", "header", "least", "most"),
    [
        (429, lambda: "7", 7, 7),
        (503, lambda: "7", 7, 7),
        (429, lambda: email.utils.formatdate(time.time() + 200, usegmt=True), 100, 200),
        (429, lambda: "soon", 2, 2),
    ],
)
def test_retry_after_is_kept_and_not_timed(status, header, least, most):
    endpoint = from_request(30, lambda: error(status, **{"retry-after": header()}), last=30)
    report = audit(endpoint, "chat")
    (wait,) = endpoint.waits
    assert least <= wait <= most
    assert report.exit_code == 0
    latencies = [level.comparisons[0] for level in report.routes[0].levels]
    assert max(max(each.hit_trials + each.miss_trials) for each in latencies) < 1000


@pytest.mark.parametrize(("pause", "attempts"), [("1", 6), ("86400", 1)])
def test_a_lasting_rate_limit_ends_the_whole_audit(pause, attempts):
    endpoint = from_request(30, lambda: error(429, **{"retry-after": pause}))
    report = audit(endpoint, "chat", "messages")
    assert report.exit_code == 3
    assert "HTTP 429" in report.summary
    assert len(endpoint.requests) == 29 + attempts


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"victim_key": "sk-wrong"}, "refuses the victim key"),
        ({"victim_key": "sk-wrong", "model": "small"}, "refuses the victim key"),
        ({"prober_key": "sk-wrong"}, "refuses the prober key"),
        ({"extra_keys": ("sk-wrong",)}, "refuses the extra key 1"),
        ({"model": "large"}, "no model of that name. It offers: small"),
        ({"prober_key": VICTIM}, "same key was given twice"),
        ({"prober_key": "sk-wrong\n"}, "has a space"),
        ({"samples": 10, "alpha": 1e-9}, "could never be significant"),
        ({"alpha": float("nan")}, "--alpha"),
        ({"fail_on": ("everything",)}, "--fail-on takes"),
    ],
)
def test_usage_errors_name_the_cause_and_no_key(changes, message):
    with pytest.raises(PrefixWallError, match=message) as raised:
        audit(Endpoint(keyless=["/invocations"]), **changes)
    assert "sk-" not in str(raised.value)


def test_the_model_must_be_named_unless_just_one_is_listed():
    with pytest.raises(PrefixWallError, match=r"several models \(a, b\)"):
        audit(Endpoint(models=("a", "b")))
    with pytest.raises(PrefixWallError, match="The model does not exist"):
        audit(Endpoint(models=()), model="large")
    assert audit(Endpoint(models=()), "chat", model="small").exit_code == 0


@pytest.mark.parametrize(("noise_ms", "figure"), [(0, 0), (5000, 1)])
def test_the_cost_is_stated_before_the_first_trial(noise_ms, figure):
    endpoint, said = Endpoint(noise_ms=noise_ms), []
    progress = Transcript(lambda message: said.append((message, len(endpoint.requests))))
    report = audit(endpoint, "chat", "messages", progress=progress)
    (opening, before_opening), (plan, before_plan) = said[:2]
    assert before_opening == 0
    assert before_plan <= int(re.search(r"\d+", opening)[0])
    stated = re.findall(r"(\d+) requests and about (\d+)", plan.replace(",", ""))[figure]
    assert tuple(map(int, stated)) == (len(endpoint.requests), endpoint.prompt_tokens)
    assert (report.requests, report.tokens) == (len(endpoint.requests), endpoint.prompt_tokens)


@pytest.mark.parametrize("budget", [{"max_requests": 150}, {"max_tokens": 25_000}])
def test_the_budget_is_kept(budget):
    endpoint = Endpoint(noise_ms=5000)
    report = audit(endpoint, "chat", **budget)
    assert report.exit_code == 3
    assert "budget" in report.summary
    assert len(endpoint.requests) <= budget.get("max_requests", 1000)
    assert endpoint.prompt_tokens <= budget.get("max_tokens", 100_000)


def test_a_budget_too_small_is_refused_before_any_trial():
    endpoint = Endpoint()
    with pytest.raises(PrefixWallError, match="Raise --max-requests"):
        audit(endpoint, "chat", max_requests=50)
    assert endpoint.prompt_tokens < 10


def test_keys_that_the_server_echoes_stay_out_of_the_result():
    report = audit(from_request(30, lambda: error(500, "x" * 190 + PROBER + VICTIM)), "chat")
    assert "[key]" in report.summary
    assert "sk-" not in report.model_dump_json()
