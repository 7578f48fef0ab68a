"""Entries under real chat templates and tokenizers, through vLLM's renderer in this process."""

import contextlib
import json
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from prefixwall.approvals.bodies import CHAT, read
from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.engines.renderings import Renderings
from tests.engines.chat_bodies import PATHS, body, turn
from tests.engines.vllm.front_ends import MISTRAL, front_end
from tests.engines.without_engine.deployment import NEWCOMER, DeploymentWithoutEngine
from tests.engines.without_engine.letters import DATED

RULES = " ".join(f"Rule {number}: berth ships by their draught." for number in range(8))
TOOL = "find_harbour"
TENANTS = {"a": {}, "newcomer": NEWCOMER}
DATED_TEMPLATES = ["dated", "llama3_2", "gptoss"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(vllm|torch)")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(today=datetime(2026, 2, 28))
    clock.now = lambda: clock.today
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    return clock


@pytest.fixture
def start(tmp_path, clock):
    with contextlib.ExitStack() as stack:

        def start(template):
            front = front_end(DATED if template == "dated" else template)
            server = DeploymentWithoutEngine(tmp_path, TENANTS, front_end=front)
            return stack.enter_context(contextlib.closing(server))

        yield start


def opening(system=RULES, tool=None):
    return read(CHAT, body("chat", system, [], tool)).text


def public(server, route="chat", system=RULES, **fields):
    """The public text of a request. A reader must hit all of it that another has sent."""
    for sender, question in [("a", "Which berth?"), ("newcomer", "Any news?")]:
        answer = server.post(sender, body(route, system, question, **fields), PATHS[route])
        assert question in answer.private
    assert answer.hit == server.adapter.stamp.public_tokens // BLOCK_TOKENS
    return answer.public


@pytest.mark.parametrize("tool", [None, TOOL])
@pytest.mark.parametrize("template", DATED_TEMPLATES)
def test_an_entry_follows_the_date_on_every_api(start, clock, template, tool):
    server = start(template)
    server.approve(opening(tool=tool))
    before = [public(server, route, tool=tool) for route in PATHS]

    clock.today += timedelta(days=1)
    assert len(public(server, tool=tool)) < len(before[0]) - 10
    server.catch_up()

    for route, yesterday in zip(PATHS, before, strict=True):
        today = public(server, route, tool=tool)
        assert (RULES in today, TOOL in today) == (True, bool(tool))
        assert today == yesterday.replace("28 Feb", "01 Mar").replace("02-28", "03-01") != yesterday


@pytest.mark.parametrize(
    ("template", "route", "fields"),
    [
        ("dated", "chat", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("dated", "messages", {"output_config": {"effort": "low"}}),
        ("gptoss", "chat", {"reasoning_effort": "high"}),
        ("gptoss", "responses", {"reasoning": {"effort": "low"}}),
        ("llama3_2", "chat", {"chat_template_kwargs": {"tools_in_user_message": False}}),
        ("gemma4", "chat", {"chat_template_kwargs": {"enable_thinking": True}}),
    ],
    ids=str,
)
def test_an_entry_holds_under_a_switch_that_changes_its_tokens(start, template, route, fields):
    server = start(template)
    server.approve(opening(tool=TOOL))

    switched = public(server, route, tool=TOOL, **fields)

    assert RULES in switched
    assert TOOL in switched
    assert switched != public(server, route, tool=TOOL)


def add_token_entry(server, tool=None):
    """As the earlier release made one: from the tokens of today's preamble."""
    request, preambles = body("chat", RULES, "Why?", tool), Renderings(server.front_end.render)
    tokens = server.finish(server.front_end.tokens(CHAT, request))
    length = server.finish(preambles.preamble_length(read(CHAT, request), b"", tokens))
    return server.add_token_entry(tokens[:length], "approved")


@pytest.mark.parametrize("days_ago", [0, 70])
@pytest.mark.parametrize("template", [*DATED_TEMPLATES, "qwen3", "gemma3", "smollm2"])
def test_a_token_entry_is_recovered_also_from_an_earlier_date(start, clock, template, days_ago):
    server = start(template)
    id, before = add_token_entry(server), public(server)

    clock.today += timedelta(days=days_ago)
    server.catch_up()

    (entry,) = server.entries()
    assert (entry.id, entry.is_token_entry, entry.stopped) == (id, False, "")
    assert RULES.startswith(entry.source.words)
    clock.today += timedelta(days=1)
    server.catch_up()
    assert len(public(server)) >= len(before) - 2


@pytest.mark.parametrize("template", [*DATED_TEMPLATES, "qwen3"])
def test_a_token_entry_with_tools_works_on_and_is_marked_once_its_date_is_past(
    start, clock, template
):
    server = start(template)
    add_token_entry(server, TOOL)
    before = public(server, tool=TOOL)
    server.catch_up()
    assert [(each.is_token_entry, each.stopped) for each in server.entries()] == [(True, "")]
    assert TOOL in public(server, tool=TOOL) == before

    clock.today += timedelta(days=1)
    server.catch_up()

    has_stopped = public(server, tool=TOOL) != before
    assert has_stopped == bool(server.entries()[0].stopped) == (template != "qwen3")


def _with_second_tool(route, secret):
    first, second = (body(route, RULES, "Why?", name) for name in (TOOL, secret))
    return first | {"tools": first["tools"] + second["tools"]}


def _in_tool(words):
    def place(route, secret):
        request = json.dumps(body(route, RULES, "Why?", TOOL))
        return json.loads(request.replace(words, words + json.dumps(secret)[1:-1]))

    return place


def _as_field(make):
    return lambda route, secret: body(route, RULES, "Why?", TOOL, **make(secret))


def _after(*turns, role="user"):
    question = [] if role == "user" else [turn("user", "Why?")]
    return lambda route, s: body(route, RULES, [*turns, turn(role, s), *question], TOOL)


EXAMPLE = [turn("user", "Which berth is free?"), turn("assistant", "The third.")]
# Where a tenant may put its own text into a request that is otherwise approved.
PLACES = {
    "the question": _after(),
    "a later question": _after(*EXAMPLE),
    "the end of an approved question": lambda r, s: body(r, RULES, EXAMPLE[0]["content"] + s, TOOL),
    "the end of the system text": lambda r, s: body(r, RULES + s, "Why?", TOOL),
    "its middle": lambda r, s: body(r, RULES[:150] + s + RULES[150:], "Why?", TOOL),
    "past the cut": lambda r, s: body(r, RULES.upper()[:200] + s, "Why?"),
    "a second system turn": _after(role="system"),
    "a late system turn": _after(*EXAMPLE, role="system"),
    "a tool's name": lambda r, s: body(r, RULES, "Why?", s),
    "its description": _in_tool("a city."),
    "its schema": _in_tool("A name."),
    "a second tool": _with_second_tool,
    "a date": _as_field(lambda s: {"chat_template_kwargs": {"date_string": s}}),
    "an identity": _as_field(lambda s: {"chat_template_kwargs": {"model_identity": s}}),
    "a switch's name": _as_field(lambda s: {"chat_template_kwargs": {s: True}}),
    "documents": _as_field(lambda s: {"documents": [{"text": s}]}),
}
STARTS = st.sampled_from(["", "", " ", "\n", "\n\n", ".", "s", "<|im_end|>", "\ue000"])
CASES = st.tuples(st.sampled_from([*PLACES]), st.sampled_from([*PATHS]), STARTS)
SECRETS = ("Zebra", "7quay")


class World(NamedTuple):
    public: str
    # The renderings with which the prompt was compared, if it was not the usual one.
    derived: list


def approve_all(server):
    server.approve(opening(tool=TOOL))
    server.approve(body("chat", RULES, [*EXAMPLE, turn("user", "And now?")], TOOL))
    server.approve(opening(RULES.upper()).up_to(208, tools_first=False))
    return server


def worlds(server, place, route, start):
    """Empty if vLLM refuses the request."""
    renderings, found = server.catalogue_link.renderings, []
    for secret in SECRETS:
        renderings.forget()
        request = PLACES[place](route, start + secret)
        try:
            server.finish(server.front_end.tokens(PATHS[route], request))
        except Exception:
            return []
        text = server.post("a", request, PATHS[route]).public
        # A tenant's date may begin with a space, as the template's does.
        found.append(World(text.rstrip(), [*renderings._known.values()]))
    return found


@pytest.mark.parametrize("template", ["dated", "llama3_2", "gptoss", "qwen3_6", "gemma3", MISTRAL])
def test_nothing_public_depends_on_a_tenants_own_text(start, template):
    server, with_approved_text = approve_all(start(template)), set()

    @settings(max_examples=60)
    @given(CASES)
    def check(case):
        if found := worlds(server, *case):
            assert found[0] == found[1]
            if RULES[:100].lower() in found[0].public.lower():
                with_approved_text.add(case[0])

    check()

    assert len(with_approved_text) >= 4
    assert server.adapter._stamping.errors == 0


def test_the_same_search_finds_the_secret_if_the_tenants_text_is_rendered(start, monkeypatch):
    server, stock = approve_all(start("llama3_2")), Renderings.of_entry
    monkeypatch.setattr(
        Renderings,
        "of_entry",
        lambda self, name, _, sent, scope: stock(self, name, sent.text, sent, scope),
    )

    def leaks(case):
        return any(SECRETS[0] in world.public for world in worlds(server, *case))

    case = find(CASES, leaks, settings=settings(max_examples=60, phases=[Phase.generate]))

    first, second = worlds(server, *case)
    assert all(a != b for a, b in zip(first, second, strict=True))
