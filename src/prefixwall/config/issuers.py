"""How issuers, their addresses and the tenants of their tokens are spelled."""

import hashlib
import ipaddress
import json
import re
from urllib.parse import quote, unquote, urlsplit

MAX_CLAIM_CHARACTERS = 256

# Printable ASCII with no space, and no "#", which ends the issuer in a tenant's name.
_ISSUER = re.compile(r'[!"$-~]{1,256}')
_KEPT_IN_NAMES = "@:/+=|"


def check_issuer(issuer: str) -> str:
    if not _ISSUER.fullmatch(issuer):
        raise ValueError(
            "not an issuer. Copy the `iss` claim of a token: up to 256 ASCII characters, with no "
            "space or #"
        )
    return issuer


def check_key_url(url: str) -> str:
    """Whoever can alter the keys on their way can sign in as anyone, so they need TLS."""
    try:
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]+", url) and "@" not in parts.netloc and parts.port != 0
        is_safe = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(url))
        if is_plain and is_safe and parts.hostname:
            return url
    except ValueError:
        pass
    raise ValueError(
        "keys are fetched only from an https:// URL, or http:// on loopback, with no password in it"
    )


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def claim_text(value: object) -> str:
    """A string as it is, and an integer or a Boolean as JSON spells it. Empty for anything else."""
    return json.dumps(value) if isinstance(value, int) else value if isinstance(value, str) else ""


def required_claims(table: object, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], set[str]]:
    """From a `require` table to each claim's path, and the values of which it must have one."""
    if isinstance(table, dict) and "any_of" not in table and (table or not path):
        parts = (required_claims(value, (*path, name)) for name, value in table.items())
        return {claim: values for part in parts for claim, values in part.items()}
    values = table.get("any_of") if isinstance(table, dict) and len(table) == 1 else [table]
    if not (path and isinstance(values, list) and values and all(map(claim_text, values))):
        # A bare list is refused, since it could be read as "all of" too.
        raise ValueError(
            'give each claim one value, as in { scope = "llm" }, or a choice, as in '
            '{ azp = { any_of = ["web", "batch"] } }'
        )
    return {path: set(map(claim_text, values))}


def tenant_name(issuer: str, claim: str) -> str:
    """For logs, bills and rotation. No other kind of tenant can have a "#" in its name."""
    return f"{issuer}#{quote(claim, _KEPT_IN_NAMES, errors='surrogatepass')}"


def split_tenant_name(name: str) -> tuple[str, str] | None:
    """The issuer and the claim's value, or None if this is no name of a token's tenant."""
    issuer, _, encoded = name.partition("#")
    try:
        claim = unquote(encoded, errors="surrogatepass")
    except UnicodeDecodeError:
        return None
    is_valid = _ISSUER.fullmatch(issuer) and 0 < len(claim) <= MAX_CLAIM_CHARACTERS
    return (issuer, claim) if is_valid else None


def tier_id(issuer: str, tier: str) -> str:
    """By the issuer itself, so that it outlasts a new name for the table. `tier` may be empty."""
    return f"{hashlib.sha256(issuer.encode()).hexdigest()[:12]}/{tier}"
