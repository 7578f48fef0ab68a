"""The routes that PrefixWall adds to an engine's, or adds to. They sit behind the guard."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from prometheus_client import CONTENT_TYPE_LATEST, Metric
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.config.schema import Config
from prefixwall.core.rule import Requester
from prefixwall.http.buffering import buffered
from prefixwall.http.caller import current_caller
from prefixwall.http.fleet_routes import is_tenant_route, purge, tenant_routes
from prefixwall.http.routes import METRICS, PURGE, SHARING_RULES, STATUS, route_of
from prefixwall.reporting.accounts import Stats
from prefixwall.reporting.metrics import prometheus_text
from prefixwall.reporting.user_churn import ChurnWatch
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.following import Follower
from prefixwall.tenants.stored.copy import tenant_metrics

# An engine answers between steps, and a long prefill is one step.
_STATS_SECONDS = 8


class EngineControls(Protocol):
    """The part of an engine adapter that the admin routes use."""

    def policy_name(self, config: Config) -> str:
        """What is enforced under this config."""

    async def stats(self) -> list[Stats]:
        """The running totals of each engine."""

    def status(self) -> dict[str, object]:
        """More fields for the status route."""

    def metrics(self) -> list[Metric]:
        """Those of this API process."""

    async def purge(self) -> None:
        """Empties every cache, or raises `RefusedError`."""


class AdminRoutes:
    """`launched` has the fields of the status route that are fixed at start-up."""

    def __init__(
        self,
        app: ASGIApp,
        live: LiveDeployment,
        follower: Follower,
        engine: EngineControls,
        launched: Mapping[str, object],
        churn: ChurnWatch,
    ) -> None:
        self._live = live
        self._app = app
        self._follower = follower
        self._engine = engine
        self._launched, self._churn = launched, churn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, caller = route_of(scope), current_caller.get()
        answer: ASGIApp = self._app
        if route == STATUS:
            answer = self._status()
        elif route == SHARING_RULES and caller:
            answer = self._sharing_rules(caller.requester)
        elif route == PURGE and caller:
            answer = await purge(self._live.current.directory, caller.name, self._engine.purge)
        elif is_tenant_route(route) and caller and caller.principal:
            # Salt-only mode has none.
            replica = getattr(self._engine, "replica", None)
            directory, orders = self._live.current.directory, self._live.orders
            answer = tenant_routes(directory, caller.principal, replica, orders)
        elif route in METRICS:
            answer = await self._metrics(scope, receive)
        await answer(scope, receive, send)

    def _status(self) -> Response:
        policy = self._engine.policy_name(self._follower.in_force.config)
        changing = {**self._follower.status(), **self._engine.status()}
        return JSONResponse({"policy": policy, **self._launched, **changing})

    def _sharing_rules(self, requester: Requester) -> Response:
        """These come from the config alone, never from traffic."""
        config = self._follower.in_force.config
        policy = self._engine.policy_name(config)
        share = "preamble" if requester.preamble_only else "prompt"
        return JSONResponse({"policy": policy, "sharing": requester.sharing, "share": share})

    async def _metrics(self, scope: Scope, receive: Receive) -> Response:
        # Ask for plain, uncompressed text, the one format that ours can be appended to.
        scope["headers"] = [
            header
            for header in scope["headers"]
            if header[0] not in (b"accept", b"accept-encoding")
        ]
        stock = await buffered(self._app, scope, receive)
        if stock.status_code == 404:
            # SGLang has no metrics of its own without --enable-metrics.
            stock = Response(media_type=CONTENT_TYPE_LATEST)
        if stock.status_code != 200:
            return stock
        try:
            async with asyncio.timeout(_STATS_SECONDS):
                engines = await self._engine.stats()
        except TimeoutError:
            engines = []
        more = [
            *self._engine.metrics(),
            *self._churn.collect(),
            *tenant_metrics(self._live.current.directory.stored),
        ]
        ours = prometheus_text(engines, bool(self._follower.problems()), more)
        return Response(bytes(stock.body) + ours, media_type=stock.media_type)
