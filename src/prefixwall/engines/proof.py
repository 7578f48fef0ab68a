"""The start-up proof: throw-away tenants try the leak before any real one can."""

import os
import random
from collections.abc import Awaitable, Callable

from prefixwall.errors import PrefixWallError
from prefixwall.policy.model import ID_BYTES, Namespace, Requester, Sharing, Voter

# Sends a prompt of token ids for a cache scope, and returns how many of them were cached.
Probe = Callable[[Requester, list[int]], Awaitable[int]]

# Short first, as the block size is not known on every engine.
_PROMPT_TOKENS = (130, 514, 2050, 8194, 32770)
# Ordinary text tokens in any vocabulary.
_TOKEN_IDS = range(30, 230)


class NoCachingError(PrefixWallError):
    def __init__(self) -> None:
        super().__init__(
            "The start-up proof saw no cache hit even for a tenant's own repeat, so it cannot show "
            "isolation. The server must cache prefixes and report them "
            "(--enable-prompt-tokens-details, or --enable-cache-report on SGLang)."
        )


async def prove_isolation(probe: Probe, max_tokens: int) -> None:
    """The victim hits its own secret. The prober, guessing wrong and then right, does not."""
    for tokens in sorted({min(tokens, max_tokens) for tokens in _PROMPT_TOKENS}):
        victim, prober = _throw_away(b"victim"), _throw_away(b"prober")
        template, secret, wrong = (_random_tokens(tokens // 2) for _ in range(3))
        await probe(victim, template + secret)
        # Only the tokens past the template count, and a guess may match a few by chance.
        midway = len(template) + len(secret) // 4
        if await probe(victim, template + secret) <= midway:
            continue
        await probe(prober, template + wrong)
        if await probe(prober, template + secret) > midway:
            raise PrefixWallError(
                "The start-up proof failed: a throw-away tenant got a cache hit on another's "
                "prompt. Look for a plugin, scheduler, connector or proxy that changes or drops "
                "block hashes or salts."
            )
        return
    raise NoCachingError


async def prove_stamps_are_read(
    send: Callable[[str, list[int]], Awaitable[int]], tokens: int
) -> None:
    """A forged stamp gets a one-off namespace. An engine that took it for a salt would hit."""
    forged, prompt = os.urandom(16).hex(), _random_tokens(min(tokens, _PROMPT_TOKENS[0]))
    await send(forged, prompt)
    if await send(forged, prompt):
        raise PrefixWallError(
            "The start-up proof failed: the engine does not check stamps. Another plugin may have "
            "replaced EngineCore.preprocess_add_request."
        )


def _throw_away(voter: bytes) -> Requester:
    """The voters are the same in each proof, so that proofs take two ledger shares in all."""
    return Requester(Namespace(os.urandom(ID_BYTES)), Voter(voter.ljust(ID_BYTES)), Sharing.FULL)


def _random_tokens(count: int) -> list[int]:
    return random.SystemRandom().choices(_TOKEN_IDS, k=count)
