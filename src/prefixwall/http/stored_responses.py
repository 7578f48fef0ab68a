"""Stored responses belong to their creator.

A response's id carries a MAC of its creator, so any process or replica with the secret can check
it. No table of ids is needed, which could grow or be lost.

Only the replica that made a response holds it. So an id begins with a *route tag*, which
`prefixwall gateway` chooses, and from which it later learns where to send a request that names it.
"""

import hmac
import re
import secrets

from prefixwall.http.bodies import Body
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import STORED_RESPONSE
from prefixwall.tenants.principals import Principal

CREATE_RESPONSE = "POST /v1/responses"
ROUTE_TAG_BYTES = 4

_PREFIX = "resp_"
# The route tag takes the first of these digits, and the rest are random.
_NONCE_DIGITS = 24
_TAG = f"([0-9a-f]{{{2 * ROUTE_TAG_BYTES}}})"
_TAGGED_ID = re.compile(_PREFIX + _TAG)
# Sent as `request_id`, this asks for a tag. It is in the body, since routers drop headers.
_TAG_REQUEST_PREFIX = "resp_route_"
_TAG_REQUEST = re.compile(_TAG_REQUEST_PREFIX + _TAG)


def guard_stored_responses(principal: Principal, route: str, body: Body) -> None:
    """Refuses ids of other creators, and names the response that this request will create."""
    if "/responses/" in route and (match := STORED_RESPONSE.fullmatch(route)):
        _require_creator(principal, match[1] or match[2], "response_id")
    if (previous := body.get("previous_response_id")) is not None:
        _require_creator(principal, previous, "previous_response_id")
    request_id = str(body.get("request_id"))
    if route == CREATE_RESPONSE or request_id.startswith(_PREFIX):
        tag = asked[1] if (asked := _TAG_REQUEST.fullmatch(request_id)) else ""
        nonce = tag + secrets.token_hex((_NONCE_DIGITS - len(tag)) // 2)
        body["request_id"] = _signed(principal, _PREFIX + nonce)


def ask_for_route_tag(body: Body, tag: bytes) -> None:
    """`guard_stored_responses`, here or on a replica, will put the tag in the response's id."""
    body["request_id"] = _TAG_REQUEST_PREFIX + tag.hex()


def named_route_tag(route: str, body: Body) -> bytes | None:
    """The tag of the stored response that a request names. Its owner is not checked."""
    named: object = None
    if match := STORED_RESPONSE.fullmatch(route):
        named = match[1] or match[2]
    elif route == CREATE_RESPONSE:
        named = body.get("previous_response_id")
    tagged = _TAGGED_ID.match(named) if isinstance(named, str) else None
    return bytes.fromhex(tagged[1]) if tagged else None


def _signed(principal: Principal, stem: str) -> str:
    return stem + hmac.digest(principal.identity, stem.encode(), "sha256")[:16].hex()


def _require_creator(principal: Principal, response_id: object, param: str) -> None:
    if isinstance(response_id, str) and response_id.isascii():
        stem = response_id[: len(_PREFIX) + _NONCE_DIGITS]
        if hmac.compare_digest(response_id, _signed(principal, stem)):
            return
    raise RefusedError(404, "response_not_found", "No response has that id.", param)
