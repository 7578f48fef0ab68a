"""What the gateway has to know of a hosted API."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from prefixwall.asgi.bodies import Body
from prefixwall.gateway.prefixes import Published


@dataclass(frozen=True)
class Provider:
    # The domain of the provider's own API. Any other is taken for a relay.
    domain: str
    # The config key for what the provider promises to keep apart, and the header that selects it.
    boundary: str
    boundary_header: str
    # Open on a shared account: those that run a model, and those that reach no cache.
    model_routes: Collection[str]
    cacheless_routes: Collection[str]
    # Limits caching to published text, given the route, the body and a name for the cache scope.
    # False if this route or model cannot be limited.
    confine_cache: Callable[[str, Body, str, Published], bool]
    hide_cache_use: Callable[[Body], None]
