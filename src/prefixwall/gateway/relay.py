"""Sends one request upstream and passes the reply on as it arrives."""

import logging

import aiohttp
from starlette.types import Send
from yarl import URL

from prefixwall.asgi.refusals import RefusedError
from prefixwall.gateway.address import Address
from prefixwall.gateway.calls import Outgoing
from prefixwall.gateway.events import EventBuffer
from prefixwall.gateway.replies import ReplyFilter

# Of one JSON reply or one event. Streams and files may be of any length.
MAX_HELD_BYTES = 256 * 2**20

_CONNECT_SECONDS = 10
# Under the 5 s after which vLLM and SGLang close an idle connection, so that none is used stale.
_IDLE_SECONDS = 4
_FAULTS = (aiohttp.ClientError, TimeoutError, ValueError)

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
        self, method: str, target: str, request: Outgoing, patience: float, send: Send
    ) -> int:
        """Returns the status. `patience` is how long the upstream may stay silent."""
        try:
            async with self._session.request(
                method,
                URL(self._root + target, encoded=True),
                data=request.content or None,
                # A compressor would hold events back.
                headers=request.headers | {"accept-encoding": "identity"},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=patience),
            ) as reply:
                await _pass_on(reply, ReplyFilter(request, reply.status), send)
                return reply.status
        except _FAULTS as error:
            # Their messages can quote the request's headers or the reply.
            logger.warning("The upstream failed: %s.", type(error).__name__)
            if isinstance(error, TimeoutError):
                message = "The upstream did not answer in time."
                raise RefusedError(504, "upstream_timeout", message) from None
            message = "The upstream could not be reached, or its answer could not be read."
            raise RefusedError(502, "upstream_failed", message) from None


async def _pass_on(reply: aiohttp.ClientResponse, filter_: ReplyFilter, send: Send) -> None:
    headers = filter_.headers(reply.raw_headers)
    start = {"type": "http.response.start", "status": reply.status, "headers": headers}
    is_events = reply.content_type == "text/event-stream"
    is_file = not (filter_.needs_json or reply.content_type == "application/json")
    if reply.status != 200 or not (is_events or is_file):
        raw = await _read(reply)
        body = filter_.events(raw) if is_events else filter_.body(raw)
        if reply.status not in (204, 304):
            headers.append((b"content-length", b"%d" % len(body)))
        await send(start)
        await send({"type": "http.response.body", "body": body})
        return
    await send(start)
    buffer = EventBuffer()
    try:
        async for chunk in reply.content.iter_any():
            if ready := filter_.events(buffer.finished(chunk)) if is_events else chunk:
                await send({"type": "http.response.body", "body": ready, "more_body": True})
            _require_within_limit(buffer.unfinished)
        await send({"type": "http.response.body", "body": filter_.events(bytes(buffer.unfinished))})
    except _FAULTS as error:
        # Left unfinished, the response is cut off, and no client takes it for a whole one.
        logger.warning("The upstream failed in mid-stream: %s.", type(error).__name__)


async def _read(reply: aiohttp.ClientResponse) -> bytes:
    held = bytearray()
    async for chunk in reply.content.iter_any():
        held += chunk
        _require_within_limit(held)
    return bytes(held)


def _require_within_limit(held: bytearray) -> None:
    if len(held) > MAX_HELD_BYTES:
        raise aiohttp.ClientPayloadError("over the limit")
