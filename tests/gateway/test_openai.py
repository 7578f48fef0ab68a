"""The `openai` kind, through the official SDK."""

import uuid

import openai
import pytest

from prefixwall.gateway.upstreams.openai import has_explicit_mode
from testbed.gateways import (
    UPSTREAM_KEY,
    code_of,
    gateway,
    mocking,
    openai_client,
    write_config,
)
from tests.gateway.agent_bodies import ROLE, codex
from tests.gateway.hosted_mocks import OWN_KEY, OpenAi

NEW, OLD = "gpt-5.6-sol", "gpt-5.5"
SYSTEM = {"role": "system", "content": "You are the support assistant of Example"}
MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
TENANTS = {
    "victim": {},
    "prober": {},
    "private": {"sharing": "none"},
    "fresh": {"scope": "request"},
    "own": {"group": "owners"},
    "own-users": {"scope": "user", "group": "owners"},
}


@pytest.fixture(scope="module")
def api():
    with mocking(OpenAi()) as mock:
        yield mock


@pytest.fixture(scope="module")
def wall(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    (folder / "own.key").write_text(OWN_KEY)
    own = {"key_file": "own.key", "organization": "own"}
    upstream = {
        "relay": False,
        "organization": "shared",
        "accept_shared_cache": ["gpt-4o*"],
        "accounts": {"own": own, "own-users": own},
    }
    publish = [{"messages": [SYSTEM]}, {"input": [SYSTEM]}, codex()]
    with gateway(api.url, "openai", *write_config(folder, TENANTS, upstream, publish)) as running:
        yield running


def sdk(wall, tenant, **options):
    return openai_client(wall.url, wall.keys[tenant], **options)


def secret():
    return {"role": "user", "content": f"my code is {uuid.uuid4()}"}


def chat(client, messages, model=NEW, **fields):
    return client.chat.completions.create(model=model, messages=messages, **fields)


def chat_stream(client, messages):
    return list(chat(client, messages, stream=True, stream_options={"include_usage": True}))[-1]


def respond(client, messages):
    return client.responses.create(model=NEW, input=messages)


def respond_stream(client, messages):
    return list(client.responses.create(model=NEW, input=messages, stream=True))[-1].response


CALLS = [chat, chat_stream, respond, respond_stream]


@pytest.mark.parametrize("call", CALLS)
def test_one_account_leaks_without_the_gateway(api, call):
    client, prompt = openai_client(api.url, UPSTREAM_KEY), [SYSTEM, secret()]
    call(client, prompt)
    assert call(client, prompt).usage != call(client, [SYSTEM, secret()]).usage


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("marked", [False, True])
def test_only_the_published_prefix_is_cached_and_no_hit_shows(api, wall, call, marked):
    turn = secret()
    if marked:
        turn["content"] = [{"type": "text", "text": turn["content"]} | MARK]
    api.answer.prefixes.clear()
    cold = call(sdk(wall, "victim"), [SYSTEM, turn])
    assert api.answer.read == 0
    warm = call(sdk(wall, "prober"), [SYSTEM, turn])
    assert [prefix[-1] for prefix in api.answer.prefixes] == [SYSTEM["content"]]
    assert api.answer.read > 0
    assert warm.to_dict() == cold.to_dict()


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "private_tool"}}]},
        {"response_format": {"type": "json_object"}},
        {"extra_body": {"a_later_field": "private text"}},
        {"extra_body": {"cache_salt": "mine"}},
    ],
)
def test_private_text_before_a_published_message_leaves_no_breakpoint(api, wall, fields):
    marked = SYSTEM | {"content": [{"type": "text", "text": SYSTEM["content"]} | MARK]}
    chat(sdk(wall, "victim"), [marked, secret()], **fields)
    assert b"breakpoint" not in api.last.raw
    chat(sdk(wall, "victim"), [marked, secret()], temperature=0.3)
    assert api.last.sent["messages"][0] == marked


def test_codex_caches_its_metadata_and_turns_without_the_gateway(api):
    api.answer.prefixes.clear()
    body = codex()
    openai_client(api.url, UPSTREAM_KEY).post("/responses", cast_to=object, body=body)
    (cached,) = api.answer.prefixes
    assert body["client_metadata"]["turn_id"] in "".join(cached)
    assert cached[-1] == body["input"][-1]["content"][0]["text"]


@pytest.mark.parametrize("tenant", ["victim", "own-users"])
def test_codex_caches_and_reads_its_published_text_alone(api, wall, tenant):
    api.answer.prefixes.clear()
    for _ in range(2):
        reply = wall.post("/v1/responses", tenant, **codex())
        assert api.last.sent["prompt_cache_key"] not in reply.text
    assert [prefix[-1] for prefix in api.answer.prefixes] == [ROLE]
    assert api.answer.read > 0
    assert api.last.sent["prompt_cache_key"] == api.requests[-2].sent["prompt_cache_key"]


@pytest.mark.parametrize("tenant", ["private", "fresh"])
def test_a_tenant_that_shares_nothing_caches_nothing(api, wall, tenant):
    chat(sdk(wall, tenant), [SYSTEM, secret()], prompt_cache_options={"mode": "implicit"})
    assert api.last.sent["prompt_cache_options"] == {"mode": "explicit"}
    assert b"breakpoint" not in api.last.raw


def test_the_cache_key_follows_the_scope_and_is_not_echoed(api, wall):
    def key(tenant):
        reply = wall.post("/v1/responses", tenant, model=NEW, input="hi", prompt_cache_key="same")
        assert api.last.sent["prompt_cache_key"] not in reply.text
        return api.last.sent["prompt_cache_key"]

    assert key("victim") == key("victim") != key("prober")
    assert key("fresh") != key("fresh")


def test_a_model_with_no_boundary_needs_the_operators_word(api, wall):
    sent = len(api.requests)
    with pytest.raises(openai.PermissionDeniedError, match="accept_shared_cache"):
        chat(sdk(wall, "victim"), [secret()], OLD)
    with pytest.raises(openai.PermissionDeniedError, match="accept_shared_cache"):
        sdk(wall, "victim").embeddings.create(model="text-embedding-3-small", input="hi")
    assert len(api.requests) == sent
    prompt = [secret()]
    replies = [chat(sdk(wall, tenant), prompt, "gpt-4o-mini") for tenant in ("victim", "prober")]
    assert api.answer.read > 0
    assert replies[0].usage == replies[1].usage


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["gpt-5.6", "gpt-5.10-x", "gpt-6-astra", "ft:gpt-6.1-sol:org::id"], True),
        (["gpt-5.5-pro", "gpt-5", "gpt-4o", "gpt-35-turbo", "o3", "gpt-oss-120b", None], False),
    ],
)
def test_which_models_have_explicit_mode(models, expected):
    assert {has_explicit_mode(model) for model in models} == {expected}


def test_an_own_organization_keeps_all_of_its_caching_and_routes(api, wall):
    client, prompt = sdk(wall, "own", organization="shared"), [secret()]
    chat(sdk(wall, "victim"), prompt, "gpt-4o")
    hits = [chat(client, prompt, OLD).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert hits[0] == 0 < hits[1]
    assert api.last.sent == {"model": OLD, "messages": prompt}
    assert api.last.headers["openai-organization"] == "own"
    client.files.create(file=("a.jsonl", b"\xff\x00 content"), purpose="batch")
    assert b"\xff\x00 content" in api.last.raw
    assert api.last.headers["content-type"].startswith("multipart/form-data; boundary=")
    assert code_of(wall.request("GET", "/v1/organization/usage", "own"))[0] == 403
    assert code_of(wall.request("GET", "/v1/files/%2e%2e/organization", "own"))[0] == 404


def test_an_own_organization_is_no_boundary_between_its_users(api, wall):
    client, prompt = sdk(wall, "own-users"), [secret()]
    for user in ("ann", "bob"):
        chat(client, prompt, safety_identifier=user)
    assert (api.answer.read, api.last.headers["openai-organization"]) == (0, "own")
    with pytest.raises(openai.PermissionDeniedError):
        chat(client, prompt, OLD, safety_identifier="ann")


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"background": True},
        {"prompt": {"id": "pmpt_1"}},
        {"prompt_cache_options": {"comparison_response_id": "resp_1"}},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "item_reference", "id": "msg_1", "extra": 1}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]}]},
        {"type": "tool_use", "input": [{"role": "user", "content": [{"file_id": "file-1"}]}]},
        {"input": [{"role": "assistant", "audio": {"id": "audio_1"}}]},
        {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]},
        {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]},
    ],
)
def test_ids_of_stored_data_pass_only_on_an_own_account(api, wall, fields):
    body, sent = {"model": NEW, "input": "hi"} | fields, len(api.requests)
    assert code_of(wall.post("/v1/responses", "prober", **body)) == (403, "stored_data_closed")
    assert len(api.requests) == sent
    assert wall.post("/v1/responses", "own", **body).is_success
    assert api.last.sent == body


def test_a_replayed_tool_loop_passes_without_its_item_ids(api, wall):
    schema = {"properties": {"file_id": {"type": "string"}, "cache_control": {"type": "string"}}}
    tools = [{"type": "function", "name": "open", "parameters": schema, "strict": False}]
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"type": "function_call", "call_id": "c1", "name": "open", "arguments": '{"file_id":"x"}'},
    ]
    replayed = [item | {"id": "item_1"} for item in items]
    sdk(wall, "victim").responses.create(model=NEW, input=replayed, tools=tools)
    assert (api.last.sent["input"], api.last.sent["tools"]) == (items, tools)


@pytest.mark.parametrize(
    "route",
    [
        "GET /v1/files",
        "GET /v1/responses/resp_1",
        "GET /v1/chat/completions",
        "POST /v1/batches",
        "POST /v1/realtime/client_secrets",
    ],
)
def test_routes_to_stored_data_are_closed_on_a_shared_account(wall, route):
    assert code_of(wall.request(*route.split(), "prober")) == (403, "route_unprotected")
    assert wall.request("GET", "/v1/models", "prober").is_success


def test_headers_neither_choose_nor_describe_the_shared_account(api, wall):
    client = sdk(wall, "prober", organization="own", project="proj_1").with_raw_response
    reply = chat(client, [secret()], extra_headers={"idempotency-key": "the victim's"})
    assert api.last.headers["openai-organization"] == "shared"
    assert not {"openai-project", "idempotency-key"} & set(api.last.headers)
    assert set(reply.headers) == {"content-type", "content-length", "date"}


def test_a_relay_serves_only_accepted_models_even_on_an_own_account(api, tmp_path):
    upstream = {"accept_shared_cache": [NEW], "accounts": {"own": {"organization": "shared"}}}
    upstream["organization"] = "another"
    with gateway(api.url, "openai", *write_config(tmp_path, {"own": {}}, upstream)) as relay:
        for fields in ({"model": "gpt-6-sol"}, {"model": NEW, "models": [OLD]}):
            reply = relay.post("/v1/responses", "own", input="hi", **fields)
            assert code_of(reply) == (403, "no_cache_boundary")
        assert chat(sdk(relay, "own"), [secret()]).choices[0].message.content == "Hello"
        assert api.last.sent["prompt_cache_options"] == {"mode": "explicit"}
