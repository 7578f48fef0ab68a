import random

import pytest

from prefixwall.approvals.bodies import CHAT, COMPLETIONS, MESSAGES, RESPONSES, texts_of
from prefixwall.approvals.text import Part, Text
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.folder.entry_file import Approval, dump, load
from testbed.hostile_text import HIDING

SCHEMA = {"type": "object", "properties": {"z": {"maximum": 1e20}, "a": {"title": 'é "\n\\'}}}
TOOL = {"name": "find", "description": "Finds.\nFast."}
PIECES = [{"type": "text", "text": "One\n"}, {"type": "text", "text": "Two"}]
CALL = {"type": "tool_use", "id": "1", "name": "find", "input": {"a": 1}}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "system", "content": PIECES},
            {"role": "developer", "content": ""},
            {"role": "user", "content": PIECES},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
            {"role": "system", "content": "Go on"},
        ],
        "tools": [
            {"type": "function", "function": TOOL | {"parameters": SCHEMA, "strict": True}},
            {"type": "function", "function": {"name": "bare"}},
        ],
        "documents": [{"text": "A page"}],
        "chat_template_kwargs": {"persona": "Ada"},
    },
    MESSAGES: {
        "system": "Be brief",
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [CALL]}],
        "tools": [TOOL | {"input_schema": SCHEMA}, {"type": "bash_20250124", "name": "bash"}],
    },
    RESPONSES: {
        "instructions": "Be brief",
        "input": [{"type": "function_call_output", "call_id": "1", "output": "Done"}],
        "tools": [{"type": "web_search"}, {"type": "function", **TOOL, "parameters": SCHEMA}],
    },
    COMPLETIONS: {"prompt": ["Once upon\na time", [1, 2, 3]]},
}


@pytest.mark.parametrize("route", BODIES)
def test_a_text_and_each_cut_of_it_come_back_exactly(route):
    texts = texts_of(route, BODIES[route])
    cuts = {
        text.up_to(position, tools_first)
        for text in texts
        for tools_first in (False, True)
        for position in range(len(text.shown(tools_first)) + 1)
    }

    assert texts
    assert cuts.issuperset(texts)
    for cut in cuts:
        if not cut.is_empty:
            approval = Approval(cut, 'a "name"', ("sql-*", "b"))
            assert load(dump(approval)) == approval


def test_any_characters_come_back_also_from_an_editor_that_trims_lines():
    chance, hiding = random.Random(0), HIDING.replace("\ud800", "")
    for number in range(600):
        alphabet = [*"\n\n\n \"\"''\\xa字", "'''", '"""', *(hiding + "\t" if number % 2 else "")]
        text = Text((Part("system", "".join(chance.choices(alphabet, k=chance.randrange(9)))),))

        file = dump(Approval(text))

        assert not set(file) & set(hiding)
        assert load("\r\n".join(line.rstrip() for line in file.split("\n"))).text == text


def test_a_file_reads_as_the_prompt_does():
    tool = TOOL | {"input_schema": {"type": "object"}}
    (text,) = texts_of(MESSAGES, {"system": 'Say "hi".\nUse C:\\.', "tools": [tool]})

    assert dump(Approval(text, only=("sql-*",))).splitlines() == [
        'only = ["sql-*"]',
        "",
        "[[system]]",
        *("text = '''", 'Say "hi".', "Use C:\\.'''"),
        "",
        "[[tools]]",
        'name = "find"',
        *("description = '''", "Finds.", "Fast.'''"),
        *("schema = '''", "{", '  "parameters": {', '    "type": "object"', "  }", "}'''"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "it has no"),
        ("system = 'Hi", "not valid TOML"),
        ("group = 'acme'\nsystem = [{text = 'Hi'}]", "unknown field `group`"),
        ("[[system]]\ntext = 'Hi'\nonly = ['a']", "unknown field `only`"),
        ("only = []\nsystem = [{text = 'Hi'}]", "length >= 1"),
        ("only = ['a b']\nsystem = [{text = 'Hi'}]", "Each pattern"),
        ("system = [{text = 'Hi', role = 'more'}]", "must follow"),
        ("system = [{text = 'Hi'}]\nconversation = [{role = 'prompt', text = 'Hi'}]", "alone"),
        ("conversation = [{role = 'tokens', text = '1 -2'}]", "whole numbers"),
        ("tools = [{description = 'Finds'}]", "needs either a name"),
        ("tools = [{name = 'a', schema = '{'}]", "not JSON"),
        ("tools = [{name = 'a', schema = '{\"name\": \"b\"}'}]", "has name"),
        ("options = '{\"chat_template\": \"x\"}'\nsystem = [{text = 'Hi'}]", "options holds only"),
        (
            "[[conversation]]\napi = '/v1/messages'\n"
            'json = \'{"role": "user", "content": [{"type": "image"}]}\'',
            "holds media",
        ),
    ],
)
def test_what_no_request_could_say_is_refused(source, message):
    with pytest.raises(PrefixWallError, match=message):
        load(source)
