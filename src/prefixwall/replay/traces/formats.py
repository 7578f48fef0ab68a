"""The formats that a record may have: how each is recognised, and where its parts lie.

To add one, declare how it differs from a plain record, list it in `FORMATS`, and put a sample
in tests/replay/traces/samples/.
"""

# The defaults below are tuples, which no format can change.
# ruff: noqa: RUF009

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prefixwall.replay.traces import names
from prefixwall.replay.traces.fields import Paths, at, decoded
from prefixwall.replay.traces.model import is_null

# Holds if, for each entry, a field on its paths passes its test.
Condition = dict[Paths, Callable[[Any], object]]

# The record, the object around the list that it came in, and the service that made a span.
_OUTER = ". wrapper resource"
_PARAMETERS = "model_parameters extra_body config"
_IN_REQUEST = "$ $.metadata $.litellm_metadata $.headers $.extra_body $.config"
_AROUND_BODY = "request request.metadata request.headers req req.headers"
_ANYWHERE = f"{_OUTER} {names.ANNEXES} {_PARAMETERS} {_IN_REQUEST} {_AROUND_BODY}"
_OBSERVATION_KEYS = ("traceId", "trace_id", "startTime", "start_time")
_RESPONSES = ". response response.body output model_output full_response"


def _widest(places: str, *kinds: str) -> Paths:
    return sum((at(places, kind) for kind in kinds or names.SENDERS.values()), ())


def _has(paths: Paths) -> Condition:
    return {paths: lambda value: not is_null(value)}


def _lists(paths: Paths) -> Condition:
    """The field exists, if only as an empty column."""
    return {paths: lambda value: True}


def _is(paths: Paths, pattern: str) -> Condition:
    compiled = re.compile(pattern)
    return {paths: lambda value: compiled.fullmatch(str(value))}


def _is_list(value: object) -> bool:
    return isinstance(value, list) or str(value).lstrip().startswith("[")


def _are_observations(value: object) -> bool:
    """A list of traces has only their ids there."""
    items = decoded(value)
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and not first.keys().isdisjoint(_OBSERVATION_KEYS)


def _usage(places: str, *sums: str) -> tuple[Paths, ...]:
    return tuple(at(place, addends) for place in places.split() for addends in sums)


_API_USAGE = _usage(
    _RESPONSES,
    "usage.prompt_tokens",
    "prompt_tokens",
    "input_tokens",
    # Anthropic leaves cached tokens out of its count.
    "usage.input_tokens usage.cache_read_input_tokens usage.cache_creation_input_tokens",
    "usage_metadata.prompt_token_count",
)


@dataclass(frozen=True, eq=False)
class Format:
    """Of several paths, the first that a record fills counts. The defaults are a plain record's."""

    name: str
    # A record has this format if it meets any of these.
    marks: tuple[Condition, ...] = ()
    # Which records no model saw. Each reason completes "Skipped 3 records: ".
    skips: dict[str, Condition] = field(default_factory=dict)
    # A list of further records, which inherit this one's fields under `wrapper`.
    items: Paths = ()
    hashes: Paths = ()
    # A request as it was sent comes first: a copy of its messages outside lacks its other fields.
    prompts: Paths = at(f"{names.REQUESTS} req input .", f"{names.CONVERSATIONS} {names.PROMPTS}")
    # Further prompts, for rows of a table.
    columns: Paths = at(".", names.PROMPT_COLUMNS)
    # Why a record with no prompt is skipped. None if it should have had one.
    without_prompt: str | None = None
    systems: Paths = (
        at("$", f"system_prompt system {names.SYSTEMS} config.system_instruction")
        + at(f"{_OUTER} request", names.SYSTEMS)
        + at("wrapper", "system")
    )
    tools: Paths = at(f"$ $.config {_OUTER} request metadata {_PARAMETERS}", names.TOOLS)
    models: Paths = at(f"$ {_OUTER} request", names.MODELS)
    tenants: Paths = _widest(_ANYWHERE)
    # Whether sessions may stand for tenants unasked, since the format names none.
    is_anonymous: bool = False
    # The end user: as a proxy named it; else all that the request names, together; else another.
    proxy_users: Paths = _widest(_ANYWHERE, "x-prefixwall-user", names.END_USER)
    request_users: Paths = at("$", "safety_identifier user metadata.user_id")
    users: Paths = _widest(
        _ANYWHERE, "safety_identifier", "user", "user_id request_user_id username user_email"
    )
    # Where fields such as `timestamp` lie, and the unit of their numbers if the format has one.
    time_places: str = ". metadata properties $ $.metadata request wrapper"
    time_unit: str | None = None
    # The ways in which a record may state its input tokens. The fields of each add up.
    input_tokens: tuple[Paths, ...] = _API_USAGE
    # Where a flag's field is looked for, and fields that were passed over.
    places: str = _ANYWHERE


PLAIN = Format("plain records", marks=({},))

_HASH_IDS = at(".", "hash_ids")
BLOCK_HASHES = Format("block hashes", marks=(_has(_HASH_IDS),), hashes=_HASH_IDS)
SHADOW_TRACE = Format(
    "shadow trace",
    marks=(_has(_HASH_IDS) | _lists(at(".", "sharing namespace")),),
    hashes=_HASH_IDS,
)
BAILIAN = Format(
    "Qwen Bailian",
    marks=(_has(_HASH_IDS) | _lists(at(".", "chat_id")) | _lists(at(".", "parent_chat_id")),),
    hashes=_HASH_IDS,
    is_anonymous=True,
    time_unit="s",
)

_SHAREGPT = Format(
    "ShareGPT",
    # The Responses API has a "conversation" that only names a stored one.
    marks=({at(".", names.CONVERSATIONS): _is_list},),
    is_anonymous=True,
)

_SENT = "proxy_server_request proxy_server_request.body"
_SENT_METADATA = "proxy_server_request.metadata proxy_server_request.litellm_metadata"
_LITELLM_OWN = ". metadata litellm_metadata wrapper"
_LITELLM = Format(
    "LiteLLM",
    marks=(_lists(at(".", "call_type proxy_server_request") + at(_SENT, names.PROMPTS)),),
    skips={
        "LiteLLM answered them from its own cache": _is(at(".", "cache_hit"), "(?i)true"),
        "LiteLLM marks them as failed": _is(at(".", "status"), "(?i)failure"),
        "their call_type is no chat, completion or embedding": _is(
            at(".", "call_type"),
            ".*(image|speech|transcription|moderation|rerank|search|mcp|video).*",
        ),
    },
    without_prompt=(
        "their prompts are empty or were not logged (LiteLLM needs store_prompts_in_spend_logs)"
    ),
    # Of what the client sent, LiteLLM checks only the key. The organisation is often the operator.
    tenants=(
        _widest(_LITELLM_OWN, names.TENANT, names.TEAM)
        + at(_SENT_METADATA, "user_api_key_team_id user_api_key_team_alias")
        + at(".", names.USER)
        + at(f"{_LITELLM_OWN} {_SENT_METADATA}", "user_api_key_user_id")
        + _widest(_ANYWHERE, names.KEY, names.END_USER, names.USER, names.SESSION)
    ),
    # Its own `user` owns the key, and never reaches the server.
    proxy_users=at(_ANYWHERE, "x-prefixwall-user"),
    request_users=at(f"{_SENT} model_parameters", "safety_identifier user metadata.user_id"),
    users=at(_ANYWHERE, names.END_USER) + at("metadata litellm_metadata", "user user_id"),
)

_HELICONE = Format(
    "Helicone",
    marks=(_lists(at(".", "request_created_at")),),
    # The organisation is the operator's own.
    tenants=_widest(_ANYWHERE, *(n for n in names.SENDERS.values() if n != names.ORGANISATION)),
)

# CloudWatch has each record under `message`.
_LOG, _INPUT = ". message", "input message.input"
_BEDROCK = Format(
    "Bedrock invocation logs",
    marks=(
        _is(at(_LOG, "schemaType"), "ModelInvocationLog"),
        _lists(at(_INPUT, "inputBodyJson inputBodyS3Path inputBodyJson.messages")),
    ),
    skips={
        "Bedrock marks them as failed": _has(at(_LOG, "errorCode")),
        "their models make images or video, or rerank": _is(
            at(_LOG, "modelId"), r".*(stability\.|image-generator|nova-canvas|nova-reel|rerank).*"
        ),
    },
    prompts=at(
        "input.inputBodyJson message.input.inputBodyJson", "messages input prompt inputText texts"
    ),
    columns=(),
    without_prompt=(
        "Bedrock logged no body, or one that we do not read, such as Cohere's own chat. It keeps "
        "large ones in S3, so the longest prompts may be missing: put each object that "
        "inputBodyS3Path names in inputBodyJson"
    ),
    models=at(_LOG, "modelId"),
    # `accountId` is the operator's own.
    tenants=(
        _widest(
            "requestMetadata message.requestMetadata", names.TENANT, names.TEAM, names.ORGANISATION
        )
        + at(_LOG, "identity.arn")
    ),
    users=at("requestMetadata message.requestMetadata", f"{names.END_USER} {names.USER}"),
    time_places=f"{PLAIN.time_places} message",
    input_tokens=_usage(
        _INPUT, "inputTokenCount cacheReadInputTokenCount cacheWriteInputTokenCount"
    ),
    places=f"{_LOG} requestMetadata message.requestMetadata {_IN_REQUEST}",
)
_MESSAGE_TYPE, _EVENTS = at(".", "messageType"), at(".", "logEvents")
_CLOUDWATCH = Format(
    "CloudWatch subscriptions",
    marks=(
        _is(_MESSAGE_TYPE, "DATA_MESSAGE") | {_EVENTS: lambda one: one and isinstance(one, list)},
    ),
    items=_EVENTS,
)

# A span's attributes: OpenTelemetry's, OpenInference's, OpenLLMetry's and the Vercel AI SDK's.
_SPAN_SYSTEMS = "gen_ai.system_instructions llm.invocation_parameters.system"
_SPAN_TOOLS = (
    "gen_ai.tool.definitions llm.tools llm.invocation_parameters.tools llm.request.functions "
    "ai.prompt.tools model_request_parameters.function_tools"
)
_SPAN_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
# An agent's span repeats the messages of the calls inside it, which would pass for hits.
_AROUND = "they are spans around a generation, and no calls to a model"
_OPERATION, _KIND = at(".", "gen_ai.operation.name"), at(".", "openinference.span.kind span_kind")
_OUTER_OPERATIONS = "create_agent|invoke_agent|invoke_workflow|execute_tool|retrieval"
_OUTER_KINDS = "chain|retriever|reranker|tool|agent|guardrail|evaluator|prompt|unknown"


def _spans(name: str, *marks: Condition) -> Format:
    """Tracers mix these conventions in one span, so the two formats differ only in their marks."""
    return Format(
        name,
        marks,
        skips={
            "they are spans that failed": _is(
                at(".", "status.code status.status_code"), "2|(STATUS_CODE_)?ERROR"
            ),
            _AROUND: _is(_OPERATION + _KIND, f"(?i){_OUTER_OPERATIONS}|{_OUTER_KINDS}"),
        },
        prompts=(
            at(".", "gen_ai.input.messages llm.input_messages gen_ai.prompt")
            + at("input.value langfuse.observation.input", names.PROMPTS)
            + at(".", "llm.prompts embedding.embeddings input.value langfuse.observation.input")
            + at(".", names.PROMPTS)
        ),
        columns=(),
        without_prompt="they are calls to a model with no messages. Have your tracer record them",
        systems=at(".", _SPAN_SYSTEMS) + PLAIN.systems + at("input.value", "system instructions"),
        tools=at(".", _SPAN_TOOLS) + PLAIN.tools + at("input.value", names.TOOLS),
        models=at(".", "gen_ai.request.model llm.model_name embedding.model_name") + PLAIN.models,
        input_tokens=_usage(".", *_SPAN_TOKENS),
    )


_OPENINFERENCE = _spans(
    "OpenInference",
    _has(at(".", "openinference.span.kind llm.input_messages")),
    _is(_KIND, f"(?i)llm|embedding|{_OUTER_KINDS}"),
)
_OPENTELEMETRY = _spans(
    "OpenTelemetry",
    _has(_OPERATION + at(".", "gen_ai.input.messages gen_ai.prompt gen_ai.request.model")),
    _is(at(".", "langfuse.observation.type"), "(?i)generation|embedding"),
)

_TYPE = at(".", "type")
_NOT_GENERATIONS = "SPAN|EVENT|AGENT|TOOL|CHAIN|RETRIEVER|EVALUATOR|GUARDRAIL"
# What came through OpenTelemetry keeps its attributes under `metadata`.
_LANGFUSE_PLACES = (
    f"{_ANYWHERE} metadata.resourceAttributes wrapper.metadata wrapper.trace wrapper.trace.metadata"
)
_LANGFUSE = Format(
    "Langfuse observations",
    marks=(
        _is(_TYPE, f"GENERATION|EMBEDDING|{_NOT_GENERATIONS}"),
        # Other logs use most of these words, in lower case, for real requests.
        _is(_TYPE, f"(?i)generation|embedding|{_NOT_GENERATIONS}")
        | _has(at(".", "trace_id"))
        | _lists(at(".", "input")),
    ),
    skips={
        _AROUND: _is(
            _TYPE + at("metadata", "gen_ai.operation.name"),
            f"(?i){_NOT_GENERATIONS}|{_OUTER_OPERATIONS}",
        ),
        "Langfuse marks them as failed": _is(at(".", "level"), "ERROR"),
    },
    prompts=PLAIN.prompts
    + at("metadata", "gen_ai.input.messages llm.input_messages gen_ai.prompt"),
    without_prompt="their prompts are empty or were not logged as messages or text",
    systems=PLAIN.systems + at("metadata", _SPAN_SYSTEMS) + at("model_parameters", "system"),
    tools=PLAIN.tools + at("metadata", _SPAN_TOOLS) + at(".", "tool_definitions"),
    tenants=_widest(_LANGFUSE_PLACES),
    users=PLAIN.users + at(_LANGFUSE_PLACES, "user_id"),
    input_tokens=(
        *_usage(".", "usage.input", "usage.prompt_tokens", "prompt_tokens", "input_usage"),
        *_usage(
            "usage_details",
            "input input_cached_tokens input_cache_read input_cache_creation "
            "cache_read_input_tokens cache_creation_input_tokens",
        ),
        *_usage("metadata", *_SPAN_TOKENS),
    ),
    places=_LANGFUSE_PLACES,
)
_OBSERVATIONS = at(". trace", "observations")
_LANGFUSE_TRACE = Format(
    "Langfuse traces",
    marks=({_OBSERVATIONS: _are_observations},),
    items=_OBSERVATIONS,
)


def _unread(name: str, *marks: Condition) -> Format:
    return Format(name, marks, prompts=(), columns=(), without_prompt=f"they are {name}")


# A record has the first of these whose marks it meets.
FORMATS = (
    BAILIAN,
    SHADOW_TRACE,
    BLOCK_HASHES,
    _LITELLM,
    _BEDROCK,
    _CLOUDWATCH,
    _HELICONE,
    _LANGFUSE_TRACE,
    _LANGFUSE,
    _OPENINFERENCE,
    _OPENTELEMETRY,
    _SHAREGPT,
    _unread("Langfuse scores", _lists(at(".", "observation_id")) | _has(at(".", "data_type"))),
    _unread("CloudWatch control messages", _is(_MESSAGE_TYPE, "CONTROL_MESSAGE")),
    _unread("OTLP metrics or logs", _lists(at(".", "resourceMetrics resourceLogs"))),
    _unread(
        "Jaeger or Zipkin spans",
        _lists(at(".", "trace_id")) | _lists(at(".", "spans")) | _lists(at(".", "processes")),
        _lists(at(".", "trace_id")) | _lists(at(".", "tags")) | _lists(at(".", "local_endpoint")),
    ),
    _unread(
        "spans of something other than a call to a model",
        _lists(at(".", "span_id context.span_id"))
        | _lists(at(".", "start_time start_time_unix_nano"))
        | _lists(at(".", "attributes")),
    ),
    PLAIN,
)
