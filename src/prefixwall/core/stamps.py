"""Signs a `Stamp` for its way from an API process to an engine, in place of `cache_salt`.

The signature also covers the request's id, so a stamp's boundary is of no use to another prompt.
To an engine without the plugin a signed stamp is a salt that no other request has.
"""

import hashlib
import hmac

import msgspec

from prefixwall.core.rule import Stamp

_MAC_DIGITS = 32

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Stamp).decode


class Stamper:
    def __init__(self, key: bytes) -> None:
        self._keyed_hash = hashlib.blake2b(key=key, digest_size=_MAC_DIGITS // 2)

    def sign(self, stamp: Stamp, request_id: str) -> str:
        payload = _encode(stamp).decode()
        return self._mac(payload, request_id) + payload

    def verify(self, signed: str | None, request_id: str) -> Stamp | None:
        """None for anything that `sign` did not return for this request."""
        if signed is None:
            return None
        mac, payload = signed[:_MAC_DIGITS], signed[_MAC_DIGITS:]
        if not (mac.isascii() and hmac.compare_digest(mac, self._mac(payload, request_id))):
            return None
        return _decode(payload)

    def _mac(self, payload: str, request_id: str) -> str:
        mac = self._keyed_hash.copy()
        mac.update(f"{len(payload)} {payload}{request_id}".encode(errors="surrogatepass"))
        return mac.hexdigest()
