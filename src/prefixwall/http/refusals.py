"""Refusals, in the error shape that the OpenAI and Anthropic clients both read."""

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 413: {"connection": "close"}}
_POLICY_VIOLATION = 1008


class RefusedError(Exception):
    """The message goes to the client, so it never quotes the request."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers = headers or _HEADERS.get(status)

    async def send(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The server's access log reads this, and a refused client may have put its key there.
        scope["query_string"] = b""
        if scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            return
        kind = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": self.message,
            "type": _TYPES.get(self.status, kind),
            "param": self.param,
            "code": self.code,
        }
        response = JSONResponse({"error": error}, self.status, self.headers)
        await response(scope, receive, send)
