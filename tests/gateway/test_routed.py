"""The gateway with `routing` set. The mock stands for faulty routers and replicas."""

import asyncio
import json
import random

import pytest
from starlette.responses import JSONResponse, Response

from prefixwall.config.editing import edit
from prefixwall.config.keys import digest
from prefixwall.gateway.upstreams.examination import one_cache_answers
from prefixwall.http import passes
from prefixwall.http.credentials import SCOPE_HEADER
from prefixwall.http.passes import prompt_digest
from testbed.gateways import UPSTREAM_KEY, code_of, gateway, mocking, wait_for, write_config
from tests.gateway.test_startup import TENANTS, refusal, shared_length

ROUTED = {"routing": "tenant"}
ACCEPTED = {passes.ACCEPTED_HEADER: "accepted"}
ROUTERS_ID = f"___prefill_addr_10.0.0.1:80___decode_addr_10.0.0.2:80_{'a' * 32}"
TRANSFER = {"remote_block_ids": [7]}


def opened(request):
    return passes.unseal(passes.carried_by(request.headers), [digest(UPSTREAM_KEY)])


class Fleet:
    """`ours` says of each replica whether it reads passes. Those that do not read salts."""

    def __init__(self, ours=(True,), pins=True, loses_salt=(), fingerprint="vllm-0.32.0-ab"):
        self.ours, self.pins, self.loses_salt = ours, pins, loses_salt
        self.fingerprint, self.prompts, self.keys, self.sent = fingerprint, [], {}, 0

    async def __call__(self, request, body):
        if request.url.path == "/v1/models":
            return JSONResponse({"data": [{"id": "m", "max_model_len": 200}]})
        if request.method == "GET":
            return Response(status_code=404)
        self.sent += 1
        turn = self.keys.setdefault(request.headers.get("x-session-id"), len(self.keys))
        replica = (turn if self.pins else self.sent) % len(self.ours)
        scope = opened(request).claims.headers[SCOPE_HEADER] if self.ours[replica] else ""
        scope = "" if request.url.path in self.loses_salt else scope or body.get("cache_salt")
        words = (body.get("prompt") or body.get("input") or body["messages"][0]["content"]).split()
        prompt = [f"{replica} {scope}", *words]
        hit = max((shared_length(prompt, old) for old in self.prompts), default=0)
        self.prompts.append(prompt)
        details = {"cached_tokens": max(hit - 2, 0) // 16 * 16}
        usage = {"prompt_tokens": len(words), "prompt_tokens_details": details}
        reply = {"usage": usage, "system_fingerprint": self.fingerprint}
        return JSONResponse(reply, headers=ACCEPTED if self.ours[replica] else {})


@pytest.fixture(scope="module")
def router():
    with mocking(None) as mock:
        yield mock


@pytest.fixture(scope="module")
def wall(router, tmp_path_factory):
    router.answer = Fleet()
    allowed = ["kv_transfer_params", "vllm_xargs"]
    config = write_config(tmp_path_factory.mktemp("wall"), TENANTS, ROUTED, allow_fields=allowed)
    with gateway(router.url, "vllm", *config) as running:
        yield running


def answering(router, make):
    async def answer(request, body):
        return make(request)

    router.answer = answer


def refusing(code):
    async def answer(request, body):
        return JSONResponse({"error": {"code": code}}, 401)

    return answer


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        (Fleet((True, True)), "Cannot listen"),
        (Fleet((True, True, False)), "some are not"),
        (Fleet((True, True), pins=False), "same x-session-id header to the same replica"),
        (Fleet(loses_salt=["/v1/completions"]), "hit on another's prompt"),
        (Fleet((False,), loses_salt=["/v1/completions"]), "hit on another's prompt"),
        (Fleet((False,), fingerprint=None), "names no release"),
        (Fleet((False,), fingerprint="vllm-0.30.0-ab"), "known bugs"),
        (refusing("invalid_pass"), "no gateway key"),
        (refusing("expired_pass"), "clock"),
        (refusing("invalid_api_key"), "no pass reaches it"),
        (refusing(None), "refuses the gateway's key"),
    ],
)
def test_the_proof_refuses_an_unsound_fleet(router, tmp_path, fleet, expected):
    router.answer = fleet
    assert expected in refusal(router.url, "vllm", write_config(tmp_path, TENANTS, ROUTED)[0])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_on_a_stock_engine_only_proved_routes_open(router, tmp_path, kind):
    router.answer = Fleet((False,), loses_salt=["/v1/messages"])
    with gateway(router.url, kind, *write_config(tmp_path, TENANTS, ROUTED)) as wall:
        routes = ["/v1/responses", "/v1/messages", "/v1/embeddings", "/score", "/generate"]
        statuses = [wall.post(route, "acme", input="a").status_code for route in routes]
    assert statuses == [200, 403, 403, 403, 403]
    assert router.last.headers["authorization"] == f"Bearer {UPSTREAM_KEY}"


def test_our_own_replicas_get_a_pass_whatever_their_engine(router, tmp_path):
    router.answer = Fleet()
    with gateway(router.url, "sglang", *write_config(tmp_path, TENANTS, ROUTED)) as wall:
        assert wall.post("/v1/completions", "acme", prompt="a", rid="theirs").is_success
        assert opened(router.last).claims.tenant == "acme"
        assert "rid" not in router.last.sent
        assert code_of(wall.post("/generate", "acme", text="a")) == (403, "route_unprotected")


def test_a_router_is_suggested_when_the_config_names_none(router, tmp_path):
    router.answer = Fleet()
    assert "set `routing`" in refusal(router.url, "vllm", write_config(tmp_path, TENANTS)[0])


@pytest.mark.parametrize("settings", [{}, {"routing_header": "x-other"}])
def test_the_old_settings_stay_in_use_when_new_ones_fail_their_proof(router, tmp_path, settings):
    """Without its key, a router would go by a header of the client's, or by the text."""
    router.answer = Fleet((True, True))

    def key():
        assert wall.post("/v1/completions", "acme", prompt="mine").is_success
        (*_, sent) = (each for each in router.requests if each.sent.get("prompt") == "mine")
        return sent.headers.get("x-session-id")

    with gateway(router.url, "vllm", *write_config(tmp_path, TENANTS, ROUTED)) as wall:
        wall.wait_for_config()
        before = key()
        router.answer.pins = False
        with edit(wall.config) as (document, _):
            document["upstream"] = {"key_file": "upstream.key", **settings}
        wait_for(lambda: wall.status()["problems"])
        assert key() == before


def test_a_router_that_picks_one_of_two_replicas_by_chance_is_found_out():
    async def is_taken_for_one_cache(rng):
        caches = [], []

        async def probe(requester, prompt):
            cache = rng.choice(caches)
            cache.append(prompt[:32])
            return 32 * (cache.count(prompt[:32]) > 1)

        return await one_cache_answers(probe, 33)

    async def count():
        return sum([await is_taken_for_one_cache(random.Random(seed)) for seed in range(100)])

    assert asyncio.run(count()) <= 1


def test_the_pass_alone_names_the_tenant(router, wall):
    answering(router, lambda request: JSONResponse(dict(request.headers), headers=ACCEPTED))
    forged = {"kv_transfer_params": TRANSFER, "vllm_xargs": {"kv_transfer_params": TRANSFER}}
    theirs = {"baggage": "prefixwall-pass=theirs"}
    reply = wall.post("/v1/completions", "acme", theirs, prompt="a", **forged)

    sent, pass_ = router.last, opened(router.last)
    assert pass_.claims.tenant == "acme"
    assert pass_.is_for("POST /v1/completions", prompt_digest({"prompt": "a"}))
    assert b"remote_block_ids" not in sent.raw
    for hidden in (UPSTREAM_KEY, "acme", "theirs", "x-prefixwall-scope"):
        assert hidden not in str(sent.headers)
    assert reply.json()["baggage"] == "prefixwall-pass=[redacted]"
    assert passes.ACCEPTED_HEADER not in reply.headers


def test_an_answer_from_a_server_that_ignored_the_pass_is_withheld(router, wall):
    answering(router, lambda _: JSONResponse({"text": "an answer"}))
    assert code_of(wall.post("/v1/completions", "acme", prompt="a")) == (502, "upstream_failed")


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("status", "answer", "kept"),
    [
        (200, {"id": f"cmpl-{ROUTERS_ID}", "kv_transfer_params": TRANSFER}, f"cmpl-{'a' * 32}"),
        (200, {"response": {"ec_transfer_params": TRANSFER, "n": "kept"}}, "kept"),
        (200, {"error": {"message": str({"kv_transfer_params": TRANSFER})}}, "withheld"),
        (400, {"error": {"message": str({"kv_transfer_params": TRANSFER})}}, "withheld"),
        (200, {"text": 'Set "kv_transfer_params": {}'}, r"Set \"kv_transfer_params\": {}"),
    ],
)
def test_no_reply_tells_of_a_transfer(router, wall, is_stream, status, answer, kept):
    content, kind = json.dumps(answer), "application/json"
    if is_stream:
        content, kind = f"data: {content}\n\ndata: [DONE]\n\n", "text/event-stream"
    headers = ACCEPTED | {"x-request-id": ROUTERS_ID}
    answering(router, lambda _: Response(content, status, headers, kind))
    reply = wall.post("/v1/completions", "acme", prompt="a")

    assert reply.status_code == status
    assert kept in reply.text
    for sign in ("remote_block_ids", "10.0.0."):
        assert sign not in reply.text + str(reply.headers)


def test_a_request_id_may_not_name_a_peer(wall):
    for headers, fields in (({"x-request-id": ROUTERS_ID}, {}), ({}, {"request_id": ROUTERS_ID})):
        reply = wall.post("/v1/completions", "acme", headers, prompt="a", **fields)
        assert code_of(reply) == (400, "invalid_value")
