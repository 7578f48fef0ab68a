"""The routes for prompts that the contract leaves out: /generate and /invocations."""

import json

import pytest

from testbed.fixtures import on
from testbed.servers import BLOCK, fresh_text, fresh_tokens
from tests.engines.chat_bodies import body
from tests.engines.waiting import records

ONE_TOKEN = {"max_new_tokens": 1}


def post_generate(server, key, **fields):
    request = {"sampling_params": ONE_TOKEN} | fields
    return server.request("POST", "/generate", key, json=request).raise_for_status()


def generate(server, key, text):
    return post_generate(server, key, text=text).json()["meta_info"]["cached_tokens"]


def generate_stream(server, key, text):
    *_, last, _done = post_generate(server, key, text=text, stream=True).text.split("data: ")
    return json.loads(last)["meta_info"]["cached_tokens"]


def generate_batch(server, key, text):
    return post_generate(server, key, text=["Hello", text]).json()[1]["meta_info"]["cached_tokens"]


def generate_nothing(server, key, text):
    reply = post_generate(server, key, text=text, sampling_params={"max_new_tokens": 0})
    return reply.json()["meta_info"]["cached_tokens"]


def invoke_chat(server, key, text):
    return server.cached("/invocations", key, **body("chat", text, "Hello."))


def invoke_completion(server, key, text):
    return server.cached("/invocations", key, prompt=text, max_tokens=1)


every_way = pytest.mark.parametrize(
    "send",
    [generate, generate_stream, generate_batch, generate_nothing, invoke_chat, invoke_completion],
)


@every_way
@pytest.mark.parametrize(
    "hit_for",
    [
        on("sglang-stock", lambda repeat, block: repeat),
        on("sglang-isolate", lambda repeat, block: 0),
        on("sglang-selective", lambda repeat, block: repeat - repeat % block),
    ],
)
def test_an_own_repeat_and_then_a_second_tenant(server, send, hit_for):
    (first, second), text = server.tenants(2), fresh_text(70)

    cold, repeat, seen = [send(server, key, text) for key in (first, first, second)]

    assert (cold // BLOCK, repeat // BLOCK) == (0, 2)
    assert seen == hit_for(repeat, server.block)


@every_way
@pytest.mark.engine("sglang-selective")
def test_each_way_is_billed_and_can_hide_a_shared_hit(server, tmp_path, send):
    (owner, key), text, log = server.tenants(2), fresh_text(70), tmp_path / "usage.jsonl"
    send(server, owner, text)
    server.admin.configure(cached_tokens="own", usage_log=str(log))

    assert send(server, key, text) == 0
    lines = records(log, 2 if send is generate_batch else 1)
    assert sum(line["shared_tokens"] for line in lines) // BLOCK == 2


@pytest.mark.engine("sglang-selective")
@pytest.mark.parametrize(("setting", "shown"), [("all", True), ("own", False)])
def test_hiding_a_hit_hides_its_tier_too(server, setting, shown):
    server.admin.configure(cached_tokens=setting)
    prompt = fresh_tokens(2)

    *_, reply = [post_generate(server, key, input_ids=prompt) for key in server.tenants(2)]

    assert bool(reply.json()["meta_info"].get("cached_tokens_details")) == shown
