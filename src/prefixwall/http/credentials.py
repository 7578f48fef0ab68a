"""From a request's headers to a principal."""

import hmac
import json
import re
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

import msgspec
from starlette.datastructures import Headers

from prefixwall.config.adapters import Grant, check_pattern
from prefixwall.config.keys import Role
from prefixwall.config.schema import NAME_PATTERN, NAME_RULE
from prefixwall.config.secret import Secret
from prefixwall.http import passes
from prefixwall.http.refusals import RefusedError
from prefixwall.tenants.authenticators.base import CannotCheckError, CredentialError
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

KEY_HEADERS = frozenset({"authorization", "x-api-key"})
# `prefixwall gateway` applies rules of its own, and sends the outcome: "SHARING OWNER SALT".
SCOPE_HEADER = "x-prefixwall-scope"
# Present if the tenant has `share = "preamble"` there. Neither can widen the server's own rules.
SHARE_HEADER = "x-prefixwall-share"
# "SCOPE SALT": the tenant's `scope` there, and a salt for what its users have in common.
COMMON_HEADER = "x-prefixwall-common"
# A label for the end user, from any gateway. It stands for the body's field, which a proxy or a
# router may drop.
USER_HEADER = "x-prefixwall-user"
# The tenant's adapters there: a MAC, a space and a `Grant` in JSON.
GRANT_HEADER = "x-prefixwall-adapters"
# Present if the tenant has `sharing = "read"` there, which a client's salt hides in the scope.
GUEST_HEADER = "x-prefixwall-guest"
SCOPE_HEADERS = (SCOPE_HEADER, SHARE_HEADER, COMMON_HEADER, USER_HEADER, GRANT_HEADER, GUEST_HEADER)

_SCOPE = re.compile(r"(full|read|none) ([\w-]{43}) ([\w-]{43})")
_COMMON = re.compile(r"(user|tenant|pooled) ([\w-]{43})")


async def authenticate(directory: Directory, headers: Headers) -> Principal:
    """SDKs may send one key in each header. Unknown ones are passed over; two holders are not."""
    keys = headers.getlist("x-api-key")
    for value in headers.getlist("authorization"):
        scheme, _, key = value.strip().partition(" ")
        if scheme.lower() == "bearer":
            keys.append(key)
    known: list[Principal] = []
    refusal: CredentialError | None = None
    for key in keys:
        try:
            if holder := await directory.authenticate(key.strip()):
                known.append(holder)
        except CredentialError as error:
            refusal = error
    if not known and isinstance(refusal, CannotCheckError):
        raise RefusedError(503, "cannot_authenticate", str(refusal), headers={"retry-after": "1"})
    if not known and refusal:
        raise RefusedError(401, "invalid_api_key", str(refusal))
    if not known:
        problem = "The API key is not valid." if keys else "No API key was sent."
        raise RefusedError(
            401, "invalid_api_key", f"{problem} Send one as `Authorization: Bearer` or `x-api-key`."
        )
    if any(holder != known[0] for holder in known[1:]):
        raise RefusedError(401, "invalid_api_key", "The request has keys of two different holders.")
    return known[0]


def query_without_credentials(directory: Directory, query: bytes) -> str:
    """For logs and upstreams: some clients repeat their key or token in the query."""
    pairs = parse_qsl(query.decode(errors="replace"), keep_blank_values=True)
    return urlencode([pair for pair in pairs if not any(map(directory.is_credential, pair))])


async def open_pass(
    directory: Directory, token: str, headers: Headers
) -> tuple[passes.Pass, Principal, Headers]:
    """The pass, its gateway, and the headers that this gateway would have sent with no router."""
    gateways = directory.config.gateways
    pass_ = passes.unseal(token, (key for each in gateways.values() for key in each.keys))
    gateway = await directory.authenticate(pass_.gateway_key)
    if gateway is None or gateway.role is not Role.GATEWAY:
        raise passes.invalid_pass()
    sealed = pass_.claims.headers | {gateways[gateway.name].header.lower(): pass_.claims.tenant}
    # Whatever else names a tenant or a scope did not come from the gateway.
    replaced = {name.encode() for name in (*sealed, *SCOPE_HEADERS)}
    kept = [(name, value) for name, value in headers.raw if name not in replaced]
    return pass_, gateway, Headers(raw=kept + Headers(sealed).raw)


def names_a_tenant(directory: Directory, principal: Principal, headers: Headers) -> bool:
    gateway = directory.config.gateways.get(principal.name)
    return gateway is not None and gateway.header in headers


def acting_tenant(directory: Directory, principal: Principal, headers: Headers) -> Principal:
    """The tenant that a gateway names. Anyone else acts as itself, whatever its headers say."""
    if principal.role is not Role.GATEWAY:
        return principal
    header = directory.config.gateways[principal.name].header
    names = headers.getlist(header)
    if len(names) != 1 or not NAME_PATTERN.fullmatch(names[0]):
        raise RefusedError(
            400, "invalid_tenant", f"A gateway key needs one {header} header, of {NAME_RULE}."
        )
    tenant = directory.behind_gateway(principal, names[0])
    if user := ",".join(headers.getlist(USER_HEADER)):
        tenant = replace(tenant, user=user)
    if GUEST_HEADER in headers:
        tenant = replace(tenant, is_guest=True)
    if SCOPE_HEADER not in headers:
        return tenant
    if not (scope := _SCOPE.fullmatch(",".join(headers.getlist(SCOPE_HEADER)))):
        raise RefusedError(400, "invalid_scope", f"The {SCOPE_HEADER} header is not valid.")
    sharing, owner, salt = scope.groups()
    if SHARE_HEADER in headers:
        tenant = directory.limited_to_preamble(tenant)
    if COMMON_HEADER in headers:
        if not (common := _COMMON.fullmatch(",".join(headers.getlist(COMMON_HEADER)))):
            raise RefusedError(400, "invalid_scope", f"The {COMMON_HEADER} header is not valid.")
        tenant = directory.with_colleagues(tenant, *common.groups())
    if relayed := headers.get(GRANT_HEADER):
        tenant = _with_relayed_grant(directory.secret, tenant, relayed)
    return directory.narrowed(tenant, sharing, owner, salt)


def relay_grant(secret: Secret, grant: Grant) -> str:
    text = json.dumps(grant)
    return f"{secret.derive('relayed grant', text).hex()} {text}"


def _with_relayed_grant(secret: Secret, tenant: Principal, relayed: str) -> Principal:
    """A gateway with this server's secret has the last word. Any other can only narrow.

    The server knows a group or a token's tenant only by an alias, which owns no adapter.
    """
    try:
        grant = msgspec.json.decode(relayed.partition(" ")[2], type=Grant)
        for pattern in (*grant.patterns, *grant.taken):
            check_pattern(pattern)
    except (ValueError, msgspec.DecodeError):
        raise RefusedError(400, "invalid_scope", f"{GRANT_HEADER} is not valid.") from None
    is_ours = hmac.compare_digest(relayed.encode(), relay_grant(secret, grant).encode())
    return replace(tenant, grants=(grant,) if is_ours else (*tenant.grants, grant))
