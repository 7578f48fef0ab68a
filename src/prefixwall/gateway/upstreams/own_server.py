"""`prefixwall serve` as the upstream, alone or as replicas behind a router."""

import time
from dataclasses import dataclass, field

from prefixwall.config.adapters import Grant
from prefixwall.config.secret import Secret
from prefixwall.core.rule import Requester
from prefixwall.engines.vllm.routes import VLLM_ROUTES
from prefixwall.gateway.calls import Incoming, Outgoing
from prefixwall.gateway.salts import as_text, salt_for
from prefixwall.gateway.upstreams.engine_paths import refusal_of
from prefixwall.gateway.upstreams.vllm import Edits, Vllm
from prefixwall.http import passes
from prefixwall.http.bodies import Body, end_user
from prefixwall.http.credentials import (
    COMMON_HEADER,
    GRANT_HEADER,
    GUEST_HEADER,
    SCOPE_HEADER,
    SCOPE_HEADERS,
    SHARE_HEADER,
    USER_HEADER,
    relay_grant,
)
from prefixwall.http.routes import MODEL_LIST, RouteKind, RouteTable
from prefixwall.http.stored_responses import CREATE_RESPONSE
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.principals import Principal

# A router may answer these itself.
_WITHOUT_TENANT_DATA = frozenset({MODEL_LIST, "GET /openapi.json"})


@dataclass(frozen=True)
class OwnServer(Vllm):
    """`prefixwall serve`, which is told who is asking, and checks stored responses itself.

    The salt goes along too, so that tenants stay apart if a stock engine takes that address.
    """

    tenant_header: str
    # Those of the engine that it runs.
    routes: RouteTable = field(default=VLLM_ROUTES, kw_only=True)

    @property
    def summary(self) -> str:
        return "the upstream is `prefixwall serve`; it is told each tenant, and its policy applies."

    def cost(self, deployment: Deployment) -> str:
        return ""

    def check_route(self, tenant: Principal, route: str) -> None:
        if self.routes.kind_of(route).is_for_staff or route in self.closed:
            raise refusal_of(route)

    def identify(
        self, secret: Secret, name: str, owner: bytes, requester: Requester
    ) -> dict[str, str]:
        owner_label = as_text(secret.derive("upstream owner", owner))
        scope = f"{requester.sharing} {owner_label} {salt_for(secret, requester)}"
        headers = {self.tenant_header: name, SCOPE_HEADER: scope}
        return headers | {SHARE_HEADER: "preamble"} if requester.preamble_only else headers

    def _adapt(
        self, request: Incoming, requester: Requester, names: Body, edits: Edits, outgoing: Outgoing
    ) -> None:
        edits.dropped_fields |= self.routes.forbidden_fields(request.directory.config.allow_fields)
        tenant = request.tenant
        # Send a group's name for each of its tenants, so that the catalogue counts them once.
        name, secret = tenant.counted_as, request.directory.secret
        outgoing.headers |= self.identify(secret, name, tenant.identity, requester)
        # A gateway before this one may have added a grant, and two do not fit the header.
        grants = [*request.directory.grants_of(tenant)]
        grant = grants[0] if len({each[:2] for each in grants}) == 1 else Grant("", ())
        patterns = grant.patterns + request.directory.config.public_adapters
        grant = Grant(grant.owner, patterns, tuple(p for each in grants for p in each.taken))
        outgoing.headers[GRANT_HEADER] = relay_grant(secret, grant)
        if tenant.is_guest:
            outgoing.headers[GUEST_HEADER] = "1"
        if requester.common:
            common = as_text(secret.derive("upstream salt", requester.common))
            outgoing.headers[COMMON_HEADER] = f"{tenant.rules.scope} {common}"
        if requester.common and (user := tenant.user or end_user(names)):
            label = secret.derive("upstream user", tenant.identity, user)
            outgoing.headers[USER_HEADER] = as_text(label)
        if request.route in VLLM_ROUTES.uploads:
            outgoing.headers |= request.pass_headers("content-type")
            outgoing.content = request.raw


@dataclass(frozen=True)
class RoutedServer(OwnServer):
    """Says all that `OwnServer` does, in a pass. The gateway's key never travels in the clear."""

    # smg refuses a salt on this route. Only a stray stock replica would have read it.
    salts_responses: bool = True

    @property
    def summary(self) -> str:
        return (
            "a router leads to `prefixwall serve`; it is told each tenant, and its policy applies."
        )

    def pass_for(self, route: str, prompt_digest: str, identity: dict[str, str]) -> str:
        """`identity` has the headers that a server with no router before it would be sent."""
        headers = {name: value for name, value in identity.items() if name in SCOPE_HEADERS}
        tenant = identity[self.tenant_header]
        claims = passes.Claims(tenant, headers, route, prompt_digest, time.time())
        return passes.seal(self.key or "", claims)

    def _adapt(
        self, request: Incoming, requester: Requester, names: Body, edits: Edits, outgoing: Outgoing
    ) -> None:
        super()._adapt(request, requester, names, edits, outgoing)
        if request.route == CREATE_RESPONSE and not self.salts_responses:
            edits.dropped_fields.add("cache_salt")

    def _seal(self, route: str, prompt_digest: str, outgoing: Outgoing) -> None:
        token = self.pass_for(route, prompt_digest, outgoing.headers)
        for name in (self.tenant_header, *SCOPE_HEADERS):
            outgoing.headers.pop(name, None)
        outgoing.headers |= passes.carriers(token)
        outgoing.secrets.append(token)
        outgoing.needs_acceptance = not (
            route in _WITHOUT_TENANT_DATA or VLLM_ROUTES.kind_of(route) is RouteKind.HARMLESS
        )
