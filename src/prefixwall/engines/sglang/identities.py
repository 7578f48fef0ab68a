"""A placement in SGLang's terms, and its way from the API process to the schedulers.

SGLang's cache keys hold a 32-byte identity for each position, which it uses for images. Two
prompts match only as far as both their tokens and their identities do. So each namespace gets an
identity. These are keyed with the secret and cannot be guessed, so they need no signature.
"""

import hashlib
import os
import time
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from prefixwall.core.block_keys import BlockKeyCipher
from prefixwall.core.rule import Namespace, Stamp
from prefixwall.engines.engine_half import Admission

BLOCK_TOKENS = 16

_PARAMETER = "prefixwall"
_BLOCK_BYTES = BLOCK_TOKENS * array("q").itemsize
# A namespace's identity is its stored key for this, which is no block's content key.
_NO_BLOCK = bytes(range(32))


class Owner(NamedTuple):
    """What a scheduler's pool needs of a stamp. It changes only how long tokens stay cached."""

    holder: bytes = b""
    is_guest: bool = True
    public_tokens: int = 0
    # Those that are public or common, which a pin keeps.
    shared_tokens: int = 0
    pin: str = ""
    # On the API process's clock.
    sent_at: float = 0


class Identities(NamedTuple):
    # Isolates the whole request, where identities cannot be used.
    salt: str
    # Each identity, with the token at which it starts. None of them means that the salt is used.
    starts: tuple[tuple[int, bytes], ...] = ()
    # Up to this token, the prompt uses namespaces that are not its own.
    borrowed_tokens: int = 0
    owner: Owner = Owner()


_decode = msgspec.json.Decoder(Identities).decode


def unshared() -> Identities:
    """For a request that may hit nothing, and that nothing may hit."""
    return Identities(os.urandom(32).hex())


def owner_of(stamp: Stamp) -> Owner:
    public, common = (n - n % BLOCK_TOKENS for n in (stamp.public_tokens, stamp.common_tokens))
    shared = max(public, common)
    return Owner(stamp.holder, stamp.is_guest, public, shared, stamp.pin, time.monotonic())


def blocks_in(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def content_keys(tokens: Sequence[int], adapter: str) -> list[bytes]:
    """One for each whole block, which covers all tokens up to its end."""
    packed = array("q", tokens).tobytes()
    running, keys = hashlib.sha256(hashlib.sha256(adapter.encode()).digest()), []
    for end in range(_BLOCK_BYTES, len(packed) + 1, _BLOCK_BYTES):
        running.update(packed[end - _BLOCK_BYTES : end])
        keys.append(running.digest())
    return keys


def identities_of(cipher: BlockKeyCipher, admission: Admission, is_plain_text: bool) -> Identities:
    def identity(namespace: Namespace) -> bytes:
        return cipher.seal(namespace, [_NO_BLOCK])[0]

    own, placement = admission.stamp.requester.namespace, admission.placement
    salt = identity(own).hex()
    if not is_plain_text:
        return Identities(salt)
    starts, borrowed, previous = [], 0, None
    # One block more than the prompt has, for its tail and what is generated.
    for start, stop, namespace in placement.spans(admission.blocks + 1):
        # Equal placements must be spelt alike, since SGLang compares the starts within a page.
        if namespace != previous:
            starts.append((start * BLOCK_TOKENS, identity(namespace)))
        if namespace not in (own, placement.rest):
            borrowed = stop * BLOCK_TOKENS
        previous = namespace
    return Identities(salt, tuple(starts), borrowed)


def put_identities(request: Any, identities: Identities) -> None:
    """`custom_params` is the one free-form field that every kind of request takes along."""
    params = request.sampling_params
    encoded = msgspec.json.encode(identities).decode()
    params.custom_params = {**(params.custom_params or {}), _PARAMETER: encoded}
    if hasattr(request, "cache_salt"):
        # A scheduler without our hooks isolates by this.
        request.cache_salt = identities.salt


def read_identities(request: Any) -> Identities:
    encoded = (request.sampling_params.custom_params or {}).get(_PARAMETER)
    return _decode(encoded) if encoded else unshared()
