"""The guard in front of an application that has routes which vLLM does not have yet."""

import asyncio
import gzip
import json

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from prefixwall.config.keys import digest
from prefixwall.config.schema import Config
from prefixwall.config.secret import Secret
from prefixwall.http.caller import current_caller
from prefixwall.http.guard import Guard
from prefixwall.middleware import PrefixWall
from prefixwall.tenants.directory import Directory
from testbed.guards import guard_rules


def holders(*names, **rules):
    return {name: {"keys": [digest(name)], **rules} for name in names}


CONFIG = {
    "tenants": holders("acme", "globex") | holders("app", scope="user"),
    "gateways": holders("edge"),
    "operators": holders("root"),
    "max_body": "4KB",
}


async def echo(request):
    caller = current_caller.get()
    seen = {"body": (await request.body()).decode(), "headers": dict(request.headers)}
    return JSONResponse(seen | {"salt": caller and caller.requester.salt})


async def socket(websocket):
    await websocket.accept()
    await websocket.send_text(current_caller.get().name)


APP = Starlette(
    routes=[
        Route("/{any:path}", echo, methods=["GET", "POST", "OPTIONS"]),
        WebSocketRoute("/{any:path}", socket),
    ]
)


def guard(salt_only=False, **config):
    directory = Directory(Config.model_validate(CONFIG | config), Secret(b"s" * 32))
    return Guard(APP, lambda: directory, guard_rules(salt_only))


def send(key, path="/v1/completions", headers=(), app=None, **options):
    options.setdefault("content", json.dumps(options.pop("body", {})))
    headers = [*([("authorization", f"Bearer {key}")] if key else []), *headers]
    return TestClient(app or guard()).post(path, headers=headers, **options)


def raw_status(path, key=None, root_path="", method="GET", chunks=(b"",), headers=()):
    """Past any client that would tidy the path."""
    credentials = [(b"x-api-key", key.encode())] if key else []
    scope = {"type": "http", "method": method, "path": path, "root_path": root_path}
    scope |= {"headers": [*credentials, *headers], "query_string": b""}
    sent, pending = [], iter(chunks)

    async def receive():
        chunk = next(pending)
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def keep(message):
        sent.append(message)

    asyncio.run(guard()(scope, receive, keep))
    return sent[0]["status"]


@pytest.mark.parametrize(
    "path",
    [
        *(
            "/v9/later",
            "/v1/later",
            "/metrics",
            "//metrics",
            "/metrics/../health",
            "/health/../metrics",
        ),
        *("/health/", "/HEALTH", "/health\n", "/healthz", "/health;x", "/v1/models/../../load"),
        *("/v1/responses/../../metrics", "/llmx/health", "/llm/llm/health", "/llm/metrics"),
    ],
)
def test_unknown_routes_and_odd_spellings_are_for_operators_only(path):
    statuses = [raw_status(path, key, "/llm") for key in (None, "acme", "edge", "root")]

    assert statuses[:3] == [401, 403, 403]
    assert statuses[3] in (200, 404)


@pytest.mark.parametrize("path", ["/health", "/llm/health", "/version", "/ping"])
def test_harmless_routes_need_no_key(path):
    assert raw_status(path, root_path="/llm") == 200


def test_the_operator_can_open_a_later_route_to_tenants():
    app = guard(tenant_routes=["POST /v9/later"])

    assert send("acme", "/v9/later", app=app).json()["salt"] == send("acme").json()["salt"]
    assert send(None, "/v9/later", app=app).status_code == 401


def test_only_a_true_cors_preflight_passes_without_a_key():
    preflight = [(b"origin", b"https://app.example"), (b"access-control-request-method", b"POST")]

    assert raw_status("/v1/completions", method="OPTIONS", headers=preflight) == 200
    assert raw_status("/v1/completions", method="OPTIONS") == 401
    assert raw_status("/metrics", method="OPTIONS", headers=preflight) == 401


@pytest.mark.parametrize(("path", "key"), [("/v1/realtime", "wrong"), ("/v1/later", "acme")])
def test_websockets_need_a_key_too(path, key):
    client = TestClient(guard())

    with client.websocket_connect("/v1/realtime", headers={"x-api-key": "acme"}) as connection:
        assert connection.receive_text() == "acme"
    with (
        pytest.raises(WebSocketDisconnect),
        client.websocket_connect(path, headers={"x-api-key": key}),
    ):
        pass


def test_no_field_or_header_reaches_another_tenant():
    victim = send("acme").json()["salt"]
    attempts = [
        send("globex", body={"cache_salt": victim}),
        send("globex", body={"user": "acme", "tenant": "acme"}),
        send("globex", headers=[("x-prefixwall-tenant", "acme")]),
        send("globex", content=f'{{"cache_salt": null, "cache_salt": "{victim}"}}'),
    ]

    for attempt in attempts:
        assert attempt.json()["salt"] != victim
        assert victim not in attempt.json()["body"]
    assert send("edge", headers=[("x-prefixwall-tenant", "acme")]).json()["salt"] == victim


def test_keys_stop_at_the_guard_and_an_untouched_body_passes_as_it_came():
    seen = send("acme", headers=[("x-api-key", "left over")], content='{ "prompt":"é" }').json()

    assert not {"authorization", "x-api-key"} & seen["headers"].keys()
    assert seen["body"] == '{ "prompt":"é" }'


def test_each_way_to_name_an_end_user_means_the_same():
    bodies = [{"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}]

    assert len({send("app", body=body).json()["salt"] for body in bodies}) == 1
    assert send("app").json()["salt"] != send("app").json()["salt"]


@pytest.mark.parametrize(
    ("key", "options", "status"),
    [
        ("acme", {"headers": [("x-api-key", "globex")]}, 401),
        ("edge", {}, 400),
        ("edge", {"headers": [("x-prefixwall-tenant", name) for name in "ab"]}, 400),
        ("edge", {"headers": [("x-prefixwall-tenant", "a, b")]}, 400),
        ("acme", {"content": "{"}, 400),
        ("acme", {"content": "[]"}, 400),
        ("acme", {"content": ""}, 400),
        ("acme", {"content": b"\xff\xfe\xff"}, 400),
        ("acme", {"body": {"cache_salt": ["x"]}}, 400),
        ("app", {"body": {"user": "x" * 2000}}, 400),
        ("acme", {"content": gzip.compress(b"{}"), "headers": [("content-encoding", "gzip")]}, 415),
        ("acme", {"body": {"prompt": "x" * 5000}}, 413),
        ("acme", {"body": {"previous_response_id": "resp_é"}}, 404),
    ],
)
def test_bad_requests_get_the_openai_shape(key, options, status):
    response = send(key, **options)

    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_body_over_the_limit_is_refused_without_reading_it():
    def endless():
        while True:
            yield b"x" * 1000

    post = {"path": "/v1/completions", "key": "acme", "method": "POST"}

    assert raw_status(**post, chunks=(), headers=[(b"content-length", b"99999")]) == 413
    assert raw_status(**post, chunks=endless()) == 413


def test_salt_only_mode_salts_the_body_and_scopes_media_uuids():
    image = {"type": "image_url", "uuid": "scan-1"}
    body = {"messages": [{"role": "user", "content": [image]}], "cache_salt": "mine"}

    seen = [send(key, body=body, app=guard(salt_only=True)).json() for key in ("acme", "globex")]

    bodies = [json.loads(one["body"]) for one in seen]
    assert [one["cache_salt"] for one in bodies] == [one["salt"] for one in seen]
    assert len({"scan-1", *(one["messages"][0]["content"][0]["uuid"] for one in bodies)}) == 3


def test_nothing_passes_a_middleware_that_has_not_started():
    assert send("acme", app=PrefixWall(APP)).status_code == 503


@pytest.mark.parametrize(("scope", "is_reused"), [("tenant", False), ("pooled", True)])
def test_an_upload_could_be_any_users_so_it_gets_no_reuse(scope, is_reused):
    app = guard(tenants=holders("acme", scope=scope))
    first, second = (send("acme", "/v1/audio/transcriptions", app=app).json() for _ in range(2))

    assert (first["salt"] == second["salt"]) == is_reused
