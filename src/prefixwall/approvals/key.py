"""The catalogue's own key. It is stored under the deployment secret, so it outlasts a rotation."""

import functools
import json
import os
import zlib
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from prefixwall.approvals.digests import PrefixDigests
from prefixwall.approvals.entries import Model
from prefixwall.approvals.text import Text
from prefixwall.config.secret import SECRET_BYTES, Secret
from prefixwall.store.database import UnusableDatabaseError

_NONCE_BYTES = 12
_SENDER_BYTES = 8


class CatalogueKey:
    def __init__(self, material: bytes) -> None:
        self._secret = Secret(material)
        self.id = self._secret.derive("id")[:8].hex()
        # Each request needs one.
        self.seed = functools.lru_cache(1024)(self._seed)
        self._text_seed = self._secret.derive("text seed")

    @classmethod
    def new(cls) -> "CatalogueKey":
        return cls(os.urandom(SECRET_BYTES))

    @classmethod
    def unwrap(cls, wrapped: bytes, secret: Secret) -> "CatalogueKey":
        try:
            return cls(_decrypt(secret.derive("catalogue key"), wrapped, ""))
        except InvalidTag:
            raise UnusableDatabaseError(
                "The catalogue was made with a different secret. Use the same secret on every "
                "replica or, after changing it, run `prefixwall prefixes rekey --previous FILE`."
            ) from None

    def wrap(self, secret: Secret) -> bytes:
        return _encrypt(secret.derive("catalogue key"), self._secret.material, "")

    def _seed(self, model: Model) -> bytes:
        """What the digests of this model's token entries start from."""
        return self._secret.derive("digest seed", *model)

    def digests(self, stream: bytes, tenant: str = "") -> bytes:
        """One tenant's entries have none in common with any other text."""
        seed = self._secret.derive("text seed", tenant) if tenant else self._text_seed
        return PrefixDigests(seed, stream).joined()

    def fingerprint(self, text: Text) -> str:
        """The same under every model and template. A new entry's id is the start of it."""
        return self._secret.derive("fingerprint", text.identity())[:16].hex()

    def model_id(self, model: Model) -> str:
        return self._secret.derive("model", *model)[:8].hex()

    def sender(self, name: str) -> bytes:
        return self._secret.derive("sender", name)[:_SENDER_BYTES]

    def seal(self, value: object, row_id: str) -> bytes:
        """Bound to its row, so that one entry's text cannot be passed off as another's."""
        packed = zlib.compress(json.dumps(value).encode())
        return _encrypt(self._secret.derive("text"), packed, row_id)

    def unseal(self, sealed: bytes, row_id: str) -> Any:
        try:
            return json.loads(
                zlib.decompress(_decrypt(self._secret.derive("text"), sealed, row_id))
            )
        except InvalidTag:
            raise UnusableDatabaseError(f"The stored text of {row_id} is damaged.") from None


def _encrypt(key: bytes, plain: bytes, context: str) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, context.encode())


def _decrypt(key: bytes, sealed: bytes, context: str) -> bytes:
    return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context.encode())
