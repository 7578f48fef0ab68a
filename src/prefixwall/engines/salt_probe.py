"""Runs the start-up proof over HTTP, on an engine that is isolated by salts alone."""

from typing import Any

import httpx

from prefixwall.engines.proof import Probe
from prefixwall.errors import PrefixWallError
from prefixwall.identity.stamps import Stamper
from prefixwall.policy.model import Requester

_ASSUMED_CONTEXT = 2048


async def salt_probe(client: httpx.AsyncClient, stamper: Stamper) -> tuple[Probe, int]:
    """A probe on the completions route, and the longest prompt that it may send."""
    model = _answer(await client.get("/v1/models"))["data"][0]

    async def probe(requester: Requester, tokens: list[int]) -> int:
        body = {"model": model["id"], "prompt": tokens, "max_tokens": 1}
        response = await client.post(
            "/v1/completions", json=body | {"cache_salt": stamper.sign(requester)}
        )
        details = _answer(response)["usage"].get("prompt_tokens_details") or {}
        return int(details.get("cached_tokens") or 0)

    return probe, (model.get("max_model_len") or _ASSUMED_CONTEXT) - 2


def _answer(response: httpx.Response) -> Any:
    if not response.is_success:
        raise PrefixWallError(
            f"The start-up proof needs {response.url.path}, which answered {response.status_code}."
        )
    return response.json()
