"""The keys of a JSON Web Key Set that a token may be signed with."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

import jwt

_MIN_RSA_BITS = 2048
# Two names of one algorithm. A key set and a token need not use the same one.
_ED25519 = ("EdDSA", "Ed25519")
# By a key's type and curve. No shared secret is here: whoever can read one can sign with it.
_ALGORITHMS = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): _ED25519,
}
ALGORITHMS = tuple(name for names in _ALGORITHMS.values() for name in names)
_PUBLIC_MEMBERS = ("kty", "crv", "n", "e", "x", "y")

# This raises if PyJWT has the newer name already.
with contextlib.suppress(ValueError):
    jwt.register_algorithm("Ed25519", jwt.get_algorithm_by_name("EdDSA"))


@dataclass(frozen=True)
class SigningKey:
    """Equal to the same key from another fetch."""

    id: str | None
    algorithms: tuple[str, ...]
    material: str
    public_key: Any = field(compare=False)

    def fits(self, header: dict[str, Any]) -> bool:
        is_named = self.id is None or header.get("kid", self.id) == self.id
        return is_named and header["alg"] in self.algorithms


def usable_keys(members: list[object]) -> frozenset[SigningKey]:
    """A set may also hold keys for encryption, or of newer kinds. Those are passed over."""
    return frozenset(key for jwk in members if isinstance(jwk, dict) and (key := _usable(jwk)))


def _usable(jwk: dict[str, Any]) -> SigningKey | None:
    try:
        if jwk.get("use", "sig") != "sig" or "verify" not in jwk.get("key_ops", ["verify"]):
            return None
        of_its_type = _ALGORITHMS[jwk["kty"], jwk.get("crv")]
        is_open = "alg" not in jwk or (of_its_type == _ED25519 and jwk["alg"] in _ED25519)
        algorithms = tuple(name for name in of_its_type if is_open or name == jwk["alg"])
        public = {name: jwk[name] for name in _PUBLIC_MEMBERS if name in jwk}
        key = jwt.PyJWK(public, algorithms[0]).key
    except (jwt.PyJWTError, LookupError, TypeError, ValueError):
        return None
    is_weak = jwk["kty"] == "RSA" and key.key_size < _MIN_RSA_BITS
    if is_weak or not isinstance(jwk.get("kid"), str | None):
        return None
    return SigningKey(jwk.get("kid"), algorithms, json.dumps(public), key)
