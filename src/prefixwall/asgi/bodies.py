"""Reads request bodies within a size limit, and finds who they name."""

import json
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from prefixwall.asgi.refusals import RefusedError

Body = dict[str, Any]

MAX_NAME_CHARACTERS = 1024


async def read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    too_large = RefusedError(413, "body_too_large", f"The body is over the limit of {limit} bytes.")
    declared = headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    chunks, size = [], 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            raise too_large
        if not message.get("more_body"):
            return b"".join(chunks)


def replay_body(raw: bytes, receive: Receive) -> Receive:
    """Hands out the body once, then the client's disconnect."""
    pending: list[Message] = [{"type": "http.request", "body": raw, "more_body": False}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


def parse_body(headers: Headers, raw: bytes) -> Body:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise RefusedError(415, "compressed_body", "Send the body without Content-Encoding.")
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        raise RefusedError(400, "invalid_json", "The body is not valid JSON.") from None
    if not isinstance(body, dict):
        raise RefusedError(400, "invalid_json", "The body must be a JSON object.")
    return body


def encode_body(body: Body) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def end_user(body: Body) -> str | None:
    metadata = body.get("metadata")
    return (
        _name(body, "safety_identifier")
        or _name(body, "user")
        or (_name(metadata, "user_id") if isinstance(metadata, dict) else None)
    )


def client_salt(body: Body) -> str | None:
    if body.get("cache_salt") == "":
        raise RefusedError(400, "invalid_value", "cache_salt must not be empty.", "cache_salt")
    return _name(body, "cache_salt")


def _name(holder: Body, field: str) -> str | None:
    value = holder.get(field)
    if value is None or (isinstance(value, str) and len(value) <= MAX_NAME_CHARACTERS):
        return value
    message = f"{field} must be a string of at most {MAX_NAME_CHARACTERS} characters."
    raise RefusedError(400, "invalid_value", message, field)
