"""Operators' routes, on server and gateway, that reach every replica through the database."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.approvals.replica import Replica
from prefixwall.errors import PrefixWallError
from prefixwall.http.bodies import read_body, replay_body
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import FOR_TENANT, route_of, route_path
from prefixwall.store.database import Database, DatabaseError
from prefixwall.store.forgets import Orders
from prefixwall.store.presence import purge_fleet
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

_PATHS = ("/prefixwall/tenants/", "/prefixwall/openapi.json/")
_MAX_BODY_BYTES = 64 * 2**10
_NO_DATABASE = "This route needs a `database` in the config."


def is_tenant_route(route: str) -> bool:
    return f"{route.partition(' ')[2]}/".startswith(_PATHS) and not route.startswith("WEBSOCKET")


def database_of(directory: Directory) -> Database:
    if directory.stored is None:
        raise RefusedError(501, "no_database", _NO_DATABASE)
    return directory.stored.follower.database


def tenant_routes(
    directory: Directory,
    staff: Principal,
    replica: Replica | None = None,
    orders: Orders | None = None,
) -> ASGIApp:
    """Call only for staff that the route admits. Only a server gives the last two."""
    by = f"{staff.role} {staff.name}"
    state = {"directory": directory, "by": by, "replica": replica, "orders": orders}

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "DELETE" and (scope["path"].endswith("/") or scope["query_string"]):
            # Most likely a key's id that is empty or misplaced, and no wish to revoke them all.
            message = "DELETE takes no final slash and no query. An id goes in the path."
            raise RefusedError(400, "invalid_request", message)
        has_prompt = FOR_TENANT.fullmatch(route_of(scope).removesuffix("/"))
        most = directory.config.max_body if has_prompt else _MAX_BODY_BYTES
        raw = await read_body(Headers(scope=scope), receive, most)
        # FastAPI is slow to import, and most processes never get such a request.
        api = await asyncio.to_thread(importlib.import_module, "prefixwall.http.tenant_api")
        own_scope = {
            "type": "http",
            "method": scope["method"],
            "path": route_path(scope).removesuffix("/"),
            "query_string": scope["query_string"],
            # So that `curl -d` works without a header.
            "headers": [(b"content-type", b"application/json")],
            "state": state,
        }
        await api.app(own_scope, replay_body(raw, receive), send)

    return serve


async def purge(
    directory: Directory, operator: str, purge_here: Callable[[], Awaitable[None]] | None = None
) -> Response:
    """With a database this reaches every server. A gateway has no cache, so no `purge_here`."""
    stored = directory.stored
    if stored is None and purge_here is None:
        raise RefusedError(501, "no_database", _NO_DATABASE)
    done = ""
    # A server that is not following the database would not hear of its own purge.
    if purge_here and (stored is None or stored.follower.fault):
        await purge_here()
        done = "This server is purged."
    try:
        if stored:
            await asyncio.to_thread(purge_fleet, stored.follower.database, f"operator {operator}")
    except DatabaseError as error:
        if purge_here and not done:
            await purge_here()
        done = f"{'Only this server' if purge_here else 'Nothing'} is known to be purged."
        raise RefusedError(503, "purge_failed", f"{done} {error}") from None
    except PrefixWallError as error:
        raise RefusedError(503, "purge_failed", f"{done} {error}".lstrip()) from None
    return JSONResponse({"purged": True})
