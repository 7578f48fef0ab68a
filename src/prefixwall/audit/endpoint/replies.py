"""Reads a reply: that it is a whole answer, and what its usage figures say about the cache."""

import json
from dataclasses import dataclass

from prefixwall.audit.endpoint.failures import RequestError
from prefixwall.audit.endpoint.routes import Json
from prefixwall.http.usage_fields import cached_tokens, counts_at, prompt_tokens, value_at

# Counts of the tokens that the server had to compute. They are lower on a hit, so they reveal it
# even where the server hides its counts of cached tokens.
_COMPUTED = (
    "usage.prompt_tokens_details.created_cache_tokens",
    "usage.prompt_tokens_details.cache_write_tokens",
    "usage.input_tokens_details.cache_write_tokens",
    "usage.cache_creation_input_tokens",
    "usage.cache_creation.ephemeral_5m_input_tokens",
    "usage.input_tokens",
    "timings.prompt_n",
)


@dataclass(frozen=True)
class Reply:
    milliseconds: float
    cached_tokens: int | None = None
    computed_tokens: int | None = None
    prompt_tokens: int | None = None
    id: str | None = None
    # An earlier attempt at this request may have reached the cache, so a hit may be its own.
    repeated: bool = False


def read_reply(answer: Json, milliseconds: float, repeated: bool = False) -> Reply:
    computed = counts_at(answer, _COMPUTED)
    return Reply(
        milliseconds,
        cached_tokens=cached_tokens(answer),
        computed_tokens=sum(computed) if computed else None,
        prompt_tokens=prompt_tokens(answer),
        id=answer["id"] if isinstance(answer.get("id"), str) else None,
        repeated=repeated,
    )


def json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise RequestError("the reply is not a JSON object")
    return value


def merged_events(stream: str) -> Json:
    """The events of a chat stream as one object, in which later fields replace earlier ones."""
    lines = stream.split("\n")
    events = [line.removeprefix("data:").strip() for line in lines if line.startswith("data:")]
    if events[-1:] != ["[DONE]"]:
        raise RequestError("the stream broke off before its end")
    merged: Json = {}
    for event in events[:-1]:
        merged |= {name: value for name, value in json_object(event).items() if value}
    return merged


def error_message(text: str) -> str:
    """The message in an error body of any of the usual shapes, or else the body."""
    try:
        body = json_object(text)
    except RequestError:
        return text
    found = (value_at(body, path) for path in ("error.message", "error", "message", "detail"))
    return next((value for value in found if isinstance(value, str)), text)
