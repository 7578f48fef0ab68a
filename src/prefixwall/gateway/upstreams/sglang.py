"""SGLang, which takes a salt as vLLM does, and has other routes and steering fields."""

from collections.abc import Collection
from dataclasses import dataclass

from prefixwall.core.rule import Requester
from prefixwall.engines.sglang.routes import STEERING_FIELDS
from prefixwall.gateway.calls import Incoming, Outgoing
from prefixwall.gateway.upstreams.engine_paths import refusal_of
from prefixwall.gateway.upstreams.vllm import Edits, Vllm
from prefixwall.http.bodies import Body
from prefixwall.http.routes import STORED_RESPONSE
from prefixwall.tenants.principals import Principal

OLD_SGLANG_ROUTES = frozenset(
    {"GET /v1/models", "POST /v1/chat/completions", "POST /v1/completions"}
)
SGLANG_ROUTES = OLD_SGLANG_ROUTES | {
    "POST /detokenize",
    "POST /generate",
    "POST /tokenize",
    "POST /v1/detokenize",
    "POST /v1/messages",
    "POST /v1/messages/count_tokens",
    "POST /v1/responses",
    "POST /v1/tokenize",
}
# SGLang refuses a prompt that comes within six tokens of its context.
SGLANG_RESERVED_TOKENS = 6


@dataclass(frozen=True)
class Sglang(Vllm):
    routes: Collection[str]
    is_sglang = True

    def check_route(self, tenant: Principal, route: str) -> None:
        stored = "POST /v1/responses" in self.routes and STORED_RESPONSE.fullmatch(route)
        if route not in self.routes and not stored:
            raise refusal_of(route)

    def _adapt(
        self, request: Incoming, requester: Requester, names: Body, edits: Edits, outgoing: Outgoing
    ) -> None:
        super()._adapt(request, requester, names, edits, outgoing)
        edits.dropped_fields.update(STEERING_FIELDS)
        # An image's `content_hash` is a key to a cache that no salt covers.
        edits.drops_media_hashes = True
