"""The `anthropic` kind, through the official SDK."""

import uuid

import anthropic
import pytest

from prefixwall.gateway.hosted.usage import hide_anthropic_cache_use
from testbed.gateways import UPSTREAM_KEY, anthropic_client, gateway, mocking, write_config
from tests.gateway.agent_bodies import ROLE, RULES, claude_code
from tests.gateway.hosted_mocks import OWN_KEY, Anthropic

MARK = {"cache_control": {"type": "ephemeral"}}
POLICY = "Answer questions about the returns policy"
SYSTEM = [{"type": "text", "text": POLICY} | MARK]
LOOKUP = {"name": "lookup", "input_schema": {"properties": {"cache_control": {}, "file_id": {}}}}
SEARCH = {"type": "web_search_20260318", "name": "web_search"}
ADVISOR = {"type": "advisor_20260301", "name": "advisor", "caching": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def api():
    with mocking(Anthropic()) as mock:
        yield mock


@pytest.fixture(scope="module")
def wall(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    (folder / "own.key").write_text(OWN_KEY)
    own = {"key_file": "own.key", "workspace": "own"}
    upstream = {"relay": False, "workspace": "shared", "accounts": {"own": own}}
    publish = [
        {"tools": tools, "system": POLICY, "messages": []} for tools in ([], [LOOKUP], [SEARCH])
    ]
    publish.append(claude_code())
    config = write_config(folder, {"victim": {}, "prober": {}, "own": {}}, upstream, publish)
    with gateway(api.url, "anthropic", *config) as running:
        yield running


def sdk(wall, tenant):
    return anthropic_client(wall.url, wall.keys[tenant])


def secret(**marker):
    return [{"role": "user", "content": [{"type": "text", "text": str(uuid.uuid4())} | marker]}]


def create(client, messages, **fields):
    fields = {"model": "claude", "max_tokens": 1, "system": SYSTEM} | fields
    return client.messages.create(messages=messages, **fields)


def stream(client, messages, **fields):
    fields = {"model": "claude", "max_tokens": 1, "system": SYSTEM} | fields
    with client.messages.stream(messages=messages, **fields) as events:
        return events.get_final_message()


WAYS_TO_CACHE = pytest.mark.parametrize(
    ("marker", "fields"),
    [(MARK, {}), ({}, MARK), ({}, {"tools": [SEARCH]})],
    ids=["marker", "automatic", "server tool"],
)


@WAYS_TO_CACHE
def test_one_workspace_leaks_without_the_gateway(api, marker, fields):
    client, prompt = anthropic_client(api.url, UPSTREAM_KEY), secret(**marker)
    create(client, prompt, **fields)
    right, wrong = (create(client, guess, **fields).usage for guess in (prompt, secret(**marker)))
    assert right.cache_read_input_tokens > wrong.cache_read_input_tokens


@WAYS_TO_CACHE
def test_private_text_is_never_cached(api, wall, marker, fields):
    api.answer.prefixes.clear()
    create(sdk(wall, "victim"), secret(**marker), **fields)
    assert api.answer.prefixes == (set() if "tools" in fields else {("shared", POLICY)})


@pytest.mark.parametrize("call", [create, stream])
def test_a_hit_on_the_published_prefix_shows_in_no_usage_field(api, wall, call):
    api.answer.prefixes.clear()
    cold, warm = (call(sdk(wall, tenant), secret()) for tenant in ("victim", "prober"))
    assert api.answer.read == len(POLICY.split())
    assert warm.to_dict() == cold.to_dict()
    assert warm.usage.input_tokens == len(POLICY.split()) + 1


def test_claude_code_caches_its_billing_block_and_turns_without_the_gateway(api):
    api.answer.prefixes.clear()
    body = claude_code(billing="a secret")
    anthropic_client(api.url, UPSTREAM_KEY).beta.messages.create(**body)
    cached = max(api.answer.prefixes, key=len)
    assert {body["system"][0]["text"], body["messages"][0]["content"][0]["text"]} <= set(cached)


def test_claude_code_caches_and_reads_its_published_text_alone(api, wall):
    api.answer.prefixes.clear()
    sdk(wall, "victim").beta.messages.create(**claude_code(billing="a secret"))
    sdk(wall, "prober").beta.messages.create(**claude_code())
    assert api.answer.prefixes == {("shared", "edit", ROLE), ("shared", "edit", ROLE, RULES)}
    assert api.answer.read == len(f"edit {ROLE} {RULES}".split())
    sdk(wall, "prober").beta.messages.create(**claude_code(rules="Notes are in /home/ann"))
    assert (api.answer.read, len(api.answer.prefixes)) == (len(f"edit {ROLE}".split()), 2)


def test_a_delta_with_only_the_uncached_count_loses_it():
    event = {"type": "message_delta", "usage": {"input_tokens": 3, "output_tokens": 9}}
    hide_anthropic_cache_use(event)
    assert event["usage"] == {"output_tokens": 9}


def test_a_marker_stays_only_where_all_before_it_is_published(api, wall):
    client, private = sdk(wall, "victim"), LOOKUP | {"name": "private"}
    create(client, secret(), tools=[LOOKUP | MARK])
    assert (api.last.sent["tools"], api.last.sent["system"]) == ([LOOKUP | MARK], SYSTEM)
    create(client, secret(), tools=[LOOKUP | MARK, private | MARK])
    assert api.last.sent["tools"] == [LOOKUP | MARK, private]
    assert api.last.sent["system"] == [{"type": "text", "text": POLICY}]


def test_nested_markers_go_and_a_tool_calls_own_data_stays(api, wall):
    call = {"type": "tool_use", "id": "t1", "name": "lookup", "input": {"file_id": "x"} | MARK}
    text = {"type": "text", "text": "private"}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text | MARK]}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    create(sdk(wall, "victim"), turns, tools=[ADVISOR])
    assert api.last.sent["messages"][0] == turns[0]
    assert api.last.sent["messages"][1]["content"][0]["content"] == [text]
    assert "caching" not in api.last.sent["tools"][0]


@pytest.mark.parametrize(
    "fields",
    [
        {"diagnostics": {"previous_message_id": "msg_1"}},
        {"container": "container_1"},
        {"container": {"id": "container_1"}},
        {"thread": {"type": "create"}},
        {"resumption": {"type": "enabled", "token": "the victim's"}},
        {"system": [{"type": "document", "source": {"type": "file", "file_id": "file_1"}}]},
    ],
)
def test_ids_of_stored_data_pass_only_in_an_own_workspace(api, wall, fields):
    with pytest.raises(anthropic.PermissionDeniedError, match="provider stores"):
        create(sdk(wall, "prober"), secret(), extra_body=fields)
    create(sdk(wall, "own"), secret(), extra_body=fields)
    assert api.last.sent.items() >= fields.items()


def test_an_own_workspace_keeps_automatic_caching_and_batches(api, wall):
    client, prompt = sdk(wall, "own"), secret()
    hits = [create(client, prompt, system="x", **MARK).usage for _ in range(2)]
    assert [usage.cache_read_input_tokens for usage in hits] == [0, 2]
    client.messages.batches.list(limit=3)
    assert api.last.url.query == "limit=3"
    with pytest.raises(anthropic.PermissionDeniedError):
        sdk(wall, "prober").messages.batches.list()


def test_batch_results_are_fetched_through_the_gateway(api, wall):
    results = sdk(wall, "own").messages.batches.results("msgbatch_1")
    assert [result.custom_id for result in results] == ["first"]
    assert api.last.headers["authorization"] == f"Bearer {OWN_KEY}"


def test_a_client_cannot_choose_the_workspace(api, wall):
    chosen = {"anthropic-workspace-id": "own", "anthropic-user-profile-id": "someone"}
    create(sdk(wall, "prober"), secret(), extra_headers=chosen | {"anthropic-beta": "a-beta"})
    assert api.last.headers["anthropic-workspace-id"] == "shared"
    assert api.last.headers["anthropic-beta"] == "a-beta"
    assert "anthropic-user-profile-id" not in api.last.headers
