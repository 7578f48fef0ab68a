"""Model look-ups, wrong URLs and large bodies at the gateway."""

import json

import openai
import pytest
from starlette.responses import JSONResponse

from testbed.gateways import (
    anthropic_client,
    code_of,
    gateway,
    mocking,
    openai_client,
    write_config,
)
from tests.gateway.test_startup import Engine

MODELS = ["org/model", "/models/local"]
SELF_HOSTED, HOSTED = ["vllm", "sglang"], ["openai", "anthropic"]
SYSTEM = "Вы помощник."


def on(*kinds):
    return pytest.mark.parametrize("wall", kinds, indirect=True)


async def answer(request, body):
    return JSONResponse({"data": [{"id": name, "created": 1, "parent": None} for name in MODELS]})


@pytest.fixture(scope="module")
def upstream():
    with mocking(None) as mock:
        yield mock


@pytest.fixture(scope="module")
def wall(request, upstream, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("door")
    upstream.answer = Engine("1.0.1")
    settings = {"relay": False} if kind in HOSTED else None
    published = [{"messages": [{"role": "system", "content": SYSTEM}]}] * (kind in HOSTED)
    config = write_config(folder, {"acme": {}}, settings, published)
    with gateway(upstream.url, kind, *config) as running:
        running.chat = "/v1/messages" if kind == "anthropic" else "/v1/chat/completions"
        upstream.answer = answer
        yield running


@on(*SELF_HOSTED)
def test_both_sdks_retrieve_a_model(wall, upstream):
    client = openai_client(wall.url, wall.keys["acme"])
    other = anthropic_client(wall.url, wall.keys["acme"])

    for name in MODELS:
        assert client.models.retrieve(name).id == other.models.retrieve(name).display_name == name
    with pytest.raises(openai.NotFoundError, match="No model has that id"):
        client.models.retrieve("org")
    assert upstream.last.url.path == "/v1/models"


@on(*SELF_HOSTED, *HOSTED)
def test_wrong_urls_get_404_and_never_go_upstream(wall, upstream):
    upstream.requests.clear()

    for path in ("/chat/completions", "/v1/v1/messages", "/"):
        assert code_of(wall.post(path, "acme")) == (404, "not_found")
    assert not upstream.requests


@on(*SELF_HOSTED)
def test_an_engines_own_routes_stay_closed(wall, upstream):
    upstream.requests.clear()

    for route in ("GET /metrics", "GET /load", "POST /flush_cache", "POST /v1/load_lora_adapter"):
        assert code_of(wall.request(*route.split(), "acme")) == (403, "route_unprotected")
    assert code_of(wall.post("/v1/chat/completion", "acme")) == (404, "not_found")
    assert wall.request("GET", "/v1/completions", "acme").status_code == 405
    assert not upstream.requests


@on(*SELF_HOSTED, *HOSTED)
def test_a_trailing_slash_and_a_large_body_change_nothing(request, wall, upstream):
    model = "gpt-6" if request.node.callspec.params["wall"] in HOSTED else "m"

    def sent(path, text):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
        wall.post(path, "acme", model=model, messages=messages, priority=1).raise_for_status()
        assert upstream.last.url.path == wall.chat
        headers = dict(upstream.last.headers)
        assert int(headers.pop("content-length")) == len(upstream.last.raw)
        return headers, upstream.last.raw.replace(text.encode(), b"TEXT")

    assert sent(wall.chat, "ж") == sent(f"{wall.chat}/", "ж") == sent(wall.chat, "ж" * 600_000)


@on(*SELF_HOSTED, *HOSTED)
def test_too_many_items_and_long_request_ids_never_go_upstream(wall, upstream):
    upstream.requests.clear()
    crowded = json.dumps({"messages": [[]] * 200_000})

    refusals = [
        wall.request("POST", wall.chat, "acme", content=crowded),
        wall.post(wall.chat, "acme", request_id="x" * 513),
        wall.post(wall.chat, "acme", {"x-request-id": "x" * 513}),
    ]

    assert [refusal.status_code for refusal in refusals] == [413, 400, 400]
    assert not upstream.requests
