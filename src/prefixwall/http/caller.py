"""What the guard has established about a request, for the code that serves it."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.datastructures import Headers

from prefixwall.approvals.bodies import Sent
from prefixwall.config.keys import Role
from prefixwall.core.rule import Action, Requester
from prefixwall.http import bodies
from prefixwall.http.credentials import SCOPE_HEADER
from prefixwall.http.publishing import ACTION_HEADER
from prefixwall.http.refusals import RefusedError
from prefixwall.http.steering import Leg
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal


@dataclass(slots=True, weakref_slot=True)
class Caller:
    name: str
    requester: Requester = field(repr=False)
    # None for the server's own requests.
    principal: Principal | None = field(default=None, repr=False)
    directory: Directory | None = field(default=None, repr=False)
    client_salted: bool = False
    # The client chose the request's id, so another tenant may choose the same.
    chose_id: bool = False
    # The body was JSON, so the guard has dropped the fields that steer the engine.
    body_checked: bool = False
    # Part of the start-up proof.
    self_test: bool = False
    # The server's own request for a pinned entry gives the pin's name. It is not billed.
    pin: str = ""
    # It came with a pass, so its transfer fields are the router's. None for any other request.
    leg: Leg | None = None
    # What it says, if its route has a template and the catalogue may be asked about it.
    sent: Sent | None = field(default=None, repr=False)

    @property
    def holder(self) -> bytes:
        """Whose its blocks are in the pool, and what else `forget` removes."""
        return self.principal.sender if self.principal else b""


# Set while the application serves a request. Every task that it starts inherits the value.
current_caller: ContextVar[Caller | None] = ContextVar("prefixwall_caller", default=None)


def may_use(adapter: str) -> bool:
    """Whether the current request may use the adapter, or learn of it."""
    caller = current_caller.get()
    if not (caller and caller.principal and caller.directory):
        return False
    return caller.directory.may_use(caller.principal, adapter)


def named_user(principal: Principal, body: bodies.Body) -> str | None:
    """The end user, if the tenant's rules give it a cache scope of its own."""
    if principal.rules.scope not in ("tenant", "user"):
        return None
    return principal.user or bodies.end_user(body)


def cache_scope(
    directory: Directory, principal: Principal, body: bodies.Body, relayed_scope: str = ""
) -> tuple[Requester, bool]:
    """The request's cache scope, and whether a salt of the client's own has narrowed it."""
    user = named_user(principal, body)
    salt = bodies.client_salt(body) if directory.honours_salt(principal) else None
    if salt and relayed_scope.endswith(f" {salt}"):
        # `prefixwall gateway` sends its salt in the body too, in case the server is stock vLLM.
        # The scope header has already narrowed `principal` by it.
        salt = None
    return directory.requester(principal, user, salt), bool(salt)


def identify_caller(
    directory: Directory, principal: Principal, headers: Headers, body: bodies.Body
) -> Caller:
    requester, salted = cache_scope(directory, principal, body, headers.get(SCOPE_HEADER, ""))
    if ACTION_HEADER in headers and principal.role is not Role.PUBLISHER:
        raise RefusedError(403, "route_forbidden", "Publishing needs a publisher key.")
    if (action := headers.get(ACTION_HEADER)) is not None:
        if action not in (Action.PUBLISH, Action.UNPUBLISH):
            message = f'{ACTION_HEADER} must be "publish" or "unpublish".'
            raise RefusedError(400, "invalid_value", message)
        requester = requester._replace(action=Action(action))
    return Caller(
        principal.name,
        requester,
        principal,
        directory,
        client_salted=salted,
        chose_id="request_id" in body or "x-request-id" in headers,
        body_checked=bool(body),
    )
