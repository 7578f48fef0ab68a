"""Keeps tenants, and their end users, apart on a hosted API.

An account has one cache, so it can serve one cache scope: that of its tenant's requests that name
no user, or all of them under `scope = "pooled"`. Every other request caches only published text,
and compiles only published grammars. On its tenant's own account, a named user's tools and system
text count as published.
"""

import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from prefixwall.config.promises import POOLING
from prefixwall.core.rule import Requester, Sharing
from prefixwall.gateway.address import Address
from prefixwall.gateway.calls import Incoming, Outgoing, route_closed
from prefixwall.gateway.hosted.accounts import Account, Accounts
from prefixwall.gateway.hosted.prefixes import PublishedBodies
from prefixwall.gateway.hosted.providers import CacheKeys, Provider
from prefixwall.gateway.hosted.references import drop_item_ids, refuse_references
from prefixwall.gateway.payloads import Payload, read_names
from prefixwall.gateway.salts import salt_for
from prefixwall.http.bodies import Body, encode_body, end_user
from prefixwall.http.refusals import RefusedError
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.principals import Principal

# All of the API but the administration of the organization.
_OWN_ROUTE = re.compile(r"[A-Z]+ /v1/(?!organization|compliance).+", re.IGNORECASE)
_ONE_MODEL = re.compile(r"GET /v1/models/.+")
_NOTHING_PUBLISHED = PublishedBodies(())
_NO_USER = {"user": "(no user named)"}
_NO_BOUNDARY = (
    "The upstream promises no cache boundary for this model between an account's tenants or end "
    "users. Use another model, or ask the operator for an account of your own (with "
    'scope = "pooled", if you name users) or to list the model in accept_shared_cache.'
)
_PRIVATE_GRAMMAR = (
    "The upstream caches output schemas, strict tools and grammars where others on its account "
    "could detect them. Use tools that are not strict, or ask the operator for an account of your "
    'own (with scope = "pooled", if you name users), to publish this schema and set of tools, or '
    "to list the model in accept_shared_cache."
)

_COST = (
    "An account has one cache, so a request that names an end user caches only its tools, its "
    "system text and published prefixes, even on its tenant's own. It is refused an output schema "
    f"that is not published, embeddings, and a model that always caches. {POOLING}"
)

# Limits on the log of lost markers. Clients choose what they send, and a gateway key may name any
# number of tenants.
PERIOD_SECONDS = 3600
LINES_PER_TENANT = 3
LINES_IN_ALL = 30

logger = logging.getLogger("prefixwall")


class Hosted:
    def __init__(
        self,
        provider: Provider,
        address: Address,
        deployment: Deployment,
        previous: "Hosted | None" = None,
    ) -> None:
        upstream = deployment.config.upstream
        self._provider = provider
        self._accounts: Accounts = Accounts(
            provider, deployment, previous._accounts if previous else None
        )
        # The settings that could not be applied. At start-up, any of them stops the gateway.
        self.problems = [*self._accounts.problems]
        self._published = PublishedBodies(
            self._as_compared(each.body) for each in deployment.publications
        )
        self._lost_markers = LostMarkers()
        self._accepted_models = upstream.accept_shared_cache
        is_provider = f".{address.host}".endswith(f".{provider.domain}")
        self._is_relay = not is_provider if upstream.relay is None else upstream.relay
        if self._is_relay and not self._accepted_models:
            self.problems.append(
                f"{address.host} counts as a relay, which may pool its customers' caches. If it "
                f"only forwards to {provider.domain} with your keys, set `relay = false` under "
                f"[upstream] in {deployment.path}. To accept the risk, list the models in "
                "accept_shared_cache."
            )

    @property
    def summary(self) -> str:
        if self._is_relay:
            promise = "the upstream is a relay, and no cache boundary is promised."
        else:
            rest = "cache only published prefixes" if self._accounts.shared else "are refused"
            with_account = sum(map(bool, self._accounts.own.values()))
            own = f"{with_account} with their own {self._provider.boundary}"
            promise = f"tenants: {own}; the others {rest}."
        accepted = f" A shared cache is accepted for: {', '.join(self._accepted_models)}."
        return promise + accepted if self._accepted_models else promise

    def cost(self, deployment: Deployment) -> str:
        """A shared account and a relay cache no more for a pooled tenant."""
        tenants, own = deployment.config.tenants, self._accounts.own
        pays = any(own.get(name) and each.scope == "tenant" for name, each in tenants.items())
        return _COST if pays and not self._is_relay else ""

    def check_route(self, tenant: Principal, route: str) -> None:
        if self._is_open_to_all(route):
            return
        is_named = tenant.user and tenant.rules.scope != "pooled"
        if is_named or not self._account_isolates(tenant, self._account(tenant)):
            raise route_closed("others use the same upstream account")
        if not _OWN_ROUTE.fullmatch(route):
            raise route_closed("it is not a tenant's to use")

    async def rewrite(self, request: Incoming) -> Outgoing:
        account = self._account(request.tenant)
        outgoing = Outgoing(request.pass_headers() | account.headers, secrets=[account.key])
        isolated = self._account_isolates(request.tenant, account)
        runs_model = request.route in self._provider.model_routes
        if isolated and not runs_model:
            outgoing.headers |= request.pass_headers(
                "content-type", "content-encoding", "idempotency-key"
            )
            outgoing.content = request.raw
            return outgoing
        names = await request.work(read_names)
        requester, published_scope = request.requester(names), _published_scope(request, names)
        is_salted = request.directory.honours_salt(request.tenant) and names.get("cache_salt")
        is_tenants_own = isolated and not is_salted
        if runs_model and (is_tenants_own or self._accepted_models):
            outgoing.names = names
        if is_tenants_own and not requester.shares_preamble:
            outgoing.set_json(await request.work(_without_salt))
            return outgoing
        outgoing.hide_cache_use = self._provider.hide_cache_use
        confiner, shares = None, published_scope.sharing is not Sharing.NONE
        if runs_model:
            secret = request.directory.secret
            # A relay may cache private text whatever it is told, so it only ever gets the key of
            # the request's own scope.
            keys = CacheKeys(
                any_text=salt_for(secret, requester),
                published_text=salt_for(secret, requester if self._is_relay else published_scope),
            )
            outgoing.secrets += set(keys)
            published = self._published if shares else _NOTHING_PUBLISHED
            if is_tenants_own:
                published = published.and_own_preamble()
            confiner = _Confiner(
                self._provider,
                request.route,
                keys,
                published,
                self._is_relay,
                self._accepted_models,
            )
        if request.takes_json:
            content, loss = await request.work(_confined, confiner, is_tenants_own)
            outgoing.set_json(content)
            if loss and shares:
                self._lost_markers.report(request.tenant.name, loss)
        return outgoing

    def _as_compared(self, publication: Body) -> Body:
        """A copy of a publication, edited as requests are before they are compared with it."""
        body: Body = json.loads(json.dumps(publication))
        body.pop("cache_salt", None)
        drop_item_ids(body)
        self._provider.set_aside(body)
        return body

    def _is_open_to_all(self, route: str) -> bool:
        listed = route in self._provider.model_routes or route in self._provider.cacheless_routes
        return listed or _ONE_MODEL.fullmatch(route) is not None

    def _account_isolates(self, tenant: Principal, account: Account) -> bool:
        """Whether the account's cache and stored data can be those of requests that name no user.

        Under the other scopes no two such requests may meet. A relay may pool accounts.
        """
        return account.is_own and tenant.rules.scope in ("tenant", "pooled") and not self._is_relay

    def _account(self, tenant: Principal) -> Account:
        if (account := self._accounts.of(tenant)) is None:
            raise RefusedError(403, "no_upstream_account", "This tenant has no upstream account.")
        return account


def _published_scope(request: Incoming, names: Body) -> Requester:
    """The cache scope in which a request reads published text.

    Under `scope = "user"`, a request that names no user has a scope of its own. Its cache key would
    be new each time, and find nothing. So for published text, all such requests count as one user.
    Under `scope = "tenant"`, so do all that name one.
    """
    names_no_user = request.tenant.rules.scope == "user" and not end_user(names)
    requester = request.requester(names | _NO_USER if names_no_user else names)
    return requester._replace(namespace=requester.preamble_owner)


@dataclass(frozen=True, repr=False)
class _Confiner:
    """All that a worker is told in order to limit one request's caching to published text."""

    provider: Provider
    route: str
    keys: CacheKeys
    published: PublishedBodies
    is_relay: bool
    accepted_models: tuple[str, ...]

    def confine(self, body: Body) -> str | None:
        """Returns why caching that the client asked for was lost, if it was."""
        confinement = self.provider.confine_cache(self.route, body, self.keys, self.published)
        if self.is_relay or not confinement.holds:
            self._require_accepted(body, "no_cache_boundary", _NO_BOUNDARY, "model")
        elif self.published.lacks_grammar_of(body):
            self._require_accepted(body, "private_grammar", _PRIVATE_GRAMMAR)
        return confinement.loss

    def _require_accepted(
        self, body: Body, code: str, message: str, param: str | None = None
    ) -> None:
        if not all(map(self._is_accepted, _models_of(body))):
            raise RefusedError(403, code, message, param)

    def _is_accepted(self, model: object) -> bool:
        name = model if isinstance(model, str) else ""
        return any(fnmatchcase(name, pattern) for pattern in self.accepted_models)


def _models_of(body: Body) -> list[object]:
    """The model, and those that a relay or Anthropic may fall back on."""
    models = [body.get("model")]
    for others in filter(None, (body.get("models"), body.get("fallbacks"))):
        models += others if isinstance(others, list) else [None]
    return [each.get("model") if isinstance(each, dict) else each for each in models]


def _without_salt(payload: Payload) -> bytes:
    payload.body.pop("cache_salt", None)
    return encode_body(payload.body)


def _confined(
    payload: Payload, confiner: _Confiner | None, owns_stored_data: bool
) -> tuple[bytes, str | None]:
    body = payload.body
    body.pop("cache_salt", None)
    if not owns_stored_data:
        refuse_references(body)
        drop_item_ids(body)
    loss = confiner.confine(body) if confiner else None
    return encode_body(body), loss


class LostMarkers:
    """Logs why requests lost the caching that they asked for: each reason once in a period."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._period_start = clock()
        self._logged: set[tuple[str, str]] = set()

    def report(self, tenant: str, reason: str) -> None:
        """`reason` must hold none of the client's text, not even the name of a field."""
        if (now := self._clock()) - self._period_start >= PERIOD_SECONDS:
            self._period_start = now
            self._logged.clear()
        if (
            (tenant, reason) in self._logged
            or len(self._logged) >= LINES_IN_ALL
            or sum(name == tenant for name, _ in self._logged) >= LINES_PER_TENANT
        ):
            return
        self._logged.add((tenant, reason))
        logger.warning("A request of %s lost cache markers: %s.", tenant, reason)
