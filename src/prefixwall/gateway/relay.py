"""Sends one request upstream and passes the reply on as it arrives."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp.http import HttpProcessingError
from starlette.types import Send
from yarl import URL

from prefixwall.gateway.address import Address
from prefixwall.gateway.calls import Outgoing
from prefixwall.gateway.events import EventBuffer
from prefixwall.gateway.replies import ReplyFilter, UnusableReplyError
from prefixwall.http.bodies import Body, encode_body
from prefixwall.http.refusals import RefusedError

# The most that is buffered of one JSON reply or one event. Streams and files may be of any length.
MAX_HELD_BYTES = 256 * 2**20

# Anything larger is filtered in a thread, so that other tenants' streams keep moving.
_MOST_BYTES_ON_THE_LOOP = 256 * 2**10
_CONNECT_SECONDS = 10
# Under the 5 s after which vLLM and SGLang close an idle connection, so that none is used stale.
_IDLE_SECONDS = 4
_CHECK_SECONDS = 1
_OWN_REQUEST_SECONDS = 5
_FAULTS = (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError)
# aiohttp decodes these. A reply in any other encoding could not be filtered, so it is refused.
_KNOWN_ENCODINGS = {
    "content-encoding": ("", "identity", "gzip", "deflate", "br", "zstd"),
    "transfer-encoding": ("", "chunked"),
}

logger = logging.getLogger("prefixwall")


class Relay:
    def __init__(self, address: Address) -> None:
        self._root = address.root
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            # One tenant's cookie must not go out with another's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("content-type",),
            trust_env=address.uses_tls,
        )

    async def close(self) -> None:
        await self._session.close()

    async def exchange(
        self,
        method: str,
        target: str,
        request: Outgoing,
        timeout_seconds: float,
        send: Send,
        note_status: Callable[[int], None],
    ) -> int:
        """Returns the status. `timeout_seconds` is how long the upstream may stay silent."""
        try:
            async with self._session.request(
                method,
                URL(self._root + target, encoded=True),
                data=request.content or None,
                # A compressor would hold events back.
                headers=request.headers | {"accept-encoding": "identity"},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=_CONNECT_SECONDS, sock_read=timeout_seconds
                ),
            ) as reply:
                note_status(reply.status)
                if reply.status == 401:
                    # Clients would blame their own key, and the reply may quote part of ours.
                    message = "The service is unavailable. Try again later, or tell the operator."
                    raise RefusedError(503, "upstream_unavailable", message)
                await _pass_on(reply, ReplyFilter(request, reply.status), send)
                return reply.status
        except _FAULTS as error:
            logger.warning("The upstream failed: %s.", _described(error))
            if isinstance(error, TimeoutError):
                message = "The upstream did not answer in time."
                raise RefusedError(504, "upstream_timeout", message) from None
            message = "The upstream could not be reached, or its answer could not be read."
            raise RefusedError(502, "upstream_failed", message) from None

    async def ask(self, path: str, headers: dict[str, str], body: Body | None) -> tuple[int, bytes]:
        """For the gateway's own requests. A fault on the way comes as a 502."""
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                URL(self._root + path, encoded=True),
                data=None if body is None else encode_body(body),
                headers=headers | {"content-type": "application/json"},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=_OWN_REQUEST_SECONDS),
            ) as reply:
                return reply.status, await _read(reply)
        except _FAULTS:
            return 502, b""


async def _pass_on(reply: aiohttp.ClientResponse, filter_: ReplyFilter, send: Send) -> None:
    _require_usable_head(reply)
    headers = filter_.headers(reply.raw_headers)
    start = {"type": "http.response.start", "status": reply.status, "headers": headers}
    # aiohttp's `content_type` raises on some malformed parameters.
    media_type = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_events = media_type == "text/event-stream"
    is_file = not (filter_.hides_cache_use or media_type == "application/json")
    if reply.status != 200 or not (is_events or is_file):
        body = await _whole_body(reply, filter_, is_events)
        if reply.status not in (204, 304):
            headers.append((b"content-length", b"%d" % len(body)))
        await send(start)
        await send({"type": "http.response.body", "body": body})
        return
    await send(start)
    buffer = EventBuffer()
    try:
        async for chunk in _chunks(reply):
            ready = await _filtered(filter_.events, buffer.finished(chunk)) if is_events else chunk
            if ready:
                await send({"type": "http.response.body", "body": ready, "more_body": True})
            _require_within_limit(buffer.unfinished)
        rest = await _filtered(filter_.events, _unfinished_end(reply, buffer))
        await send({"type": "http.response.body", "body": rest})
    except _FAULTS as error:
        # Return without ending the response. The server then cuts the connection, so no client
        # takes a partial reply for a whole one.
        logger.warning("The upstream failed in mid-stream: %s.", _described(error))


def _require_usable_head(reply: aiohttp.ClientResponse) -> None:
    if not 200 <= reply.status <= 599:
        raise UnusableReplyError(f"{reply.status} is no final status of HTTP")
    for name, known in _KNOWN_ENCODINGS.items():
        if ",".join(reply.headers.getall(name, ())).strip().lower() not in known:
            raise UnusableReplyError(f"its {name} is unknown")


async def _whole_body(
    reply: aiohttp.ClientResponse, filter_: ReplyFilter, is_events: bool
) -> bytes:
    raw = await _read(reply)
    # Some servers label the JSON of an error as the stream that was asked for.
    if not is_events or raw.lstrip().startswith(b"{"):
        return await _filtered(filter_.body, raw)
    buffer = EventBuffer()
    return await _filtered(filter_.events, buffer.finished(raw) + _unfinished_end(reply, buffer))


async def _filtered(filter_: Callable[[bytes], bytes], raw: bytes) -> bytes:
    if len(raw) <= _MOST_BYTES_ON_THE_LOOP:
        return filter_(raw)
    return await asyncio.to_thread(filter_, raw)


def _unfinished_end(reply: aiohttp.ClientResponse, buffer: EventBuffer) -> bytes:
    """What follows the last whole event of a stream that has ended."""
    # With neither header, a body ends when its connection does, whether closed or broken.
    marks_its_end = any(map(reply.headers.get, ("content-length", "transfer-encoding")))
    if buffer.is_mid_event and not marks_its_end:
        raise UnusableReplyError("it closed the connection within an event")
    return bytes(buffer.unfinished)


async def _read(reply: aiohttp.ClientResponse) -> bytes:
    held = bytearray()
    async for chunk in _chunks(reply):
        held += chunk
        _require_within_limit(held)
    return bytes(held)


async def _chunks(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yields the body's chunks, and checks the connection every second while it waits.

    On a malformed chunk, aiohttp marks the connection as failed and stops its timer, but leaves the
    reader of the body waiting for ever.
    """
    protocol = reply.connection.protocol if reply.connection else None
    while True:
        try:
            async with asyncio.timeout(_CHECK_SECONDS) as wait:
                chunk = await reply.content.readany()
        except TimeoutError:
            if not wait.expired():
                raise
            if protocol is not None and isinstance(protocol.exception(), HttpProcessingError):
                raise UnusableReplyError("its body is not valid HTTP") from None
            continue
        if not chunk:
            return
        yield chunk


def _require_within_limit(held: bytearray) -> None:
    if len(held) > MAX_HELD_BYTES:
        raise UnusableReplyError("a reply or an event is over the size limit")


def _described(error: Exception) -> str:
    """A description that is safe to log. Other errors' messages can quote headers or the reply."""
    return str(error) if isinstance(error, UnusableReplyError) else type(error).__name__
