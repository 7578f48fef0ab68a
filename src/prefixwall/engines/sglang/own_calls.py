"""SGLang warms itself up over HTTP, with no key. A token lets those calls in while that lasts."""

import hmac
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from unittest.mock import patch

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.core.rule import one_off
from prefixwall.http.caller import Caller, current_caller

_HEADER = "x-prefixwall-warm-up"

# Whether the start-up proof has passed.
has_started: Future[bool] = Future()
_token: str | None = None


def warm_up(stock: Callable[..., None], server_args: Any, **options: Any) -> None:
    """Runs on a thread. SGLang gives the port two minutes to open, and a proof can take longer."""
    global _token
    from sglang.srt.entrypoints import http_server

    if not has_started.result():
        return
    _token = secrets.token_urlsafe()
    try:
        with patch.object(
            http_server, "requests", _WithToken(http_server.requests, server_args.url(), _token)
        ):
            stock(server_args, **options)
    finally:
        _token = None


class _WithToken:
    """Stands in for the `requests` module, and adds the token to calls to this server only."""

    def __init__(self, requests: Any, own_url: str, token: str) -> None:
        self._requests, self._own_url, self._token = requests, own_url, token
        self.exceptions = requests.exceptions

    def get(self, url: str, **options: Any) -> Any:
        return self._request("GET", url, **options)

    def post(self, url: str, **options: Any) -> Any:
        return self._request("POST", url, **options)

    def _request(self, method: str, url: str, **options: Any) -> Any:
        if url.startswith(f"{self._own_url}/"):
            options["headers"] = {**(options.get("headers") or {}), _HEADER: self._token}
        return self._requests.request(method, url, **options)


class LetOwnCallsIn:
    def __init__(self, guarded: ASGIApp, unguarded: ASGIApp) -> None:
        self._guarded, self._unguarded = guarded, unguarded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_own_call(scope):
            await self._guarded(scope, receive, send)
            return
        reset = current_caller.set(Caller("(warm-up)", one_off(), self_test=True))
        try:
            await self._unguarded(scope, receive, send)
        finally:
            current_caller.reset(reset)


def _is_own_call(scope: Scope) -> bool:
    if (token := _token) is None or scope["type"] != "http":
        return False
    return hmac.compare_digest(Headers(scope=scope).get(_HEADER, "").encode(), token.encode())
