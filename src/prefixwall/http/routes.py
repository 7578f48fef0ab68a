"""Who may call which route. Each engine lists its own routes in a `RouteTable`.

Paths are compared exactly, but for a final slash on a tenant's route. Whatever is not listed, such
as a route of a later release or an odd spelling of a known one, needs an operator key.
"""

import re
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from urllib.parse import quote

from starlette.types import Scope

from prefixwall.config.keys import Role

MODEL_LIST = "GET /v1/models"
RANK_HEADER = "x-data-parallel-rank"
STORED_RESPONSE = re.compile(r"GET /v1/responses/([\w-]+)|POST /v1/responses/([\w-]+)/cancel")

# PrefixWall serves these itself, on every engine.
OWN_PATHS = "/prefixwall/"
STATUS, PURGE = "GET /prefixwall/status", "POST /prefixwall/purge"
SHARING_RULES = "GET /prefixwall/sharing"
# A publisher may add and withdraw a tenant's own entries, by their text.
FOR_TENANT = re.compile(r"POST /prefixwall/tenants/([!-~]+)(/entries(?:/withdraw)?)")
READINESS = frozenset({"GET /health", "HEAD /health", "GET /health_generate", "GET /ready"})
METRICS = frozenset({"GET /metrics", "GET /metrics/"})
# The sharing route has no body. It answers as for a request that names its end user.
ANY_USER = {"user": "any"}


class RouteKind(Enum):
    HARMLESS = auto()
    METRICS = auto()
    ADMINISTRATION = auto()
    TENANT_ENTRIES = auto()
    NO_INFERENCE = auto()
    SALTED_INFERENCE = auto()
    OTHER_INFERENCE = auto()

    @property
    def is_for_staff(self) -> bool:
        return self in (RouteKind.METRICS, RouteKind.ADMINISTRATION, RouteKind.TENANT_ENTRIES)

    def admits(self, role: Role) -> bool:
        if self is RouteKind.METRICS:
            return role in (Role.OPERATOR, Role.SCRAPER)
        if self is RouteKind.ADMINISTRATION:
            return role is Role.OPERATOR
        if self is RouteKind.TENANT_ENTRIES:
            return role in (Role.OPERATOR, Role.PUBLISHER)
        return role is not Role.SCRAPER


@dataclass(frozen=True)
class RouteTable:
    """A route is a method and a path, such as "POST /v1/completions"."""

    # These need no key.
    harmless: Set[str]
    # For tenants, and never reach the prefix cache.
    no_inference: Set[str]
    # These read `cache_salt` from their body, so a salt alone can protect them.
    salted_inference: Set[str]
    # These take no salt, so only code inside the engine can protect them.
    other_inference: Set[str]
    # Those of `other_inference` whose body is a form and not JSON.
    uploads: Set[str]
    # Headers that steer the engine, each with the entry of `allow_fields` that permits it, if any.
    steering_headers: Mapping[str, str | None]
    # Likewise for fields of a body, besides those that are dropped for every engine.
    steering_fields: Mapping[str, str | None] = field(default_factory=dict)

    def kind_of(self, route: str, tenant_routes: Collection[str] = ()) -> RouteKind:
        if route in self.salted_inference:
            return RouteKind.SALTED_INFERENCE
        if route in self.harmless:
            return RouteKind.HARMLESS
        if route in METRICS:
            return RouteKind.METRICS
        if route in self.no_inference or route == SHARING_RULES or STORED_RESPONSE.fullmatch(route):
            return RouteKind.NO_INFERENCE
        if route in self.other_inference or route in tenant_routes:
            return RouteKind.OTHER_INFERENCE
        return RouteKind.TENANT_ENTRIES if FOR_TENANT.fullmatch(route) else RouteKind.ADMINISTRATION

    def resolve(self, route: str, tenant_routes: Collection[str] = ()) -> tuple[str, str | None]:
        """The route that serves a request, and the model if it asks for one from the model list."""
        if route in self.salted_inference or route in tenant_routes or ".." in route.split("/"):
            return route, None
        # All that follows is the model's id, which may hold slashes anywhere.
        if route.startswith(f"{MODEL_LIST}/"):
            return MODEL_LIST, route.removeprefix(f"{MODEL_LIST}/") or None
        # A final slash is served, not redirected: many clients do not repeat a POST or their key.
        bare = route.removesuffix("/")
        kind = self.kind_of(bare, tenant_routes)
        return route if kind.is_for_staff or kind is RouteKind.HARMLESS else bare, None

    def forbidden_headers(self, allowed_fields: Collection[str]) -> set[str]:
        return _not_allowed(self.steering_headers, allowed_fields)

    def forbidden_fields(self, allowed_fields: Collection[str]) -> set[str]:
        return _not_allowed(self.steering_fields, allowed_fields)


def _not_allowed(steering: Mapping[str, str | None], allowed_fields: Collection[str]) -> set[str]:
    return {name for name, permit in steering.items() if permit not in allowed_fields}


def for_tenant_path(name: str, ending: str) -> str:
    return f"/prefixwall/tenants/{quote(name, safe='')}{ending}"


def route_path(scope: Scope) -> str:
    """The path as Starlette's router sees it under `--root-path`."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(f"{root}/") else path


def route_of(scope: Scope) -> str:
    return f"{scope.get('method', 'WEBSOCKET')} {route_path(scope)}"


def with_route(scope: Scope, route: str) -> Scope:
    """A copy of the scope, with the path of `route` under the same `--root-path`."""
    path = scope["path"].removesuffix(route_path(scope)) + route.partition(" ")[2]
    return {**scope, "path": path, "raw_path": quote(path).encode()}
