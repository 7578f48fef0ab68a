"""Tells access tokens from the other things that a provider signs with the same key."""

import re
from typing import Any

from prefixwall.config.schema import Issuer
from prefixwall.tenants.authenticators.base import CredentialError

# Where Keycloak, Cognito, ForgeRock and others state a token's kind. `nonce` and `at_hash` are no
# sign of an ID token: Dex puts both in access tokens.
KIND_CLAIMS = ("typ", "token_use", "token_usage", "token_type", "tokenType", "tokenName")
# The names of an access token, and those that say only that it is signed.
_ACCESS = re.compile(
    r"(application/)?(jw[st]|jose|([\w.-]+-)?at\+jwt|bearer|dpop|access([_-]?token)?(\+jwt)?)",
    re.IGNORECASE,
)
# For the claim `type`, which some providers use for the kind of user.
_NOT_ACCESS = re.compile(r"(id|refresh|logout)([_-]?token)?", re.IGNORECASE)


def check_is_for_access(header: dict[str, Any], claims: dict[str, Any], table: Issuer) -> None:
    """An unknown kind is refused, unless `require` has a value for the claim that states it."""
    stated = {
        f"claim {name}": claims.get(name) for name in KIND_CLAIMS if (name,) not in table.require
    }
    for place, kind in ({"header typ": header.get("typ")} | stated).items():
        if kind is not None and not _ACCESS.fullmatch(str(kind)):
            raise _refusal(place)
    if _NOT_ACCESS.fullmatch(str(claims.get("type"))):
        raise _refusal("claim type")
    # Logout tokens and other security events need state no kind, but always have this.
    if "events" in claims:
        raise _refusal("claim events")


def _refusal(place: str) -> CredentialError:
    return CredentialError(f"The token is not an access token, by its {place}.")
