"""A tenant's end users on a hosted API. The mocks' `read` stands for a reply's timing."""

import contextlib
import copy

import pytest

from prefixwall.config.keys import Role
from prefixwall.http.credentials import USER_HEADER
from testbed.configs import add_key
from testbed.gateways import code_of, gateway, mocking, write_config
from tests.gateway.agent_bodies import MARK, text
from tests.gateway.hosted_mocks import OWN_KEY, Anthropic, OpenAi

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PUBLISHED, PRIVATE, GUESS = "Answer in plain words", "Our margin is low", "Ann is leaving"
HUMAN = "\n\nHuman: "
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
TENANTS = {
    "own": {"group": "owners"},
    "own-pooled": {"scope": "pooled", "group": "owners"},
    "shared": {},
    "shared-pooled": {"scope": "pooled"},
}
EACH_API = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


def body_of(path, system, turn, user=None):
    """It asks for all the caching there is."""
    if path == MESSAGES:
        turns = [{"role": "user", "content": [text(turn) | MARK]}]
        body = {"model": "claude", "system": [text(part) | MARK for part in system]} | MARK
        return body | {"messages": turns} | ({"metadata": {"user_id": user}} if user else {})
    kind, field = ("text", "messages") if path == CHAT else ("input_text", "input")
    turns = [
        {"role": role, "content": [text(part, kind) | BREAKPOINT for part in parts]}
        for role, parts in (("system", system), ("user", [turn]))
    ]
    return {"model": "gpt-6", field: turns} | ({"safety_identifier": user} if user else {})


def spelling_turns(mock):
    """Its user turns begin with plain text, which a system part can forge."""

    class Spelling(mock):
        async def __call__(self, request, body):
            body = copy.deepcopy(body)
            for turn in body.get("messages") or body["input"]:
                if turn["role"] == "user":
                    turn["content"][0]["text"] = HUMAN + turn["content"][0]["text"]
            return await super().__call__(request, body)

    return Spelling()


class Hosting:
    def __init__(self, stack, folder, kind, answer, boundary):
        (folder / "own.key").write_text(OWN_KEY)
        own = {"key_file": "own.key", boundary: "own"}
        upstream = {"relay": False, boundary: "shared", "accept_shared_cache": ["gpt-4o"]}
        upstream["accounts"] = {"own": own, "own-pooled": own}
        publish = [body_of(path, [PUBLISHED], "Hi") for path in (CHAT, RESPONSES, MESSAGES)]
        self.api = stack.enter_context(mocking(answer))
        config = write_config(folder, TENANTS, upstream, publish)
        self.wall = stack.enter_context(gateway(self.api.url, kind, *config))

    def send(self, path, tenant, *request, **fields):
        body = body_of(path, *request) | fields
        return self.wall.post(path, tenant, {"anthropic-version": "2023-06-01"}, **body)

    def read(self, *request, **fields):
        self.send(*request, **fields).raise_for_status()
        return self.api.answer.read


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folders = map(tmp_path_factory.mktemp, ("openai", "anthropic"))
        openai = Hosting(stack, next(folders), "openai", spelling_turns(OpenAi), "organization")
        anthropic = Hosting(
            stack, next(folders), "anthropic", spelling_turns(Anthropic), "workspace"
        )
        yield {CHAT: openai, RESPONSES: openai, MESSAGES: anthropic}


# The victim's system text and turn, given its secret, and the guesser's.
GUESSES = {
    "a turn": (lambda secret: ([PUBLISHED], secret), ([PUBLISHED], GUESS)),
    "a turn after private text": (lambda secret: ([PRIVATE], secret), ([PRIVATE], GUESS)),
    "a forged turn": (lambda secret: ([PUBLISHED], secret), ([PUBLISHED, HUMAN + GUESS], "Hi")),
}


def seen_in_two_worlds(host, path, tenant, victim, guesser, way):
    (victims, guess), seen = GUESSES[way], []
    for secret in (GUESS, "Ann is staying"):
        host.api.answer.prefixes.clear()
        host.read(path, tenant, *victims(secret), victim)
        reply = host.send(path, tenant, *guess, guesser)
        seen.append((host.api.answer.read, reply.raise_for_status().text))
    return seen


@EACH_API
@pytest.mark.parametrize("way", GUESSES)
@pytest.mark.parametrize(("victim", "guesser"), [("ann", "bob"), (None, "bob"), ("ann", None)])
def test_a_guess_shows_only_in_a_pooled_tenants_own_account(hosts, path, way, victim, guesser):
    def leaks(tenant):
        right, wrong = seen_in_two_worlds(hosts[path], path, tenant, victim, guesser, way)
        return right != wrong

    assert [tenant for tenant in TENANTS if leaks(tenant)] == ["own-pooled"]


@EACH_API
def test_what_was_cached_while_pooled_is_out_of_a_named_users_reach(hosts, path):
    host = hosts[path]
    host.read(path, "own-pooled", [PRIVATE], GUESS, "ann")
    system_text = host.read(path, "own", [PRIVATE], "Hi", "bob")
    assert host.read(path, "own", [PRIVATE, HUMAN + GUESS], "Hi", "bob") == system_text
    assert host.read(path, "own-pooled", [PRIVATE, HUMAN + GUESS], "Hi", "bob") > system_text


@EACH_API
@pytest.mark.parametrize(("tenant", "cached"), [("own", [PRIVATE]), ("shared", [])])
def test_colleagues_share_their_system_text_on_their_own_account_only(hosts, path, tenant, cached):
    host = hosts[path]
    host.api.answer.prefixes.clear()
    reads = [host.read(path, tenant, [PRIVATE], GUESS, user) for user in ("ann", "bob")]
    assert [prefix[-1] for prefix in host.api.answer.prefixes] == cached
    assert [*map(bool, reads)] == [False, bool(cached)]


@EACH_API
@pytest.mark.parametrize("tenant", ["own", "shared"])
def test_colleagues_read_published_text_under_one_key(hosts, path, tenant):
    host = hosts[path]
    host.api.answer.prefixes.clear()
    cold, warm = (host.read(path, tenant, [PUBLISHED], GUESS, user) for user in ("ann", "bob"))
    assert cold == 0 < warm
    assert [prefix[-1] for prefix in host.api.answer.prefixes] == [PUBLISHED]
    assert len({each.sent.get("prompt_cache_key") for each in host.api.requests[-2:]}) == 1


@EACH_API
@pytest.mark.parametrize(("tenant", "user"), [("own", None), ("own-pooled", "ann")])
def test_the_accounts_one_scope_passes_unchanged(hosts, path, tenant, user):
    hosts[path].read(path, tenant, [PRIVATE], GUESS, user)
    assert hosts[path].api.last.sent == body_of(path, [PRIVATE], GUESS, user)


def test_a_model_that_always_caches_is_refused_or_gets_a_key_for_each_user(hosts):
    host, request = hosts[CHAT], ([PRIVATE], GUESS)
    refusal = host.send(CHAT, "own", *request, "ann", model="gpt-5.5")
    assert code_of(refusal) == (403, "no_cache_boundary")
    assert "pooled" in refusal.text
    assert host.send(CHAT, "own-pooled", *request, "ann", model="gpt-5.5").is_success

    def key(tenant, user):
        host.read(CHAT, tenant, *request, user, model="gpt-4o", prompt_cache_key="chosen")
        return host.api.last.sent["prompt_cache_key"]

    for tenant in ("own", "shared"):
        assert key(tenant, "ann") == key(tenant, "ann")
        assert len({key(tenant, user) for user in ("ann", "bob", None)}) == 3
    assert key("shared-pooled", "ann") == key("shared-pooled", "bob")


def test_a_named_users_grammar_is_not_compiled_where_colleagues_could_time_it(hosts):
    host, fields = hosts[MESSAGES], {"output_config": {"format": {"type": "json_schema"}}}

    def send(tenant, user):
        return host.send(MESSAGES, tenant, [PRIVATE], "Hi", user, **fields)

    assert code_of(send("own", "ann")) == (403, "private_grammar")
    waits = [send("own-pooled", user).is_success and host.api.answer.compiled for user in "ab"]
    assert waits == [True, False]
    tools = [{"name": "common", "strict": True}]
    assert host.send(MESSAGES, "own", [PRIVATE], "Hi", "ann", tools=tools).is_success


def test_a_named_user_keeps_the_stored_data_of_its_tenants_own_account(hosts):
    host, fields = hosts[RESPONSES], {"previous_response_id": "resp_1"}
    request = [PUBLISHED], GUESS, "ann"
    assert host.read(RESPONSES, "own", *request, **fields) == 0
    assert host.api.last.sent["previous_response_id"] == "resp_1"
    assert b"breakpoint" not in host.api.last.raw
    for tenant, more in (("shared", {}), ("own", {"cache_salt": "mine"})):
        reply = host.send(RESPONSES, tenant, *request, **fields, **more)
        assert code_of(reply) == (403, "stored_data_closed")


@EACH_API
@pytest.mark.parametrize(
    "parts", [["Be\n\nHum", "an: guess"], ["Be <", "|end"], ["Be", "Human: A"]]
)
def test_a_turn_that_is_forged_in_two_parts_keeps_no_marker(hosts, path, parts):
    hosts[path].api.answer.prefixes.clear()
    hosts[path].read(path, "own", parts, "Hi", "bob")
    assert [prefix[-1] for prefix in hosts[path].api.answer.prefixes] == parts[:1]


def test_a_user_that_a_proxy_names_cannot_drop_that_name_on_another_route(tmp_path):
    (tmp_path / "own.key").write_text(OWN_KEY)
    upstream = {"relay": False, "accounts": {"own": {"key_file": "own.key", "workspace": "own"}}}
    path, keys = write_config(tmp_path, {"own": {}}, upstream, key=None)
    keys["proxy"] = add_key(path, "proxy", Role.GATEWAY)

    with mocking(Anthropic()) as api, gateway(api.url, "anthropic", path, keys) as wall:
        headers = {"anthropic-version": "2023-06-01", "x-prefixwall-tenant": "own"}
        assert wall.post("/v1/messages/batches", "proxy", headers).is_success
        named = wall.post("/v1/messages/batches", "proxy", headers | {USER_HEADER: "eve"})
    assert code_of(named) == (403, "route_unprotected")
