"""Passing requests and replies on, and the faults on the way."""

import asyncio
import gzip
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from prefixwall.config.editing import revoke_keys
from prefixwall.config.keys import Role
from prefixwall.lab.local_server import free_port
from testbed.configs import add_key
from testbed.gateways import (
    HTTP,
    UPSTREAM_KEY,
    code_of,
    gateway,
    mocking,
    wait_for,
    write_config,
)

CHAT = "/v1/chat/completions"
BODY = {"model": "gpt-6-sol", "messages": [{"role": "user", "content": "a private prompt"}]}
DIRECT = {"relay": False}
TOOL_CALL = (
    b'data: {"choices": [{"delta": {"tool_calls": [{"id": "\xc3\xa9"}]}}], "usage": null}\n\n'
)


async def okay(request, body):
    return JSONResponse({})


@pytest.fixture(scope="module")
def upstream():
    with mocking(okay) as mock:
        yield mock


@pytest.fixture
def api(upstream):
    upstream.answer = okay
    upstream.requests.clear()
    return upstream


@pytest.fixture(scope="module")
def wall(upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    config = write_config(folder, {"acme": {}, "leaver": {}}, DIRECT, max_body="200kB")
    with gateway(upstream.url, "openai", *config) as running:
        yield running


def answering(response):
    async def answer(request, body):
        return response

    return answer


def streaming(events):
    async def answer(request, body):
        return StreamingResponse(events(), media_type="text/event-stream")

    return answer


def open_stream(wall):
    key = {"x-api-key": wall.keys["acme"]}
    return HTTP.stream("POST", wall.url + CHAT, headers=key, json=BODY)


def test_unknown_fields_pass_both_ways(api, wall):
    reply = b'{"later":  {"nested": [1.5, "\xc3\xa9"]}, "usage": {"total_tokens": 3}}'
    api.answer = answering(Response(reply, media_type="application/json"))
    later = {"later": {"big": 2**70, "text": "é\U0001f600"}}
    assert wall.post(CHAT, "acme", **BODY, **later).content == reply
    assert api.last.sent.items() >= (BODY | later).items()


def test_each_event_arrives_unchanged_before_the_next_is_sent(api, wall):
    sent, seen = [TOOL_CALL, b": ping\r\n\r\n", b"data: [DONE]\n\n"], threading.Semaphore(0)

    async def events():
        for event in sent:
            yield event
            await asyncio.to_thread(seen.acquire, timeout=30)

    api.answer = streaming(events)
    received = []
    with open_stream(wall) as reply:
        for chunk in reply.iter_raw():
            received.append(chunk)
            seen.release()
    assert received == sent


def test_pauses_in_a_stream_lose_nothing(api, wall, monkeypatch):
    async def events():
        for byte in TOOL_CALL:
            yield bytes([byte])
            await asyncio.sleep(0.002)

    monkeypatch.setattr("prefixwall.gateway.relay._CHECK_SECONDS", 0.001)
    api.answer = streaming(events)
    assert wall.post(CHAT, "acme", **BODY).content == TOOL_CALL


def test_leaving_a_stream_cancels_it_upstream(api, wall):
    ended = threading.Event()

    async def events():
        try:
            yield TOOL_CALL
            await asyncio.Event().wait()
        finally:
            ended.set()

    api.answer = streaming(events)
    with open_stream(wall) as reply:
        chunks = reply.iter_raw()
        next(chunks)
        assert not ended.is_set()
    wait_for(ended.is_set)


def test_leaving_before_any_answer_cancels_the_request_upstream(api, wall):
    messages = []

    async def slow(request, body):
        messages.append(await request.receive())
        return Response()

    api.answer = slow
    raw = json.dumps(BODY)
    head = f"host: x\r\nx-api-key: {wall.keys['acme']}\r\ncontent-length: {len(raw)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(wall.url).port)) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n{raw}".encode())
        wait_for(lambda: api.requests)
    wait_for(lambda: messages)
    assert messages == [{"type": "http.disconnect"}]


def test_more_streams_than_a_default_pool_holds_are_open_at_once(api, wall):
    streams = 120

    async def events():
        while len(api.requests) < streams:
            await asyncio.sleep(0.05)
        yield TOOL_CALL

    api.answer = streaming(events)
    with ThreadPoolExecutor(streams) as pool:
        replies = pool.map(lambda _: wall.post(CHAT, "acme", **BODY).content, range(streams))
        assert list(replies) == [TOOL_CALL] * streams


def test_a_stream_that_breaks_upstream_does_not_end_cleanly(api, wall):
    async def events():
        yield TOOL_CALL
        raise ConnectionAbortedError

    api.answer = streaming(events)
    with open_stream(wall) as reply, pytest.raises(httpx.RemoteProtocolError):
        reply.read()


@pytest.mark.parametrize(
    ("status", "content"),
    [(400, b'{"error": {"type": "x"}}'), (504, b"<h1>Time-out</h1>"), (529, b""), (307, b"")],
)
def test_errors_keep_their_status_and_shape(api, wall, status, content):
    api.answer = answering(Response(content, status, {"retry-after": "7", "location": "/v1/files"}))
    reply = wall.post(CHAT, "acme", **BODY)
    assert (reply.status_code, reply.content, reply.headers["retry-after"]) == (
        status,
        content,
        "7",
    )
    assert len(api.requests) == 1


def test_an_error_about_the_accounts_quota_loses_only_its_message(api, wall):
    error = {"message": f"sk-***{UPSTREAM_KEY[-4:]} has used 1234", "code": "their_code"}
    api.answer = answering(JSONResponse({"error": error}, 429))
    reply = wall.post(CHAT, "acme", **BODY)
    assert code_of(reply) == (429, "their_code")
    assert UPSTREAM_KEY[-4:] not in reply.text
    assert "1234" not in reply.text


def test_a_reply_whose_usage_cannot_be_read_is_withheld(api, wall):
    api.answer = answering(Response(b'{"usage": {"cached_tokens": 9', media_type="text/plain"))
    assert code_of(wall.post(CHAT, "acme", **BODY)) == (502, "upstream_failed")


def test_a_compressed_reply_is_checked_too(api, wall):
    raw = gzip.compress(b'{"usage": {"total_tokens": 3, "cost": 1}}')
    api.answer = answering(Response(raw, 200, {"content-encoding": "gzip"}, "application/json"))
    assert wall.post(CHAT, "acme", **BODY).json() == {"usage": {"total_tokens": 3}}


def test_a_silent_upstream_gives_504_and_an_absent_one_502(api, tmp_path):
    async def silent(request, body):
        await request.receive()
        return Response()

    api.answer = silent
    config = write_config(tmp_path, {"acme": {}}, DIRECT | {"timeout_seconds": 0.05})
    for url, status in ((api.url, 504), (f"http://127.0.0.1:{free_port()}", 502)):
        with gateway(url, "openai", *config) as running:
            assert code_of(running.post(CHAT, "acme", **BODY))[0] == status


def test_keys_cross_in_neither_direction_and_stay_out_of_the_log(api, wall, caplog):
    async def events():
        yield f"data: {UPSTREAM_KEY[:9]}".encode()
        await asyncio.sleep(0.01)
        yield f"{UPSTREAM_KEY[9:]}\n\n".encode()

    key, logger = wall.keys["acme"], logging.getLogger("prefixwall")
    copies = {"x-api-key": key, "api-key": key, "cookie": f"key={key}"}
    quoting = answering(Response(UPSTREAM_KEY, 500, {"x-request-id": UPSTREAM_KEY}))
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        for api.answer in (quoting, streaming(events)):
            reply = wall.post(f"{CHAT}?key={key}&beta=true", "acme", copies, **BODY)
            assert "[redacted]" in reply.text
            assert UPSTREAM_KEY not in f"{reply.text} {reply.headers.raw}"
            assert key not in f"{api.last.url} {api.last.headers.raw} {api.last.raw}"
            assert api.last.url.query == "beta=true"
        wait_for(lambda: f"acme POST {CHAT} 200" in caplog.text)
    logger.removeHandler(caplog.handler)
    for hidden in (key, UPSTREAM_KEY, "private prompt", api.last.sent["prompt_cache_key"]):
        assert hidden not in caplog.text


@pytest.mark.parametrize(
    ("content", "headers", "expected"),
    [
        (gzip.compress(b"{}"), {"content-encoding": "gzip"}, (415, "compressed_body")),
        (b"--x\r\n", {"content-type": "multipart/form-data; boundary=x"}, (400, "invalid_json")),
        (b"[" * 100_000, {}, (400, "invalid_json")),
        (b"[]", {}, (400, "invalid_json")),
        (b"", {}, (400, "invalid_json")),
        (b" " * 200_001, {}, (413, "body_too_large")),
        (b"{}", {"authorization": "Bearer pw-wrong"}, (401, "invalid_api_key")),
        (b'{"model": "gpt-6", "prompt_cache_options": 1}', {}, (400, "invalid_value")),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_bad_requests_never_go_upstream(api, wall, content, headers, expected):
    assert code_of(wall.request("POST", CHAT, "acme", headers, content=content)) == expected
    assert not api.requests


def test_keys_follow_the_config_file(api, wall):
    assert wall.post(CHAT, "leaver", **BODY).is_success
    for role in (Role.GATEWAY, Role.OPERATOR):
        wall.keys[role] = add_key(wall.config, role.value, role)
    revoke_keys(wall.config, "leaver", Role.TENANT, None)
    wait_for(lambda: wall.post(CHAT, "leaver", **BODY).status_code == 401)
    assert code_of(wall.post(CHAT, Role.OPERATOR, **BODY)) == (403, "route_forbidden")
    assert code_of(wall.post(CHAT, Role.GATEWAY, **BODY)) == (400, "invalid_tenant")
    for name in ("ann", "bob"):
        wall.post(CHAT, Role.GATEWAY, {"x-prefixwall-tenant": name}, **BODY).raise_for_status()
    assert api.last.sent["prompt_cache_key"] != api.requests[-2].sent["prompt_cache_key"]
