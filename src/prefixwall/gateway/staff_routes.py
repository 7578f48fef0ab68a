"""The gateway's routes for staff, at the paths where `prefixwall serve` has them."""

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Metric,
    generate_latest,
)
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.http.credentials import authenticate
from prefixwall.http.fleet_routes import is_tenant_route, purge, tenant_routes
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import METRICS, PURGE, STATUS, RouteKind, route_of
from prefixwall.reporting.metrics import CONFIG_BROKEN_HELP
from prefixwall.reporting.user_churn import ChurnWatch
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.following import Follower
from prefixwall.tenants.stored.copy import tenant_metrics


class StaffRoutes:
    def __init__(self, kind: UpstreamKind, follower: Follower, churn: ChurnWatch) -> None:
        self._kind, self._follower = kind, follower
        registry = self._registry = CollectorRegistry()
        broken = Gauge("prefixwall_config_broken", CONFIG_BROKEN_HELP, registry=registry)
        broken.set_function(lambda: bool(follower.problems()))
        self.requests = Counter(
            "prefixwall_gateway_requests", "Requests ended.", ["status"], registry=registry
        )
        self.open_requests = Gauge(
            "prefixwall_gateway_open_requests", "Requests under way.", registry=registry
        )
        registry.register(self)
        registry.register(churn)

    async def answer(self, directory: Directory, scope: Scope) -> ASGIApp | None:
        """None for a route that is not for staff, or for a key that may not use it.

        The caller then serves or refuses the request like any other.
        """
        route = route_of(scope)
        if route not in (STATUS, PURGE, *METRICS) and not is_tenant_route(route):
            return None
        kind = RouteKind.METRICS if route in METRICS else RouteKind.ADMINISTRATION
        try:
            staff = await authenticate(directory, Headers(scope=scope))
        except RefusedError:
            return None
        if not kind.admits(staff.role):
            return None
        if route == STATUS:
            return JSONResponse({"upstream": self._kind, **self._follower.status()})
        if route in METRICS:
            return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

        async def act(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                if route == PURGE:
                    await (await purge(directory, staff.name))(scope, receive, send)
                else:
                    await tenant_routes(directory, staff)(scope, receive, send)
            except RefusedError as refusal:
                await refusal.send(scope, receive, send)
            except ClientDisconnect:
                return

        return act

    def collect(self) -> list[Metric]:
        """For the registry."""
        return tenant_metrics(self._follower.in_force.directory.stored)
