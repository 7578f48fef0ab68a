"""API keys. Only their digests are stored; the keys are random, so a fast hash is enough."""

import hashlib
import secrets
from collections.abc import Iterable
from enum import StrEnum

# A credential that begins so is taken for a gateway's pass, and never looked up as a key.
PASS_PREFIX = "pwp1."


class Role(StrEnum):
    TENANT = "tenant"
    GATEWAY = "gateway"
    PUBLISHER = "publisher"
    OPERATOR = "operator"
    SCRAPER = "scraper"

    @property
    def table(self) -> str:
        """The config table that lists the holders of this role."""
        return f"{self.value}s"


def new_key() -> str:
    return f"pw-{secrets.token_urlsafe(32)}"


def digest(key: str) -> str:
    return f"sha256:{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()}"


def key_id(key_digest: str) -> str:
    return key_digest.removeprefix("sha256:")[:12]


def keys_with_id(key_digests: Iterable[str], id: str | None) -> set[str]:
    """The start of an id will do. Without an id, all of them."""
    start = f"sha256:{(id or '').lower().removeprefix('sha256:')}"
    return {each for each in key_digests if each.startswith(start)}


def new_id() -> str:
    """For a tenant's `id`, and anything else that a namespace is derived from."""
    return secrets.token_hex(16)
