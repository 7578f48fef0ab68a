"""The routing key, as a router behind the gateway receives it."""

import asyncio
import copy
import itertools
import json
import random

import pytest
from starlette.datastructures import Headers

from prefixwall.config.editing import set_keys
from prefixwall.config.reading import parse_config
from prefixwall.engines.vllm.routes import VLLM_ROUTES
from prefixwall.errors import PrefixWallError
from prefixwall.gateway import calls
from prefixwall.gateway.upstreams.vllm import Vllm
from prefixwall.http import bodies, credentials
from prefixwall.http.refusals import RefusedError
from testbed.configs import load_deployment
from testbed.gateways import gateway, mocking, write_config
from tests.gateway.agent_bodies import MARK, claude_code, codex, text
from tests.gateway.test_routed import Fleet

HEADER = "x-session-id"
CHAT, MESSAGES = "POST /v1/chat/completions", "POST /v1/messages"
RESPONSES, COMPLETIONS = "POST /v1/responses", "POST /v1/completions"
TENANTS = {
    "acme": {},
    "zenith": {},
    "by-user": {"scope": "user"},
    "pooled": {"scope": "pooled"},
    "by-request": {"scope": "request"},
    "left": {"group": "pair"},
    "right": {"group": "pair"},
}


class Rewriter:
    """The gateway's rewrite of a request, without its server."""

    def __init__(self, folder, upstream, **top):
        self.config, self._keys = write_config(folder, TENANTS, upstream, **top)
        self.reload()

    def reload(self):
        self.directory = load_deployment(self.config).directory

    def outgoing(self, tenant, route, body=None, headers=None, approved=""):
        principal = self.directory.api_keys.holder_of(self._keys[tenant])
        raw = b"" if body is None else json.dumps(body).encode()
        upstream = self.directory.config.upstream
        engine = Vllm(None, router=upstream if upstream.is_routed else None)
        headers = Headers(headers or {})
        request = calls.Incoming(self.directory, principal, route, headers, raw, approved)
        return asyncio.run(engine.rewrite(request))

    def key(self, *request):
        return self.outgoing(*request).headers[HEADER]

    def create_response(self, tenant, **body):
        """Its key and its id."""
        outgoing = self.outgoing(tenant, RESPONSES, body)
        return outgoing.headers[HEADER], json.loads(outgoing.content)["request_id"]


@pytest.fixture(scope="module")
def wall(tmp_path_factory):
    return Rewriter(tmp_path_factory.mktemp("wall"), {"routing": "conversation"})


def turn(role, content):
    return {"role": role, "content": content}


def chat(first="Hello", system="Be brief", **fields):
    return {"messages": [turn("system", system), turn("user", first)], **fields}


def growing(field, first_turns, **fields):
    later = [turn("assistant", "Yes"), turn("system", "It is noon"), turn("user", "And then?")]
    return [{field: first_turns + later * count, **fields} for count in range(3)]


def claude_code_turns(question):
    """Each has a new billing block, and its marker on its last turn."""
    marked, bare = turn("user", [text(question) | MARK]), turn("user", question)
    answered = [turn("assistant", "Yes"), turn("user", [text("Go on") | MARK])]
    return [claude_code() | {"messages": turns} for turns in ([marked], [bare, *answered])]


def image_turns(name):
    image = {"type": "image", "source": {"type": "base64", "data": name}}
    first, later = [turn("user", [image | MARK])], [turn("user", [image]), turn("assistant", "A")]
    return [{"messages": first}, {"messages": later}]


CONVERSATIONS = {
    "chat": (CHAT, lambda first: growing("messages", chat(first)["messages"])),
    "after a greeting": (
        CHAT,
        lambda first: growing("messages", [turn("assistant", "Hi"), turn("user", first)]),
    ),
    "more tools": (CHAT, lambda first: [chat(first, tools=[{}] * count) for count in range(3)]),
    "responses": (
        RESPONSES,
        lambda first: [
            {"input": first, "instructions": "Be brief"},
            *growing("input", [turn("user", [text(first, "input_text")])], instructions="Be brief"),
        ],
    ),
    "codex": (RESPONSES, lambda first: [codex() | {"prompt_cache_key": first} for _ in range(3)]),
    "claude code": (MESSAGES, claude_code_turns),
    "an image": (MESSAGES, image_turns),
    "raw text": (COMPLETIONS, lambda first: [{"prompt": first + " on" * n} for n in (25, 90, 900)]),
    "token ids": (
        COMPLETIONS,
        lambda first: [{"prompt": [*first.encode(), *range(n)]} for n in (16, 90, 900)],
    ),
    "a batch": (COMPLETIONS, lambda first: [{"prompt": [first * 30] * n} for n in (1, 2)]),
}


@pytest.mark.parametrize(("route", "turns_of"), CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_a_conversation_keeps_a_key_of_its_own(wall, route, turns_of):
    keys = [
        {wall.key(tenant, route, body) for body in turns_of(first)}
        for tenant in ("acme", "zenith")
        for first in ("one", "two")
    ]
    assert [len(each) for each in keys] == [1] * 4
    assert len(set().union(*keys)) == 4


def test_the_key_follows_the_cache_scope_and_the_secret(wall, tmp_path):
    def key(tenant, **fields):
        return wall.key(tenant, CHAT, chat(**fields))

    assert key("left") == key("right")
    assert key("pooled") == key("pooled", user="ann") != key("pooled", cache_salt="mine")
    assert len({key("acme", user=user) for user in (None, "ann", "ann", "bob")}) == 3
    assert key("acme") != key("acme", system="Be long")
    assert key("by-user", user="ann") == key("by-user", user="ann") != key("by-user", user="bob")
    assert key("by-user") != key("by-user")
    assert key("by-request") != key("by-request")

    other = Rewriter(tmp_path, {"routing": "conversation"})
    before = other.key("acme", CHAT, chat())
    (tmp_path / "prefixwall.secret").write_text("another secret " * 4)
    other.reload()
    assert other.key("acme", CHAT, chat()) != before


def test_by_tenant_the_content_does_not_count(tmp_path):
    wall = Rewriter(tmp_path, {"routing": "Tenant"})
    requests = [(CHAT, chat(prompt_cache_key="a")), (COMPLETIONS, {"prompt": "b"})]
    keys = {name: {wall.key(name, *each) for each in requests} for name in TENANTS}
    assert len(keys["acme"]) == len(keys["zenith"]) == 1
    assert keys["acme"] != keys["zenith"]
    assert keys["left"] == keys["right"]


def keys_in_two_worlds(new_router):
    """A guesser's keys where the victim sent its guesses, and where it sent something else."""
    worlds = []
    for guesses_are_right in (True, False):
        rng, key_of, keys = random.Random(0), new_router(), []
        for route, turns_of in [*CONVERSATIONS.values()] * 5:
            guess, other = (f"{rng.random()}" for _ in range(2))
            guessed = turns_of(guess)[0]
            sent = key_of("acme", route, guessed if guesses_are_right else turns_of(other)[0])
            keys.append((sent, key_of("zenith", route, guessed)))
        worlds.append(keys)
    return worlds


def test_a_key_does_not_depend_on_what_another_tenant_sent(wall):
    right, wrong = keys_in_two_worlds(lambda: wall.key)
    assert [key for _, key in right] == [key for _, key in wrong]
    # Nor does a right guess meet the victim, whose load it could then feel.
    assert not any(victims == guessers for victims, guessers in right)


APPROVED = "Answer in plain words. " * 20


def colleagues_keys(wall, tenant, victim, system):
    """The victim's key and the guesser's, where the guess is right and where it is wrong."""
    return [
        [
            wall.key(tenant, CHAT, chat(first, system, user=user), None, APPROVED)
            for first, user in ((secret, victim), ("the guess", "bob"))
        ]
        for secret in ("the guess", "another")
    ]


@pytest.mark.parametrize("routing", ["conversation", "prefix", "tenant"])
@pytest.mark.parametrize("system", ["Be brief", APPROVED], ids=["private", "approved"])
def test_a_right_guess_brings_a_user_no_nearer_to_a_colleague(tmp_path, routing, system):
    wall = Rewriter(tmp_path, {"routing": routing})
    by_text = routing == "prefix" and system == APPROVED
    for tenant, victim in itertools.product(("acme", "by-user"), ("ann", None)):
        right, wrong = colleagues_keys(wall, tenant, victim, system)
        assert right[1] == wrong[1]
        meet = by_text or (routing, tenant, victim) == ("tenant", "acme", "ann")
        assert [len(set(keys)) == 1 for keys in (right, wrong)] == [meet] * 2
    # The twin: where the conversation counts, only a right guess meets a pooled colleague.
    right, wrong = colleagues_keys(wall, "pooled", "ann", system)
    assert len(set(right)) == 1
    assert (len(set(wrong)) == 1) is (by_text or routing == "tenant")


def test_a_key_that_follows_the_text_would_be_caught():
    def new_router():
        places = {}
        return lambda tenant, route, body: places.setdefault(json.dumps(body), len(places))

    right, wrong = keys_in_two_worlds(new_router)
    assert [key for _, key in right] != [key for _, key in wrong]
    assert all(victims == guessers for victims, guessers in right)


@pytest.mark.parametrize("header", [HEADER, "X-SMG-Routing-Key"])
def test_every_route_has_a_key_that_the_client_did_not_choose(tmp_path, header):
    wall = Rewriter(tmp_path, {"routing_header": header}, allow_fields=["session_id"])
    chosen = {HEADER: "chosen", header.lower(): "chosen"}
    assert wall.outgoing("acme", CHAT, chat("a")).headers != (
        wall.outgoing("acme", CHAT, chat("b")).headers
    )
    for route in VLLM_ROUTES.salted_inference | VLLM_ROUTES.no_inference | VLLM_ROUTES.uploads:
        body = {"query": "a", "session_id": "chosen"}
        sent = wall.outgoing("acme", route, body, chosen).headers
        assert sent[header.lower()] == wall.outgoing("acme", route, body).headers[header.lower()]
        assert "chosen" not in sent.values()


def test_without_routing_nothing_changes(tmp_path):
    wall = Rewriter(tmp_path, {}, allow_fields=["session_id"])
    assert HEADER not in wall.outgoing("acme", CHAT, chat()).headers
    assert wall.key("acme", CHAT, chat(), {HEADER: "chosen"}) == "chosen"


@pytest.mark.parametrize("tenant", ["acme", "by-user", "by-request"])
def test_a_stored_response_is_sought_where_it_was_made(tmp_path, tenant):
    wall = Rewriter(tmp_path, {"routing": "conversation"})
    key, first = wall.create_response(tenant, input="Hello", user="ann")
    assert key not in first

    for routing in ("conversation", "tenant"):
        set_keys(wall.config, upstream={"routing": routing})
        wall.reload()
        later_key, second = wall.create_response(
            tenant, input="More", previous_response_id=first, prompt_cache_key="new"
        )
        assert later_key == key
        assert second != first
        assert wall.key(tenant, f"GET /v1/responses/{second}") == key
        assert wall.key(tenant, f"POST /v1/responses/{second}/cancel") == key
    with pytest.raises(RefusedError, match="No response has that id"):
        wall.key("zenith", f"GET /v1/responses/{first}")


def test_a_client_cannot_choose_a_route_tag(wall):
    key, made = wall.create_response("acme", input="Hello", request_id="resp_route_00000000")
    assert wall.key("acme", f"GET /v1/responses/{made}") == key


def test_a_body_of_any_shape_gets_a_key(wall):
    rng = random.Random(0)
    odd = [None, 1, True, "", "\ud800", [], [[]], [None], {}, [{}], {"text": 1}, [{"role": []}]]
    samples = [turns_of("one")[-1] for _, turns_of in CONVERSATIONS.values()]
    for _ in range(500):
        body = holder = copy.deepcopy(rng.choice(samples))
        while True:
            place = rng.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
            inner = holder[place]
            if not inner or not isinstance(inner, dict | list) or rng.random() < 0.3:
                break
            holder = inner
        holder[place] = rng.choice(odd)
        body.pop("metadata", None)
        assert len(wall.key("acme", CHAT, body)) == 8


def test_a_small_body_is_parsed_once(wall, monkeypatch):
    parsed, parse = [], bodies.parse_body
    monkeypatch.setattr(bodies, "parse_body", lambda *sent: parsed.append(sent) or parse(*sent))
    wall.key("acme", CHAT, chat())
    assert len(parsed) == 1


def test_a_running_gateway_gives_a_large_body_its_conversations_key(tmp_path):
    config, keys = write_config(tmp_path, {"acme": {}}, {"routing": "conversation"})
    with mocking(Fleet()) as mock, gateway(mock.url, "vllm", config, keys) as wall:
        turns = chat()["messages"]
        for later in ([], [turn("assistant", "a" * 2**19)]):
            assert wall.post("/v1/chat/completions", "acme", messages=turns + later).is_success
        small, large = (each.headers[HEADER] for each in mock.requests[-2:])
    assert small == large


@pytest.mark.parametrize(
    "header",
    sorted(
        {
            *calls._PASSED_HEADERS,
            *credentials.KEY_HEADERS,
            *(VLLM_ROUTES.steering_headers.keys() - {HEADER}),
            *("Authorization", "X-PrefixWall-Scope", "content-length", "host", "X-Team"),
        }
    ),
)
def test_a_routing_header_with_another_use_is_refused(tmp_path, header):
    config = f'[upstream]\ntenant_header = "x-TEAM"\nrouting_header = "{header}"'
    with pytest.raises(PrefixWallError, match=f"cannot go in {header.lower()}"):
        parse_config(config, tmp_path / "prefixwall.toml")
