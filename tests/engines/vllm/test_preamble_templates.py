"""The preamble under real chat templates, through vLLM's renderer in this process."""

import asyncio
import contextlib
import itertools
import os
import re
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from prefixwall.approvals.bodies import read
from prefixwall.engines.renderings import Renderings
from tests.engines.chat_bodies import PATHS, body, turn
from tests.engines.vllm.front_ends import MISTRAL, front_end
from tests.engines.without_engine.deployment import DeploymentWithoutEngine

SYSTEM, TOOL, SECRET = "You are the clerk of a harbour.", "find_harbour", "Zebra"
TOOLS_FIRST = ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "glm4moe", "gptoss", "gemma4"]
WITHOUT_TOOLS = ["gemma3", "phi4", "smollm2"]
LATER_TURNS = [turn("assistant", "Yes."), turn("user", "Go on.")]
routes = pytest.mark.parametrize("route", PATHS)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(vllm|torch)")


class Found(NamedTuple):
    preamble: str
    conversation: str


class Server:
    def __init__(self, template):
        self.front_end = front_end(template)
        self._preambles = Renderings(self.front_end.render)

    def find(self, route, body, scope=None):
        async def serve():
            sent, decode = read(PATHS[route], body), self.front_end.tokenizer.decode
            tokens = await self.front_end.tokens(PATHS[route], body)
            length = await self._preambles.preamble_length(sent, scope or os.urandom(16), tokens)
            return Found(decode(tokens[:length]), decode(tokens[length:]))

        return asyncio.run(serve())


@routes
@pytest.mark.parametrize("template", TOOLS_FIRST + WITHOUT_TOOLS)
def test_the_preamble_is_the_system_text_and_tools_however_the_conversation_goes(template, route):
    server = Server(template)
    starts = ["", "a ", " ", "\n", "\n\n0", "\t", ".", "<|im_end|>", "é"]
    conversations = [[turn("user", start + SECRET)] for start in starts]
    conversations.append([turn("user", SECRET), *LATER_TURNS])

    found = [server.find(route, body(route, SYSTEM, each, TOOL)) for each in conversations]

    (text,) = {each.preamble for each in found}
    assert SYSTEM in text
    assert (TOOL in text) == (template in TOOLS_FIRST)
    assert all(SECRET in each.conversation for each in found)


@routes
def test_system_text_that_a_template_puts_into_the_user_turn(route):
    found = Server("gemma3").find(route, body(route, SYSTEM, SECRET))

    assert found.preamble.endswith(f"<start_of_turn>user\n{SYSTEM}")
    assert found.conversation.lstrip().startswith(SECRET)


@routes
def test_tools_that_a_template_renders_last_are_preamble_only_in_the_first_turn(route):
    server = Server(MISTRAL)

    first = server.find(route, body(route, SYSTEM, SECRET, TOOL))
    later = server.find(route, body(route, SYSTEM, [turn("user", SECRET), *LATER_TURNS], TOOL))

    assert TOOL in first.preamble
    assert later.conversation.index(SECRET) < later.conversation.index(TOOL)


@routes
@pytest.mark.parametrize(
    "template",
    [
        pytest.param("{{ messages[0].content }} and no turn", id="ignores the turns"),
        pytest.param("{% for m in messages | reverse %}{{ m.content }}{% endfor %}", id="reversed"),
        pytest.param(
            "{{ messages[0].content }}{{ messages[1].content }}"
            "{% if messages[1].content | length < 5 %}{{ raise_exception('Short') }}{% endif %}",
            id="refuses the dummies",
        ),
    ],
)
def test_a_template_that_cannot_be_understood_gives_0(template, route):
    found = Server(template).find(route, body(route, SYSTEM, SECRET))

    assert found.preamble == ""
    assert SYSTEM in found.conversation


@pytest.mark.parametrize(
    ("route", "role"), [("messages", "system"), ("chat", "developer"), ("responses", "developer")]
)
def test_a_late_system_turn_that_vllm_moves_to_the_front_is_conversation(route, role):
    turns = [turn("user", "Hello."), turn(role, f" {SECRET}"), turn("user", "Go on.")]

    found = Server("qwen3_6").find(route, body(route, SYSTEM, turns))

    assert found.preamble.endswith(SYSTEM)
    assert found.conversation.index(SECRET) < found.conversation.index("Hello.")


def test_a_tool_that_a_later_turn_adds_is_conversation():
    definition = {"name": SECRET, "input_schema": {"type": "object"}}
    addition = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": definition},
    }
    turns = [turn("user", "Hello."), turn("system", [addition]), turn("user", "Go on.")]

    found = Server("qwen3").find("messages", body("messages", SYSTEM, turns, TOOL))

    assert TOOL in found.preamble
    assert found.conversation.index(SECRET) < found.conversation.index("Hello.")


@routes
def test_every_opening_turn_counts(route):
    part = {"type": "input_text" if route == "responses" else "text", "text": "Be brief."}
    turns = [turn("system", [part]), turn("user", SECRET)]

    found = Server("qwen3").find(route, body(route, SYSTEM, turns))

    assert "Be brief." in found.preamble
    assert SECRET in found.conversation


def test_input_after_an_earlier_response_opens_nothing():
    turns = [turn("system", SECRET), turn("user", "Go on.")]

    found = Server("qwen3").find(
        "responses", body("responses", SYSTEM, turns, previous_response_id="resp_1")
    )

    assert SYSTEM in found.preamble
    assert SECRET in found.conversation


PRINTS_FIELDS = (
    "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }} END of the opening"
    "{{ documents or '' }}{{ note }} {{ messages[-1].content }}"
)


@pytest.mark.parametrize(
    "fields",
    [
        {"documents": [{"text": SECRET}]},
        {"chat_template_kwargs": {"note": SECRET}},
        {"chat_template_kwargs": {"note": [SECRET]}},
        {"chat_template_kwargs": {"reasoning_effort": SECRET}},
        {"chat_template": PRINTS_FIELDS.replace("END", SECRET)},
    ],
    ids=str,
)
def test_other_fields_that_a_template_prints_are_conversation(fields):
    found = Server(PRINTS_FIELDS).find("chat", body("chat", SYSTEM, "Hello.", **fields))

    assert SYSTEM in found.preamble
    assert SECRET in found.conversation


@pytest.mark.parametrize(
    ("route", "effort"),
    [
        ("chat", lambda level: {"reasoning_effort": level}),
        ("responses", lambda level: {"reasoning": {"effort": level}}),
        ("messages", lambda level: {"output_config": {"effort": level}}),
    ],
    ids=PATHS,
)
def test_switches_and_the_reasoning_effort_are_preamble(route, effort):
    server, scope = Server(PRINTS_FIELDS), os.urandom(16)

    for thinks, level in [(True, "low"), (True, "high"), (False, "high")]:
        fields = {"chat_template_kwargs": {"enable_thinking": thinks}, **effort(level)}
        found = server.find(route, body(route, SYSTEM, SECRET, **fields), scope)

        assert found.preamble.startswith(f"{SYSTEM} {thinks} {level} END")


@routes
def test_a_scope_renders_each_opening_once(route):
    server, scope = Server("qwen3"), os.urandom(16)

    def dummies(scope, system=SYSTEM, tool=TOOL):
        server.front_end.rendered.clear()
        request = body(route, system, os.urandom(4).hex(), tool)
        found = server.find(route, request, scope)
        assert system in found.preamble
        assert tool in found.preamble
        return len(server.front_end.rendered)

    assert [dummies(scope), dummies(scope), dummies(os.urandom(16))] == [2, 0, 2]
    assert [dummies(scope, system="Be brief."), dummies(scope, tool="find_ship")] == [2, 2]


@routes
@pytest.mark.parametrize(
    ("settings", "renderings"),
    [
        ({"policy": "selective", "share": "preamble"}, 2),
        ({"policy": "selective", "share": "prompt"}, 0),
        ({"policy": "isolate", "share": "preamble"}, 0),
        ({"policy": "selective", "share": "preamble", "tenants": {"a": {"sharing": "none"}}}, 0),
    ],
    ids=str,
)
def test_nothing_is_rendered_unless_the_policy_reads_the_preamble(
    tmp_path, route, settings, renderings
):
    settings = {"tenants": {"a": {}}, "front_end": front_end("qwen3")} | settings
    with contextlib.closing(DeploymentWithoutEngine(tmp_path, **settings)) as server:
        server.front_end.rendered.clear()

        server.post("a", body(route, SYSTEM, SECRET), PATHS[route])

        assert len(server.front_end.rendered) == renderings
        assert bool(server.adapter.stamp.preamble_tokens) == bool(renderings)


@routes
@pytest.mark.parametrize(("scope", "renderings"), [("tenant", 2), ("user", 0), ("pooled", 0)])
def test_a_tenants_system_texts_take_one_short_rendering_between_them(
    tmp_path, route, scope, renderings
):
    settings = {"tenants": {"a": {"scope": scope}}, "front_end": front_end("qwen3")}
    with contextlib.closing(DeploymentWithoutEngine(tmp_path, **settings)) as server:
        server.front_end.rendered.clear()

        for user in ("ann", "bob"):
            request = body(route, f"{SYSTEM} Help {user}.", SECRET, metadata={"user_id": user})
            server.post("a", request, PATHS[route])

        assert len(server.front_end.rendered) == renderings
        assert SYSTEM not in str(server.front_end.rendered)
        assert bool(server.adapter.stamp.common_tokens) == bool(renderings)


class WithSpecialTokens:
    """Gives each of a template's markers one token, as the model's own tokenizer does."""

    _MARKER = re.compile(r"(<\|[^<>]+>|<[^<>]+\|>|<\w+_of_turn>|<\uff5c[^<>]+>|\[/?[A-Z_]+\])")
    _FIRST = 2**20

    def __init__(self, template):
        self._plain, self._markers = front_end(template), []
        self.tokenizer, self.rendered = self, self._plain.rendered

    async def render(self, route, body):
        return self._again(await self._plain.render(route, body))

    async def tokens(self, route, body):
        return self._again(await self._plain.tokens(route, body))

    def decode(self, tokens):
        return "".join(
            "".join(self._markers[token - self._FIRST] for token in run)
            if is_marker
            else self._plain.tokenizer.decode([*run])
            for is_marker, run in itertools.groupby(tokens, self._FIRST.__le__)
        )

    def _again(self, tokens):
        tokenizer, again = self._plain.tokenizer, []
        for index, piece in enumerate(self._MARKER.split(tokenizer.decode(tokens))):
            if index % 2:
                self._markers += [] if piece in self._markers else [piece]
                again.append(self._FIRST + self._markers.index(piece))
            else:
                again += tokenizer.encode(piece, add_special_tokens=False)
        return again


# The turns of Granite 3 and 4.
GRANITE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
    "<|end_of_text|>\n{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
)
MORE_TEMPLATES = ["llama3", "deepseekv3", "mistral_medium_3_5", "phi3"]
ALL_TEMPLATES = [*TOOLS_FIRST, *WITHOUT_TOOLS, *MORE_TEMPLATES, pytest.param(GRANITE, id="granite")]
# Its last words come again and again.
MANUAL = "".join(f"Berth {number} is for ships of the harbour. " for number in range(20)).strip()
ORDINARY = [MANUAL, f"{MANUAL}\n", f"\n {MANUAL} \n\n", f"{MANUAL} 港口の係員です"]


async def by_both_ways(front_end, route, request):
    """The lengths with and without the shortcut, and whether it rendered the whole system text."""
    sent, tokens = read(PATHS[route], request), await front_end.tokens(PATHS[route], request)
    full = await Renderings(front_end.render).preamble_length(sent, b"scope", tokens)
    front_end.rendered.clear()
    quick = Renderings(front_end.render, front_end.tokenizer.decode)
    length = await quick.preamble_length(sent, b"scope", tokens)
    return length, full, "Berth 0" in str(front_end.rendered)


@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_the_shortcut_finds_the_preamble_without_rendering_the_system_text(template):
    server = WithSpecialTokens(template)
    cases = [("chat", system, None) for system in ORDINARY]
    cases += [(route, MANUAL, TOOL) for route in PATHS]

    for route, system, tool in cases:
        request = body(route, system, [turn("user", SECRET), *LATER_TURNS], tool)
        length, full, fell_back = asyncio.run(by_both_ways(server, route, request))

        assert (length, fell_back) == (full, False), (route, system[-12:], tool)
        assert length > 100


@pytest.mark.parametrize("template", [*ALL_TEMPLATES, MISTRAL])
def test_the_shortcut_agrees_with_the_full_renderings_on_any_text(template):
    plain = front_end(template)
    servers = [plain] if template == MISTRAL else [plain, WithSpecialTokens(template)]
    talk = body("chat", "Be brief.", [turn("user", SECRET), *LATER_TURNS])
    forged = plain.tokenizer.decode(asyncio.run(plain.tokens(PATHS["chat"], talk)))
    odd = ["QXPART0X", "QXPART1X", "0X", "\n", "\n\n", " ", "\t", "\u00a0", "\u2581", "e\u0301"]
    odd += ["🚢", "a" * 300, "1234567" * 40, ".", "/no_think", MANUAL[:300], forged]
    pieces = st.sampled_from(odd + re.findall(WithSpecialTokens._MARKER, forged))
    texts = st.lists(pieces, min_size=1, max_size=4).map("".join)

    @settings(max_examples=25, phases=[Phase.generate])
    @given(st.sampled_from(servers), st.lists(texts, min_size=1, max_size=2), texts, st.booleans())
    def check(server, system, start, has_tool):
        parts = system[0] if len(system) == 1 else [{"type": "text", "text": t} for t in system]
        request = body("chat", parts, start + SECRET, TOOL if has_tool else None)

        length, full, _ = asyncio.run(by_both_ways(server, "chat", request))

        assert length == full

    check()
