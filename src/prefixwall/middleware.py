"""The class for vLLM's `--middleware` flag: prefixwall.middleware.PrefixWall."""

from starlette.types import ASGIApp

from prefixwall.engines.api_half import StartThenGuard
from prefixwall.engines.vllm.adapter import assemble
from prefixwall.engines.vllm.routes import with_cors

__all__ = ["PrefixWall"]


class PrefixWall(StartThenGuard):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, assemble, with_cors)
