"""What the guard does with a pass."""

import base64
import json
import time
from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from prefixwall.config.keys import digest
from prefixwall.http import passes
from prefixwall.http.caller import current_caller
from prefixwall.http.credentials import SCOPE_HEADER, SHARE_HEADER
from prefixwall.http.guard import Guard
from prefixwall.http.passes import LIFETIME_SECONDS, SpentPasses, prompt_digest
from prefixwall.http.refusals import RefusedError
from testbed.gateways import code_of
from testbed.guards import guard_rules
from tests.http.guarded_app import GuardedApp

BODY = {"prompt": "Hello"}
SCOPE = {SCOPE_HEADER: f"full {'o' * 43} {'s' * 43}"}
PREFILL = {"kv_transfer_params": {"do_remote_decode": True}}


def sealed(key="edge", body=BODY, route="POST /v1/completions", age=0):
    claims = passes.Claims("someone", SCOPE, route, prompt_digest(body), time.time() - age)
    return passes.seal(key, claims)


@pytest.fixture
def server():
    """Answers with what the engine would see, and with the status that the body asks for."""
    config = GuardedApp()

    async def engine(scope, receive, send):
        body, caller = json.loads((await receive())["body"]), current_caller.get()
        seen = {"body": body, "scope": repr(caller.requester), "headers": str(scope["headers"])}
        await JSONResponse(seen, body.get("status", 200))(scope, receive, send)

    client = TestClient(Guard(engine, lambda: config.directory, guard_rules(False)))

    def post(headers, body=BODY, path="/v1/completions"):
        return client.post(path, headers=headers, json=body)

    def present(token, *more, **options):
        return post(passes.carriers(token), *more, **options)

    return SimpleNamespace(post=post, present=present, configure=config.configure)


@pytest.mark.parametrize(
    "carry",
    [
        passes.carriers,
        lambda token: {"authorization": f"Bearer {token}"},
        lambda token: {
            "baggage": f"a=b, prefixwall-pass={token};p, c=d",
            "authorization": "Bearer",
        },
        # A router's own key, and headers that the gateway did not seal.
        lambda token: (
            passes.carriers(token)
            | {"x-api-key": "root", "x-prefixwall-tenant": "acme", SHARE_HEADER: "preamble full"}
        ),
    ],
)
def test_a_pass_stands_for_the_gateways_key_and_headers(server, carry):
    plain = server.post({"x-api-key": "edge", "x-prefixwall-tenant": "someone", **SCOPE})
    token = sealed()
    reply = server.post(carry(token))

    assert reply.json()["scope"] == plain.json()["scope"]
    assert token not in reply.text
    assert passes.ACCEPTED_HEADER in reply.headers
    assert passes.ACCEPTED_HEADER not in plain.headers


def test_only_a_gateways_key_in_force_makes_a_pass(server, monkeypatch):
    good, other = sealed(), sealed()
    raw = base64.urlsafe_b64decode(good[5:] + "==")
    flipped = (raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :] for at in range(0, len(raw), 7))
    bad = [good[:5] + base64.urlsafe_b64encode(each).decode() for each in flipped]
    bad += [good[:-4], "pwp1.", "pwp1.A", sealed("acme"), sealed("root"), sealed("unknown")]
    with monkeypatch.context() as reader_of_the_config:
        reader_of_the_config.setattr(passes, "digest", lambda _: digest("edge"))
        bad += [sealed(digest("edge")), sealed("acme")]

    assert {code_of(server.present(token)) for token in bad} == {(401, "invalid_pass")}
    two = {"authorization": f"Bearer {good}", "baggage": f"prefixwall-pass={other}"}
    assert code_of(server.post(two)) == (401, "invalid_pass")
    assert server.present(good).is_success
    server.configure(gateways={"edge": {"keys": [digest("rotated")]}})
    assert code_of(server.present(other)) == (401, "invalid_pass")


# A minute before the server started, it may have been used on the process before this one.
@pytest.mark.parametrize("age", [LIFETIME_SECONDS + 1, 60, -120, float("nan")])
def test_a_pass_from_another_time_is_refused(server, age):
    assert code_of(server.present(sealed(age=age))) == (401, "expired_pass")


def test_a_pass_is_for_one_request_and_allows_one_guess_at_it(server):
    assert code_of(server.present(sealed(), path="/v1/messages")) == (400, "altered_request")
    assert server.present(sealed(route="POST /sleep"), path="/prefixwall/purge").status_code == 403
    token = sealed()
    assert code_of(server.present(token, {"prompt": "Hullo"})) == (400, "altered_request")
    assert code_of(server.present(token)) == (409, "pass_used")


def test_a_pass_serves_a_retry_and_both_legs_but_no_more(server):
    token = sealed()
    sent = [{"status": 503}, PREFILL, {}, PREFILL, {}]
    statuses = [server.present(token, BODY | each).status_code for each in sent]
    assert statuses == [503, 200, 200, 409, 409]


def test_only_a_pass_lets_the_transfer_fields_through(server):
    server.configure(allow_fields=["vllm_xargs"])
    body = BODY | PREFILL | {"vllm_xargs": PREFILL, "priority": -1}

    assert server.present(sealed(), body).json()["body"] == BODY | PREFILL | {"vllm_xargs": {}}
    for key in ("acme", "edge"):
        reply = server.post({"x-api-key": key, "x-prefixwall-tenant": "someone"}, body)
        assert reply.json()["body"] == BODY | {"vllm_xargs": {}}


def test_a_large_body_is_checked_too(server):
    body = {"prompt": list(range(20_000))}
    assert server.present(sealed(body=body), body).is_success
    assert server.present(sealed(body=body), {"prompt": [*body["prompt"], 1]}).status_code == 400


@pytest.fixture
def clock(monkeypatch):
    """The server's clocks. `now` is the true time, and `error` how far the wall clock is ahead."""
    clock = SimpleNamespace(now=100_000, error=0)
    clock.time, clock.monotonic = lambda: clock.now + clock.error, lambda: clock.now - 99_000
    monkeypatch.setattr(passes, "time", clock)
    return clock


def is_accepted(spent, issued):
    claims = passes.Claims("", {}, "", "", issued)
    try:
        spent.spend(passes.Pass("", claims, b"%d" % issued), False)
    except RefusedError:
        return False
    return True


def test_what_is_forgotten_is_refused(clock):
    spent, start = SpentPasses(capacity=3), clock.now
    assert all(is_accepted(spent, start + each) for each in [2, 1, 3, 4, 5])
    assert not any(is_accepted(spent, start + each) for each in range(1, 6))
    assert len(spent._issued) == 3
    clock.now += 6 + LIFETIME_SECONDS
    assert not is_accepted(spent, start + 6)
    assert is_accepted(spent, start + 500)


@pytest.mark.parametrize("error", [86_400, -86_400])
@pytest.mark.parametrize("wrong_at_start", [False, True])
@pytest.mark.parametrize("gateway_is_wrong_too", [False, True])
def test_passes_work_as_soon_as_the_clock_is_right(
    clock, error, wrong_at_start, gateway_is_wrong_too
):
    clock.error = error * wrong_at_start
    spent = SpentPasses(capacity=3)

    def outcomes(gateways_error):
        for _ in range(10):
            clock.now += 100
            yield is_accepted(spent, clock.now + gateways_error)

    clock.error = error
    assert set(outcomes(error * gateway_is_wrong_too)) == {gateway_is_wrong_too}
    clock.error = 0
    assert set(outcomes(0)) == {True}
    assert not any(is_accepted(spent, clock.now - 100 * each) for each in range(10))


def test_setting_the_clock_back_revives_no_used_pass(clock):
    spent, used = SpentPasses(), clock.now
    assert is_accepted(spent, used)
    clock.now += 3600
    assert is_accepted(spent, clock.now)
    clock.error = -3600
    assert not is_accepted(spent, used)
    assert is_accepted(spent, used + 1)


@pytest.mark.parametrize(("error", "said"), [(700, "700 s ahead of"), (-90, "90 s behind")])
def test_the_server_logs_the_difference_once_a_minute(clock, monkeypatch, error, said):
    lines = []
    monkeypatch.setattr(passes.logger, "warning", lambda text, *values: lines.append(text % values))
    spent, clock.error = SpentPasses(), error
    for _ in range(7):
        assert not is_accepted(spent, clock.now)
        clock.now += 10
    assert [said in line for line in lines] == [True, True]


def test_a_pass_that_was_held_up_is_no_fault_of_a_clock(server):
    refusal = server.present(sealed(age=700)).text
    assert passes.clock_fault(refusal, waited=700) == ""
    assert "ahead of the gateway's" in passes.clock_fault(refusal, waited=1)


def test_the_digest_follows_the_text_and_not_its_form():
    def chat(content, **more):
        return prompt_digest({"messages": [{"role": "user", "content": content, **more}]})

    assert chat("Hi") == chat([{"text": "Hi", "type": "text"}], name=None, reasoning="renamed")
    assert len({chat("Hi"), chat("Ho"), chat("\ud800"), chat([{"content": "Hu"}]), chat([1])}) == 5
