"""Stored keys: a keyed function of (secret, namespace, content key), of the same length."""

import functools
import hashlib
import struct
import threading

from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from prefixwall.core.rule import ContentKeys, Namespace, Placement

_CACHED_CIPHERS = 4096


class BlockKeyCipher:
    """Encrypts content keys with AES, under a different key for each namespace.

    ECB mode is deliberate. A block's stored key must not depend on the blocks encrypted with it,
    and a whole prompt then takes one call. ECB's weakness is that it shows repeated input, and
    these inputs are hashes that do not repeat.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._cipher = functools.lru_cache(_CACHED_CIPHERS)(self._new_cipher)
        # Prompts are sealed on the engine's input thread, generated blocks on the scheduler's.
        self._lock = threading.Lock()

    def seal(self, namespace: Namespace, keys: ContentKeys) -> list[bytes]:
        return self.seal_prompt(Placement((), namespace), keys)

    def seal_prompt(self, placement: Placement, keys: ContentKeys) -> list[bytes]:
        if not keys:
            return []
        size = len(keys[0])
        if size % 16:
            # The cipher would hold the remainder back and put it in another request's keys.
            raise ValueError("block hashes must be a multiple of 16 bytes long")
        joined, sealed = b"".join(keys), b""
        with self._lock:
            for stop, namespace in placement.grants:
                sealed += self._cipher(namespace).update(joined[len(sealed) : stop * size])
            sealed += self._cipher(placement.rest).update(joined[len(sealed) :])
        return list(_splitter(size, len(keys)).unpack(sealed))

    def _new_cipher(self, namespace: Namespace) -> CipherContext:
        key = hashlib.blake2b(namespace, key=self._key, digest_size=32).digest()
        return Cipher(algorithms.AES(key), modes.ECB()).encryptor()


@functools.lru_cache(256)
def _splitter(size: int, count: int) -> struct.Struct:
    return struct.Struct(f"{size}s" * count)
