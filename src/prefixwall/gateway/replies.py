"""What of an upstream's reply may reach the client."""

import contextlib
import json
import re
from collections.abc import Iterable

from prefixwall.gateway.calls import Outgoing
from prefixwall.gateway.events import rewrite_events
from prefixwall.gateway.hosted.usage import may_reveal_cache_use
from prefixwall.http.bodies import Body, encode_body
from prefixwall.http.json_walk import fields, walk
from prefixwall.http.passes import ACCEPTED_HEADER
from prefixwall.http.steering import TRANSFER_FIELDS

Header = tuple[bytes, bytes]

_NEVER_PASSED = frozenset(
    {
        *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
        *(b"content-encoding", b"content-length", b"date", b"server", b"alt-svc"),
        *(b"location", b"proxy-authenticate", b"set-cookie", b"strict-transport-security"),
        ACCEPTED_HEADER.encode(),
    }
)
# On a shared account only these pass. Other headers name the account, or count what all of its
# tenants have used.
_PASSED_WHEN_SHARED = frozenset(
    {
        *(b"cache-control", b"content-type", b"request-id", b"x-request-id"),
        *(b"retry-after", b"retry-after-ms", b"x-should-retry", b"x-accel-buffering"),
    }
)
# From RFC 9110. aiohttp accepts headers that our own server would refuse to send.
_HEADER_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]+")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
# Anthropic's SDKs follow this link with the tenant's key. With its host removed, the link leads
# back to the gateway, so that key never goes upstream.
_BATCH_RESULTS_HOST = re.compile(rb'("results_url": ?")https?://[^"]*?(?=/v1/messages/batches/)')
# SGLang's error for an unknown adapter names all the others, and one for a failed load its path.
_ABOUT_ADAPTERS = re.compile(rb'(oaded adapters: o?dict_keys|implicitly load LoRA)(?:[^"\\]|\\.)*')
# Inside a JSON string the quotes would be escaped, so this never matches a model's answer.
_ERROR = re.compile(rb'"error": ?[{"]')
_REDACTED = b"[redacted]"
# Shorter secrets are redacted only from errors: a placeholder key such as "EMPTY" may well be part
# of a model's answer.
_SHORTEST_REAL_SECRET = 16
_SHARED_LIMIT = "The upstream account has reached a rate limit or quota."

# What two servers tell each other about a KV transfer is kept from tenants. Every reply has the
# transfer fields, and nearly always with null, which needs no parsing.
_TRANSFER = re.compile(rb'_transfer_params(?!"\s*:\s*null)')
# vllm-router's request ids, which become the ids of replies: two addresses, then a UUID.
_ADDRESSES = rb'___prefill_addr_[^"]{1,256}?___decode_addr_[^"]{1,256}?_(?=[0-9a-f]{32})'
# Inside a JSON string the quotes would be escaped, so this never changes a model's answer.
_ADDRESSES_IN_JSON = re.compile(rb'(id"\s*:\s*"[\w-]{0,32}?)' + _ADDRESSES)
_TRANSFER_WITHHELD = {
    "error": {
        "message": "The decode server failed or refused the request. Its message is withheld, "
        "since it quotes the KV transfer. Check max_tokens and the stream options.",
        "type": "upstream_error",
        "param": None,
        "code": "transfer_withheld",
    }
}


class UnusableReplyError(ValueError):
    """The message is logged, so it never quotes the reply."""


class ReplyFilter:
    """For one reply. Each method raises ValueError for what cannot be checked or passed on."""

    def __init__(self, request: Outgoing, status: int) -> None:
        self._hide_cache_use = request.hide_cache_use
        self._hides_transfers = request.hides_transfers
        self._needs_acceptance = request.needs_acceptance
        self._status = status
        self._stream_has_begun = False
        self._secrets = [
            secret.encode()
            for secret in request.secrets
            if status >= 400 or len(secret) >= _SHORTEST_REAL_SECRET
        ]

    @property
    def hides_cache_use(self) -> bool:
        return self._hide_cache_use is not None

    def headers(self, headers: Iterable[Header]) -> list[Header]:
        lowered = [(name.lower(), value) for name, value in headers]
        is_accepted = any(name == ACCEPTED_HEADER.encode() for name, _ in lowered)
        if self._needs_acceptance and self._status < 300 and not is_accepted:
            raise UnusableReplyError("a replica that is not `prefixwall serve` has answered")
        if self._hides_transfers:
            lowered = [(name, re.sub(_ADDRESSES, b"", value)) for name, value in lowered]
        passed = [
            (name, self._redact(value.strip(b" \t")))
            for name, value in lowered
            if (name in _PASSED_WHEN_SHARED if self.hides_cache_use else name not in _NEVER_PASSED)
        ]
        if any(
            not _HEADER_NAME.fullmatch(name) or _CONTROL_BYTE.search(value)
            for name, value in passed
        ):
            raise UnusableReplyError("a header has a byte that HTTP forbids")
        return passed

    def body(self, raw: bytes) -> bytes:
        raw = self._filter_json(raw)
        return self._redact(_BATCH_RESULTS_HOST.sub(rb"\1", raw) if self._status < 300 else raw)

    def events(self, raw: bytes) -> bytes:
        """Takes the stream in order, cut at the ends of events."""
        starts_stream = not self._stream_has_begun
        self._stream_has_begun |= bool(raw)
        if self._status != 200 or self._may_reveal(raw):
            raw = rewrite_events(raw, self._filter_json, self._may_reveal, starts_stream)
        return self._redact(raw)

    def _may_reveal(self, raw: bytes) -> bool:
        if self._hides_transfers and _TRANSFER.search(raw):
            return True
        return self.hides_cache_use and may_reveal_cache_use(raw)

    def _filter_json(self, raw: bytes) -> bytes:
        try:
            if self._hides_transfers and _TRANSFER.search(raw):
                raw = _without_transfer(raw, self._status >= 300)
            if self._status == 429 and self.hides_cache_use:
                # The message gives the tokens that all tenants have used.
                return _with_message(raw, _SHARED_LIMIT)
            return self._without_cache_use(raw) if self._status < 300 else raw
        except (TypeError, AttributeError, RecursionError):
            raise UnusableReplyError("its JSON does not have the provider's shape") from None

    def _without_cache_use(self, raw: bytes) -> bytes:
        if self._hide_cache_use is None or not may_reveal_cache_use(raw):
            return raw
        reply: Body = json.loads(raw)
        before = encode_body(reply)
        self._hide_cache_use(reply)
        after = encode_body(reply)
        return raw if after == before else after

    def _redact(self, raw: bytes) -> bytes:
        for secret in self._secrets:
            raw = raw.replace(secret, _REDACTED)
        if self._status >= 400 or _ERROR.search(raw):
            raw = _ABOUT_ADAPTERS.sub(rb"\1 " + _REDACTED, raw)
        if self._hides_transfers and b"___prefill_addr_" in raw:
            return _ADDRESSES_IN_JSON.sub(rb"\1", raw)
        return raw


def _with_message(raw: bytes, message: str) -> bytes:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        reply = json.loads(raw)
        reply["error"]["message"] = message
        return encode_body(reply)
    return raw


def _without_transfer(raw: bytes, is_error: bool) -> bytes:
    """`raw` is a whole reply, or the data of one event."""
    # vLLM's validation errors quote the body that it was sent, as text.
    if is_error or (reply := json.loads(raw)).get("error"):
        return encode_body(_TRANSFER_WITHHELD)
    for node in walk([reply], fields("response", "message")):
        node.update(dict.fromkeys(TRANSFER_FIELDS.intersection(node)))
    return encode_body(reply)
