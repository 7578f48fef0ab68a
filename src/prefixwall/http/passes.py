"""Passes: how `prefixwall gateway` names a tenant to `prefixwall serve` through a router.

Routers drop headers, and no one header survives them all. So the gateway seals its key and all that
it has to say into one token, and sends that in both `Authorization` and `baggage`.

The cipher's key comes from the gateway key's digest, which is all that the server holds. The
gateway key itself is inside, so the digest alone makes no pass.
"""

import base64
import hashlib
import hmac
import json
import logging
import math
import os
import re
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from starlette.datastructures import Headers

from prefixwall.config.keys import PASS_PREFIX, digest
from prefixwall.http.bodies import Body
from prefixwall.http.refusals import RefusedError

# A server puts this on its reply to a valid pass. Stock vLLM ignores a pass, and so does not.
ACCEPTED_HEADER = "x-prefixwall-pass"

_BAGGAGE_NAME = "prefixwall-pass"
_IN_BAGGAGE = re.compile(rf"(?:^|,)\s*{_BAGGAGE_NAME}\s*=\s*([^\s,;]*)")
_KEY_ID_BYTES, _NONCE_BYTES = 8, 16
# Each pass has a cipher key of its own. Random IVs under one key would be safe for only 2**32.
_IV = bytes(12)
_PROMPT_FIELDS = (
    *("previous_response_id", "system", "instructions", "messages", "prompt", "input"),
    *("query", "queries", "documents", "text_1", "text_2", "data_1", "data_2", "items"),
)

# A pass may wait in a router's queue, and for a long prefill before its decode leg.
LIFETIME_SECONDS = 600
# How far the gateway's clock may be ahead of this one.
_AHEAD_SECONDS = 60
# Less than any restart takes, so that no pass is accepted both before and after one.
_BEFORE_START_SECONDS = 5
# Some 35 MB. It holds a whole lifetime at up to 330 requests a second.
_MOST_REMEMBERED = 200_000
# The two clocks are not read at the same instant, so one pass's monotonic time varies a little.
_READING_SECONDS = 0.5
_WARNING_SECONDS = 60
_AGE_IN_REFUSAL = re.compile(r"its age is (-?\d{1,12}) s")

logger = logging.getLogger("prefixwall")


class Claims(NamedTuple):
    tenant: str
    # Those of `SCOPE_HEADERS` that the gateway has set.
    headers: dict[str, str]
    route: str
    prompt_digest: str
    # In seconds since 1970, by the gateway's clock.
    issued: float


@dataclass(frozen=True)
class Pass:
    gateway_key: str = field(repr=False)
    claims: Claims = field(repr=False)
    nonce: bytes

    def is_for(self, route: str, prompt_digest: str) -> bool:
        # Routers pass /rerank on as /v1/rerank.
        same_route = route.replace(" /v1/", " /") == self.claims.route.replace(" /v1/", " /")
        return same_route and prompt_digest == self.claims.prompt_digest


def prompt_digest(body: Body) -> str:
    """Ties a pass to its request. Only the prompt's text counts, in its order.

    Routers write a body anew: they reorder keys, add defaults, and drop or rename unknown fields.
    """
    hasher = hashlib.sha256()
    pending = [body.get(name) for name in reversed(_PROMPT_FIELDS)]
    while pending:
        node = pending.pop()
        if isinstance(node, str):
            hasher.update(node.encode(errors="surrogatepass"))
        elif isinstance(node, dict):
            pending.append(node.get("content") or node.get("output") or node.get("text"))
        elif isinstance(node, list):
            if set(map(type, node)) == {int}:
                hasher.update(str(node).encode())
            else:
                pending += reversed(node)
    return hasher.hexdigest()[:32]


def seal(gateway_key: str, claims: Claims) -> str:
    key_digest, nonce = digest(gateway_key), os.urandom(_NONCE_BYTES)
    contents = json.dumps([gateway_key, *claims]).encode()
    raw = _key_id(key_digest) + nonce + _cipher(key_digest, nonce).encrypt(_IV, contents, None)
    return PASS_PREFIX + base64.urlsafe_b64encode(raw).decode().rstrip("=")


def unseal(token: str, key_digests: Iterable[str]) -> Pass:
    """`key_digests` are those of the gateways' keys."""
    try:
        raw = base64.urlsafe_b64decode(token.removeprefix(PASS_PREFIX) + "==")
        key_id, rest = raw[:_KEY_ID_BYTES], raw[_KEY_ID_BYTES:]
        nonce, sealed = rest[:_NONCE_BYTES], rest[_NONCE_BYTES:]
        for key_digest in key_digests:
            if _key_id(key_digest) == key_id:
                key, *claims = json.loads(_cipher(key_digest, nonce).decrypt(_IV, sealed, None))
                if hmac.compare_digest(digest(key), key_digest):
                    return Pass(key, Claims(*claims), nonce)
    except (InvalidTag, ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise invalid_pass()


def carriers(token: str) -> dict[str, str]:
    return {"authorization": f"Bearer {token}", "baggage": f"{_BAGGAGE_NAME}={token}"}


def carried_by(headers: Headers) -> str | None:
    """The request's pass, if it has one. Other members of `baggage` and other keys are ignored."""
    tokens = set()
    for value in headers.getlist("authorization"):
        if (bearer := value.strip().partition(" ")[2]).startswith(PASS_PREFIX):
            tokens.add(bearer)
    for value in headers.getlist("baggage"):
        tokens.update(_IN_BAGGAGE.findall(value))
    if len(tokens) > 1:
        raise invalid_pass()
    return tokens.pop() if tokens else None


def invalid_pass() -> RefusedError:
    return RefusedError(401, "invalid_pass", "The pass was not made with a gateway key in force.")


def _key_id(key_digest: str) -> bytes:
    return hmac.digest(key_digest.encode(), b"pass key id", "sha256")[:_KEY_ID_BYTES]


def _cipher(key_digest: str, nonce: bytes) -> AESGCM:
    return AESGCM(hmac.digest(key_digest.encode(), b"pass cipher " + nonce, "sha256"))


def clock_fault(refusal: str, waited: float) -> str:
    """What the text of an `expired_pass` says of the server's clock, as the end of a sentence.

    Empty if the seconds that the gateway `waited` for the refusal account for the pass's age.
    """
    if not (stated := _AGE_IN_REFUSAL.search(refusal)):
        return "its clock and the gateway's are too far apart. Set them right."
    if 0 <= (age := int(stated[1])) <= waited + 1:
        return ""
    direction = "ahead of" if age > 0 else "behind"
    return f"its clock is about {abs(age)} s {direction} the gateway's. Set them right."


class SpentPasses:
    """Lets each pass be used once in this process, and only while it is fresh.

    Whatever it cannot remember, it refuses. So a flood shortens the lifetime, and no more.

    The times that it keeps are monotonic, so a clock that was wrong leaves no trace once it is
    right. Expired passes are kept too, since a clock that is set back makes them fresh again.
    """

    def __init__(self, capacity: int = _MOST_REMEMBERED) -> None:
        self._capacity = capacity
        self._issued: OrderedDict[bytes, float] = OrderedDict()
        self._forgotten_up_to = time.monotonic() - _BEFORE_START_SECONDS
        self._next_warning = -math.inf

    def require_fresh(self, pass_: Pass) -> float:
        """Returns when it was issued, by the monotonic clock."""
        now, age = time.monotonic(), time.time() - pass_.claims.issued
        if -_AHEAD_SECONDS < age < LIFETIME_SECONDS and now - age > self._forgotten_up_to:
            return now - age
        if now >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            cause = "ahead of the gateway's, or the pass was held up"
            logger.warning(
                "Refused a pass as out of date: this server's clock is %.0f s %s.",
                *(abs(age), cause if age > 0 else "behind the gateway's"),
            )
        # In the message, since routers drop headers.
        message = f"The pass is out of date: its age is {age:.0f} s by this server's clock."
        raise RefusedError(401, "expired_pass", message)

    def spend(self, pass_: Pass, is_prefill_leg: bool) -> None:
        """One server may be sent both legs of a request, so each has a use."""
        issued = self.require_fresh(pass_)
        use = _use(pass_, is_prefill_leg)
        if use in self._issued:
            # The OpenAI and Anthropic clients repeat a request after a 409, and get a new pass.
            message = "This request has reached the server before. Send it again."
            raise RefusedError(409, "pass_used", message)
        self._issued[use] = issued
        if len(self._issued) > self._capacity:
            _, issued = self._issued.popitem(last=False)
            self._forgotten_up_to = max(self._forgotten_up_to, issued + _READING_SECONDS)

    def refund(self, pass_: Pass, is_prefill_leg: bool) -> None:
        self._issued.pop(_use(pass_, is_prefill_leg), None)


def _use(pass_: Pass, is_prefill_leg: bool) -> bytes:
    return pass_.nonce + bytes([is_prefill_leg])
