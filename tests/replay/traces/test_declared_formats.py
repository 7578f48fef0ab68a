"""Each declared format has samples, named after it. All of one kind hold the same requests."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.errors import PrefixWallError
from prefixwall.http.bodies import end_user
from prefixwall.replay.traces.formats import FORMATS
from prefixwall.replay.traces.rendering import load_tokenizer

SAMPLES = Path(__file__).with_name("samples")
# The notes name the format of the records inside these.
ITEMS = {
    "Langfuse traces": "Langfuse observations",
    "CloudWatch subscriptions": "Bedrock invocation logs",
}
# Unlike the default model's, it prints the date, tools and calls.
TEMPLATE = (
    "{{ strftime_now('%Y-%m-%d') }} {{ tools | tojson }}{% for m in messages %}"
    "{{ m.role }}: {{ m.content }} {{ m.tool_call_id }} {{ m.get('tool_calls') | tojson }}\n"
    "{% endfor %}The end of the prompt."
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = copy.deepcopy(load_tokenizer(SMALL_MODEL))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    yield str(folder)
    shutil.rmtree(folder)


def records(name):
    return [json.loads(line) for line in (SAMPLES / f"{name}.jsonl").read_text().splitlines()]


def text_of(found, number):
    return found.reading.decode(memoryview(found.prompts[number].content).cast("I"))


def samples_of(kind):
    return sorted(SAMPLES.glob(kind.name.lower().replace(" ", "-") + ".*"))


def test_every_sample_is_of_a_declared_format():
    assert sorted(SAMPLES.iterdir()) == sorted(one for kind in FORMATS for one in samples_of(kind))


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_each_format_has_samples_that_give_the_same_requests(read, model, kind):
    assert samples_of(kind)
    for sample in samples_of(kind):
        if not kind.prompts:
            with pytest.raises(PrefixWallError, match=f"Skipped 1 record: they are {kind.name}"):
                read(sample)
            continue
        found = read(sample, model=model)
        control = read(records("block-hashes" if kind.hashes else "plain-records"), model=model)
        assert f"Format: {ITEMS.get(kind.name, kind.name)} in" in found.notes
        if kind.hashes:
            assert (found.prompts[0].content, found.seconds) == (control[0].prompt.content, [0, 60])
        elif kind.name == "ShareGPT":
            # It has no tool calls, which the second request needs.
            assert found == control[:1]
        else:
            assert found == control, sample.name
            assert "of the 250 stated in 2 records" in found.notes, sample.name
            assert "Passed over for the prompt" not in found.notes, sample.name


def test_the_control_has_all_its_parts_and_its_own_date(read, model):
    found = read(records("plain-records"), model=model)

    assert (found.tenants, found.users) == (["acme", "bolt"], ["ann", "bob"])
    for part in ("2026-03-02", "about trains", "Reads the timetable", '{"to": "Basel"}', "noon"):
        assert part in text_of(found, 1)


def test_an_offset_from_the_start_is_no_date(read, model):
    record = records("plain-records")[0] | {"timestamp": 5000}

    assert "1970" not in text_of(read([record], model=model), 0)


def test_far_fewer_tokens_than_a_record_states_are_warned_of(read):
    record = {"user": "a", "prompt": list(range(100))}
    near, far = ({**record, "usage": {"prompt_tokens": count}} for count in (130, 1000))

    assert "far fewer" not in read([record, near]).notes
    notes = read([record, near, far]).notes
    assert "we rendered 200 of the 1,130 stated in 2 records" in notes
    assert "far fewer input tokens than the log states: 100 of the 1,000 stated in 1 rec" in notes


def test_a_bedrock_caller_is_its_role_whatever_the_session(read):
    found = read([one | {"requestMetadata": None} for one in records("bedrock-invocation-logs")])

    assert found.tenants == ["arn:aws:sts::000000000000:assumed-role/app"] * 2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"input": {"inputBodyS3Path": "s3://logs/body.json.gz"}}, "keeps large ones in S3"),
        ({"errorCode": "ThrottlingException"}, "marks them as failed"),
        ({"modelId": "stability.sd3-large-v1:0"}, "make images"),
        ({"input": {"inputBodyJson": {"message": "Hi", "chat_history": []}}}, "Cohere"),
    ],
)
def test_bedrock_records_with_no_request_are_counted(read, fields, reason):
    first, second = records("bedrock-invocation-logs")

    found = read([first | fields, second])

    assert found.tenants == ["bolt"]
    assert reason in found.notes


@pytest.mark.parametrize(
    "attributes",
    [
        {"openinference.span.kind": "LLM", "llm.prompts.0.prompt.text": "One two three four"},
        {"openinference.span.kind": "LLM", "llm.prompts": ["One two three four"]},
        {"span_kind": "EMBEDDING", "embedding.embeddings.0.embedding.text": "One two three four"},
    ],
)
def test_openinference_completions_and_embeddings_are_raw_prompts(read, attributes):
    expected = read([{"user": "a", "prompt": "One two three four"}])

    assert read([{"attributes": attributes | {"user.id": "a"}}]) == expected


def test_numbered_messages_keep_their_order_past_ten(read):
    messages = [{"role": "user", "content": f"Turn {number}"} for number in range(12)]
    flat = {
        f"llm.input_messages.{number}.message.{name}": value
        for number, message in enumerate(messages)
        for name, value in message.items()
    }

    found = read([{"user": "a", **dict(sorted(flat.items()))}])

    assert found == read([{"user": "a", "messages": messages}])


def test_an_odd_span_or_item_loses_no_neighbour_and_counts_for_nothing(read):
    export, other = records("opentelemetry")
    export["resourceSpans"][0]["scopeSpans"][0]["spans"].insert(0, {"attributes": 7})
    odd = {"user": "odd", "messages": ["role='user' content='secret'"]}

    found = read([export, other, {"data": [odd, *records("plain-records")]}])

    assert found.tenants == ["acme", "bolt"] * 2
    assert "line 1: span 1: not as OTLP" in found.notes
    assert "line 3: item 1 of its list: each message must be an object" in found.notes
    assert "secret" not in found.notes
    assert "user" not in found.fields["tenant"]


def test_a_system_field_outside_the_request_is_no_system_text(read):
    request = {"user": "a", "messages": [{"role": "user", "content": "Which train goes there?"}]}

    assert read([{"system": "billing", "payload": request}]) == read([request])


@pytest.mark.parametrize(
    "names",
    [
        {"user": "a", "safety_identifier": "a"},
        {"user": "b", "safety_identifier": "a"},
        {"user": 7, "metadata": {"user_id": "c"}},
    ],
)
@pytest.mark.parametrize("holder", ["body", "proxy_server_request"])
def test_the_end_user_has_the_name_that_a_server_gives_it(read, names, holder):
    assert read([{"team_id": "t", holder: {"prompt": [1], **names}}]).users == [end_user(names)]


@pytest.mark.parametrize("field", ["data.tenant", "Kunde #"])
def test_a_flag_takes_the_very_field_that_it_names(read, field):
    record = {"tenant": "no", "Kunde #": "t", "prompt": [9], "data": {"tenant": "t", "prompt": [1]}}

    found = read([record], tenant_field=field, prompt_field="data.prompt")

    assert (found.tenants, found.fields["prompt"]) == (["t"], {"data.prompt": 1})


CHAT = [{"role": "system", "content": "Know trains."}, {"role": "user", "content": "Which one?"}]
TOOL = {"name": "timetable", "description": "Reads it", "parameters": {"type": "object"}}


def generation(attributes, **fields):
    record = {"type": "GENERATION", "userId": "a", "input": CHAT[1:]}
    return record | {"metadata": {"attributes": attributes}} | fields


@pytest.mark.parametrize(
    "attributes",
    [
        {"llm.system": "openai", "llm.input_messages": CHAT},
        {"gen_ai.system": "openai", "gen_ai.prompt": CHAT},
        {
            "llm.system": "anthropic",
            "llm.input_messages": CHAT[1:],
            "input.value": json.dumps({"system": "Know trains."}),
        },
    ],
)
def test_the_provider_of_a_span_is_no_system_text(read, attributes):
    expected = read([{"user": "a", "messages": CHAT}])

    assert read([{"attributes": attributes | {"user.id": "a"}}]) == expected


def test_pydantic_ai_s_tools_are_read(read, model):
    record = generation({"model_request_parameters": json.dumps({"function_tools": [TOOL]})})
    expected = read([{"user": "a", "messages": CHAT[1:], "tools": [TOOL]}], model=model)

    assert read([record], model=model) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gen_ai.system_instructions", [{"type": "text", "content": "Know trains."}]),
        ("gen_ai.tool.definitions", [TOOL]),
    ],
)
def test_system_text_or_tools_that_were_cut_short_are_warned_of(read, name, value):
    whole, cut = (generation({name: json.dumps(value)[:end]}) for end in (None, -8))

    assert "truncated the prompts of 1 record" in read([whole, cut]).notes


def test_failed_generations_are_skipped(read):
    found = read([generation({}, level=level) for level in ("DEFAULT", "WARNING", "ERROR")])

    assert len(found) == 2
    assert "Skipped 1 record: Langfuse marks them as failed." in found.notes


def test_bedrock_s_guarded_text_is_text_and_cloudwatch_s_events_are_records(read):
    body = {"system": [{"guardContent": {"text": {"text": "Know trains."}}}], "messages": CHAT[1:]}
    log = {"identity": {"arn": "a"}, "input": {"inputBodyJson": body}}

    found = read([{"events": [{"message": json.dumps(log)}]}])

    assert found == read([{"user": "a", "messages": CHAT}])


def test_a_cell_may_hold_an_array_as_numpy_prints_it(read):
    found = read(f'user,llm.input_messages\na,"[{CHAT[0]}\n {CHAT[1]}]"\n')

    assert found == read([{"user": "a", "messages": CHAT}])


@pytest.mark.parametrize("stray", [None, 0, "1970-01-01"])
def test_a_request_without_a_date_is_rendered_on_the_day_of_the_one_before(read, model, stray):
    times = ("2026-03-02", "2026-03-02", stray)

    found = read([{"user": "a", "messages": CHAT, "timestamp": one} for one in times], model=model)

    assert text_of(found, 2).startswith("2026-03-02")


@pytest.mark.parametrize(
    "write",
    [
        lambda logs: "".join(f"2026-03-02T09:00:00.000Z {log}\n" for log in logs),
        lambda logs: "@log,@message\n" + "".join(f"group,{quoted(log)}\n" for log in logs),
    ],
    ids=["export to S3", "Logs Insights"],
)
def test_each_way_out_of_cloudwatch_gives_bedrock_s_requests(read, write):
    logs = records("bedrock-invocation-logs")

    assert read(write(map(json.dumps, logs))) == read(logs)


def quoted(cell):
    return '"' + cell.replace('"', '""') + '"'


def test_the_stamp_before_a_line_is_the_time_of_a_record_that_has_none(read):
    record = {"user": "a", "prompt": [1]}

    found = read(f"2026-03-02T09:00:00.123456789Z {json.dumps(record)}")

    assert found == read([record | {"timestamp": "2026-03-02T09:00:00.123456Z"}])


def in_snake_case(export):
    def respell(key):
        return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key[0])

    return json.loads(re.sub(r'(?<!\\)"\w+":', respell, json.dumps(export)))


@pytest.mark.parametrize(
    "rewrite",
    [
        in_snake_case,
        lambda export: {"batches": export["resourceSpans"]},
        lambda export: {"trace": export},
    ],
    ids=["protobuf's names", "Tempo", "Tempo's second API"],
)
def test_other_spellings_of_otlp_give_the_same_requests(read, rewrite):
    exports = records("openinference.otlp")

    assert read(list(map(rewrite, exports))) == read(exports)


RAW = {"user": "a", "prompt": [1]}


@pytest.mark.parametrize(
    "content",
    [
        [{"batches": [RAW | {"resource": "chat"}]}],
        [{"requests": [RAW], "log_events": [{"note": "started"}]}],
        [RAW | {"trace": {"resourceSpans": []}}],
        [RAW | {"trace_id": "t", "local_endpoint": "here", "processes": 4}],
        [RAW | {"input": CHAT[1]}],
        "Export,message\nuser,prompt\na,[1]\n",
    ],
    ids=range(6),
)
def test_a_name_from_another_format_does_not_hide_a_request(read, content):
    assert read(content) == read([RAW])


def test_stamped_lines_inside_a_cell_leave_a_table_a_table(read):
    prompt = 'Explain:\n2026-03-02T09:00:00Z {"level": "error"}'

    assert read(f"user,prompt\na,{quoted(prompt)}\n") == read([RAW | {"prompt": prompt}])


@pytest.mark.parametrize("write", [dict, json.dumps])
def test_an_input_may_be_one_message(read, write):
    assert read([generation({}, input=write(CHAT[1]))]) == read([generation({})])


def test_one_message_gives_way_to_the_whole_chat(read):
    record = generation({"gen_ai.input.messages": CHAT}, input=CHAT[1])

    assert read([record]) == read([{"user": "a", "messages": CHAT}])


@pytest.mark.parametrize("more", [{"role": "engineer"}, {"system": "Know trains."}])
def test_a_template_s_variables_are_no_message(read, more):
    found = read([generation({}), generation({}, input=CHAT[1] | more)])

    assert len(found) == 1
    assert "Skipped 1 record" in found.notes
