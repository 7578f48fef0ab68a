"""Requests whose secret is a JSON schema, which the server has to compile to a grammar."""

from collections.abc import Callable
from functools import partial

from prefixwall.audit.endpoint.prompts import Prompt
from prefixwall.audit.endpoint.routes import Body, Json, Route, labelled

SCHEMA_CHECK, TOOL_CHECK = GRAMMAR_NAMES = ("grammar", "tool-grammar")

_WORD_LETTERS = 6
# A prompt's prefix becomes one property for each word's worth of its letters.
SECRET_LETTERS = 6 * _WORD_LETTERS


def _object(properties: Json) -> Json:
    """In the form that strict mode requires."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _schema(prompt: Prompt) -> Json:
    """Each pattern is new, and slow to compile since much of a vocabulary fits it."""
    letters = prompt.prefix.replace(" ", "")
    words = (letters[at : at + _WORD_LETTERS] for at in range(0, len(letters), _WORD_LETTERS))
    return _object({w: {"type": "string", "pattern": f"^{w}[a-zA-Z ]{{1,8}}$"} for w in words})


def _tools(prompt: Prompt, companion: str) -> dict[str, Json]:
    return {companion: _object({}), "lookup": _schema(prompt)}


def _turn(prompt: Prompt, limit: str = "max_tokens") -> Json:
    return {"messages": [{"role": "user", "content": prompt.tail}], limit: 1}


def _chat_schema(prompt: Prompt, user: str, limit: str) -> Json:
    schema = {"name": "record", "strict": True, "schema": _schema(prompt)}
    output = {"type": "json_schema", "json_schema": schema}
    return _turn(prompt, limit) | {"response_format": output, "user": user}


def _chat_tool(prompt: Prompt, user: str, limit: str, companion: str) -> Json:
    tools = [
        {"type": "function", "function": {"name": name, "strict": True, "parameters": schema}}
        for name, schema in _tools(prompt, companion).items()
    ]
    return _turn(prompt, limit) | {"tools": tools, "tool_choice": "required", "user": user}


def _message_schema(prompt: Prompt, user: str) -> Json:
    output = {"format": {"type": "json_schema", "schema": _schema(prompt)}}
    return _turn(prompt) | {"output_config": output, "metadata": {"user_id": user}}


def _message_tool(prompt: Prompt, user: str, companion: str) -> Json:
    tools = [
        {"name": name, "strict": True, "input_schema": schema}
        for name, schema in _tools(prompt, companion).items()
    ]
    return _turn(prompt) | {"tools": tools, "metadata": {"user_id": user}}


def dialects(name: str, companion: str) -> list[Route]:
    """The ways to write the check's request. `companion` names the tool beside the secret one."""
    chat: Callable[..., Json] = _chat_schema
    message: Body = _message_schema
    if name == TOOL_CHECK:
        chat = partial(_chat_tool, companion=companion)
        message = partial(_message_tool, companion=companion)
    chats = [
        Route(name, "/v1/chat/completions", partial(chat, limit=limit), "choices")
        for limit in ("max_tokens", "max_completion_tokens")
    ]
    routes = [*chats, Route(name, "/v1/messages", message, "content")]
    return labelled(*routes) if name == TOOL_CHECK else routes
