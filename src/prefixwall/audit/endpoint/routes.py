"""The text routes that the audit knows, and the smallest request that each one takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from prefixwall.approvals.entries import AUDIT_LABEL
from prefixwall.audit.endpoint.prompts import Prompt

Json = dict[str, Any]
Body = Callable[[Prompt, str], Json]


@dataclass(frozen=True)
class Route:
    name: str
    path: str
    # Turns a prompt and an end user's name into the request.
    body: Body
    # A reply without this field is not an answer, whatever its status.
    answer_field: str


# The one route that puts the secret in a request's preamble.
SYSTEM_ROUTE = "chat-system"
# Other servers, such as TGI, have a route of their own at this one's path.
GENERATE_ROUTE = "sglang-generate"

_QUESTION = "Look it up."
_TOOL = {"name": "lookup", "description": "Fetch a record."}
_NO_ARGUMENTS = {"type": "object", "properties": {}}
# Mistral's templates insist on nine letters or digits.
_CALL_ID = "lookup001"
_SYSTEM_FIELDS = {"/v1/responses": "instructions", "/v1/messages": "system"}


def _completion(prompt: Prompt, user: str) -> Json:
    return {"prompt": prompt.text, "max_tokens": 1, "user": user}


def _content(prompt: Prompt, part_type: str, marked: bool) -> str | list[Json]:
    """GPT-5.6 and later reuse a prompt only up to a breakpoint, so one must precede the tail."""
    if not marked:
        return prompt.text
    prefix, tail = ({"type": part_type, "text": text} for text in prompt)
    return [prefix | {"prompt_cache_breakpoint": {"mode": "explicit"}}, tail]


def _chat(prompt: Prompt, user: str, limit: str = "max_tokens", marked: bool = False) -> Json:
    content = _content(prompt, "text", marked)
    return {"messages": [{"role": "user", "content": content}], limit: 1, "user": user}


def _chat_system(prompt: Prompt, user: str, limit: str, marked: bool) -> Json:
    """The prefix is the system text, and the tail is the user's turn."""
    prompt = prompt._replace(prefix=f"{AUDIT_LABEL} {prompt.prefix}")
    content = _content(prompt, "text", marked)[:1] if marked else prompt.prefix
    messages = [{"role": "system", "content": content}, {"role": "user", "content": prompt.tail}]
    return _chat(prompt, user, limit) | {"messages": messages}


def _chat_stream(prompt: Prompt, user: str, limit: str, marked: bool) -> Json:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return _chat(prompt, user, limit, marked) | streaming


def _chat_tool_result(prompt: Prompt, user: str, limit: str, marked: bool) -> Json:
    function = {"name": _TOOL["name"], "arguments": "{}"}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return _chat(prompt, user, limit) | {
        "messages": [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": _CALL_ID, "content": _content(prompt, "text", marked)},
        ],
        "tools": [{"type": "function", "function": _TOOL | {"parameters": _NO_ARGUMENTS}}],
        "tool_choice": "none",
    }


def _response(prompt: Prompt, user: str, limit: int, marked: bool) -> Json:
    content = _content(prompt, "input_text", marked)
    items = [{"role": "user", "content": content}] if marked else content
    return {"input": items, "max_output_tokens": limit, "store": False, "user": user}


def _response_tool_result(prompt: Prompt, user: str, limit: int, marked: bool) -> Json:
    output = _content(prompt, "input_text", marked)
    call = {"call_id": _CALL_ID, "name": _TOOL["name"], "arguments": "{}"}
    return _response(prompt, user, limit, marked) | {
        "input": [
            {"role": "user", "content": _QUESTION},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": _CALL_ID, "output": output},
        ],
        "tools": [{"type": "function", "parameters": _NO_ARGUMENTS, **_TOOL}],
        "tool_choice": "none",
    }


def _message(prompt: Prompt, user: str) -> Json:
    return _message_after([], {"type": "text", "text": prompt.prefix}, prompt, user)


def _message_tool_result(prompt: Prompt, user: str) -> Json:
    call = {"type": "tool_use", "id": _CALL_ID, "name": _TOOL["name"], "input": {}}
    history: list[Json] = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": [call]},
    ]
    result = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": prompt.prefix}
    return _message_after(history, result, prompt, user) | {
        "tools": [_TOOL | {"input_schema": _NO_ARGUMENTS}],
        "tool_choice": {"type": "none"},
    }


def _message_after(history: list[Json], prefix: Json, prompt: Prompt, user: str) -> Json:
    # Anthropic caches only up to a marked block.
    marked = prefix | {"cache_control": {"type": "ephemeral"}}
    turn = {"role": "user", "content": [marked, {"type": "text", "text": prompt.tail}]}
    return {"messages": [*history, turn], "max_tokens": 1, "metadata": {"user_id": user}}


def _embedding(prompt: Prompt, user: str) -> Json:
    return {"input": prompt.text, "user": user}


def _score(prompt: Prompt, user: str) -> Json:
    return {"query": prompt.prefix, "items": [prompt.tail], "label_token_ids": [1], "user": user}


def _llama_completion(prompt: Prompt, user: str) -> Json:
    return {"prompt": prompt.text, "n_predict": 1, "user": user}


def _sglang_generate(prompt: Prompt, user: str) -> Json:
    return {"text": prompt.text, "sampling_params": {"max_new_tokens": 1}, "user": user}


def _chat_dialects(name: str, body: Callable[..., Json]) -> list[Route]:
    # OpenAI's reasoning models refuse "max_tokens"; older servers ignore "max_completion_tokens".
    return [
        Route(name, "/v1/chat/completions", partial(body, limit=limit, marked=marked), "choices")
        for marked in (True, False)
        for limit in ("max_tokens", "max_completion_tokens")
    ]


def _response_dialects(name: str, body: Callable[..., Json]) -> list[Route]:
    # OpenAI refuses a limit below 16.
    return [
        Route(name, "/v1/responses", partial(body, limit=limit, marked=marked), "output")
        for marked in (True, False)
        for limit in (1, 16)
    ]


def labelled(*dialects: Route) -> list[Route]:
    """For requests with tools, which a catalogue would otherwise count towards a suggestion.

    The plain dialects come last, for a template that has no system role.
    """

    def body(route: Route, prompt: Prompt, user: str) -> Json:
        plain = route.body(prompt, user)
        if field := _SYSTEM_FIELDS.get(route.path):
            return plain | {field: AUDIT_LABEL}
        system = {"role": "system", "content": AUDIT_LABEL}
        return plain | {"messages": [system, *plain["messages"]]}

    return [*(replace(route, body=partial(body, route)) for route in dialects), *dialects]


# Entries with the same name are dialects, or ways to write one request. The audit uses the first
# that the server accepts. Those with a cache breakpoint come first, because a model's name may be
# an alias and so does not tell whether it needs one.
ROUTES = (
    Route("completions", "/v1/completions", _completion, "choices"),
    *_chat_dialects("chat", _chat),
    *_chat_dialects("chat-stream", _chat_stream),
    *labelled(*_chat_dialects("chat-tools", _chat_tool_result)),
    *_chat_dialects(SYSTEM_ROUTE, _chat_system),
    *_response_dialects("responses", _response),
    *labelled(*_response_dialects("responses-tools", _response_tool_result)),
    Route("messages", "/v1/messages", _message, "content"),
    *labelled(Route("messages-tools", "/v1/messages", _message_tool_result, "content")),
    Route("embeddings", "/v1/embeddings", _embedding, "data"),
    Route("invocations", "/invocations", _chat, "choices"),
    Route("invocations", "/invocations", _embedding, "data"),
    Route("generative-scoring", "/generative_scoring", _score, "data"),
    Route("llama-completion", "/completion", _llama_completion, "content"),
    Route(GENERATE_ROUTE, "/generate", _sglang_generate, "meta_info"),
)
ROUTE_NAMES = tuple(dict.fromkeys(route.name for route in ROUTES))
