"""Which parts of a body are preamble on SGLang, under the template in prints_fields.jinja."""

import pytest

from prefixwall.http.usage_fields import cached_tokens, prompt_tokens
from testbed.servers import fresh_text
from tests.engines.chat_bodies import PATHS, body, turn

pytestmark = pytest.mark.engine("sglang-template")
routes = pytest.mark.parametrize("route", PATHS)
either_share = pytest.mark.parametrize(("share", "leaks"), [("preamble", False), ("prompt", True)])

# Each word is one token.
WORDS = 64
# More than a template's headers and one partial block.
SLACK = 48


def unshared_texts(server, route, request, share="preamble"):
    """Two tenants send it. Gives how many texts of `WORDS` words the second had to compute."""
    server.admin.start_afresh(policy="selective", share=share)
    for key in server.admin.tenant_keys[:2]:
        reply = server.post(PATHS[route], key, **request)
        assert reply.is_success, reply.text
    computed = prompt_tokens(reply.json()) - (cached_tokens(reply.json()) or 0)
    assert computed % WORDS < SLACK
    return computed // WORDS


def text():
    return fresh_text(WORDS)


@routes
@either_share
def test_tools_are_preamble_and_turns_are_not(server, route, share, leaks):
    request = body(route, text(), text(), tool="find_city")

    assert unshared_texts(server, route, request, share) == (0 if leaks else 1)
    reply = server.post(PATHS[route], server.admin.tenant_keys[0], **request).json()
    assert prompt_tokens(reply) > 2 * WORDS + SLACK, "the template has not printed the tool"


@routes
def test_tools_that_are_switched_off(server, route):
    choice = {"type": "none"} if route == "messages" else "none"
    request = body(route, text(), text(), tool="find_city", tool_choice=choice)

    assert unshared_texts(server, route, request) == 1


@routes
def test_every_opening_turn_counts(server, route):
    part = {"type": "input_text" if route == "responses" else "text", "text": text()}
    request = body(route, text(), [turn("system", [part]), turn("user", text())])

    assert unshared_texts(server, route, request) == 1


def test_system_text_in_blocks(server):
    blocks = [{"type": "text", "text": text(), "cache_control": {"type": "ephemeral"}}] * 2

    assert unshared_texts(server, "messages", body("messages", blocks, text())) == 1


@routes
@either_share
def test_a_late_system_turn_is_conversation(server, route, share, leaks):
    turns = [turn("user", "Hi"), turn("system", text()), turn("user", text())]

    assert unshared_texts(server, route, body(route, text(), turns), share) == (0 if leaks else 2)


@pytest.mark.parametrize("route", ["chat", "responses"])
@either_share
def test_other_text_that_the_template_prints_is_conversation(server, route, share, leaks):
    request = body(route, text(), text(), chat_template_kwargs={"note": text()})

    assert unshared_texts(server, route, request, share) == (0 if leaks else 2)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat", {"reasoning_effort": "low"}),
        ("chat", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("responses", {"reasoning": {"effort": "low"}}),
        ("responses", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("messages", {"output_config": {"effort": "low"}}),
    ],
    ids=str,
)
def test_switches_and_the_reasoning_effort_are_preamble(server, route, fields):
    assert unshared_texts(server, route, body(route, text(), text(), **fields)) == 1


@either_share
def test_input_after_an_earlier_response_opens_nothing(server, share, leaks):
    server.admin.start_afresh(policy="selective", share=share)
    request = body("responses", text(), [turn("system", text()), turn("user", "Go on.")])

    for key in server.admin.tenant_keys[:2]:
        earlier = server.post(PATHS["responses"], key, input="Hi", max_output_tokens=1).json()
        hit = server.cached(PATHS["responses"], key, previous_response_id=earlier["id"], **request)

    assert hit // WORDS == (2 if leaks else 1)
