"""Which cache markers survive on a shared account, and what the log says of the others."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.datastructures import Headers

from prefixwall.gateway.address import Address
from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.hosted import isolation
from prefixwall.gateway.hosted.isolation import Hosted
from prefixwall.gateway.hosted.prefixes import PublishedBodies
from prefixwall.gateway.upstreams.anthropic import ANTHROPIC
from prefixwall.gateway.upstreams.openai import OPENAI
from prefixwall.tenants.deployment import LiveDeployment
from testbed.gateways import write_config
from tests.gateway.agent_bodies import (
    KEEP_THINKING,
    MARK,
    ROLE,
    RULES,
    claude_code,
    codex,
    fresh,
    text,
)

TENANTS = {"acme": {}, "users": {"scope": "user"}, "loner": {"scope": "user", "sharing": "none"}}
CLEAR_TOOLS = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 3}}
CLEAR_THINKING = KEEP_THINKING | {"keep": {"type": "thinking_turns", "value": 1}}
SEARCH = {"type": "web_search_20260318", "name": "web_search"}
THOUGHT = {"type": "thinking", "thinking": "Look it up", "signature": "s"}
CALL = {"type": "tool_use", "id": "t1", "name": "edit", "input": {}}


@pytest.fixture
def rewriting(tmp_path):
    """Gives a function from a request body to the body that would go upstream."""

    def start(provider, *publish, **upstream):
        config, keys = write_config(
            tmp_path, TENANTS, {"relay": False} | upstream, publish, client_salt="ignore"
        )
        deployment = LiveDeployment(config).current
        hosted = Hosted(provider, Address.parse("http://127.0.0.1"), deployment)
        route = "POST /v1/messages" if provider is ANTHROPIC else "POST /v1/responses"

        def send(body, tenant="acme"):
            directory, raw = deployment.directory, json.dumps(body).encode()
            principal = directory.api_keys.holder_of(keys[tenant])
            request = Incoming(directory, principal, route, Headers(), raw)
            return json.loads(asyncio.run(hosted.rewrite(request)).content)

        return send

    return start


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("prefixwall")
    logger.addHandler(caplog.handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "propagate", False)
        yield caplog
    logger.removeHandler(caplog.handler)


def markers(body):
    raw = json.dumps(body)
    return raw.count('"cache_control"') + raw.count('"prompt_cache_breakpoint"')


@pytest.mark.parametrize("edits", [[], [KEEP_THINKING], [CLEAR_THINKING, CLEAR_TOOLS]])
def test_edits_that_only_clear_keep_the_markers_and_go_upstream(rewriting, log, edits):
    body = claude_code(edits=edits)
    sent = rewriting(ANTHROPIC, claude_code())(body)
    assert sent["system"] == body["system"][1:]
    assert sent["context_management"] == {"edits": edits}
    assert markers(sent) == 2
    assert not log.messages


@pytest.mark.parametrize(
    "management",
    [
        {"edits": [KEEP_THINKING, {"type": "compact_20260112"}]},
        {"edits": [{"type": "clear_thinking_20300101"}]},
        {"edits": [CLEAR_TOOLS | {"placeholder": "hush"}]},
        {"edits": [], "later": "hush"},
        {"edits": [{"type": ["hush"]}]},
        {"edits": ["hush"]},
        {"edits": "hush"},
        ["hush"],
    ],
)
def test_other_edits_keep_no_marker_even_if_published(rewriting, log, management):
    body = claude_code() | {"context_management": management}
    sent = rewriting(ANTHROPIC, body)(body)
    assert markers(sent) == 0
    assert sent["context_management"] == management
    assert "context_management" in log.text
    assert "hush" not in log.text


@pytest.mark.parametrize(
    ("block", "edit", "is_kept"),
    [
        (THOUGHT, KEEP_THINKING, True),
        (THOUGHT, KEEP_THINKING | {"keep": {"type": "all"}}, True),
        (THOUGHT, CLEAR_TOOLS, True),
        (THOUGHT, CLEAR_THINKING, False),
        (THOUGHT, {"type": KEEP_THINKING["type"]}, False),
        (CALL, CLEAR_THINKING, True),
        (CALL, CLEAR_TOOLS, False),
    ],
)
def test_no_marker_follows_a_block_that_an_edit_may_clear(rewriting, block, edit, is_kept):
    turn = {"role": "assistant", "content": [block, text("An example") | MARK]}
    body = claude_code(edits=[edit]) | {"messages": [turn]}
    sent = rewriting(ANTHROPIC, body)(body)
    assert (markers(sent["system"]), markers(sent["messages"])) == (2, is_kept)


@pytest.mark.parametrize(
    ("tool", "kept"),
    [
        ({"type": "tool_reference", "name": "edit"}, 2),
        ({"type": "tool_definition", "definition": {"name": "run", "input_schema": {}}}, 2),
        ({"type": "tool_definition", "definition": SEARCH}, 0),
        ({"type": "mcp_tool_reference", "name": "run", "server_name": "s"}, 0),
        ({"type": "tool_definition"}, 0),
        (None, 0),
    ],
)
def test_only_client_tools_may_be_added_in_a_later_turn(rewriting, tool, kept):
    body = claude_code()
    body["messages"][1]["content"].append({"type": "tool_addition", "tool": tool})
    assert markers(rewriting(ANTHROPIC, claude_code())(body)) == kept


def test_a_billing_block_goes_upstream_only_where_nothing_is_cached(rewriting):
    send, billing = rewriting(ANTHROPIC, claude_code()), fresh()
    marked = claude_code(billing=billing)
    marked["system"][0] |= MARK
    assert markers(send(marked)) == 2
    assert billing not in json.dumps(send(marked))
    with_prompt = claude_code(billing=f"{billing}\nAnswer in French")
    not_first = claude_code(billing=billing)
    not_first["system"].insert(0, claude_code()["system"][0])
    for body in (with_prompt, not_first, marked | {"tools": []}):
        sent = send(body)
        assert markers(sent) == 0
        assert [each["text"] for each in sent["system"]] == [b["text"] for b in body["system"]]


def test_client_metadata_goes_upstream_only_where_nothing_is_cached(rewriting):
    send, body = rewriting(OPENAI, codex()), codex()
    assert markers(send(body)["input"][1]) == 1
    assert "client_metadata" not in send(body)
    unmarked = send(body | {"instructions": "hush"})
    assert (markers(unmarked), unmarked["client_metadata"]) == (0, body["client_metadata"])


@pytest.mark.parametrize(
    ("provider", "body", "kept"),
    [
        (OPENAI, codex(), 1),
        (OPENAI, codex() | {"cache_salt": "ignored"}, 1),
        (OPENAI, codex() | MARK | {"prompt_cache_options": {"ttl": "30m"}}, 1),
        (ANTHROPIC, claude_code(), 3),
        (ANTHROPIC, claude_code() | {"cache_salt": "ignored"}, 3),
        (ANTHROPIC, claude_code() | MARK | {"caching": {"type": "ephemeral"}}, 3),
        (ANTHROPIC, claude_code() | {"system": claude_code()["system"][:1]}, 1),
    ],
)
def test_a_publication_matches_itself_to_its_end(rewriting, provider, body, kept):
    sent = rewriting(provider, body)(body)
    assert markers(sent) == kept
    assert markers((sent.get("input") or sent["messages"])[-1]) == 1
    assert sent.get("system") != []


def test_a_publication_with_a_reference_does_not_stop_the_others(rewriting):
    stored = {"input": [{"type": "item_reference", "id": "msg_1"}], "conversation": "c"}
    assert markers(rewriting(OPENAI, stored, codex())(codex())) == 1


def test_requests_that_name_no_user_share_a_key_only_for_published_text(rewriting):
    send = rewriting(OPENAI, codex(), accept_shared_cache=["gpt-4o"])

    def keys(body, tenant="users"):
        return {send(body, tenant)["prompt_cache_key"] for _ in range(2)}

    assert (markers(send(codex(), "users")), markers(send(codex(), "loner"))) == (1, 0)
    (unnamed,) = keys(codex())
    assert unnamed not in keys(codex() | {"user": "ann"}) | keys(codex(), "acme")
    # This model caches private text too, and only the key keeps requests apart.
    assert len(keys(codex() | {"model": "gpt-4o"}) - {unnamed}) == 2


def test_at_a_relay_each_request_that_names_no_user_has_its_own_key(rewriting):
    send = rewriting(OPENAI, codex(), relay=True, accept_shared_cache=["*"])
    assert len({send(codex(), "users")["prompt_cache_key"] for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("provider", "body", "reason"),
    [
        (ANTHROPIC, claude_code(rules="hush"), "at system[1], not counting the billing block"),
        (ANTHROPIC, claude_code() | {"tools": [{"name": "hush"}]}, "at tools[0]"),
        (ANTHROPIC, claude_code() | {"tools": [SEARCH | {"name": "hush"}]}, "server tool"),
        (ANTHROPIC, claude_code() | {"mcp_servers": [{"name": "hush"}]}, "mcp_servers"),
        (ANTHROPIC, claude_code() | {"hush": "hush"}, "at a top-level field"),
        (OPENAI, codex() | {"instructions": "hush"}, "at instructions"),
        (OPENAI, codex() | {"input": [{"role": "hush"}]}, "at input[0]"),
        (
            OPENAI,
            codex() | {"input": [codex()["input"][0], {"role": "developer", "content": "hush"}]},
            "at input[1].content",
        ),
    ],
)
def test_the_log_says_once_why_markers_were_lost(rewriting, log, provider, body, reason):
    send = rewriting(provider, claude_code(), codex())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, [body] * 8))
    (line,) = log.messages
    assert "acme" in line
    assert reason in line
    assert "hush" not in line


def test_the_log_is_silent_where_no_caching_was_wanted(rewriting, log):
    send = rewriting(OPENAI)
    send(codex(), "loner")
    send(codex() | {"prompt_cache_options": {"mode": "explicit"}})
    rewriting(ANTHROPIC)({"system": ROLE, "messages": []})
    assert not log.messages
    send(codex())
    assert "nothing is published" in log.text


def test_neither_many_reasons_nor_many_tenants_flood_the_log(log):
    now = 0
    losses = isolation.LostMarkers(clock=lambda: now)
    for number in range(100):
        losses.report("noisy", f"reason {number}")
    assert len(log.messages) == isolation.LINES_PER_TENANT
    for number in range(100):
        losses.report(f"tenant-{number}", "reason")
    assert len(log.messages) == isolation.LINES_IN_ALL
    now += isolation.PERIOD_SECONDS
    losses.report("noisy", "reason 0")
    assert len(log.messages) == isolation.LINES_IN_ALL + 1


def test_a_piece_is_compared_once_however_many_publications_begin_with_it():
    comparisons = []

    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    stem = [f"part {number}" for number in range(20)]
    published = PublishedBodies({"system": [*stem, fresh()]} for _ in range(50))
    prefix = published.prefix_of({"system": [*map(Counted, stem), "hush"]})
    assert comparisons == stem
    assert prefix.end == "system[20]"


def test_rewriting_in_threads_gives_what_it_gives_alone(rewriting):
    send = rewriting(ANTHROPIC, claude_code())
    bodies = [claude_code(rules=rules) for rules in (fresh(), RULES)]
    alone = [send(body) for body in bodies]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, bodies * 20)) == alone * 20
