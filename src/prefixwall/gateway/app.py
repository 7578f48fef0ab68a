"""The gateway as an ASGI application: who is asking, the rewrite, and the exchange."""

import asyncio
import contextlib
import functools
import logging
import re
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from prefixwall.config.keys import Role
from prefixwall.engines.vllm.routes import VLLM_ROUTES
from prefixwall.gateway.calls import Incoming, Isolation
from prefixwall.gateway.credential_checks import CredentialChecks
from prefixwall.gateway.publishing import Publishing, is_publishing
from prefixwall.gateway.relay import Relay
from prefixwall.gateway.routing.approved import ApprovedText
from prefixwall.gateway.staff_routes import StaffRoutes
from prefixwall.gateway.upstreams.choice import IsolationChooser
from prefixwall.gateway.upstreams.own_server import OwnServer
from prefixwall.gateway.upstreams.vllm import Vllm
from prefixwall.http.bodies import check_request_id_header, read_body
from prefixwall.http.caller import named_user
from prefixwall.http.credentials import acting_tenant, authenticate, query_without_credentials
from prefixwall.http.forgetting import Forgetter, Identify
from prefixwall.http.model_list import ModelList
from prefixwall.http.publishing import ACTION_HEADER
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import MODEL_LIST, SHARING_RULES, route_of
from prefixwall.http.wrong_urls import not_found
from prefixwall.reporting.user_churn import ChurnWatch
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.following import Follower, repeat
from prefixwall.tenants.principals import Principal

# Only paths with no dot segment and nothing to escape, so that the upstream cannot read a path
# differently from the one that was checked.
_PLAIN_PATH = re.compile(r"(?:/[\w-][\w.:@-]*)+", re.ASCII)
# Hosted APIs have nothing outside /v1. A second /v1 comes from a base URL that has one too many.
_HOSTED_PATH = re.compile(r"/v1/(?!v1/).+")
# Ids are kept out of the log, as knowing one may be enough to fetch what it names.
_ID_IN_PATH = re.compile(r"/(?!v\d/)(?=[^/]*\d)[^/]+")
# nginx's status for a client that went away.
_CLIENT_LEFT = 499

logger = logging.getLogger("prefixwall")


class Gateway:
    def __init__(self, live: LiveDeployment, chooser: IsolationChooser) -> None:
        self._live, self._chooser = live, chooser
        self._approved = ApprovedText()
        self._checks = CredentialChecks(chooser, lambda *request: self._relay.ask(*request))
        parts = chooser.reconcile, self._approved.reconcile, self._checks.reconcile
        self._follower = Follower(live, self.announce, *parts)
        self._churn, self._forgetter = ChurnWatch(), Forgetter(live)
        self._staff_routes = StaffRoutes(chooser.kind, self._follower, self._churn)
        self._relay: Relay
        self._publishing: Publishing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif route_of(scope) in ("GET /ping", "HEAD /ping"):
            await Response()(scope, receive, send)
        elif route_of(scope) in ("GET /health", "HEAD /health"):
            is_ready = not self._live.current.directory.readiness_fault
            await Response(status_code=200 if is_ready else 503)(scope, receive, send)
        elif report := await self._staff_routes.answer(self._live.current.directory, scope):
            await report(scope, receive, send)
        else:
            with (
                self._staff_routes.open_requests.track_inprogress(),
                self._forgetter.traffic.request() as identify,
            ):
                await self._serve(identify, scope, receive, send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        self._relay = Relay(self._chooser.address)
        self._publishing = Publishing(self._relay)
        following = asyncio.gather(self._follower.run(), repeat(self._forgetter.work))
        await send({"type": "lifespan.startup.complete"})
        await receive()
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)
        self.close()
        await self._relay.close()
        await send({"type": "lifespan.shutdown.complete"})

    def close(self) -> None:
        self._approved.close()
        self._live.close()

    def announce(self, prefix: str) -> None:
        logger.info("%s%s", prefix, self._chooser.isolation.summary)
        if cost := self._chooser.isolation.cost(self._live.current):
            logger.info("%s", cost)

    async def _serve(self, identify: Identify, scope: Scope, receive: Receive, send: Send) -> None:
        started, who, what = time.monotonic(), "-", "-"
        directory, isolation = self._live.current.directory, self._chooser.isolation
        headers = Headers(scope=scope)
        try:
            principal = await authenticate(directory, headers)
            if principal.role is Role.PUBLISHER and is_publishing(route_of(scope), headers):
                identify(principal)
                who, what = principal.name, route_of(scope)
                asked = directory, isolation, principal, scope, receive, send
                self._end(who, what, str(await self._publishing.answer(*asked)), started)
                return
            identify(tenant := _tenant(directory, principal, headers))
            who = tenant.name
            if route_of(scope) == SHARING_RULES and not isinstance(isolation, OwnServer):
                rules = {"policy": "gateway", "sharing": tenant.rules.sharing}
                await JSONResponse(rules)(scope, receive, send)
                return
            route, model = _resolve(isolation, route_of(scope))
            isolation.check_route(tenant, route)
            what = _ID_IN_PATH.sub("/{id}", route)
            check_request_id_header(headers)
            raw = await read_body(headers, receive, directory.config.max_body)
            request = Incoming(directory, tenant, route, headers, raw, self._approved.current)
            outgoing = await isolation.rewrite(request)
            del raw, request
            if (names := outgoing.names) and (user := named_user(tenant, names)):
                self._churn.note(tenant.name, user, names["continues"])
            outgoing.send_in_pieces_if_long()
            method, _, path = route.partition(" ")
            target = path + _query(directory, scope["query_string"])
            timeout_seconds = directory.config.upstream.timeout_seconds
            is_list = route == MODEL_LIST and isinstance(isolation, Vllm)
            models = ModelList(directory, tenant, model) if is_list else None
            reply_to = models.keep if models else send
            note = functools.partial(self._checks.note, directory, tenant, outgoing.headers)
            exchange = self._relay.exchange(
                method, target, outgoing, timeout_seconds, reply_to, note
            )
            status = await _unless_client_leaves(asyncio.create_task(exchange), receive)
            if models:
                await models.answer(headers, send)
            outcome = str(status)
        except RefusedError as refusal:
            outcome = f"{refusal.status} {refusal.code}"
            await refusal.send(scope, receive, send)
        except ClientDisconnect:
            outcome = str(_CLIENT_LEFT)
        self._end(who, what, outcome, started)

    def _end(self, who: str, what: str, outcome: str, started: float) -> None:
        self._staff_routes.requests.labels(outcome[:3]).inc()
        logger.info("%s %s %s %.0f ms", who, what, outcome, 1000 * (time.monotonic() - started))


def _tenant(directory: Directory, principal: Principal, headers: Headers) -> Principal:
    if principal.role not in (Role.TENANT, Role.GATEWAY) or ACTION_HEADER in headers:
        message = "At the gateway, only a tenant's key is served, and only a publisher's publishes."
        raise RefusedError(403, "route_forbidden", message)
    return acting_tenant(directory, principal, headers)


def _resolve(isolation: Isolation, asked: str) -> tuple[str, str | None]:
    """The route to call upstream, and the model if one is to be picked from the model list."""
    is_hosted = not isinstance(isolation, Vllm)
    route, model = (asked.removesuffix("/"), None) if is_hosted else VLLM_ROUTES.resolve(asked)
    path = route.partition(" ")[2]
    if not _PLAIN_PATH.fullmatch(path) or (is_hosted and not _HOSTED_PATH.fullmatch(path)):
        raise not_found()
    return route, model


def _query(directory: Directory, query: bytes) -> str:
    kept = query and query_without_credentials(directory, query)
    return f"?{kept}" if kept else ""


async def _unless_client_leaves(exchange: asyncio.Task[int], receive: Receive) -> int:
    """Cancelling the exchange closes its connection, which ends the upstream's work."""
    # With the body read, the only message left is the disconnect.
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((exchange, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        exchange.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        return await exchange
    raise ClientDisconnect
