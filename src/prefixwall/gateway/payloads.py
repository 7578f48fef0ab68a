"""A request's body apart from its sender, and the few facts in it that the gateway acts on.

A large body is parsed in a worker, which gets no secret. So a rewrite has three steps: a job reads
the facts, the gateway derives this request's salt and headers from them, and a job writes the body.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from starlette.datastructures import Headers

from prefixwall.http import bodies
from prefixwall.http.bodies import Body
from prefixwall.http.conversations import continues_conversation, conversation_name, system_text
from prefixwall.http.passes import prompt_digest

# This much of a system text names it, if it is approved. A shorter one saves too little.
NAMING_CHARACTERS = 256
_NAME_FIELDS = ("cache_salt", "previous_response_id", "request_id", "safety_identifier", "user")


@dataclass(repr=False)
class Payload:
    raw: bytes
    content_encoding: str
    # False for an upload and for a route that needs no body.
    is_json: bool

    @cached_property
    def body(self) -> Body:
        headers = Headers({"content-encoding": self.content_encoding})
        return bodies.parse_body(headers, self.raw) if self.is_json else {}


class RouterFacts(TypedDict):
    prompt_digest: str
    # A digest of what names the request's conversation.
    conversation: bytes
    system_beginning: str


def read_names(payload: Payload) -> Body:
    """The fields that name a user, a salt, a request or a response, and "continues"."""
    body = payload.body
    names = {field: _short(body[field]) for field in _NAME_FIELDS if field in body}
    if isinstance(metadata := body.get("metadata"), dict):
        names["metadata"] = {"user_id": _short(metadata.get("user_id"))}
    return names | {"continues": continues_conversation(body)}


def read_for_router(payload: Payload) -> tuple[Body, RouterFacts]:
    body = payload.body
    # What is no conversation, such as a rerank or an upload, is named by all of its content.
    name = json.dumps(parts).encode() if (parts := conversation_name(body)) else payload.raw
    return read_names(payload), RouterFacts(
        prompt_digest=prompt_digest(body),
        conversation=hashlib.sha256(name).digest(),
        # Templates trim the text.
        system_beginning=system_text(body).lstrip()[:NAMING_CHARACTERS],
    )


def _short(value: object) -> object:
    """A value that is no name may be of any size. An empty list is refused in the same way."""
    is_name = isinstance(value, str) and len(value) <= bodies.MAX_NAME_CHARACTERS
    return value if is_name or value is None or type(value) is int else []
