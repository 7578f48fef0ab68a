"""Stock vLLM, which keeps apart requests with different salts."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

from prefixwall.config.upstream import Upstream
from prefixwall.core.rule import Requester
from prefixwall.engines.salt_only import salt_cost
from prefixwall.engines.vllm.routes import VLLM_ROUTES
from prefixwall.gateway.calls import Incoming, Outgoing
from prefixwall.gateway.payloads import Payload, read_for_router, read_names
from prefixwall.gateway.routing.key import choose_routing_key
from prefixwall.gateway.salts import salt_for
from prefixwall.gateway.upstreams.adapters import Models
from prefixwall.gateway.upstreams.engine_paths import refusal_of
from prefixwall.gateway.upstreams.keys import bearer
from prefixwall.http.bodies import Body, encode_body
from prefixwall.http.json_walk import fields, walk
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import ANY_USER, SHARING_RULES, RouteKind
from prefixwall.http.salting import salt_body
from prefixwall.http.steering import PEER_IN_ID, TRANSFER_FIELDS, drop_fields
from prefixwall.http.stored_responses import guard_stored_responses
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.principals import Principal

# vLLM 0.31 drops the salt in generative scoring and in chunked embeddings, which these can reach.
UNSALTED_IN_OLD_VLLM = frozenset(
    {"POST /generative_scoring", "POST /invocations", "POST /pooling", "POST /v1/embeddings"}
)
# `allow_fields` can let a client's through, and vllm-router prefers it to any other header.
_SESSION_HEADER = "x-session-id"


@dataclass(repr=False)
class Edits:
    """All that a worker is told in order to write one request's body."""

    salt: str
    allowed_fields: Collection[str]
    request_id: str | None = None
    # Dropped last, so `cache_salt` can be one of them.
    dropped_fields: set[str] = field(default_factory=set)
    drops_media_hashes: bool = False


@dataclass(frozen=True)
class Vllm:
    key: str | None = field(repr=False)
    closed: Collection[str] = field(default=(), kw_only=True)
    # Set if a router is before it. These are the settings that passed the proof, which a config
    # that has changed since may not have.
    router: Upstream | None = field(default=None, kw_only=True)
    # None if the upstream keeps tenants to their adapters itself.
    models: Models | None = field(default=None, kw_only=True)
    is_sglang: ClassVar[bool] = False

    @property
    def summary(self) -> str:
        return "each cache scope has its own salt, and tenants share nothing."

    def cost(self, deployment: Deployment) -> str:
        return salt_cost(deployment)

    def check_route(self, tenant: Principal, route: str) -> None:
        known = VLLM_ROUTES.kind_of(route) in (
            RouteKind.SALTED_INFERENCE,
            RouteKind.NO_INFERENCE,
            RouteKind.HARMLESS,
        )
        if not known or route in self.closed:
            raise refusal_of(route)

    async def rewrite(self, request: Incoming) -> Outgoing:
        allowed = set[str](request.directory.config.allow_fields)
        if self.router:
            # A router may split a request in two, and the replicas take these to be its own.
            allowed -= TRANSFER_FIELDS
        passed = VLLM_ROUTES.steering_headers.keys() - VLLM_ROUTES.forbidden_headers(allowed)
        outgoing = Outgoing(request.pass_headers(*passed) | bearer(self.key))
        if self.router:
            names, facts = await request.work(read_for_router)
            key = choose_routing_key(self.router, request, names, facts)
            _refuse_peers_in_ids(request, names)
            outgoing.headers.pop(_SESSION_HEADER, None)
            outgoing.headers[self.router.routing_key_header] = key
            outgoing.hides_transfers = True
        else:
            names = await request.work(read_names) if request.takes_json else {}
        if self.models and request.takes_json:
            await self.models.require_allowed(request, self.is_sglang)
        requester = request.requester(ANY_USER if request.route == SHARING_RULES else names)
        outgoing.names = names
        edits = Edits(salt_for(request.directory.secret, requester), allowed)
        outgoing.secrets += filter(None, (edits.salt, self.key))
        self._adapt(request, requester, names, edits, outgoing)
        if request.takes_json:
            edits.request_id = names.get("request_id")
            outgoing.set_json(await request.work(_write, edits))
        if self.router:
            self._seal(request.route, facts["prompt_digest"], outgoing)
        return outgoing

    def _adapt(
        self, request: Incoming, requester: Requester, names: Body, edits: Edits, outgoing: Outgoing
    ) -> None:
        guard_stored_responses(request.tenant, request.route, names)

    def _seal(self, route: str, prompt_digest: str, outgoing: Outgoing) -> None:
        """The last step before a request goes to a router."""


def _write(payload: Payload, edits: Edits) -> bytes:
    body = payload.body
    drop_fields(body, edits.allowed_fields)
    if edits.request_id is not None:
        body["request_id"] = edits.request_id
    salt_body(body, edits.salt)
    for name in edits.dropped_fields:
        body.pop(name, None)
    if edits.drops_media_hashes:
        carriers = map(body.get, ("messages", "input", "image_data", "video_data"))
        for node in walk(carriers, fields("content", "output", "image_url", "video_url")):
            node.pop("content_hash", None)
    return encode_body(body)


def _refuse_peers_in_ids(request: Incoming, names: Body) -> None:
    ids = [*request.headers.getlist("x-request-id"), names.get("request_id") or ""]
    if PEER_IN_ID.search(" ".join(ids)):
        message = "A request id must not name a prefill or decode address."
        raise RefusedError(400, "invalid_value", message, "request_id")
