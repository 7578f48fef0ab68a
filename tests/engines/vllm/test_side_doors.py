"""Each side door, open on stock vLLM and shut with PrefixWall."""

import pytest

from testbed.fixtures import on
from testbed.servers import BLOCK, SEATS, SLOW_TOKEN, fresh_text, fresh_tokens

# The crowd takes three turns at the seats.
CROWD = 2 * SEATS + 8
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("status", [on("stock", 200), on("isolate", 401)])
@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/invocations", {"messages": HELLO, "max_tokens": 1}),
        ("POST", "/tokenize", {"prompt": "Hello"}),
        ("GET", "/load", None),
        ("GET", "/metrics", None),
        ("GET", "/metricsx", None),
        ("GET", "/%6detrics", None),
        ("OPTIONS", "/metrics/", None),
    ],
)
def test_routes_outside_v1_without_a_key(server, status, method, path, body):
    assert server.request(method, path, json=body).status_code == status


@pytest.mark.engine("isolate")
def test_metrics_and_administration_take_an_operator_key(server):
    (tenant,) = server.tenants(1)

    for path in ("/metrics", "/load", "/prefixwall/status"):
        assert server.request("GET", path, tenant).status_code == 403
        assert server.request("GET", path, server.admin.operator_key).status_code == 200
    assert server.request("POST", "/scale_elastic_ep", tenant, json={}).status_code == 403
    assert server.request("GET", "/health").status_code == 200
    assert server.request("GET", "/version").status_code == 200


@pytest.mark.parametrize("keyless", [on("stock", 200), on("isolate", 401)])
def test_wrong_urls_and_cors_are_answered_as_by_stock_vllm(server, keyless):
    (key,), origin = server.tenants(1), {"origin": "https://not-allowed.example"}

    responses = [
        server.request("POST", "/chat/completions", key, origin),
        server.request("GET", "/v1/completions", key, origin),
        server.request("GET", "/load", None, origin),
    ]

    assert [response.status_code for response in responses] == [404, 405, keyless]
    for response in responses:
        assert response.headers.get_list("vary") == ["Origin"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("hit", [on("stock", 2 * BLOCK), on("isolate", 0)])
def test_a_large_body_with_a_final_slash_is_isolated_like_any_other(server, hit):
    victim, prober = server.tenants(2)
    body = {"prompt": fresh_tokens(2), "max_tokens": 1, "priority": 0, "more": "ж" * 200_000}

    def cached(key):
        reply = server.request("POST", "/v1/completions/", key, json=body, follow_redirects=True)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(victim), cached(victim), cached(prober)] == [0, 2 * BLOCK, hit]


@pytest.mark.parametrize("hit", [on("stock", 2 * BLOCK), on("isolate", 0)])
def test_invocations_is_isolated_like_chat(server, hit):
    victim, prober = server.tenants(2)
    messages = [{"role": "system", "content": fresh_text(70)}, *HELLO]

    def cached(key):
        usage = server.post("/invocations", key, messages=messages, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(victim), cached(victim), cached(prober)] == [0, 2 * BLOCK, hit]


@pytest.mark.parametrize("status", [on("stock", 200), on("isolate", 404)])
def test_another_tenants_stored_response(server, status):
    creator, other = server.tenants(2)

    def respond(key, **extra):
        return server.post("/v1/responses", key, input="Hello", max_output_tokens=1, **extra)

    stored = respond(creator).json()["id"]

    assert server.request("GET", f"/v1/responses/{stored}", creator).status_code == 200
    assert respond(creator, previous_response_id=stored).status_code == 200
    assert server.request("GET", f"/v1/responses/{stored}", other).status_code == status
    assert respond(other, previous_response_id=stored).status_code == status
    # Stock vLLM finds the response, and only then objects that it has already ended.
    cancelled = server.request("POST", f"/v1/responses/{stored}/cancel", other)
    assert (cancelled.status_code == 404) == (status == 404)
    assert (respond(other, request_id=stored).json()["id"] == stored) == (status == 200)


@pytest.mark.parametrize("obeyed", [on("stock", True), on("isolate", False)])
def test_transfer_params_that_replace_the_prompt(server, obeyed):
    params = {"prompt_token_ids": [100] * 3}

    response = server.post(
        "/v1/chat/completions",
        *server.tenants(1),
        messages=HELLO,
        max_tokens=1,
        kv_transfer_params=params,
    )

    assert (response.json()["usage"]["prompt_tokens"] == 3) == obeyed


@pytest.mark.parametrize("obeyed", [on("stock", True), on("isolate", False)])
def test_headers_that_choose_the_rank_or_ask_for_load(server, obeyed):
    (key,) = server.tenants(1)

    def send(headers):
        return server.post("/v1/completions", key, headers, prompt="Hello", max_tokens=1)

    assert ("out of range" in send({"x-data-parallel-rank": "7"}).text) == obeyed
    load = send({"endpoint-load-metrics-format": "TEXT"}).headers
    assert ("endpoint-load-metrics" in load) == obeyed


@pytest.mark.parametrize("obeyed", [on("stock", True), on("isolate", False)])
def test_priority_that_jumps_the_queue(server, obeyed):
    (key,) = server.tenants(1)
    body = {"prompt": [[SLOW_TOKEN]] * CROWD, "max_tokens": 5, "ignore_eos": True, "stream": True}
    headers = {"authorization": f"Bearer {key}"}
    url = f"{server.url}/v1/completions"

    def finished():
        return server.admin.metric("vllm:request_success_total", finished_reason="length")

    before = finished()
    with server.http.stream("POST", url, json=body, headers=headers) as crowd:
        lines = crowd.iter_lines()
        next(lines)
        server.post("/v1/completions", key, prompt=[100], max_tokens=1, priority=-10)
        ahead = finished() - before - 1

    assert (ahead < 2 * SEATS) == obeyed


@pytest.mark.engine("isolate")
def test_the_operator_can_allow_a_steering_field(server):
    server.admin.configure(allow_fields=["data_parallel_rank"])

    response = server.post(
        "/v1/completions", *server.tenants(1), {"x-data-parallel-rank": "7"}, prompt="Hello"
    )

    assert "out of range" in response.text


@pytest.mark.engine("isolate")
def test_bad_requests_get_the_openai_shape_and_nothing_private_is_logged(server):
    (key,) = server.tenants(1)
    canary, admitted = "zebra-canary", server.admin.metric("prefixwall_requests_total")
    json_type = {"content-type": "application/json"}

    responses = [
        server.request("POST", "/v1/completions", key, json_type, content=f'{{"prompt": "{canary}'),
        server.request("POST", "/v1/completions", key, json_type, content="[" * 100_000),
        server.request("POST", f"/v1/completions?api_key={key}", json={"prompt": canary}),
        server.post("/v1/completions", key, prompt=canary, cache_salt=5),
        server.post("/v1/completions", key, prompt=canary, max_tokens=-1),
        server.post("/v1/completions", key, prompt=f"{canary} " * 3000),
        server.post("/v1/completions", key, prompt=[10**9]),
        server.post("/v1/chat/completions", key, messages=[{"role": 5}], user=canary),
    ]

    for response in responses:
        assert 400 <= response.status_code < 500
        assert {"message", "type", "param", "code"} <= response.json()["error"].keys()
    assert server.admin.metric("prefixwall_requests_total") == admitted
    responses.append(server.post("/v1/responses", key, input=canary, max_output_tokens=1))
    assert server.hit(key, fresh_tokens(1)) == 0
    secret = server.admin.config.with_suffix(".secret").read_text().strip()
    log = server.log.read_text()
    for private in (key, server.admin.operator_key, secret, "pw1."):
        assert all(private not in text for text in [log, *(r.text for r in responses)])
    assert canary not in log
