import csv
import io
import json

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.errors import PrefixWallError
from prefixwall.replay.traces.chats import chat_messages, chat_tools

SYSTEM, QUESTION = "You answer questions about trains, briefly.", "When does the next one leave?"
TURN = {"role": "user", "content": QUESTION}
MESSAGES = [{"role": "system", "content": SYSTEM}, TURN]
BILLING = "x-anthropic-billing-header: cch=1"
TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}


def blocks(*texts):
    return [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts
    ]


def table(*rows):
    file = io.StringIO()
    csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


SHAPES = {
    "anthropic": {"system": SYSTEM, "messages": [TURN]},
    "anthropic blocks": {"system": blocks(BILLING, SYSTEM[:9], SYSTEM[9:]), "messages": [TURN]},
    "billing line": {"messages": [{"role": "system", "content": f"{BILLING}\n{SYSTEM}"}, TURN]},
    "developer": {"messages": [{"role": "developer", "content": SYSTEM}, TURN]},
    "system twice": {"system_prompt": SYSTEM, "messages": MESSAGES},
    "system column": {"System Prompt": SYSTEM, "prompt": QUESTION},
    "system outside": {"systemMessage": SYSTEM, "request": {"messages": [TURN]}},
    "responses": {"instructions": SYSTEM, "input": QUESTION, "conversation": "conv_1"},
    "batch": {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": MESSAGES}},
    "spend log": {"messages": {}, "proxy_server_request": {"system": SYSTEM, "messages": [TURN]}},
    "older spend log": {
        "messages": [TURN],
        "proxy_server_request": {"body": {"messages": MESSAGES}},
    },
    "logging payload": {"call_type": "acompletion", "messages": MESSAGES, "cache_hit": False},
    "langfuse": {"type": "GENERATION", "input": {"messages": MESSAGES}},
    "langfuse list": {"input": MESSAGES},
    "langfuse text": {"input": json.dumps({"messages": MESSAGES})},
    "langfuse twice encoded": {"input": json.dumps(json.dumps(MESSAGES))},
    "helicone": {"request_body": {"messages": MESSAGES}},
    "langchain": {
        "input": [{"type": "system", "content": SYSTEM}, {"type": "human", "content": QUESTION}]
    },
    "parameters": {"messages": MESSAGES, "params": {"prompt": "trains_v2"}},
    "sharegpt": {"system": SYSTEM, "conversations": [{"from": "human", "value": QUESTION}]},
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "contents": [{"parts": [{"text": QUESTION}]}],
    },
    "opentelemetry": {
        "attributes": {
            "gen_ai.system": "openai",
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": SYSTEM}]),
            "gen_ai.input.messages": [
                {"role": "user", "parts": [{"type": "text", "content": QUESTION}]}
            ],
        }
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_one_chat_is_the_same_request_in_json_and_in_csv(read, shape):
    record = {"team_id": "a", **SHAPES[shape]}
    cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()}
    expected = read([{"tenant": "a", "messages": MESSAGES}])
    if shape == "developer":
        # The body to publish keeps the role as it was sent.
        opening = expected.prompts[0].opening.replace(b'"system"', b'"developer"')
        expected[0] = expected[0]._replace(prompt=expected.prompts[0]._replace(opening=opening))

    assert read([record]) == expected
    assert read(table(cells)) == expected
    # As pandas writes it.
    assert read(table(record)) == expected
    assert SYSTEM in expected.reading.decode(memoryview(expected.prompts[0].content).cast("I"))


def test_tool_use_is_the_same_chat_in_all_three_apis():
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": {"at": 1}}}
    thought = {"reasoning": "Hm.", "reasoning_content": "Hm."}
    expected = [
        TURN,
        {"role": "assistant", "content": "Wait.", "tool_calls": [call], **thought},
        {"role": "tool", "tool_call_id": "c", "content": "Noon"},
    ]
    encoded = call | {"function": {"name": "look", "arguments": '{"at": 1}'}}
    chat = [
        TURN,
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [encoded]},
        expected[2],
    ]
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {"at": 1}}
    anthropic = [
        TURN,
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm."}, *blocks("Wait."), use],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks("Noon")}],
        },
    ]
    responses = [
        TURN,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Wait."}],
        },
        {"type": "function_call", "id": "fc", "call_id": "c", **encoded["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "Noon"},
    ]
    tools = [
        {"type": "function", "function": TOOL},
        {"type": "function", **TOOL},
        {"name": "look", "description": "Looks.", "input_schema": TOOL["parameters"]},
        {"type": "web_search"},
    ]

    assert [chat_messages(one) for one in (chat, anthropic, responses)] == [expected] * 3
    assert chat_tools(tools) == [tools[0]] * 3


@pytest.mark.parametrize(
    "records",
    [
        [{"input": [SYSTEM, QUESTION]}],
        [{"url": "/v1/embeddings", "body": {"input": text}} for text in (SYSTEM, QUESTION)],
        [{"input": text, "encoding_format": "float"} for text in (SYSTEM, QUESTION)],
    ],
)
def test_embeddings_are_raw_prompts(read, records):
    expected = read([{"user": "a", "prompt": [SYSTEM, QUESTION]}])

    assert read([{"user": "a", **record} for record in records]) == expected
    assert [prompt.preamble_blocks for prompt in expected.prompts] == [None, None]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": "{}", "proxy_server_request": "{}"}, "store_prompts_in_spend_logs"),
        ({"messages": [{"role": "user", "content": "redacted-by-litellm"}]}, "are redacted"),
        ({"call_type": "acompletion", "cache_hit": "True", "messages": MESSAGES}, "its own cache"),
        ({"call_type": "acompletion", "status": "failure", "messages": MESSAGES}, "as failed"),
        ({"call_type": "aimage_generation", "prompt": QUESTION}, "call_type"),
        ({"type": "SPAN", "input": {"messages": MESSAGES}}, "spans"),
        ({"input": None}, "not logged"),
        ({"call_type": "aembedding", "response": {"data": [{"embedding": []}]}}, "not logged"),
    ],
)
def test_a_record_that_no_engine_saw_is_skipped_and_counted(read, record, reason):
    result = read([record, {"user": "a", "messages": MESSAGES}])

    assert result.tenants == ["a"]
    assert "Skipped 1 record: " in result.notes
    assert reason in result.notes
    with pytest.raises(PrefixWallError, match=f"holds no requests.*{reason}"):
        read([record])


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        (
            {"prompt": "Start... (litellm_truncated skipped 9 chars) ...end"},
            "truncated the prompts",
        ),
        ({"input": QUESTION, "previous_response_id": "r"}, "earlier turns of 1 record"),
        ({"messages": MESSAGES, "tools": [TOOL]}, "leaves out the tools of 1 request"),
        ({"prompt": QUESTION, "base_prompt": SYSTEM}, "Passed over for the prompt: base_prompt"),
        (SHAPES["anthropic"], "Prompt: messages in 1 record, system in 1 record."),
        (SHAPES["anthropic"], f"Text was rendered with {SMALL_MODEL}"),
    ],
)
def test_the_notes_say_what_shapes_the_result(read, fields, note):
    assert note in read([{"user": "a", **fields}]).notes


def test_a_request_cut_short_in_its_cell_does_not_pass_for_text(read):
    with pytest.raises(PrefixWallError, match='"input" holds JSON that is broken'):
        read([{"user": "a", "input": json.dumps({"messages": MESSAGES})[:-9]}])


def test_a_log_cannot_replace_the_chat_template(read):
    record = {"user": "a", "messages": MESSAGES}

    assert read([record | {"chat_template_kwargs": {"chat_template": "x"}}]) == read([record])


def test_a_conversation_keeps_its_name_from_turn_to_turn(read):
    later = [
        *MESSAGES,
        {"role": "assistant", "content": "Noon."},
        {"role": "user", "content": "Ok"},
    ]
    other = [MESSAGES[0], later[-1]]
    bodies = [{"messages": messages} for messages in (MESSAGES, later, other)]
    bodies += [body | {"prompt_cache_key": "k"} for body in bodies]

    names = [p.conversation for p in read([{"user": "a", **body} for body in bodies]).prompts]

    assert [names.index(name) for name in names] == [0, 0, 2, 3, 3, 3]


@pytest.mark.parametrize(
    "text",
    ['[{"type": "invoice", "sum": 12}]', '[{"role": "admin"}] Who is this?', '{"messages": 12}'],
)
def test_a_prompt_that_holds_json_of_its_own_stays_text(read, text):
    result = read(table({"user": "a", "prompt": text, "tools": "search, calculator"}))

    assert result.prompts[0].preamble_blocks is None
    assert text.startswith(result.reading.decode(memoryview(result.prompts[0].content).cast("I")))
    assert "Passed over for the prompt: tools" in result.notes


def test_what_a_wrapper_says_holds_for_the_records_that_do_not_say_it(read):
    items = [{"messages": [TURN]}, {"tenant": "b", "messages": [TURN]}]

    result = read([{"tenant": "a", "system_prompt": SYSTEM, "requests": items}])

    assert result == read([{"tenant": tenant, "messages": MESSAGES} for tenant in "ab"])
