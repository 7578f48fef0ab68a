"""A hosted API keeps compiled grammars for the whole account, so only published ones may pass."""

import contextlib

import httpx
import pytest

from testbed.gateways import UPSTREAM_KEY, code_of, gateway, mocking, write_config
from tests.gateway.agent_bodies import MARK, fresh
from tests.gateway.hosted_mocks import OWN_KEY, Anthropic, OpenAi

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TURN = [{"role": "user", "content": "Hi"}]
BASES = {
    CHAT: {"model": "gpt-6", "messages": TURN},
    RESPONSES: {"model": "gpt-6", "input": TURN},
    MESSAGES: {"model": "claude", "messages": TURN},
}
ACCEPTED = {CHAT: "gpt-6-open", RESPONSES: "gpt-6-open", MESSAGES: "claude-open"}
PUBLIC, REFUSED = "published", (403, "private_grammar")
VERSION = {"anthropic-version": "2023-06-01"}


def schema(word):
    return {"type": "object", "properties": {word: {"type": "string"}}}


def output(word):
    return {"type": "json_schema", "schema": schema(word)}


def function(word, **more):
    return {"name": "find", "parameters": schema(word), **more}


def claude_tool(word, **more):
    return {"name": "find", "input_schema": schema(word), **more}


def lark(word):
    return {"type": "grammar", "syntax": "lark", "definition": f'start: "{word}"'}


FORMS = {
    "output schema": (MESSAGES, lambda w: {"output_config": {"format": output(w)}}),
    "strict tool": (MESSAGES, lambda w: {"tools": [claude_tool(w, strict=True) | MARK]}),
    "a tool beside a strict one": (
        MESSAGES,
        lambda w: {"tools": [claude_tool(PUBLIC, strict=True), claude_tool(w)]},
    ),
    "response_format": (
        CHAT,
        lambda w: {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema(w)}}
        },
    ),
    "strict function": (
        CHAT,
        lambda w: {"tools": [{"type": "function", "function": function(w, strict=True)}]},
    ),
    "text.format": (RESPONSES, lambda w: {"text": {"format": output(w)}}),
    "flat function": (RESPONSES, lambda w: {"tools": [function(w, type="function", strict=True)]}),
    "custom tool": (RESPONSES, lambda w: {"tools": [{"type": "custom", "format": lark(w)}]}),
}
EACH_FORM = pytest.mark.parametrize(("path", "form"), FORMS.values(), ids=FORMS)


class Hosting:
    """A mock of one provider, and a gateway before it."""

    def __init__(self, stack, folder, kind, answer, boundary):
        (folder / "own.key").write_text(OWN_KEY)
        upstream = {
            "relay": False,
            boundary: "shared",
            "accounts": {"own": {"key_file": "own.key", boundary: "own"}},
            "accept_shared_cache": ["*-open"],
        }
        tenants = {"victim": {}, "prober": {}, "loner": {"sharing": "none"}, "own": {}}
        publish = [BASES[path] | form(PUBLIC) for path, form in FORMS.values()]
        config = write_config(folder, tenants, upstream, publish)
        self.api = stack.enter_context(mocking(answer))
        self.wall = stack.enter_context(gateway(self.api.url, kind, *config))

    def send(self, path, tenant, fields):
        return self.wall.request("POST", path, tenant, json=BASES[path] | fields, headers=VERSION)

    def compiles_directly(self, path, fields):
        headers = VERSION | {"authorization": f"Bearer {UPSTREAM_KEY}"}
        url, body = self.api.url + path, BASES[path] | fields
        httpx.post(url, json=body, headers=headers, trust_env=False).raise_for_status()
        return self.api.answer.compiled


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folders = map(tmp_path_factory.mktemp, ("openai", "anthropic"))
        openai = Hosting(stack, next(folders), "openai", OpenAi(), "organization")
        anthropic = Hosting(stack, next(folders), "anthropic", Anthropic(), "workspace")
        yield {CHAT: openai, RESPONSES: openai, MESSAGES: anthropic}


@EACH_FORM
def test_only_a_wrong_guess_waits_without_the_gateway(hosts, path, form):
    secret = fresh()
    waits = [hosts[path].compiles_directly(path, form(word)) for word in (secret, secret, fresh())]
    assert waits == [True, False, True]


@EACH_FORM
def test_a_private_grammar_never_reaches_the_shared_account(hosts, path, form):
    host, secret = hosts[path], fresh()
    sent = len(host.api.requests)
    assert code_of(host.send(path, "victim", form(secret))) == REFUSED
    assert code_of(host.send(path, "loner", form(PUBLIC))) == REFUSED
    assert len(host.api.requests) == sent
    assert host.send(path, "own", form(secret)).is_success
    assert host.compiles_directly(path, form(secret))


@EACH_FORM
def test_a_published_grammar_or_an_accepted_model_passes(hosts, path, form):
    host = hosts[path]
    for fields in (form(PUBLIC), form(fresh()) | {"model": ACCEPTED[path]}):
        assert host.send(path, "victim", fields).is_success
        assert host.send(path, "prober", fields).is_success
        assert host.api.answer.grammars
        assert not host.api.answer.compiled


def later(part):
    return {"messages": [*TURN, {"role": "system", "content": [part]}]}


def addition(tool):
    return later({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"output_format": output("hush")}),
        (MESSAGES, {"fallbacks": [{"model": "x", "output_config": {"format": output("hush")}}]}),
        (MESSAGES, {"model": "claude-open", "fallbacks": "default", "output_format": output("a")}),
        (MESSAGES, addition(claude_tool("hush", strict=True))),
        (MESSAGES, addition(claude_tool("hush")) | FORMS["output schema"][1](PUBLIC)),
        (RESPONSES, {"input": [{"tools": [function("hush", type="function", strict=True)]}]}),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"format": lark("hush")}]}]}),
    ],
)
def test_a_grammar_is_found_wherever_it_is(hosts, path, fields):
    reply = hosts[path].send(path, "victim", fields)
    assert code_of(reply) == REFUSED
    assert "hush" not in reply.text


def test_a_function_that_is_strict_only_by_default_passes_uncompiled(hosts):
    host, choice = hosts[RESPONSES], {"type": "function", "name": "find"}
    fields = {"tools": [function(fresh(), type="function")], "tool_choice": choice}
    assert host.send(RESPONSES, "victim", fields).is_success
    assert not host.api.answer.compiled
    assert host.api.last.sent["tool_choice"] == choice
    assert host.compiles_directly(RESPONSES, fields)


def test_a_clients_own_data_is_no_grammar(hosts):
    call = {"type": "tool_use", "id": "t1", "name": "find", "input": {"strict": True}}
    fields = {"tools": [claude_tool("strict")], "resumption": {"type": "enabled"}} | later(call)
    assert hosts[MESSAGES].send(MESSAGES, "victim", fields).is_success
