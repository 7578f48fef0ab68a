"""Stamps: how the API process tells the engine who is asking.

A stamp is a signed `Requester` and also a valid `cache_salt`, stable for one cache scope, so an
engine without the plugin still isolates by it.
"""

import base64
import hashlib
import hmac
import os

from prefixwall.policy.model import ID_BYTES, Namespace, Requester, Sharing, Voter

_PREFIX = "pw1."
_MAC_BYTES = 16
_SHARING_CODES = {
    Sharing.NONE: b"n",
    Sharing.READ: b"r",
    Sharing.FULL: b"f",
    Sharing.PUBLISH: b"p",
    Sharing.UNPUBLISH: b"u",
}
_SHARING_BY_CODE = {code: sharing for sharing, code in _SHARING_CODES.items()}


def one_off() -> Requester:
    """A scope that no other request has."""
    name = os.urandom(ID_BYTES)
    return Requester(Namespace(name), Voter(name), Sharing.NONE)


class Stamper:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def sign(self, requester: Requester) -> str:
        payload = _SHARING_CODES[requester.sharing] + requester.namespace + requester.voter
        return _PREFIX + base64.urlsafe_b64encode(payload + self._mac(payload)).decode()

    def verify(self, stamp: str | None) -> Requester | None:
        if not stamp or not stamp.startswith(_PREFIX):
            return None
        try:
            signed = base64.urlsafe_b64decode(stamp.removeprefix(_PREFIX))
        except ValueError:
            return None
        payload, mac = signed[:-_MAC_BYTES], signed[-_MAC_BYTES:]
        if not hmac.compare_digest(mac, self._mac(payload)):
            return None
        namespace, voter = payload[1 : 1 + ID_BYTES], payload[1 + ID_BYTES :]
        return Requester(Namespace(namespace), Voter(voter), _SHARING_BY_CODE[payload[:1]])

    def _mac(self, payload: bytes) -> bytes:
        return hashlib.blake2b(payload, key=self._key, digest_size=_MAC_BYTES).digest()
