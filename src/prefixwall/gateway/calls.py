"""A request as it arrives, as it leaves, and the step between the two."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from starlette.datastructures import Headers

from prefixwall.core.rule import Requester
from prefixwall.engines.vllm.routes import VLLM_ROUTES
from prefixwall.gateway import workers
from prefixwall.gateway.payloads import Payload
from prefixwall.http.bodies import Body
from prefixwall.http.caller import cache_scope
from prefixwall.http.refusals import RefusedError
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

# No other header is passed on, so none can carry a tenant's key or choose an account.
_PASSED_HEADERS = frozenset(
    {
        "accept",
        "anthropic-beta",
        "anthropic-version",
        "openai-beta",
        "traceparent",
        "tracestate",
        "user-agent",
        "x-client-request-id",
        "x-request-id",
    }
)
_MOST_BYTES_IN_ONE_WRITE = 2**20


@dataclass(frozen=True, repr=False)
class Incoming:
    directory: Directory
    tenant: Principal
    route: str
    headers: Headers
    raw: bytes
    # For `routing = "prefix"`.
    approved_text: str = ""

    @property
    def takes_json(self) -> bool:
        return self.route.startswith("POST ") and self.route not in VLLM_ROUTES.uploads

    @cached_property
    def _payload(self) -> Payload:
        is_json = self.takes_json and (bool(self.raw) or not self.route.endswith("/cancel"))
        return Payload(self.raw, self.headers.get("content-encoding", "identity"), is_json)

    async def work(self, job: Callable[..., workers.Result], *arguments: object) -> workers.Result:
        """Calls `job(payload, *arguments)`, in a worker if the body is large.

        So the arguments may hold this request's own salt, and no other secret.
        """
        if workers.is_small(self.raw):
            return job(self._payload, *arguments)
        return await workers.pool.run(self.tenant.name, job, self._payload, *arguments)

    def requester(self, names: Body) -> Requester:
        return cache_scope(self.directory, self.tenant, names)[0]

    def pass_headers(self, *also: str) -> dict[str, str]:
        names = _PASSED_HEADERS.union(also).intersection(self.headers.keys())
        values = {name: ", ".join(self.headers.getlist(name)) for name in names}
        return {name: value for name, value in values.items() if value.isascii()}


@dataclass(repr=False)
class Outgoing:
    headers: dict[str, str]
    content: bytes | io.BytesIO = b""
    # Keys and salts to redact from the reply, since the upstream may quote them.
    secrets: list[str] = field(default_factory=list)
    # Set where others use the same upstream account. It edits a reply, or one event, in place to
    # remove every sign of cache hits.
    hide_cache_use: Callable[[Body], None] | None = None
    # Set behind a router, whose replies may tell of a transfer between two servers.
    hides_transfers: bool = False
    # Set where a pass is sent. A server that does not say that it has accepted it is not ours.
    needs_acceptance: bool = False
    # What `read_names` gave, if the end user's name decides which hits the request gets.
    names: Body = field(default_factory=dict)

    def set_json(self, content: bytes) -> None:
        """It must be encoded anew, so that the upstream cannot read it differently from us."""
        self.content = content
        self.headers["content-type"] = "application/json"

    def send_in_pieces_if_long(self) -> None:
        """Wraps a long body as a file, which aiohttp writes in pieces.

        It writes plain bytes in one call, and that would block the event loop.
        """
        if isinstance(self.content, bytes) and len(self.content) > _MOST_BYTES_IN_ONE_WRITE:
            self.content = io.BytesIO(self.content)


class Isolation(Protocol):
    """What one kind of upstream needs done to each request."""

    @property
    def summary(self) -> str:
        """For the log: what is promised."""

    def cost(self, deployment: Deployment) -> str:
        """For the log: what it costs to keep end users apart here. Empty if nothing."""

    def check_route(self, tenant: Principal, route: str) -> None:
        """Refuses a closed route, before its body is read."""

    async def rewrite(self, request: Incoming) -> Outgoing: ...


def route_closed(reason: str) -> RefusedError:
    return RefusedError(403, "route_unprotected", f"The gateway closes this route: {reason}.")
