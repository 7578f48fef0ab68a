"""From a verified token's claims to whether it is let in, and its tenant, end user and tier."""

import re
from dataclasses import dataclass, field
from typing import Any

from prefixwall.config.issuers import MAX_CLAIM_CHARACTERS, claim_text, tenant_name, tier_id
from prefixwall.config.schema import Config, Issuer
from prefixwall.config.secret import Secret
from prefixwall.tenants.authenticators.base import CredentialError
from prefixwall.tenants.authenticators.token_tiers import strictest_tier

_NOT_IN_ALIASES = re.compile(rb"[^A-Za-z0-9._@:|-]")
# With "token:", a colon and the digest, an alias stays within a name's 128 characters.
_ALIAS_CLAIM_CHARACTERS = 88
_ALIAS_DIGEST_BYTES = 16


@dataclass(frozen=True)
class TokenHolder:
    name: str
    tenant_claim: str
    user: str = field(repr=False)
    tier: str

    def alias(self, secret: Secret) -> str:
        """What the tenant is counted as, and is called at a server behind `prefixwall gateway`.

        That has to be an ordinary name. The keyed digest keeps anyone from choosing the same one,
        and the claim is there for whoever reads that server's usage log.
        """
        claim = self.tenant_claim.encode(errors="surrogatepass")
        readable = _NOT_IN_ALIASES.sub(lambda match: b"+%02X" % match[0][0], claim).decode()
        digest = secret.derive("token alias", self.name)[:_ALIAS_DIGEST_BYTES]
        return f"token:{readable[:_ALIAS_CLAIM_CHARACTERS]}:{digest.hex()}"


def holder_of(claims: dict[str, Any], table: Issuer, config: Config) -> TokenHolder:
    _check_is_admitted(claims, table)
    tenant = _one_name(claims, table.tenant_claim)
    user = _one_name(claims, table.user_claim) if table.user_claim else ""
    roles = _names(claims, table.tier_claim) if table.tier_claim else set()
    tier = tier_id(table.issuer, strictest_tier(roles, table, config))
    return TokenHolder(tenant_name(table.issuer, tenant), tenant, user, tier)


def _check_is_admitted(claims: dict[str, Any], table: Issuer) -> None:
    if not (audiences := _members(claims, table.audience_claim)):
        raise CredentialError(f"The token has no {' > '.join(table.audience_claim)} claim.")
    if table.audience not in audiences:
        raise CredentialError("The token is for another audience.")
    for path, wanted in table.require.items():
        value = _value(claims, path)
        words = value.split(" ") if isinstance(value, str) else ()
        if wanted.isdisjoint((*words, *map(claim_text, _members(claims, path)))):
            raise _refusal(path, "lacks the value that this server requires")


def _one_name(claims: dict[str, Any], path: tuple[str, ...]) -> str:
    name, *others = _names(claims, path) or {""}
    if others:
        raise _refusal(path, "has several members. Get a token for one of them")
    if not name:
        raise _refusal(path, "is missing or empty")
    if len(name) > MAX_CLAIM_CHARACTERS:
        raise _refusal(path, f"is over {MAX_CLAIM_CHARACTERS} characters long")
    return name


def _names(claims: dict[str, Any], path: tuple[str, ...]) -> set[str]:
    """Each exactly as it is spelled, or an integer's digits."""
    members = _members(claims, path)
    if any(type(member) not in (str, int) for member in members):
        raise _refusal(path, "must be a string or an integer, or a list of them")
    return set(map(str, members))


def _members(claims: dict[str, Any], path: tuple[str, ...]) -> list[object]:
    value = _value(claims, path)
    members: list[object] = []
    for each in value if isinstance(value, list) else [] if value is None else [value]:
        # Keycloak has an object for each organization, under its alias. No other object's keys are
        # names: by those of {"id": 7}, all tenants would be one, called "id".
        is_keyed = path[-1] == "organization" and isinstance(each, dict)
        members += each if is_keyed and all(isinstance(v, dict) for v in each.values()) else [each]
    return members


def _value(claims: dict[str, Any], path: tuple[str, ...]) -> Any:
    value: object = claims
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _refusal(path: tuple[str, ...], fault: str) -> CredentialError:
    return CredentialError(f"The token's claim {' > '.join(path)} {fault}.")
