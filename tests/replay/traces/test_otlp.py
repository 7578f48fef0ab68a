"""The exports are written by OpenTelemetry's own SDK and encoder."""

import json
import re

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from prefixwall.errors import PrefixWallError

SECONDS = 1_790_000_000
SYSTEM, QUESTION = "You answer questions about trains.", "When is the next one to Basel?"
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
STRUCTURED = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.temperature": 0.5,
    "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
    "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": QUESTION}]}],
}
AS_TEXT = {k: json.dumps(v) if isinstance(v, list) else v for k, v in STRUCTURED.items()}
CALL = AS_TEXT | {"tenant.id": "a"}


def export(*attributes, resource=None):
    spans = [
        ReadableSpan(
            "span",
            SpanContext(1, number + 1, is_remote=False),
            resource=Resource(resource or {"service.name": "app"}),
            attributes=each,
            start_time=(SECONDS + number) * 10**9,
        )
        for number, each in enumerate(attributes)
    ]
    return MessageToDict(encode_spans(spans))


def first_span(export):
    return export["resourceSpans"][0]["scopeSpans"][0]["spans"][0]


@pytest.mark.parametrize("attributes", [STRUCTURED, AS_TEXT], ids=["structured", "text"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_span_is_the_same_request_as_a_plain_record(read, attributes, indent):
    expected = read([{"user": "7", "timestamp": SECONDS, "messages": MESSAGES}])

    assert read(json.dumps(export(attributes | {"user.id": 7}), indent=indent)) == expected


@pytest.mark.parametrize("attribute", ["user.id", "enduser.id"])
def test_a_span_names_its_user(read, attribute):
    assert read([export(CALL | {attribute: "ann"})]).users == ["ann"]


def test_each_line_is_an_export_and_a_span_overrides_its_resource(read):
    resource = {"tenant": "b"}

    found = read([export(CALL, AS_TEXT, resource=resource), export(CALL)])

    assert found.tenants == ["a", "b", "a"]
    assert found.seconds == [SECONDS, SECONDS + 1, SECONDS]
    assert found.fields["tenant"] == {"attributes.tenant.id": 2, "resource.attributes.tenant": 1}
    assert "Passed over" not in found.notes


@pytest.mark.parametrize(
    "kind", [{"gen_ai.operation.name": "invoke_agent"}, {"openinference.span.kind": "prompt"}]
)
def test_a_span_that_repeats_the_messages_of_a_call_inside_it_is_skipped(read, kind):
    nested = read([export(CALL | kind, CALL)])
    flat = read([{"attributes": CALL | kind}, {"attributes": CALL}])

    for found in (nested, flat):
        assert len(found) == 1
        assert "Skipped 1 record: they are spans around a generation" in found.notes


@pytest.mark.parametrize(
    "record",
    [
        {"tenant": "a", "messages": MESSAGES, "metadata": {"openinference.span.kind": "AGENT"}},
        {"agent": {"gen_ai.operation.name": "invoke_agent"}, "data": [{"attributes": CALL}]},
    ],
)
def test_a_call_that_only_mentions_its_agent_is_read(read, record):
    assert read([record]).tenants == ["a"]


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"request.body": json.dumps({"messages": MESSAGES}), "tenant.id": "a"},
        {"openinference.span.kind": "CHAIN", "input.value": '{"messages": [{"role": "us'},
        {"langfuse.observation.type": "span", "input.value": QUESTION},
        {"messages": 3},
    ],
)
def test_other_spans_are_skipped_whatever_they_hold(read, other):
    found = read([export(other, CALL)])

    assert len(found) == 1
    assert re.search("Skipped 1 record: they are spans (around|of something other)", found.notes)


def test_an_openinference_call_is_read_from_its_input(read):
    call = {"openinference.span.kind": "LLM", "input.value": json.dumps({"messages": MESSAGES})}

    assert read([export(call | {"tenant.id": "a"})]) == read([export(CALL)])


@pytest.mark.parametrize("sign", ["gen_ai.operation.name", "gen_ai.request.model"])
def test_calls_whose_prompts_cannot_be_read_are_counted_apart(read, sign):
    call = {sign: "chat", "gen_ai.usage.input_tokens": 9}

    with pytest.raises(PrefixWallError, match=r"no requests.*2 records: they are calls to a model"):
        read([export(call, call, {})])


def test_failed_spans_metrics_and_nulls_add_no_request(read):
    failed, empty = export(CALL), export({})
    first_span(failed)["status"] = {"code": 2}
    first_span(empty)["attributes"] = None

    found = read([failed, empty, {"resourceMetrics": []}, {"resourceSpans": None}, export(CALL)])

    assert len(found) == 1
    assert "spans that failed" in found.notes
    assert "OTLP metrics or logs" in found.notes


def test_a_time_of_zero_is_no_time(read):
    spans = export(CALL, CALL)
    first_span(spans)["startTimeUnixNano"] = "0"

    assert read([spans]).seconds == [None, SECONDS + 1]


@pytest.mark.parametrize("prefix", ["", "resource.attributes."])
def test_flags_name_attributes(read, prefix):
    flags = {"tenant_field": f"{prefix}service.name", "prompt_field": "gen_ai.input.messages"}

    found = read([export(CALL, {})], **flags)

    assert found.tenants == ["app"]
    assert found.prompts == read([export(CALL)]).prompts


def test_a_call_with_no_tenant_is_refused_with_its_place(read):
    with pytest.raises(PrefixWallError, match=r"line 1: span 2: no tenant field"):
        read([export(CALL, AS_TEXT)])


def test_a_broken_export_is_refused_without_being_quoted(read):
    broken = export(CALL)
    first_span(broken)["attributes"][0]["value"] = QUESTION

    with pytest.raises(PrefixWallError, match="not as OTLP defines an export") as refusal:
        read([broken])

    assert "Basel" not in str(refusal.value)
