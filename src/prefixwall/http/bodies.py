"""Reads request bodies within their limits, finds who they name, and writes them anew."""

import io
import json
import math
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from prefixwall.http.body_limits import check_shape
from prefixwall.http.claude_code import without_session
from prefixwall.http.refusals import RefusedError

Body = dict[str, Any]

MAX_NAME_CHARACTERS = 1024
# Routers put two engines' addresses in an id, so this leaves room for them.
MAX_REQUEST_ID_CHARACTERS = 512


async def read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    declared = headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise _too_large(limit)
    # Grown as the chunks arrive. Joining them at the end would be one long pause for everyone.
    body = io.BytesIO()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body.write(message.get("body", b""))
        if body.tell() > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return body.getvalue()


def _too_large(limit: int) -> RefusedError:
    return RefusedError(413, "body_too_large", f"The body is over the limit of {limit} bytes.")


def replay_body(raw: bytes, receive: Receive) -> Receive:
    """Hands out the body once, then the client's disconnect."""
    pending: list[Message] = [{"type": "http.request", "body": raw, "more_body": False}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


def parse_body(headers: Headers, raw: bytes) -> Body:
    return parse_text(checked_text(headers, raw))


def checked_text(headers: Headers, raw: bytes) -> str:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise RefusedError(415, "compressed_body", "Send the body without Content-Encoding.")
    try:
        # Decoded as `json.loads` does it, so that the limits see the text that vLLM will.
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")
    except UnicodeError:
        raise RefusedError(400, "invalid_json", "The body is not valid JSON.") from None
    check_shape(text)
    return text


def parse_text(text: str) -> Body:
    try:
        body = _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        raise RefusedError(400, "invalid_json", "The body is not valid JSON.") from None
    except ValueError:
        message = "The body has a number that is too large."
        raise RefusedError(400, "invalid_json", message) from None
    if not isinstance(body, dict):
        raise RefusedError(400, "invalid_json", "The body must be a JSON object.")
    _short_text(body, "request_id", MAX_REQUEST_ID_CHARACTERS)
    return body


def _finite_float(literal: str) -> float:
    """1e999 would be written back as Infinity, which is not JSON."""
    if math.isinf(number := float(literal)):
        raise ValueError("out of range")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite_float)


def encode_body(body: Body) -> bytes:
    try:
        # Several times as fast as `json`, and other tenants wait while this runs.
        return to_json(body)
    except PydanticSerializationError:
        # UTF-8 cannot hold a lone surrogate. Python's escape for one is also JSON's.
        text = json.dumps(body, separators=(",", ":"), ensure_ascii=False)
        return text.encode(errors="backslashreplace")


def check_request_id_header(headers: Headers) -> None:
    for value in headers.getlist("x-request-id"):
        _short_text({"X-Request-Id": value}, "X-Request-Id", MAX_REQUEST_ID_CHARACTERS)


def end_user(body: Body) -> str | None:
    """Every field counts, so a client cannot replace the name that its backend has set."""
    metadata, names = body["metadata"] if isinstance(body.get("metadata"), dict) else {}, set()
    for holder, field in ((body, "safety_identifier"), (body, "user"), (metadata, "user_id")):
        # Many applications number their users.
        name = str(value) if type(value := holder.get(field)) is int else _short_text(holder, field)
        if name:
            names.add(without_session(name))
    return json.dumps(sorted(names)) if len(names) > 1 else next(iter(names), None)


def client_salt(body: Body) -> str | None:
    if body.get("cache_salt") == "":
        raise RefusedError(400, "invalid_value", "cache_salt must not be empty.", "cache_salt")
    return _short_text(body, "cache_salt")


def _short_text(holder: Body, field: str, limit: int = MAX_NAME_CHARACTERS) -> str | None:
    """The field's value, if it has one. Refuses any but a string within the limit."""
    value = holder.get(field)
    if value is None or (isinstance(value, str) and len(value) <= limit):
        return value
    message = f"{field} must be a string of at most {limit} characters."
    raise RefusedError(400, "invalid_value", message, field)
