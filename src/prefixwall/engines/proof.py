"""The start-up proof: throw-away tenants try the leak before any real one can.

It is the same for every engine and transport. Each of those supplies only a `Probe`.

1. A victim repeats a growing prompt until it hits. A cache shows a leak only in a prompt that is
   longer than its blocks, and where nothing hits a miss proves nothing.
2. The transport runs any check of its own on that prompt.
3. The victim sends a prompt that also spans the chunks of a second tier, and a prober guesses it.
   The guess is the whole prompt, because sliding-window and Mamba layers keep their state only
   where a prompt ended or where two prompts parted.
"""

import os
import random
from collections.abc import Awaitable, Callable

from prefixwall.core.rule import ID_BYTES, Namespace, PolicyName, Requester, Sharing
from prefixwall.errors import PrefixWallError

# Sends a prompt of token ids for a cache scope, and returns how many of them were cached.
Probe = Callable[[Requester, list[int]], Awaitable[int]]

# The search for a hit doubles the prompt from the first of these lengths to the second.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 32768
# The largest chunk of a second tier that is tested: this many tokens, or this many of the first
# tier's blocks if that is more. Nothing that the first tier does reveals the size.
_CHUNK_TOKENS, _CHUNK_BLOCKS = 4224, 4
# Ordinary text tokens in any vocabulary.
_TOKEN_IDS = range(30, 230)

_LEAK = "The start-up proof failed: a throw-away tenant got a cache hit on another's prompt."
_LIKELY_CAUSES = (
    "Look for a plugin, scheduler, connector, cache tier or proxy that changes or drops block "
    "hashes or salts."
)
_MAKE_ROOM = "Raise --max-model-len or lower --block-size."


class NoCachingError(PrefixWallError):
    """No prompt hits, not even a tenant's own repeat."""


async def prove_isolation(
    probe: Probe,
    max_tokens: int,
    policy: PolicyName = PolicyName.SELECTIVE,
    *,
    block_size: int = 0,
    one_tier: bool = False,
    check: Callable[[list[int]], Awaitable[None]] | None = None,
) -> None:
    """Raises unless the victim hits its own secret, and a prober that guesses it does not.

    `policy` is the loosest that the cache may be under. `block_size` skips the prompts that are too
    short to hit. `one_tier` says that there is no second cache, so that a few blocks are enough.
    """
    victim, prober = _throw_away(b"victim"), _throw_away(b"prober")
    start, block = await _first_hit(probe, victim, max_tokens, block_size)
    if check:
        await check(start)
    if policy is PolicyName.OPEN:
        return

    length = len(start) + block
    if not one_tier:
        length = max(length, _CHUNK_TOKENS + 1, _CHUNK_BLOCKS * block + 1)
    prompt = start + random_tokens(_fitted(length, max_tokens) - len(start))
    # Twice, also because some tiers store a block only once it has been reused.
    await probe(victim, prompt)
    own_hit = await probe(victim, prompt)

    allowed, lends = 0, policy is PolicyName.SELECTIVE
    # `selective` lends a prefix up to where a guess has gone wrong, so one does after a block. A
    # leak at any grain covers over half of the prompt, so that block cannot hide it.
    if lends and own_hit > block and len(prompt) > 2 * block:
        await probe(prober, prompt[:block] + [token + 1 for token in prompt[block : 2 * block]])
        allowed = block
    if await probe(prober, prompt) <= allowed:
        return
    if lends and not allowed:
        raise PrefixWallError(
            f"{_LEAK} Only one block of {block} tokens can be reused in this context, and the "
            f"selective policy does not protect a prompt's first block. {_MAKE_ROOM} Under any "
            f"other policy the engine is at fault. {_LIKELY_CAUSES}"
        )
    raise PrefixWallError(f"{_LEAK} {_LIKELY_CAUSES}")


async def _first_hit(
    probe: Probe, victim: Requester, max_tokens: int, block_size: int
) -> tuple[list[int], int]:
    """The prompt, and its cached tokens: one block, unless blocks are under `_SMALLEST_BLOCK`."""
    longest = longest_prompt(max_tokens, block_size)
    if block_size >= len(longest):
        raise NoCachingError(
            f"No block of {block_size} tokens fits in the context, so nothing is cached and the "
            f"start-up proof cannot show isolation. {_MAKE_ROOM}"
        )
    prompt: list[int] = []
    span = max(block_size, _SMALLEST_BLOCK)
    while prompt != longest:
        # An engine never reuses a prompt's last token.
        prompt, span = longest[: span + 1], 2 * span
        await probe(victim, prompt)
        if (cached := await probe(victim, prompt)) > 0:
            return prompt, cached
    raise NoCachingError(
        "The start-up proof saw no cache hit even for a tenant's own repeat of up to "
        f"{len(prompt)} tokens, so it cannot show isolation. The server must cache prefixes and "
        "report them (--enable-prompt-tokens-details, or --enable-cache-report on SGLang), and its "
        "blocks must be shorter than that."
    )


def longest_prompt(max_tokens: int, block_size: int = 0) -> list[int]:
    """Fresh tokens, enough for a block of any size that fits."""
    return random_tokens(_fitted(max(_LARGEST_BLOCK, block_size) + 1, max_tokens))


def random_tokens(count: int) -> list[int]:
    return random.SystemRandom().choices(_TOKEN_IDS, k=count)


def _fitted(length: int, max_tokens: int) -> int:
    """Odd, so that the prompt ends inside a block, and every whole block in it can be reused."""
    return min(length | 1, (max_tokens - 1) | 1)


def _throw_away(sender: bytes) -> Requester:
    """The senders are the same in each proof, so that proofs take two ledger shares in all."""
    return Requester(Namespace(os.urandom(ID_BYTES)), sender.ljust(ID_BYTES), Sharing.FULL)
