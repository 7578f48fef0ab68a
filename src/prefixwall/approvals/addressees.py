"""The name that an entry for one tenant is kept under: the one by which it owns adapters."""

from prefixwall.config.adapters import owner_name
from prefixwall.config.issuers import split_tenant_name, tenant_name
from prefixwall.config.schema import NAME_PATTERN
from prefixwall.errors import PrefixWallError


def addressee(name: str) -> str:
    """It is never empty, which would stand for everyone."""
    if parts := split_tenant_name(name):
        logged = tenant_name(*parts)
        # Any other spelling of the claim could be meant for another tenant.
        if name not in (logged, owner_name(logged)):
            raise PrefixWallError(f"A token's tenant is spelled as in the logs. Write {logged}.")
        return owner_name(logged)
    if not all(map(NAME_PATTERN.fullmatch, name.split("~", 1))):
        raise PrefixWallError(
            "That is not a tenant's name. Write NAME as in `prefixwall keys list`, NAME~GATEWAY or "
            "ISSUER#CLAIM."
        )
    return name


def unlisted(name: str) -> str:
    return (
        f"Warning: no listed tenant is named {name}. Its entries hold only where a gateway or a "
        "token gives exactly that name."
    )
