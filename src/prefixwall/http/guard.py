"""The door to an engine's application: who is asking, may they, and in which cache scope?"""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prefixwall.approvals.bodies import read
from prefixwall.config.keys import Role
from prefixwall.core.rule import Sharing
from prefixwall.http import bodies, passes, wrong_urls
from prefixwall.http.caller import Caller, current_caller, identify_caller, named_user
from prefixwall.http.conversations import continues_conversation
from prefixwall.http.credentials import (
    KEY_HEADERS,
    acting_tenant,
    authenticate,
    names_a_tenant,
    open_pass,
    query_without_credentials,
)
from prefixwall.http.forgetting import Identify, Traffic
from prefixwall.http.model_list import ModelList
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import (
    ANY_USER,
    MODEL_LIST,
    READINESS,
    SHARING_RULES,
    RouteKind,
    RouteTable,
    route_of,
    route_path,
    with_route,
)
from prefixwall.http.steering import STEERING_FIELDS, TRANSFER_FIELDS, Leg, drop_fields, leg_of
from prefixwall.http.stored_responses import guard_stored_responses
from prefixwall.reporting.user_churn import ChurnWatch
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

# After these a router tries again, perhaps here.
_RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# Others notice if the event loop is held for longer.
_LONG_STEP_SECONDS = 0.005


@dataclass(frozen=True)
class GuardRules:
    """What an engine adapter asks of the guard."""

    routes: RouteTable
    # Adds the engine's CORS headers to a refusal.
    with_cors: Callable[[ASGIApp, Scope], ASGIApp]
    # Refuses what the role would be allowed, but this adapter cannot protect or do.
    check_supported: Callable[[Role, RouteKind], None] = lambda role, kind: None
    # Writes a salt into a body. None if the engine gets a stamp instead.
    salt_body: Callable[[bodies.Body, str], None] | None = None


class _Admitted(NamedTuple):
    # None if the route needs no key.
    caller: Caller | None
    # Yields the checked body.
    receive: Receive
    pass_: passes.Pass | None = None


class _Dropped(NamedTuple):
    """What never reaches the engine, under one value of `allow_fields`."""

    fields: set[str]
    # Those, and the fields that need a closer look.
    suspect_fields: set[str]
    headers: set[bytes]


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        directory: Callable[[], Directory],
        rules: GuardRules,
        churn: ChurnWatch | None = None,
        traffic: Traffic | None = None,
    ) -> None:
        self._app = app
        self._directory = directory
        self._rules, self._routes = rules, rules.routes
        self._spent = passes.SpentPasses()
        self._churn, self._traffic = churn or ChurnWatch(), traffic or Traffic()
        self._dropped = functools.lru_cache(1)(self._find_dropped)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve_as(None, scope, receive, send)

    async def serve_as(
        self, principal: Principal | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Without a principal, the request's credentials name one."""
        with self._traffic.request() as identify:
            await self._answer(principal, identify, scope, receive, send)

    async def _answer(
        self,
        principal: Principal | None,
        identify: Identify,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        directory = self._directory()
        if query := scope.get("query_string"):
            # The server's access log reads this.
            scope["query_string"] = query_without_credentials(directory, query).encode()
        asked = route_of(scope)
        route, model = self._routes.resolve(asked, directory.config.tenant_routes)
        served = scope if route == asked else with_route(scope, route)
        try:
            admitted = await self._admit(directory, principal, identify, served, receive)
            caller, receive, pass_ = admitted
            if caller and pass_:
                send = self._accepting(pass_, caller, send)
            if route == MODEL_LIST and caller and caller.principal:
                models = ModelList(directory, caller.principal, model)
                await self._serve(caller, served, receive, models.keep)
                await models.answer(Headers(scope=scope), send)
            else:
                await self._serve(caller, served, receive, send)
        except RefusedError as refusal:
            await self._rules.with_cors(refusal.send, scope)(scope, receive, send)
        except ClientDisconnect:
            return

    def _accepting(self, pass_: passes.Pass, caller: Caller, send: Send) -> Send:
        async def send_with_acceptance(message: Message) -> None:
            if message["type"] == "http.response.start":
                if message["status"] in _RETRIED_STATUSES:
                    self._spent.refund(pass_, caller.leg is Leg.PREFILL)
                accepted = (passes.ACCEPTED_HEADER.encode(), b"accepted")
                message = {**message, "headers": [*message.get("headers", ()), accepted]}
            await send(message)

        return send_with_acceptance

    async def _serve(
        self, caller: Caller | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        token = current_caller.set(caller)
        try:
            await self._app(scope, receive, send)
        finally:
            current_caller.reset(token)

    async def _admit(
        self,
        directory: Directory,
        principal: Principal | None,
        identify: Identify,
        scope: Scope,
        receive: Receive,
    ) -> _Admitted:
        config = directory.config
        headers, route = Headers(scope=scope), route_of(scope)
        kind = self._routes.kind_of(route, config.tenant_routes)
        if token := passes.carried_by(headers):
            # vLLM would copy `baggage` into its traces.
            _drop_headers(scope, {"baggage", *KEY_HEADERS})
        if route in READINESS and directory.readiness_fault:
            raise RefusedError(503, "not_ready", "This process is not ready. See its status route.")
        if kind is RouteKind.HARMLESS or self._is_cors_preflight(scope, headers):
            return _Admitted(None, receive)
        pass_ = None
        if token:
            pass_, principal, headers = await open_pass(directory, token, headers)
            self._spent.require_fresh(pass_)
        principal = principal or await authenticate(directory, headers)
        self._check_access(directory, principal.role, kind, scope)
        bodies.check_request_id_header(headers)
        if kind.is_for_staff:
            identify(principal)
            _drop_headers(scope, set(KEY_HEADERS))
            return _Admitted(identify_caller(directory, principal, headers, {}), receive)
        # A proxy may list the models for itself. It then sees no tenant's adapters.
        if route != MODEL_LIST or names_a_tenant(directory, principal, headers):
            principal = acting_tenant(directory, principal, headers)
        identify(principal)

        raw = b""
        if scope["type"] == "http":
            raw = await bodies.read_body(headers, receive, config.max_body)
        body: bodies.Body = {}
        started = time.monotonic()
        has_json = route not in self._routes.uploads and (raw or kind is RouteKind.SALTED_INFERENCE)
        if has_json:
            text = bodies.checked_text(headers, raw)
            started = await _give_way(started)
            body = bodies.parse_text(text)
            del text
            started = await _give_way(started)
        asking = ANY_USER if route == SHARING_RULES else body
        if route in self._routes.uploads or scope["type"] == "websocket":
            # Its body is not read, so it could be any user's.
            asking = {"user": secrets.token_hex(16)}
        caller = identify_caller(directory, principal, headers, asking)
        if pass_:
            caller = replace(caller, leg=leg_of(body) if has_json else None)
            # Spent first, so that a stolen pass cannot be used to guess at its prompt.
            self._spent.spend(pass_, caller.leg is Leg.PREFILL)
            if not pass_.is_for(route, passes.prompt_digest(body)):
                message = "The route or the prompt has changed since it left the gateway."
                raise RefusedError(400, "altered_request", message)
        dropped = self._dropped(config.allow_fields)
        checked = dict(body)
        if not dropped.suspect_fields.isdisjoint(body):
            checked = {name: value for name, value in body.items() if name not in dropped.fields}
            drop_fields(checked, config.allow_fields, TRANSFER_FIELDS if pass_ else ())
        guard_stored_responses(principal, route, checked)
        if has_json and (user := named_user(principal, checked)):
            self._churn.note(principal.name, user, continues_conversation(checked))
        if has_json and self._rules.salt_body:
            self._rules.salt_body(checked, caller.requester.salt)
        elif has_json and (caller.requester.common or caller.requester.sharing is not Sharing.NONE):
            caller.sent = read(route.partition(" ")[2], checked)
        if has_json and (self._rules.salt_body or checked != body):
            raw = bodies.encode_body(checked)
        # Freeing a large body takes time too.
        del body, asking, checked
        await _give_way(started)

        scope["headers"] = [each for each in scope["headers"] if each[0] not in dropped.headers]
        if scope["type"] == "websocket":
            return _Admitted(caller, receive)
        scope["headers"].append((b"content-length", b"%d" % len(raw)))
        return _Admitted(caller, bodies.replay_body(raw, receive), pass_)

    def _find_dropped(self, allowed: frozenset[str]) -> _Dropped:
        fields = {"cache_salt", *self._routes.forbidden_fields(allowed)}
        headers = {*self._routes.forbidden_headers(allowed), *KEY_HEADERS}
        # The body is handed on in one piece, perhaps with another length.
        headers |= {"content-length", "transfer-encoding"}
        return _Dropped(fields, fields | STEERING_FIELDS, {name.encode() for name in headers})

    def _check_access(
        self, directory: Directory, role: Role, kind: RouteKind, scope: Scope
    ) -> None:
        if kind.admits(role):
            self._rules.check_supported(role, kind)
            return
        if kind is RouteKind.ADMINISTRATION:
            # Any unlisted route has this kind, so a mistyped URL has too.
            tenant_routes = directory.config.tenant_routes
            wrong_urls.refuse_wrong_method(self._routes, route_path(scope), tenant_routes)
            if not wrong_urls.application_has_path(scope):
                raise wrong_urls.not_found()
        needed = "an operator" if kind.is_for_staff else "a tenant"
        raise RefusedError(403, "route_forbidden", f"This route needs {needed} key.")

    def _is_cors_preflight(self, scope: Scope, headers: Headers) -> bool:
        """Browsers send no key with these. The engine's CORS layer answers before a route runs."""
        if scope.get("method") != "OPTIONS" or "origin" not in headers:
            return False
        asked = f"{headers.get('access-control-request-method')} {route_path(scope)}"
        return not self._routes.kind_of(asked).is_for_staff


async def _give_way(started: float) -> float:
    """After a long step of work on a body, pauses for half as long. Returns when the next starts.

    So others wait for one step at most, and each takes about as long as the engine's own parse.
    """
    if (elapsed := time.monotonic() - started) > _LONG_STEP_SECONDS:
        # uvloop counts a delay from the start of its round, so that round has to end first.
        await asyncio.sleep(0)
        await asyncio.sleep(elapsed / 2)
    return time.monotonic()


def _drop_headers(scope: Scope, dropped: set[str]) -> None:
    scope["headers"] = [
        (name, value) for name, value in scope["headers"] if name.decode("latin-1") not in dropped
    ]
