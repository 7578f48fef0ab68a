"""Sends the start-up proof's prompts to SGLang, and checks that it reads identities."""

import os
from typing import Any

from prefixwall.core.rule import PolicyName, Requester, one_off
from prefixwall.engines.proof import prove_isolation
from prefixwall.engines.sglang.identities import BLOCK_TOKENS, Identities, unshared
from prefixwall.engines.sglang.link import Trial, cache_ranks, run_prompt
from prefixwall.errors import PrefixWallError
from prefixwall.http.caller import Caller

# SGLang refuses a prompt that comes closer than this to its longest.
_RESERVED_TOKENS = 2


async def prove_engine(manager: Any, flags: Any, policy: PolicyName) -> None:
    """On each data-parallel cache. The requests skip the HTTP layer."""
    if flags.disable_radix_cache:
        return
    for rank in cache_ranks(manager, flags):
        sender = _Sender(manager, rank)
        await prove_isolation(
            sender.probe,
            manager.max_req_input_len - _RESERVED_TOKENS,
            policy,
            block_size=flags.page_size,
            one_tier=not flags.hicache_storage_backend,
            check=None if flags.dllm_algorithm else sender.require_identities_read,
        )


class _Sender:
    def __init__(self, manager: Any, rank: int | None) -> None:
        self._manager, self._rank = manager, rank

    async def probe(self, requester: Requester, tokens: list[int]) -> int:
        return await self._send(requester, Trial(None), tokens)

    async def require_identities_read(self, prompt: list[int]) -> None:
        """Whatever the policy, since a reload may change that."""
        send = self._with_identities
        owner, other, third = (os.urandom(32) for _ in range(3))
        await send({0: owner}, prompt)
        if not await send({0: owner}, prompt):
            raise PrefixWallError(
                "The start-up proof failed: the scheduler does not read identities. Install "
                "PrefixWall and set PREFIXWALL_CONFIG on every node, and use SGLang's own radix "
                "cache."
            )
        half = BLOCK_TOKENS // 2
        near_miss = prompt[: BLOCK_TOKENS + half] + [token + 1 for token in prompt[-half:]]
        if (
            await send({0: other}, prompt)
            or await send({0: owner, BLOCK_TOKENS: third}, prompt) > BLOCK_TOKENS
            or await send({0: owner}, near_miss, borrowed_tokens=len(near_miss)) > BLOCK_TOKENS
        ):
            raise PrefixWallError(
                "The start-up proof failed: a prompt hit more of the cache than it was granted. "
                "Look for another plugin or a cache backend that changes SGLang's radix keys."
            )

    async def _with_identities(
        self, starts: dict[int, bytes], tokens: list[int], borrowed_tokens: int = 0
    ) -> int:
        """Each has a salt of its own, so only a scheduler that reads identities can find a hit."""
        identities = Identities(unshared().salt, tuple(starts.items()), borrowed_tokens)
        return await self._send(one_off(), Trial(identities), tokens)

    async def _send(self, requester: Requester, trial: Trial, tokens: list[int]) -> int:
        caller = Caller("(start-up proof)", requester, self_test=True)
        await run_prompt(self._manager, self._rank, caller, tokens, trial)
        return trial.cached_tokens
