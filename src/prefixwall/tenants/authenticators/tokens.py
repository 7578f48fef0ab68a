"""Signed tokens (JWTs) of the issuers that the config lists."""

import hashlib
import json
import logging
import math
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jwt
from cachetools import LRUCache

from prefixwall.config.schema import Config, Issuer
from prefixwall.tenants.authenticators.base import CannotCheckError, CredentialError
from prefixwall.tenants.authenticators.key_sets import KeySet, KeySets
from prefixwall.tenants.authenticators.signing_keys import ALGORITHMS, SigningKey
from prefixwall.tenants.authenticators.token_claims import TokenHolder, holder_of
from prefixwall.tenants.authenticators.token_kinds import check_is_for_access
from prefixwall.tenants.principals import Principal

MAX_TOKEN_CHARACTERS = 16 * 2**10
MAX_REMEMBERED_TOKENS = 10_000
# For clocks that differ.
LEEWAY_SECONDS = 30
# Kubernetes gives some tokens exactly this long.
MAX_LIFETIME_SECONDS = 365 * 86_400
CLOCK_WARNING_SECONDS = 60
# A token that names no key is tried against each. This bounds the work for a forged one.
_MAX_KEYS_TRIED = 8

# In base64, a JSON object begins with "ew" or "ey". No accepted signature is under 64 characters.
_TOKEN = re.compile(r"(?<![\w-])e[wy][\w-]+\.[\w-]+\.[\w-]{64}", re.ASCII)
_MALFORMED = "The token is not a well-formed JWT."
# Their own messages can quote the token.
_DECODING_ERRORS = (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError)

Rotation = tuple[str, ...]

logger = logging.getLogger("prefixwall")


class _Verified(NamedTuple):
    principal: Principal
    expires: float
    key_set: KeySet
    key: SigningKey
    rotation: Rotation


class Tokens:
    """`tenant_of` makes a holder's principal. `rotation_of` is asked on every request."""

    def __init__(
        self,
        config: Config,
        key_sets: KeySets,
        tenant_of: Callable[[TokenHolder, Rotation], Principal],
        rotation_of: Callable[[str], Rotation],
    ) -> None:
        self._config = config
        self._tables = {table.issuer: table for table in config.issuers.values()}
        self._key_sets = key_sets
        self._tenant_of, self._rotation_of = tenant_of, rotation_of
        self._verified: LRUCache[bytes, _Verified] = LRUCache(MAX_REMEMBERED_TOKENS)
        self._clock_warned_at: dict[str, float] = {}

    async def authenticate(self, credential: str) -> Principal | None:
        if credential.count(".") != 2 or not credential.isascii():
            return None
        if len(credential) > MAX_TOKEN_CHARACTERS:
            raise CredentialError(f"The token is over {MAX_TOKEN_CHARACTERS:,} characters long.")
        digest = hashlib.sha256(credential.encode()).digest()
        verified = self._verified.get(digest)
        if not verified or not self._still_holds(verified):
            verified = self._verified[digest] = await self._verify(credential)
        return verified.principal

    def _still_holds(self, verified: _Verified) -> bool:
        return (
            time.time() < verified.expires
            and verified.key in verified.key_set.keys
            and verified.rotation == self._rotation_of(verified.principal.name)
        )

    async def _verify(self, token: str) -> _Verified:
        header, table = self._header_and_issuer(token)
        key_set = self._key_sets.by_issuer[table.issuer]
        tried = key_set.keys
        signed = _signed_claims(token, header, tried)
        if not signed:
            await key_set.look_again()
            signed = _signed_claims(token, header, key_set.keys - tried)
        if not signed:
            raise _refusal(header, key_set)
        claims, key = signed
        expires = self._check_times(claims, table.issuer)
        check_is_for_access(header, claims, table)
        holder = holder_of(claims, table, self._config)
        rotation = self._rotation_of(holder.name)
        return _Verified(self._tenant_of(holder, rotation), expires, key_set, key, rotation)

    def _check_times(self, claims: dict[str, Any], issuer: str) -> float:
        """Returns the time from which the token is refused."""
        if claims.get("exp") is None:
            raise CredentialError("The token has no exp claim.")
        try:
            expires, *starts = (float(int(claims.get(name, 0))) for name in ("exp", "nbf", "iat"))
        except _DECODING_ERRORS:
            raise CredentialError(_MALFORMED) from None
        now = time.time()
        if expires + LEEWAY_SECONDS <= now:
            raise CredentialError("The token has expired.")
        if expires - LEEWAY_SECONDS > now + MAX_LIFETIME_SECONDS:
            raise CredentialError("The token's exp is over a year away. It must be in seconds.")
        if (early := max(starts) - now) > LEEWAY_SECONDS:
            self._warn_of_clock(issuer, early)
            raise CredentialError("The token is not valid yet.")
        return expires + LEEWAY_SECONDS

    def _warn_of_clock(self, issuer: str, early: float) -> None:
        now = time.monotonic()
        if now - self._clock_warned_at.get(issuer, -math.inf) >= CLOCK_WARNING_SECONDS:
            self._clock_warned_at[issuer] = now
            logger.warning(
                "Issuer %s: a token was refused as it is not valid yet, for another %.6g s. This "
                "machine's clock may be behind the issuer's. Synchronize them.",
                issuer,
                round(early),
            )

    def _header_and_issuer(self, token: str) -> tuple[dict[str, Any], Issuer]:
        """Nothing here is verified yet. It only chooses among keys that the config vouches for."""
        try:
            parts = jwt.decode_complete(token, options={"verify_signature": False})
        except _DECODING_ERRORS:
            raise CredentialError(_MALFORMED) from None
        header, issuer = parts["header"], parts["payload"].get("iss")
        if not isinstance(issuer, str) or issuer not in self._tables:
            raise CredentialError("The token's issuer is not one that this server trusts.")
        if header.get("alg") not in ALGORITHMS:
            raise CredentialError(f"The token's algorithm is none of {', '.join(ALGORITHMS)}.")
        return header, self._tables[issuer]


def contains_token(text: str) -> bool:
    return _TOKEN.search(text) is not None


def _signed_claims(
    token: str, header: dict[str, Any], keys: frozenset[SigningKey]
) -> tuple[dict[str, Any], SigningKey] | None:
    """None if none of these keys has signed it. Only the signature is checked here."""
    for key in [key for key in keys if key.fits(header)][:_MAX_KEYS_TRIED]:
        try:
            return json.loads(jwt.api_jws.decode(token, key.public_key, key.algorithms)), key
        except jwt.InvalidSignatureError:
            continue
        except _DECODING_ERRORS:
            raise CredentialError(_MALFORMED) from None
    return None


def _refusal(header: dict[str, Any], key_set: KeySet) -> CredentialError:
    if any(key.fits(header) for key in key_set.keys):
        return CredentialError("The token's signature is not valid.")
    if key_set.is_in_doubt:
        return CannotCheckError("The keys of the token's issuer cannot be read now. Try again.")
    return CredentialError(
        "The token's issuer has no such key for its algorithm. If the key is new, try again in a "
        "few seconds."
    )
