"""From a body to its text and back, cuts in a text, and the drafts that are rendered for it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixwall.approvals.bodies import (
    BILLING_BLOCK,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    read,
    texts_of,
    usual_form,
    write,
)
from prefixwall.approvals.drafts import drafts, shape_for
from prefixwall.approvals.text import BLOCK_BYTES, Part, Text
from tests.engines.chat_bodies import PATHS, body, turn

SYSTEM, TOOL, SECRET = "You are the clerk of a harbour.", "find_harbour", "Zebra"
TURNS = [turn("user", "Hello."), turn("assistant", "Yes."), turn("user", "Go on.")]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
routes = pytest.mark.parametrize("route", PATHS)


def sent(route, system=SYSTEM, turns=TURNS, tool=TOOL, **fields):
    return read(PATHS[route], body(route, system, turns, tool, **fields))


def pieces(*texts, type="text"):
    return [{"type": type, "text": text} for text in texts]


def test_a_conversation_is_the_same_text_on_every_api():
    (text,) = {sent(route).text for route in PATHS}

    assert text.system == (("system", SYSTEM),)
    assert [part.kind for part in text.tools] == ["tool", "schema"]
    assert text.conversation == tuple((each["role"], each["content"]) for each in TURNS)


@routes
@pytest.mark.parametrize("source", PATHS)
def test_text_from_any_api_is_written_as_a_client_of_another_would_send_it(source, route):
    expected = {k: v for k, v in body(route, SYSTEM, TURNS, TOOL).items() if "max_" not in k}

    # As JSON, since templates print a tool's keys in their order.
    written = write(sent(source).text, sent(route).form)
    assert json.dumps(written["tools"]) == json.dumps(expected["tools"])
    assert written == expected


CALL = {"id": "1", "type": "function", "function": {"name": TOOL, "arguments": "{}"}}
ODD_BODIES = {
    "pieces": (CHAT, {"messages": [turn("system", pieces("A.", "B.")), turn("user", "Go.")]}),
    "a developer": (CHAT, {"messages": [turn("system", ""), turn("developer", "Be brief.")]}),
    "a late system turn": (CHAT, {"messages": [*TURNS, turn("system", "Now.")]}),
    "a named user": (CHAT, {"messages": [turn("user", "Go.") | {"name": "Ann"}]}),
    "a call": (CHAT, {"messages": [turn("assistant", None) | {"tool_calls": [CALL]}]}),
    "a bare tool": (
        CHAT,
        {"messages": [], "tools": [{"type": "function", "function": {"name": "f"}}]},
    ),
    "a line break in a name": (
        CHAT,
        {"messages": [], "tools": [{"type": "function", "function": {"name": "f\ng"}}]},
    ),
    "documents": (CHAT, {"messages": TURNS, "documents": [{"text": "A map."}]}),
    "arguments": (CHAT, {"messages": TURNS, "chat_template_kwargs": {"thinking": True, "n": "A"}}),
    "system pieces": (MESSAGES, {"system": pieces("A.", "B."), "messages": TURNS}),
    "a tool's use": (
        MESSAGES,
        {
            "messages": [
                turn("assistant", [{"type": "tool_use", "id": "1", "name": "f", "input": {}}])
            ]
        },
    ),
    "a server's tool": (MESSAGES, {"messages": TURNS, "tools": [{"type": "bash_1", "name": "b"}]}),
    "no instructions": (RESPONSES, {"input": [turn("system", "A."), *TURNS]}),
    "output pieces": (
        RESPONSES,
        {"input": [turn("assistant", pieces("A", "B", type="output_text"))]},
    ),
    "an output": (RESPONSES, {"input": [{"type": "function_call_output", "output": "Calm."}]}),
    "tokens": (COMPLETIONS, {"prompt": [0, 12, 3]}),
    "a prompt": (COMPLETIONS, {"prompt": "Once \u241e upon"}),
}


@pytest.mark.parametrize(("route", "request_"), ODD_BODIES.values(), ids=ODD_BODIES)
def test_an_odd_body_is_written_back_as_it_was(route, request_):
    (text,) = texts_of(route, request_)
    form = usual_form(text) if route == COMPLETIONS else read(route, request_).form

    assert write(text, form) == request_
    assert Text.from_stored(json.loads(text.identity())) == text


def test_cache_markers_and_the_billing_block_are_no_part_of_the_text():
    marker = {"cache_control": {"type": "ephemeral"}}
    system = [each | marker for each in pieces(f"{BILLING_BLOCK}: 1f3", SYSTEM)]
    request = body("messages", system, TURNS, TOOL)
    request["tools"][0] |= marker

    assert read(MESSAGES, request).text == sent("messages").text


def test_the_opening_ends_at_the_first_piece_that_is_not_text():
    content = [pieces(SYSTEM)[0] | {"image_url": IMAGE["image_url"]}, IMAGE, *pieces(SECRET)]

    text, form = read(CHAT, {"messages": [turn("system", content), turn("system", SECRET)]})

    assert text.cut == "system"
    assert write(text, form) == {"messages": [turn("system", SYSTEM)]}


@pytest.mark.parametrize(
    ("route", "item"),
    [
        ("chat", turn("user", [*pieces("See:"), IMAGE])),
        ("chat", turn("tool", [{"image_url": "data:,"}])),
        ("messages", turn("user", [{"type": "tool_result", "content": [IMAGE]}])),
        ("responses", {"type": "function_call_output", "output": [IMAGE]}),
    ],
)
def test_the_conversation_ends_before_anything_that_an_engine_would_fetch(route, item):
    written = json.dumps(write(*sent(route, turns=[*TURNS, item, turn("user", SECRET)])))

    assert "Go on." in written
    assert "data:" not in written
    assert SECRET not in written


@routes
@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"note": SECRET, "reasoning_effort": SECRET, "list": [SECRET]}},
        {"reasoning_effort": SECRET, "reasoning": {"effort": "low", "summary": SECRET}},
        {"thinking": {"type": "enabled", "budget_tokens": SECRET}, "add_special_tokens": SECRET},
        {"tool_choice": {"type": "function", "function": {"name": SECRET}}},
        {"documents": [{"text": SECRET}], "chat_template": SECRET, "response_format": SECRET},
    ],
)
def test_a_form_holds_no_free_text(route, fields):
    text, form = sent(route, **fields)

    assert SECRET not in json.dumps(write(text._replace(options=()), form))


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ("", 0),
        ([], 0),
        (None, 0),
        (7, 0),
        ([-1], 0),
        ([True], 0),
        (["a", 1], 0),
        (["a", "", [1]], 2),
    ],
)
def test_a_raw_request_stands_for_each_of_its_prompts(prompt, count):
    assert len(texts_of(COMPLETIONS, {"prompt": prompt})) == count


def test_a_label_in_a_tenants_text_cannot_pass_for_a_second_turn():
    two = Text((Part("system", "A"), Part("developer", "B")))
    forged = Text((Part("system", two.shown(False).partition("\n")[2].removesuffix("\n")),))

    assert forged.stream(False) != two.stream(False)
    assert SYSTEM not in repr(sent("chat"))


NAMES = st.sampled_from(
    [
        "role",
        "content",
        "type",
        "text",
        "name",
        "description",
        "function",
        "parameters",
        "input_schema",
        "output",
        "effort",
        "system",
        "user",
        "assistant",
        "developer",
        "tool",
        "custom",
        "tool_result",
        "low",
        "enabled",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | NAMES | st.just("é\n\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
ODD_TURNS = st.lists(st.fixed_dictionaries({"role": NAMES, "content": JSON}), max_size=3) | JSON
FIELDS = "system instructions tools chat_template_kwargs documents reasoning thinking tool_choice"
ANY_BODIES = st.builds(
    lambda turns, fields: {"messages": turns, "input": turns} | fields,
    ODD_TURNS,
    st.dictionaries(st.sampled_from(FIELDS.split()), JSON, max_size=2),
)


@routes
@settings(max_examples=100)
@given(request_=ANY_BODIES)
def test_a_body_of_any_shape_is_passed_over_or_can_be_drafted(route, request_):
    before = json.dumps(request_)
    if found := read(PATHS[route], request_):
        text, form = found
        for draft in drafts(text, shape_for(text, text)):
            assert isinstance(write(draft, form), dict)
        assert len(text.stream(True)) % BLOCK_BYTES == 0
    assert json.dumps(request_) == before


LONG = read(
    CHAT,
    body("chat", pieces("é€😀 " * 12, "Be brief. " * 9), TURNS)
    | {"tools": [body("chat", "", [], name)["tools"][0] for name in (TOOL, "find_ship")]},
).text


@pytest.mark.parametrize("tools_first", [False, True])
def test_a_cut_at_any_position_is_a_beginning_that_can_be_written(tools_first):
    shown, stream, lengths = LONG.shown(tools_first), LONG.stream(tools_first), []

    for position in range(len(shown) + 1):
        cut = LONG.up_to(position, tools_first)
        kept = cut.shown(tools_first).removesuffix("\n")
        assert shown[:position].startswith(kept)
        assert len(cut.stream(tools_first)) == BLOCK_BYTES or stream.startswith(
            cut.stream(tools_first)
        )
        for route in PATHS:
            for draft in drafts(cut, shape_for(cut, LONG)):
                written = read(PATHS[route], write(draft, sent(route).form)).text
                names = {part.text.split("\n")[0] for part in written.tools if part.kind == "tool"}
                assert names <= {TOOL, "find_ship", "a", "z0"}
        lengths.append(len(kept))

    assert lengths == sorted(lengths)
    assert cut == LONG


@pytest.mark.parametrize("tools_first", [False, True])
def test_the_first_blocks_of_a_text_hold_nothing_from_past_them(tools_first):
    stream = LONG.stream(tools_first)

    for blocks in range(1, len(stream) // BLOCK_BYTES + 1):
        shown = LONG.first_blocks(blocks, tools_first).shown(tools_first).removesuffix("\n")
        assert stream[: blocks * BLOCK_BYTES].decode(errors="ignore").startswith(shown)

    assert LONG.first_blocks(blocks, tools_first) == LONG


@pytest.mark.parametrize(
    ("changes", "open_ended"),
    [
        ({}, {"conversation"}),
        ({"system": f"{SYSTEM} {SECRET}"}, {"system", "conversation"}),
        ({"tool": SECRET}, {"tools", "conversation"}),
        ({"tool": None}, {"conversation"}),
        ({"documents": [{"text": SECRET}]}, {"conversation"}),
    ],
)
def test_drafts_differ_wherever_a_request_leaves_the_text_and_hold_none_of_it(changes, open_ended):
    text = sent("chat").text.opening

    first, second = drafts(text, shape_for(text, sent("chat", turns=SECRET, **changes).text))

    assert {n for n, a, b in zip(Text._fields, first, second, strict=True) if a != b} == open_ended
    assert SECRET not in first.identity() + second.identity()


def test_a_whole_published_request_has_one_draft_which_is_itself():
    text = sent("chat").text

    assert drafts(text, shape_for(text, text)) == [text]
