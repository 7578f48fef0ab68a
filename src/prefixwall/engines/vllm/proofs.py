"""Sends the start-up proof's prompts to vLLM, and checks that it reads stamps."""

import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp

from prefixwall.core.rule import PolicyName, Requester
from prefixwall.engines.api_half import in_process_client
from prefixwall.engines.http_probes import HttpSender
from prefixwall.engines.proof import NoCachingError, Probe, longest_prompt, prove_isolation
from prefixwall.engines.vllm.link import EngineLink
from prefixwall.errors import PrefixWallError
from prefixwall.http.caller import Caller


async def prove_engine(link: EngineLink, rank: int, vllm_config: Any, policy: PolicyName) -> None:
    """On one engine that runs our hooks. The requests skip the HTTP layer."""
    send = functools.partial(link.cached_tokens, rank=rank)

    async def probe(requester: Requester, tokens: list[int]) -> int:
        return await send(Caller("(start-up proof)", requester, self_test=True), tokens)

    if vllm_config.cache_config.enable_prefix_caching:
        longest = vllm_config.model_config.max_model_len - 2
        await prove_with_stamps(probe, send, longest, policy, **_layout(vllm_config))


async def prove_with_stamps(
    probe: Probe,
    send_forged: Callable[[str, list[int]], Awaitable[int]],
    longest: int,
    policy: PolicyName = PolicyName.ISOLATE,
    **layout: Any,
) -> None:
    async def require_stamps_read(prompt: list[int]) -> None:
        """A forged stamp gets a one-off namespace. An engine that took it for a salt would hit."""
        forged = os.urandom(16).hex()
        await send_forged(forged, prompt)
        if await send_forged(forged, prompt):
            raise PrefixWallError(
                "The start-up proof failed: the engine does not check stamps. Another plugin may "
                "have replaced EngineCore.preprocess_add_request."
            )

    try:
        await prove_isolation(probe, longest, policy, check=require_stamps_read, **layout)
    except NoCachingError:
        # No two valid stamps are equal, so an engine that takes them for salts never hits.
        await require_stamps_read(longest_prompt(longest))
        if policy is not PolicyName.OPEN:
            raise


async def prove_salts(app: ASGIApp, root: Any) -> None:
    """In salt-only mode, through vLLM's own completions route."""
    async with in_process_client(app, root) as client:
        sender, layout = HttpSender(client), _layout(root.state.engine_client.vllm_config)
        sender.read_model(await client.get("/v1/models"))
        try:
            await prove_isolation(sender.token_probe, sender.longest, PolicyName.ISOLATE, **layout)
        except NoCachingError:
            if root.state.args.enable_prefix_caching is not False:
                raise


def _layout(vllm_config: Any) -> dict[str, Any]:
    one_tier = vllm_config.kv_transfer_config is None
    return {"block_size": vllm_config.cache_config.block_size, "one_tier": one_tier}
