"""Ways to name an adapter at the gateway. tests/engines/test_adapters.py has the real engines."""

import pytest
from starlette.responses import JSONResponse

from testbed.gateways import gateway, mocking, write_config
from tests.gateway.test_startup import Engine

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def upstream():
    with mocking(Engine("0.36.0")) as mock:
        yield mock


@pytest.fixture(scope="module")
def wall(upstream, tmp_path_factory):
    config = write_config(tmp_path_factory.mktemp("adapters"), {"acme": {}, "stranger": {}})
    with gateway(upstream.url, "vllm", *config) as running:
        yield running


def answer_with(upstream, reply, status=200):
    async def answer(request, body):
        return JSONResponse(reply, status)

    upstream.answer = answer


@pytest.mark.parametrize("kind", ["acme/sql", "acme/sql_url", "input_acme/sql"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_parts_type_cannot_name_anothers_adapter(wall, upstream, kind, is_batch):
    answer_with(upstream, {})

    def status(kind):
        messages = [{"role": "user", "content": [{"type": kind, "text": "Hi", "role": "user"}]}]
        path, messages = (f"{CHAT}/batch", [messages]) if is_batch else (CHAT, messages)
        return wall.post(path, "stranger", model="m", messages=messages).status_code

    assert [*map(status, ("text", "input_audio", kind))] == [200, 200, 404]


def test_a_list_that_does_not_say_which_are_adapters_shows_only_a_tenants_own(wall, upstream):
    answer_with(upstream, {"data": [{"id": "m"}, {"id": "acme/sql"}]})
    lists = [wall.request("GET", "/v1/models", name).json()["data"] for name in wall.keys]
    assert lists == [[{"id": "acme/sql"}], []]


def test_other_adapters_are_cut_from_errors_and_never_from_answers(wall, upstream):
    text = "All loaded adapters: dict_keys(['acme/sql'])"
    answer_with(upstream, {"choices": [{"text": text}], "error": None})
    assert text in wall.post(CHAT, "stranger", model="m").text
    answer_with(upstream, {"message": text}, 400)
    assert "acme" not in wall.post(CHAT, "stranger", model="m").json()["message"]
