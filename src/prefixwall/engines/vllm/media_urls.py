"""Lets vLLM fetch media only from public addresses, and from the hosts that the operator lists.

vLLM checks its own list against the first URL alone. These clients check each redirect too, and
they check the address that they connect to, so that no second look-up can change it. They keep no
cookie, connection or look-up that another tenant's fetch could use.
"""

import functools
import socket
from collections.abc import Callable, Collection
from contextvars import ContextVar
from io import BytesIO
from typing import Any

import aiohttp
import requests
from urllib3.util import parse_url

from prefixwall.engines import public_hosts
from prefixwall.engines.playlists import refuse_playlist

_is_listed: ContextVar[bool] = ContextVar("is_listed", default=False)


class ForbiddenHostError(ValueError):
    """vLLM answers a `ValueError` with 422, and does not try again."""

    def __init__(self) -> None:
        super().__init__("Media must come from a public host, and not through a proxy.")


def restrict_fetches(connection: Any, listed: Collection[str]) -> None:
    """`connection` is vLLM's `HTTPConnection`, and `listed` its --allowed-media-domains."""
    shared_async_client = functools.cache(lambda: _async_client(listed))

    async def get_async_client() -> aiohttp.ClientSession:
        return shared_async_client()

    def get_sync_client() -> requests.Session:
        session = requests.Session()
        session.headers["Connection"] = "close"
        for scheme in ("http://", "https://"):
            session.mount(scheme, _PinningAdapter(listed))
        return session

    connection.get_async_client, connection.get_sync_client = get_async_client, get_sync_client


def refuse_playlists() -> None:
    from vllm.multimodal.media import audio, video

    video.VideoMediaIO.load_bytes = _checking(video.VideoMediaIO.load_bytes)
    audio.load_audio = _checking(audio.load_audio)
    # The upload routes hold the stock `load_audio`, which tries this decoder first.
    audio.load_audio_torchcodec = _checking(audio.load_audio_torchcodec)


def _checking(decode: Callable[..., Any]) -> Callable[..., Any]:
    def check_then_decode(*args: Any, **options: Any) -> Any:
        for each in (*args, *options.values()):
            if isinstance(each, bytes | BytesIO):
                refuse_playlist(each.getvalue() if isinstance(each, BytesIO) else each)
        return decode(*args, **options)

    return check_then_decode


def _async_client(listed: Collection[str]) -> aiohttp.ClientSession:
    async def check_hop(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        _is_listed.set(request.url.raw_host in listed)
        # A proxy looks the name up itself, out of our sight.
        if request.proxy and not _is_listed.get():
            raise ForbiddenHostError
        try:
            return await send(request)
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, PermissionError):
                raise ForbiddenHostError from None
            raise

    connector = aiohttp.TCPConnector(socket_factory=_socket, force_close=True, use_dns_cache=False)
    return aiohttp.ClientSession(
        connector=connector,
        middlewares=[check_hop],
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=True,
    )


def _socket(target: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, address = target
    if not (_is_listed.get() or public_hosts.is_public(address[0])):
        # After an `OSError`, aiohttp goes on to the host's next address.
        raise PermissionError("not a public address")
    return socket.socket(family, kind, protocol)


class _PinningAdapter(requests.adapters.HTTPAdapter):
    """Connects to an address that it has checked. The Host header and TLS keep the name."""

    def __init__(self, listed: Collection[str]) -> None:
        super().__init__()
        self._listed = listed

    def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
        url = parse_url(request.url)
        if url.host not in self._listed:
            if requests.utils.select_proxy(request.url, options.get("proxies")):
                raise ForbiddenHostError
            # A copy, since a redirect to another host starts from the original's headers.
            request = request.copy()
            request.headers["Host"] = url.netloc
        return super().send(request, *args, **options)

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> Any:
        target, tls = super().build_connection_pool_key_attributes(*args, **options)
        if (name := target["host"]) in self._listed:
            return target, tls
        return {**target, "host": _public_address(name)}, {**tls, "server_hostname": name}


def _public_address(name: str) -> str:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise requests.ConnectionError(error) from error
    for *_, address in found:
        if public_hosts.is_public(host := str(address[0])):
            return host
    raise ForbiddenHostError
