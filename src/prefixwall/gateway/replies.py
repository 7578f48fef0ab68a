"""What of an upstream's reply may reach the client."""

import contextlib
import json
import re
from collections.abc import Iterable

from prefixwall.asgi.bodies import Body, encode_body
from prefixwall.gateway.calls import Outgoing
from prefixwall.gateway.events import rewrite_data
from prefixwall.gateway.usage import TELLTALES

Header = tuple[bytes, bytes]

_NEVER_PASSED = frozenset(
    {
        *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
        *(b"content-encoding", b"content-length", b"date", b"server", b"alt-svc"),
        *(b"location", b"proxy-authenticate", b"set-cookie", b"strict-transport-security"),
    }
)
# Others name the account, or count what all of its tenants have used.
_PASSED_WHEN_SHARED = frozenset(
    {
        *(b"cache-control", b"content-type", b"request-id", b"x-request-id"),
        *(b"retry-after", b"retry-after-ms", b"x-should-retry", b"x-accel-buffering"),
    }
)
# Anthropic's SDKs follow this link with the tenant's key. Without its host, it leads back here.
_BATCH_RESULTS_HOST = re.compile(rb'("results_url": ?")https?://[^"]*?(?=/v1/messages/batches/)')
_REDACTED = b"[redacted]"
# A placeholder key such as "EMPTY" may well be part of a model's answer.
_SHORTEST_REAL_SECRET = 16
_KEY_REFUSED = "The upstream refused the gateway's own key. Tell the operator."
_SHARED_LIMIT = "The upstream account has reached a rate limit or quota."


class ReplyFilter:
    def __init__(self, request: Outgoing, status: int) -> None:
        self._hide_cache_use = request.hide_cache_use
        self._status = status
        self._secrets = [
            secret.encode()
            for secret in request.secrets
            if status >= 400 or len(secret) >= _SHORTEST_REAL_SECRET
        ]

    @property
    def needs_json(self) -> bool:
        return self._hide_cache_use is not None

    def headers(self, headers: Iterable[Header]) -> list[Header]:
        lowered = ((name.lower(), value) for name, value in headers)
        return [
            (name, self._redact(value))
            for name, value in lowered
            if (name in _PASSED_WHEN_SHARED if self.needs_json else name not in _NEVER_PASSED)
        ]

    def body(self, raw: bytes) -> bytes:
        """Raises ValueError for an answer that cannot be checked."""
        if self._status == 401:
            # Providers quote the ends of the key.
            raw = _with_message(raw, _KEY_REFUSED)
        elif self._status == 429 and self.needs_json:
            # The message gives the tokens that all tenants have used.
            raw = _with_message(raw, _SHARED_LIMIT)
        elif self._status < 300:
            raw = _BATCH_RESULTS_HOST.sub(rb"\1", self._hidden(raw))
        return self._redact(raw)

    def events(self, raw: bytes) -> bytes:
        if self.needs_json and _tells(raw):
            raw = rewrite_data(raw, self._hidden)
        return self._redact(raw)

    def _hidden(self, raw: bytes) -> bytes:
        if self._hide_cache_use is None or not _tells(raw):
            return raw
        try:
            reply: Body = json.loads(raw)
            before = encode_body(reply)
            self._hide_cache_use(reply)
        except (TypeError, AttributeError, RecursionError) as error:
            raise ValueError("not the provider's shape") from error
        after = encode_body(reply)
        return raw if after == before else after

    def _redact(self, raw: bytes) -> bytes:
        for secret in self._secrets:
            raw = raw.replace(secret, _REDACTED)
        return raw


def _tells(raw: bytes) -> bool:
    return any(word in raw for word in TELLTALES)


def _with_message(raw: bytes, message: str) -> bytes:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        reply = json.loads(raw)
        reply["error"]["message"] = message
        return encode_body(reply)
    return raw
