"""Sends the audit's requests: timed, within the budget, and only when the server allows."""

import contextlib
import email.utils
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from prefixwall.audit.endpoint.failures import RejectedRequestError, RequestError, StopError
from prefixwall.audit.endpoint.prompts import Prompt
from prefixwall.audit.endpoint.replies import (
    Reply,
    error_message,
    json_object,
    merged_events,
    read_reply,
)
from prefixwall.audit.endpoint.routes import Json, Route
from prefixwall.audit.settings import AuditSettings

# The server turned the request away before any work. 529 is Anthropic's "overloaded".
_BUSY = {429, 503, 529}
_ATTEMPTS = 6
# A proxy lost the reply, perhaps after the work was done. Those from 520 on are Cloudflare's.
_LOST = {408, 502, 504, 520, 522, 524}
_ATTEMPTS_IF_LOST = 3
_LONGEST_WAIT_SECONDS = 300
_LARGEST_REPLY_BYTES = 16 * 2**20
_LONGEST_QUOTE = 200
# The tokens that a route's chat template is taken to add, until a reply reports its count.
_ASSUMED_TEMPLATE_TOKENS = 64
# Every account sends as the first. The second is the victim's colleague.
USUAL_USER, COLLEAGUE = "audit-user-1", "audit-user-2"


@dataclass(frozen=True)
class Sender:
    """Whom a request is sent as. A key of None sends no key, and an empty user names none."""

    key: str | None = field(repr=False)
    end_user: str = USUAL_USER
    # Further fields for the request body.
    fields: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Wire:
    """The network and the clock, which simulations replace."""

    transport: httpx.BaseTransport | None = None
    clock: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], object] = time.sleep


class Page(NamedTuple):
    text: str
    milliseconds: float
    # The reply to an earlier attempt was lost, so the server may have seen the request twice.
    repeated: bool = False


class Client:
    def __init__(
        self, settings: AuditSettings, wire: Wire, on_wait: Callable[[float], object]
    ) -> None:
        self.model = settings.model
        self.requests = 0
        self.tokens = 0
        self._settings = settings
        self._wire = wire
        self._on_wait = on_wait
        self._template_tokens: dict[str, int] = {}
        # A connection and a cookie jar for each key, as separate customers would have.
        tls = httpx.create_ssl_context()
        self._sessions = {
            key: httpx.Client(transport=wire.transport, timeout=settings.timeout, verify=tls)
            for key in (*settings.all_keys, None)
        }

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    def ask(self, route: Route, sender: Sender, prompt: Prompt) -> Reply:
        body = {"model": self.model, **route.body(prompt, sender.end_user), **sender.fields}
        if not sender.end_user:
            body = {name: body[name] for name in body if name not in ("user", "metadata")}
        expected = self.expected_tokens(route, prompt)
        page = self.fetch("POST", route.path, sender.key, body, expected)
        answer = merged_events(page.text) if body.get("stream") else json_object(page.text)
        if answer.get("error"):
            raise RequestError(f"the reply holds an error: {self.quote(str(answer['error']))}")
        if answer.get(route.answer_field) is None:
            raise RequestError(f"the reply has no '{route.answer_field}' field")
        reply = read_reply(answer, page.milliseconds, page.repeated)
        if reply.prompt_tokens:
            self.tokens += reply.prompt_tokens - expected
            self._template_tokens[route.name] = max(0, reply.prompt_tokens - prompt.tokens)
        return reply

    def expected_tokens(self, route: Route, prompt: Prompt) -> int:
        return prompt.tokens + self._template_tokens.get(route.name, _ASSUMED_TEMPLATE_TOKENS)

    def fetch(
        self, method: str, path: str, key: str | None, body: Json | None = None, tokens: int = 0
    ) -> Page:
        """A successful reply. Only the attempt that succeeded is timed."""
        lost = 0
        for attempt in range(1, _ATTEMPTS + 1):
            self._charge(tokens)
            response, page = self._exchange(method, path, key, body)
            if response.is_success:
                return page._replace(repeated=lost > 0)
            status = response.status_code
            self.tokens -= tokens
            refusal = f"HTTP {status}: {self.quote(error_message(page.text))}".removesuffix(": ")
            pause = _retry_after(response)
            # A 503 without Retry-After may come from a proxy whose upstream is down for good, so it
            # counts as lost and gets fewer attempts.
            is_busy = status in _BUSY and (status != 503 or pause is not None)
            lost += not is_busy
            if not is_busy and (status not in _BUSY | _LOST or lost == _ATTEMPTS_IF_LOST):
                raise RejectedRequestError(status, refusal, page.text)
            seconds = 2.0**attempt if pause is None else pause
            if seconds > _LONGEST_WAIT_SECONDS:
                raise StopError(f"the server asks for a pause of {seconds:.0f} s ({refusal})")
            if attempt < _ATTEMPTS:
                self._on_wait(seconds)
                self._wire.sleep(seconds)
        raise StopError(f"the server still refuses after {_ATTEMPTS} attempts ({refusal})")

    def quote(self, text: str) -> str:
        """The server's words, made fit to show: no keys, no control characters, one short line."""
        for key in sorted(self._settings.all_keys, key=len, reverse=True):
            text = text.replace(key, "[key]")
        line = " ".join(text.split())
        shown = "".join(c if c.isprintable() else "?" for c in line[:_LONGEST_QUOTE])
        return shown + ("..." if len(line) > _LONGEST_QUOTE else "")

    def _charge(self, tokens: int) -> None:
        if self.requests >= self._settings.request_budget:
            raise StopError("the budget of requests (--max-requests) is spent")
        if self.tokens + tokens > self._settings.token_budget:
            raise StopError("the budget of tokens (--max-tokens) is spent")
        self.requests += 1
        self.tokens += tokens

    def _exchange(
        self, method: str, path: str, key: str | None, body: Json | None
    ) -> tuple[httpx.Response, Page]:
        url, limit = self._settings.root_url + path, self._settings.timeout
        too_slow = RequestError(f"no whole reply within {limit:g} s (--timeout)")
        session, content = self._sessions[key], bytearray()
        try:
            request = session.build_request(method, url, json=body, headers=_headers(path, key))
            started = self._wire.clock()
            with contextlib.closing(session.send(request, stream=True)) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > _LARGEST_REPLY_BYTES:
                        raise RequestError("the reply is far too long for one token")
                    # httpx limits each read, so a reply that drips would never time out.
                    if self._wire.clock() - started > limit:
                        raise too_slow
        except httpx.TimeoutException:
            raise too_slow from None
        except (httpx.ConnectError, httpx.InvalidURL) as error:
            raise RequestError(f"cannot connect: {self.quote(str(error))}") from None
        except httpx.RequestError as error:
            raise RequestError(f"the reply broke off: {self.quote(str(error))}") from None
        milliseconds = (self._wire.clock() - started) * 1000
        return response, Page(content.decode(errors="replace"), milliseconds)


def _headers(path: str, key: str | None) -> dict[str, str]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    if path.startswith(("/v1/messages", "/v1/models")):
        headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
    return headers


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds either seconds or a date."""
    value = response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None
