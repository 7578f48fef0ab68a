"""The routing key: a keyed function of a request's own cache scope and content.

Nothing is remembered between requests, so no tenant's text can change where another's goes. Two
scopes have a key in common only for text that the operator has approved.
"""

from prefixwall.config.upstream import Upstream
from prefixwall.core.rule import Sharing
from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.payloads import RouterFacts
from prefixwall.gateway.routing.approved import is_approved
from prefixwall.http.bodies import Body
from prefixwall.http.stored_responses import (
    CREATE_RESPONSE,
    ROUTE_TAG_BYTES,
    ask_for_route_tag,
    named_route_tag,
)


def choose_routing_key(router: Upstream, request: Incoming, names: Body, facts: RouterFacts) -> str:
    """If the request makes a response, this sets the id in `names` that will lead back to it.

    The key need only spread requests over replicas, so it is short enough to fit in a route tag.
    """
    if (tag := named_route_tag(request.route, names)) is not None:
        key = _masked(request, tag)
    else:
        parts = _what_counts(router, request, names, facts)
        key = request.directory.secret.derive("routing key", *parts)[:ROUTE_TAG_BYTES]
    if request.route == CREATE_RESPONSE:
        ask_for_route_tag(names, _masked(request, key))
    return key.hex()


def _what_counts(
    router: Upstream, request: Incoming, names: Body, facts: RouterFacts
) -> list[str | bytes]:
    routing, requester = router.routing, request.requester(names)
    if routing == "tenant":
        return [requester.preamble_owner]
    # A popular prefix needs a router that spills, and a response that was spilt cannot be found.
    may_meet_others = requester.sharing is not Sharing.NONE and request.route != CREATE_RESPONSE
    beginning = facts["system_beginning"]
    if routing == "prefix" and may_meet_others and is_approved(beginning, request.approved_text):
        return ["approved", beginning]
    return [requester.namespace, facts["conversation"]]


def _masked(request: Incoming, value: bytes) -> bytes:
    """Turns a key into a route tag, and back.

    So an id does not show its key, and an id that a tenant makes up gives a key that it did not
    choose. The mask is the same for all of a tenant's end users, as a GET names none.
    """
    mask = request.directory.secret.derive("route tag mask", request.tenant.identity)
    return bytes(one ^ other for one, other in zip(value, mask, strict=False))
